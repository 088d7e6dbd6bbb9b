"""Tensors, streams, devices and limits, on the stub."""

import ctypes
import gc
import os
import threading

import pytest
import torch

import vmheap
from forked import forked
from stub import driver

MIB = 1 << 20


def empty(mib, device="cuda"):
    return torch.empty(int(mib * MIB), dtype=torch.uint8, device=device)


@forked("vmheap")
def test_holes_are_joined_while_tensors_stay_put():
    os.environ.update(FLAGS_cur_allocated_threshold_in_gb="0")
    driver.configure(memory="256MiB")
    assert torch.cuda.get_allocator_backend() == "vmheap"
    assert empty(0).data_ptr() == 0
    a, b, c, d = (empty(64) for _ in range(4))
    b[:5].copy_(torch.arange(5))
    del a, c

    heap = vmheap.torch.heap()
    assert heap.needs_compact([128 * MIB])
    with torch.cuda.stream(torch.cuda.Stream()):
        assert heap.predict([MIB]).largest_free_bytes == 0  # the holes are the default stream's
    big = empty(128)
    driver.access(big, writes=True)
    assert heap.work().remapped_bytes > 0
    assert b[:5].tolist() == [0, 1, 2, 3, 4]

    del big, d
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == driver.figure("bytes") == 64 * MIB


@forked("pytorch", "vmheap")
def test_record_stream_prevents_a_race():
    side = torch.cuda.Stream()

    def reuse_after_a_side_stream(*, record):
        tensor = empty(8)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            driver.access(tensor, writes=True)
        if record:
            tensor[100:].record_stream(side)
        del tensor
        driver.access(empty(8), writes=True)
        torch.cuda.synchronize()
        return driver.take_violations()

    assert reuse_after_a_side_stream(record=True) == []
    assert len(reuse_after_a_side_stream(record=False)) == 1


@pytest.mark.on_stub(STRICT_CUDA_MEMORY="64MiB")
@pytest.mark.parametrize("user", ["default", "current"])
def test_memory_changes_stream_only_after_undeclared_uses(user):
    owner, other, taker = (torch.cuda.Stream() for _ in range(3))
    with torch.cuda.stream(owner):
        tensor = empty(64)
    with torch.cuda.stream(other if user == "current" else torch.cuda.default_stream()):
        driver.access(tensor, writes=False)
        del tensor
    with torch.cuda.stream(taker):
        driver.access(empty(64), writes=True)
    assert driver.take_violations() == []


@forked("vmheap")
def test_external_streams_may_be_destroyed_at_any_time_and_their_handles_reused():
    driver.configure(memory="64MiB")
    runtime, raw, handles = ctypes.CDLL(None), ctypes.c_void_p(), set()
    torch.cuda.init()
    for outlives_its_stream in [False, False, True, True] * 50:
        assert runtime.cudaStreamCreateWithPriority(ctypes.byref(raw), 1, 0) == 0
        handles.add(raw.value)
        with torch.cuda.stream(torch.cuda.ExternalStream(raw.value)):
            tensor = empty(64)
            driver.access(tensor, writes=True)
        if not outlives_its_stream:
            tensor = None
        assert runtime.cudaStreamDestroy(raw) == 0
        del tensor
    assert len(handles) == 1
    driver.access(empty(64), writes=True)
    torch.cuda.empty_cache()
    assert driver.take_violations() == []
    assert driver.figure("events") < 50


