"""CuPy and RMM, with their real wheels, on the heap that they share with PyTorch.

Both link the CUDA runtime statically, and it does not start on the test driver. So nothing here runs their kernels,
and CuPy's current device and stream are stand-ins. Their memory, arrays, resources and errors are the real ones.
"""

import contextlib
import ctypes
import os
import pickle
import sys
import threading
import types

import numpy as np
import pytest

import vmheap
from conftest import python

MIB = 1 << 20
PER_THREAD = 2


def stand_in_for_the_runtime(cupy):
    """Returns the current device and stream, which the caller may set."""
    current = types.SimpleNamespace(device=0, ptr=0, wait_event=None)
    cupy.cuda.runtime.getDevice = lambda: current.device
    cupy.cuda.get_current_stream = lambda device: current
    cupy.get_default_memory_pool = lambda: types.SimpleNamespace(free_all_blocks=lambda: None)
    return current


class RawStream:
    """A stream of the driver's, which PyTorch does not know and which can be destroyed."""

    def __init__(self):
        self.driver, self.handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        assert self.driver.cuStreamCreate(ctypes.byref(self.handle), 1) == 0

    def __cuda_stream__(self):
        return 0, self.handle.value

    def write(self, address, size):
        assert self.driver.strict_cuda_access(self.handle, ctypes.c_uint64(address), ctypes.c_uint64(size), 1) == 0

    def destroy(self):
        assert self.driver.cuStreamDestroy_v2(self.handle) == 0

    @contextlib.contextmanager
    def capture(self):
        assert self.driver.cuStreamBeginCapture_v2(self.handle, 0) == 0
        yield
        assert self.driver.cuStreamEndCapture(self.handle, ctypes.byref(ctypes.c_void_p())) == 0


