"""Pools that PyTorch's own allocator serves beside the heap. Where it copes alone, a test runs under it too."""

import ctypes
import gc
import json
import os
import pickle
import tempfile
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric_memory

import vmheap
from differential.kit import MIB, begin_capture, check, empty, end_capture, fail_capture, pool_of, read, start, write
from forked import forked
from stub import driver

DEFAULT_POOL = (0, 0)
runtime = ctypes.CDLL(None)


class Source:
    """A pool's own allocator. Like Megatron's, it ends the process if the device is full."""

    def __init__(self, **options):
        self.segments = {}
        arguments = ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p
        self._functions = (
            ctypes.CFUNCTYPE(ctypes.c_void_p, *arguments)(self._allocate),
            ctypes.CFUNCTYPE(None, ctypes.c_void_p, *arguments)(self._free),
        )
        addresses = (ctypes.cast(function, ctypes.c_void_p).value for function in self._functions)
        self.pool = torch.cuda.MemPool(torch._C._cuda_customAllocator(*addresses), **options)
        self.before_allocating = lambda: None

    def _allocate(self, size, *_):
        self.before_allocating()
        pointer = ctypes.c_void_p()
        if runtime.cudaMalloc(ctypes.byref(pointer), ctypes.c_size_t(size)) != 0:
            os.abort()
        self.segments[pointer.value] = size
        return pointer.value

    def _free(self, pointer, *_):
        del self.segments[pointer]
        runtime.cudaFree(ctypes.c_void_p(pointer))

    def empty(self, size, stream):
        with torch.cuda.use_mem_pool(self.pool):
            return empty(size, stream)

    def has(self, tensor):
        return any(0 <= tensor.data_ptr() - start < size for start, size in self.segments.items())


def in_mib(*names):
    stats = torch.cuda.memory_stats()
    return [stats[name] / MIB for name in names]


@forked("pytorch", "vmheap")
def test_the_innermost_pool_serves_and_only_its_own_thread():
    default, side, _, _ = start()
    source, plain, found = Source(), torch.cuda.MemPool(), []

    def note(stream=default):
        tensor = empty(4 * MIB, stream)
        assert source.has(tensor) == (pool_of(tensor) == source.pool.id)
        found.append(pool_of(tensor))

    for outer, inner in [(source.pool, plain), (plain, source.pool)]:
        with torch.cuda.use_mem_pool(outer):
            with torch.cuda.use_mem_pool(inner):
                note()
                thread = threading.Thread(target=note)
                thread.start()
                thread.join()
            note()
        note()
        assert found == [inner.id, DEFAULT_POOL, outer.id, DEFAULT_POOL]
        found.clear()

    # A pool inside a capture, a capture inside a pool, and a capture into the pool.
    graph = begin_capture(side)
    with torch.cuda.use_mem_pool(source.pool):
        inside = empty(30 * MIB, side)
    captured = empty(4 * MIB, side)
    end_capture(graph)
    assert source.has(inside) and pool_of(captured) == graph.pool()
    with torch.cuda.use_mem_pool(source.pool):
        second = begin_capture(side)
        captured = empty(4 * MIB, side)
        end_capture(second)
    assert pool_of(captured) == second.pool()
    third = begin_capture(side, source.pool)
    write(captured := empty(50 * MIB, side), side)
    end_capture(third)
    third.replay()
    assert source.has(captured) and source.pool.use_count() == 2
    del third


@forked("pytorch", "vmheap")
def test_segments_are_pytorchs_and_go_back_only_with_the_pool():
    default, *_ = start()
    split, whole = Source(), Source(no_split=True)
    tensors = [source.empty(size, default) for source in (split, whole) for size in (512, 512, 3 * MIB, 11 * MIB)]
    assert sorted(split.segments.values()) == [2 * MIB, 20 * MIB]
    assert sorted(whole.segments.values()) == [2 * MIB, 2 * MIB, 12 * MIB, 20 * MIB]
    assert {it["address"]: it["total_size"] for it in whole.pool.snapshot()} == whole.segments

    with torch.cuda.use_mem_pool(split.pool):
        raw = torch.cuda.caching_allocator_alloc(40 * MIB)
    assert split.segments[raw] == 40 * MIB
    torch.cuda.caching_allocator_delete(raw)
    with pytest.raises(RuntimeError, match="invalid device pointer"):
        torch.cuda.caching_allocator_delete(raw)

    kept = tensors[0]
    tensors.clear()
    torch.cuda.empty_cache()
    assert (len(split.segments), len(whole.segments)) == (3, 4)
    del split.pool, whole.pool
    assert (list(split.segments), whole.segments) == ([kept.data_ptr()], {})
    del kept
    torch.cuda.empty_cache()
    assert (split.segments, torch.cuda.memory_reserved()) == ({}, 0)