@forked("vmheap")
def test_threads_share_the_heap():
    driver.configure(memory="128MiB", pace="random")
    failures = []

    def churn(seed):
        try:
            with torch.cuda.stream(torch.cuda.Stream()):
                for step in range(300):
                    driver.access(empty((seed * 7 + step * 13) % 80 / 4), writes=True)
        except Exception as error:
            failures.append(error)

    torch.cuda.memory._record_memory_history(stacks="python")
    threads = [threading.Thread(target=churn, args=(seed,)) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert failures == []
    assert torch.cuda.memory_allocated() == 0
    allocs = [it for it in torch.cuda.memory._snapshot()["device_traces"][0] if it["action"] == "alloc"]
    assert len(allocs) == torch.cuda.memory_stats()["allocation.all.allocated"] > 1000
    assert all(entry["frames"][0]["name"] == "empty" for entry in allocs)
    vmheap.torch.heap().validate()


def copy_between_devices():
    assert torch.cuda.memory_allocated(1) == 0
    assert driver.figure("bytes.1") == 0
    there = torch.arange(1000).to("cuda:1")
    here = there.to("cuda:0")
    back = here.to("cuda:1")
    assert back.tolist() == list(range(1000))
    back.record_stream(torch.cuda.current_stream(0))
    assert [torch.cuda.memory_allocated(device) for device in (0, 1)] == [8192, 2 * 8192]
    del there, back
    torch.cuda.empty_cache()
    assert [driver.figure(f"bytes.{device}") for device in (0, 1)] == [2 * MIB, 0]


@forked("vmheap")
def test_two_devices_that_are_peers():
    driver.configure(devices=2)
    copy_between_devices()


@forked("vmheap")
def test_two_devices_that_are_not_peers():
    driver.configure(devices=2, peer_access=0)
    copy_between_devices()


@pytest.mark.on_stub(STRICT_CUDA_MEMORY="1GiB")
def test_running_out_of_memory_and_recovering():
    from accelerate import find_executable_batch_size

    kept, observed = empty(100), []
    torch._C._cuda_attach_out_of_memory_observer(lambda *figures: observed.append(figures))
    with pytest.raises(torch.OutOfMemoryError) as raised:
        empty(2048)
    assert str(raised.value).startswith(
        "CUDA out of memory. Tried to allocate 2.00 GiB. vmheap: not fragmentation: 1.10 GiB short. "
        "GPU 0 has a total capacity of 1024.00 MiB of which 924.00 MiB is free. "
    )
    assert "What would help" in str(raised.value)
    assert observed == [(0, 2048 * MIB, 1024 * MIB, 924 * MIB)]
    assert torch.cuda.memory_stats()["num_ooms"] == 1
    del raised

    @find_executable_batch_size(starting_batch_size=64)
    def train(batch_size):
        return len([empty(30) for _ in range(batch_size)])

    assert 16 <= train() <= 30
    gc.collect()
    assert torch.cuda.memory_allocated() == kept.numel()

    torch.cuda.set_per_process_memory_fraction(0.25)
    assert torch.cuda.get_per_process_memory_fraction() == 0.25
    torch.cuda.empty_cache()
    empty(156)
    with pytest.raises(torch.OutOfMemoryError):
        empty(158)


@forked("vmheap")
def test_running_out_is_the_same_error_whichever_driver_call_says_so():
    side = torch.cuda.Stream()
    for call in ("cuDevicePrimaryCtxRetain", "cuMemAddressReserve", "cuMemCreate", "cuMemMap", "cuMemSetAccess"):
        driver.configure(fail=f"{call}:1:2:1000")
        with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
            empty(64)
    driver.configure(fail="cuDevicePrimaryCtxRetain:1:2:1000")
    with pytest.raises(torch.OutOfMemoryError), torch.cuda.stream(side):
        empty(64)
    driver.configure(fail="")
    driver.access(empty(64), writes=True)


@pytest.mark.on_stub(STRICT_CUDA_MEMORY="400MiB")
def test_cudnn_benchmarks_with_the_largest_workspace_that_fits():
    held = [empty(40) for _ in range(9)][::2]  # 200 MiB are free, in five pieces
    torch.backends.cudnn.benchmark = True
    torch.nn.Conv2d(3, 8, 3).cuda()(torch.empty(2, 3, 16, 16, device="cuda"))
    assert ctypes.c_size_t.in_dll(ctypes.CDLL(None), "stub_benchmark_workspace").value == 128 * MIB
    del held


@forked("vmheap")
def test_the_raw_interface_and_turning_the_cache_off():
    driver.configure(memory="64MiB")
    cached, side = empty(4), torch.cuda.Stream()
    pointer = torch.cuda.caching_allocator_alloc(MIB, stream=side)
    assert side.cuda_stream in {segment["stream"] for segment in torch.cuda.memory_snapshot()}
    torch.cuda.caching_allocator_delete(pointer)
    with pytest.raises(RuntimeError, match="invalid device pointer"):
        torch.cuda.caching_allocator_delete(pointer)

    before = driver.figure("bytes")
    torch.cuda.memory.caching_allocator_enable(False)
    uncached = empty(16)
    uncached.record_stream(side)
    assert (torch.cuda.memory_allocated(), driver.figure("bytes")) == (4 * MIB, before + 16 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        empty(64)
    del cached
    torch.cuda.memory.caching_allocator_enable(True)
    del uncached
    assert (torch.cuda.memory_allocated(), driver.figure("bytes")) == (0, before)


@forked("vmheap")
def test_nothing_that_is_dropped_after_a_lost_context_ends_the_process():
    pool, graph = torch.cuda.MemPool(use_on_oom=True), torch.cuda.CUDAGraph()
    with torch.cuda.use_mem_pool(pool):
        tensors = [empty(4), empty(4)]
    with torch.cuda.graph(graph):
        tensors.append(empty(4).fill_(0))
    tensors[0].record_stream(torch.cuda.Stream())
    torch.cuda.memory._record_memory_history(stacks="python")
    driver.configure(lost=710)
    del tensors, graph, pool
    with pytest.raises(RuntimeError):
        empty(4)