@pytest.mark.on_stub(STRICT_CUDA_DEVICES=2, STRICT_CUDA_MEMORY="2GiB", STRICT_CUDA_FATAL=1)
def test_cupy_shares_pytorchs_heap():
    import cupy
    import torch

    from stub import driver
    from vmheap._check import cupy_stage

    current = stand_in_for_the_runtime(cupy)
    assert not vmheap.cupy.is_installed()
    vmheap.cupy.install()
    assert vmheap.cupy.is_installed()
    early = cupy.empty((3, 4))  # before PyTorch has started CUDA
    heap = vmheap.cupy.heap()
    assert heap.stats().requested.current == early.nbytes and cupy.empty(0).data.ptr == 0
    cupy_stage.share_with_pytorch(cupy)

    # An array outlives its stream, and its memory waits for that stream's work.
    stream = RawStream()
    current.ptr = stream.handle.value
    array = cupy.empty(1200 * MIB, "uint8")
    stream.write(array.data.ptr, array.nbytes)
    with stream.capture(), pytest.raises(vmheap.Error, match="being captured into a CUDA graph"):
        cupy.empty(1)
    stream.destroy()
    current.ptr = 0
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="would help") as refusal:
        cupy.empty(1200 * MIB, "uint8")
    assert isinstance(pickle.loads(pickle.dumps(refusal.value)), vmheap.OutOfMemoryError)

    # Garbage is collected before a request fails.
    cycle = [array]
    cycle.append(cycle)
    del array, cycle, refusal
    cupy.empty(1200 * MIB, "uint8")
    driver.access(torch.empty(1200 * MIB, dtype=torch.uint8, device="cuda"), writes=True)

    # In a capture of PyTorch's, the memory comes from the graph's pool.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        current.ptr = torch.cuda.current_stream().cuda_stream
        captured = cupy.empty(4 * MIB, "uint8")
    [segment] = [it for it in torch.cuda.memory_snapshot() if 0 <= captured.data.ptr - it["address"] < it["total_size"]]
    assert segment["segment_pool_id"] == graph.pool()

    # Any other pool is PyTorch's alone, since PyTorch may discard all that is in it.
    current.ptr, pool = 0, torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        outside = cupy.empty(4 * MIB, "uint8")
    assert outside.data.ptr and pool.snapshot() == []

    # CuPy expects a GPU to reach its peer's arrays.
    current.device, current.ptr = 1, 0
    far = cupy.empty(MIB, "uint8")
    assert far.device.id == 1
    stream = RawStream()
    stream.write(far.data.ptr, far.nbytes)

    block = heap.alloc_movable(MIB)
    with block.pin() as pinned:
        viewed = cupy.from_dlpack(pinned.view("float32", (4, -1)).__dlpack__(max_version=(1, 0)))
        assert (viewed.data.ptr, viewed.shape, viewed.dtype) == (pinned.address, (4, MIB // 16), np.float32)


@pytest.mark.on_stub(STRICT_CUDA_DEVICES=2, STRICT_CUDA_MEMORY="2GiB", STRICT_CUDA_FATAL=1)
def test_rmm_shares_pytorchs_heap(capsys, monkeypatch):
    import rmm
    import torch
    from rmm.pylibrmm.stream import Stream

    from stub import driver

    size = 1200 * MIB
    driver.access(torch.empty(size, dtype=torch.uint8, device="cuda"), writes=True)
    reserved = torch.cuda.memory_reserved()
    vmheap.rmm.install()
    assert vmheap.rmm.is_installed(1)
    resource = rmm.mr.get_per_device_resource(0)
    address = resource.allocate(size)
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == (size, reserved)
    with pytest.raises(MemoryError, match="would help"):
        resource.allocate(size)
    resource.deallocate(address, size)

    # What PyTorch lets go of when it empties its cache is tried before a request fails.
    held = [torch.empty(size, dtype=torch.uint8, device="cuda")]
    monkeypatch.setattr(torch.cuda, "empty_cache", held.clear)
    resource.deallocate(resource.allocate(size), size)
    resource.deallocate(resource.allocate(0), 0)

    # Freed on another stream, it comes back to the first only after the other's work.
    first, second = RawStream(), RawStream()
    address = resource.allocate(size, Stream(first))
    second.write(address, size)
    resource.deallocate(address, size, Stream(second))
    second.destroy()
    address = resource.allocate(size, Stream(first))
    first.write(address, size)

    # The allocating stream may be gone by the free, and another may have its handle.
    for gets_the_handle in (False, True):
        last = None if gets_the_handle else RawStream()
        assert first.driver.cuStreamSynchronize(first.handle) == 0
        first.destroy()
        last = last or RawStream()
        assert (last.handle.value == first.handle.value) == gets_the_handle
        last.write(address, size)
        resource.deallocate(address, size, Stream(last))
        first = RawStream()
        address = resource.allocate(size, Stream(first))
        first.write(address, size)
    resource.deallocate(address, size, Stream(first))

    # One handle is a different stream on each thread.
    mine = RawStream()
    mine.handle = ctypes.c_void_p(PER_THREAD)
    address = resource.allocate(size, Stream(mine))

    def use_and_free():
        torch.cuda.set_device(0)
        torch.cuda.synchronize()
        mine.write(address, size)
        resource.deallocate(address, size, Stream(mine))

    thread = threading.Thread(target=use_and_free)
    thread.start()
    thread.join()
    address = resource.allocate(size, Stream(mine))
    mine.write(address, size)
    resource.deallocate(address, size, Stream(mine))

    with first.capture(), pytest.raises(RuntimeError, match="being captured into a CUDA graph"):
        resource.allocate(1, Stream(first))
    assert torch.cuda.memory_allocated() == 0
    resource.deallocate(address, size)
    assert "could not be freed" in capsys.readouterr().err


def test_neither_needs_pytorch_and_frees_at_exit_are_silent(gpu):
    program = f"""
import builtins, os, sys
sys.path.insert(0, {os.path.dirname(__file__)!r})
import cupy, rmm, vmheap
from test_libraries import stand_in_for_the_runtime
stand_in_for_the_runtime(cupy)
vmheap.rmm.install(0)
vmheap.cupy.install()

class Buffer:
    def __init__(self):
        self.resource = vmheap.rmm.memory_resource()
        self.address = self.resource.allocate(64 << 20)
    def __del__(self):
        self.resource.deallocate(self.address, 64 << 20)

address = Buffer().address
builtins.kept = [cupy.empty(64 << 20, "uint8"), Buffer()]
assert kept[0].data.ptr == address and "torch" not in sys.modules
if os.fork() == 0:
    kept.clear()
    os._exit(0)
assert os.wait()[1] == 0
"""
    assert python("-c", program, **gpu) == ""


def test_what_is_missing_or_wrong_is_named(monkeypatch):
    for library in (vmheap.cupy, vmheap.rmm):
        name = library.__name__.removeprefix("vmheap.")
        monkeypatch.setitem(sys.modules, name, None)
        with pytest.raises(vmheap.Error, match=f"cannot import {name} .* install {name}-"):
            library.install()
        assert not library.is_installed()
        assert all(getattr(library, name).__doc__ for name in library.__all__)
    with pytest.raises(ValueError, match="a device must be"):
        vmheap.rmm.memory_resource(-1)


@pytest.mark.on_stub
def test_the_checks_stage_with_numpy_standing_in():
    from vmheap._check import cupy_stage, processes

    cupy_stage.view_blocks_that_move(np, vmheap.Heap.host(capacity=48 * MIB), None)
    digests = [cupy_stage.compute(np, lambda count=count: [contextlib.nullcontext()] * count) for count in (1, 1, 2)]
    control, same, other = (processes.Ended(messages=[[digest]], failure=None, output="") for digest in digests)
    crashed = processes.Ended(messages=[[]], failure="crashed", output="")
    assert [cupy_stage.judge(control, it).outcome for it in (same, other, crashed)] == ["passed", "failed", "failed"]