@forked("pytorch", "vmheap")
def test_a_block_waits_for_the_streams_recorded_on_it():
    default, side, capturing, _ = start()
    source = Source()

    def free_while_read(tensor):
        read(tensor, side)
        tensor.record_stream(side)
        return tensor.data_ptr()

    first = free_while_read(source.empty(20 * MIB, default))
    assert in_mib("allocated_bytes.all.current", "active_bytes.all.current") == [0, 20]
    assert [block["state"] for block in source.pool.snapshot()[0]["blocks"]] == ["active_pending_free"]
    write(second := source.empty(20 * MIB, default), default)
    assert second.data_ptr() != first

    # No event may be recorded or queried during a capture.
    second.record_stream(capturing)
    graph = begin_capture(capturing)
    del second
    source.empty(512, capturing)
    end_capture(graph)
    for _ in range(2):
        torch.cuda.synchronize()
        empty(512, default)
    again = [source.empty(20 * MIB, default) for _ in range(2)]
    assert first in [tensor.data_ptr() for tensor in again] and sum(source.segments.values()) == 42 * MIB


@forked("pytorch", "vmheap")
def test_figures_snapshots_and_the_profiler_cover_both_sides():
    default, *_ = start()
    torch.cuda.memory._record_memory_history()
    source = Source()
    peak = "allocated_bytes.all.peak"

    # Neither side's own peak, nor their sum, is the peak of both.
    empty(100 * MIB, default)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        theirs = source.empty(60 * MIB, default)
        ours = empty(64 * MIB, default)
        del theirs
    assert in_mib(peak, "allocated_bytes.all.current", "allocated_bytes.all.freed") == [124, 64, 160]
    with tempfile.NamedTemporaryFile() as file:
        profile.export_chrome_trace(file.name)
        events = json.loads(Path(file.name).read_text())["traceEvents"]
    reports = [event["args"] for event in events if event["name"] == "[memory]"]
    reports = [(it["Bytes"] / MIB, it["Total Allocated"] / MIB) for it in reports]
    assert reports == [(60, 60), (64, 124), (-60, 64)], reports

    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()
    del ours
    theirs = source.empty(30 * MIB, default)
    empty(16 * MIB, default)
    assert in_mib(peak, "allocated_bytes.all.allocated") == [64, 46]
    empty(48 * MIB, default)
    assert in_mib(peak, "reserved_bytes.all.current") == [78, driver.figure("bytes") / MIB]

    snapshot = torch.cuda.memory._snapshot()
    assert sum(segment["total_size"] for segment in snapshot["segments"]) == torch.cuda.memory_reserved()
    [block] = [it for segment in snapshot["segments"] for it in segment["blocks"] if it["state"] != "inactive"]
    assert block["address"] == theirs.data_ptr() and "empty" in [frame["name"] for frame in block["frames"]]
    trace = snapshot["device_traces"][0]
    assert [it["size"] / MIB for it in trace if it["action"] == "alloc"] == [100, 60, 64, 30, 16, 48]
    assert [it["action"] for it in trace if it["addr"] == theirs.data_ptr() and it["frames"]] == [
        *("segment_alloc", "alloc", "free_requested", "free_completed", "alloc")
    ]

    # The collector may free any tensor inside a pool's allocator.
    garbage = [theirs, empty(MIB, default)]
    del theirs
    source.before_allocating = garbage.clear
    source.empty(200 * MIB, default)
    assert torch.cuda.memory_allocated() == 0


def each_side_makes_room_for_the_other(limited_by):
    default, *_ = start(limited_by, 256 * MIB)
    source = Source()
    write(ours := empty(40 * MIB, default), default)
    empty(200 * MIB, default)
    theirs = source.empty(200 * MIB, default)
    with pytest.raises(torch.OutOfMemoryError, match=r"serves hold another 200\.00 MiB"):
        empty(20 * MIB, default)
    pool = vmheap.torch.native_pool()
    with pytest.raises(torch.OutOfMemoryError, match=r"the heap holds 40\.00 MiB"), torch.cuda.use_mem_pool(pool):
        empty(20 * MIB, default)
    assert torch.cuda.memory_stats()["num_ooms"] == 2

    del source.pool, theirs, pool
    empty(216 * MIB, default)
    assert source.segments == {} and torch.cuda.max_memory_reserved() == 256 * MIB
    check(ours, default)


# PyTorch's own allocator does not empty its cache for a pool.
@forked("vmheap")
def test_each_side_makes_room_on_a_full_device():
    each_side_makes_room_for_the_other("device")


@forked("vmheap")
def test_each_side_makes_room_within_the_memory_fraction():
    each_side_makes_room_for_the_other("fraction")


@forked("pytorch", "vmheap")
def test_a_slow_allocator_on_one_device_holds_up_no_other():
    driver.configure(devices=2)
    default, *_ = start()
    first = Source()
    with torch.cuda.device(1):
        second = Source()

    def use_the_other_device():
        with torch.cuda.device(1):
            second.empty(MIB, torch.cuda.default_stream())

    def wait_for_another_thread():
        thread.start()
        thread.join(timeout=20)
        finished.append(not thread.is_alive())

    thread, finished = threading.Thread(target=use_the_other_device), []
    first.before_allocating = wait_for_another_thread
    first.empty(MIB, default)
    assert finished == [True] and len(second.segments) == 1


@forked("pytorch", "vmheap")
def test_a_pool_lends_its_idle_memory_only_if_asked_to():
    default, *_ = start("device", 256 * MIB)
    lender, other = Source(use_on_oom=True), Source()
    lender.empty(100 * MIB, default)
    other.empty(120 * MIB, default)
    borrowed = empty(90 * MIB, default)
    assert lender.has(borrowed)
    with pytest.raises(torch.OutOfMemoryError):
        empty(90 * MIB, default)


@pytest.mark.on_stub(FLAGS_vmm_native_pools="on", STRICT_CUDA_MEMORY="512MiB")
def test_the_flag_gives_every_private_pool_to_cuda_malloc():
    default, side, _, _ = start()
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    graph = begin_capture(side)
    before = driver.calls("cuMemAlloc_v2")
    write(first := empty(30 * MIB, side), side)
    end_capture(graph)
    assert driver.calls("cuMemAlloc_v2") == before + 1
    with pytest.raises(vmheap.Error, match="PyTorch's own allocator serves pool"):
        vmheap.torch.pool(graph.pool())

    # A checkpoint, as `torch.compile`'s graph trees use it.
    state, address = torch._C._cuda_getCheckpointState(0, graph.pool()), first.data_ptr()
    del first
    assert torch._C._cuda_checkPoolLiveAllocations(0, graph.pool(), set())
    storage = torch._C._construct_storage_from_data_pointer(address, torch.device("cuda:0"), 30 * MIB)
    torch._C._cuda_setCheckpointPoolState(0, state, [], [storage._cdata])
    assert torch._C._cuda_checkPoolLiveAllocations(0, graph.pool(), {address})
    assert torch._C._has_Standard_Deleter(storage._cdata)
    del storage, graph
    gc.collect()

    graph = begin_capture(side)
    write(empty(400 * MIB, side), side)
    fail_capture(graph)
    del graph
    assert pool_of(empty(480 * MIB, default)) == DEFAULT_POOL


@forked("pytorch", "vmheap")
def test_symmetric_memory_has_a_segment_for_each_tensor():
    default, *_ = start()
    assert symmetric_memory.empty(1024, device="cuda").is_cuda  # it makes the pool unasked
    with torch.cuda.use_mem_pool(pool := symmetric_memory.get_mem_pool(default.device)):
        tensors = [empty(1024, default) for _ in range(2)]
    assert sorted(it["address"] for it in pool.snapshot()) == sorted(tensor.data_ptr() for tensor in tensors)


def snapshot_pickled_in_cpp():
    """PyTorch's function for that is in the same library as its NCCL backend. It returns a `std::string`."""
    library = ctypes.CDLL(str(Path(torch.__path__[0], "lib/libtorch_cuda.so")))
    text = (ctypes.c_size_t * 4)()  # the address, the length, and room for a short string
    library._ZN5torch4cuda24_memory_snapshot_pickledB5cxx11Ev(text)
    return pickle.loads(ctypes.string_at(text[0], text[1]))


@forked("pytorch", "vmheap")
def test_nccl_registers_a_pools_segments_and_no_others():
    default, side, _, _ = start()
    registered = ctypes.c_size_t.in_dll(runtime, "stub_nccl_registered_bytes")
    graph = begin_capture(side)
    kept = [empty(8 * MIB, side)]
    end_capture(graph)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=torch.device("cuda:0"))
    backend = dist.group.WORLD._get_backend(torch.device("cuda"))
    unasked = registered.value  # PyTorch 2.16 registers the graph's pool by itself
    assert unasked == 0 or not vmheap.torch.is_installed()

    pool = vmheap.torch.native_pool() if vmheap.torch.is_installed() else torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        kept.append(empty(30 * MIB, default))
    backend.register_mem_pool(pool)
    assert registered.value == unasked + 30 * MIB
    with torch.cuda.use_mem_pool(pool):
        kept.append(empty(40 * MIB, default))
    kept.append(empty(50 * MIB, default))
    assert registered.value == unasked + 70 * MIB
    backend.deregister_mem_pool(pool)
    assert registered.value == unasked

    # Snapshots for people still show everything.
    with torch.cuda.use_mem_pool(plain := torch.cuda.MemPool()):
        kept.append(empty(12 * MIB, default))
    assert len(plain.snapshot()) == 1
    assert len(snapshot_pickled_in_cpp()["segments"]) == len(torch.cuda.memory_snapshot())
    if vmheap.torch.is_installed():
        with pytest.raises(NotImplementedError, match="registering a MemPool that has no allocator"):
            backend.register_mem_pool(plain)
    dist.destroy_process_group()


@forked("pytorch", "vmheap")
def test_pytorchs_registration_hook_gets_no_memory_of_the_heap():
    os.environ["TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"] = "1"
    default, *_ = start()
    source = Source()
    kept = [empty(30 * MIB, default), source.empty(40 * MIB, default)]
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")  # or PyTorch turns the hook off
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=torch.device("cuda:0"))
    kept += [empty(50 * MIB, default), source.empty(60 * MIB, default)]
    registered = ctypes.c_size_t.in_dll(runtime, "stub_nccl_registered_bytes").value
    assert registered == (100 if vmheap.torch.is_installed() else 180) * MIB
    dist.destroy_process_group()
