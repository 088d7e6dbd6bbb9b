"""Pauses and resumes memory with the real torch_memory_saver, under PyTorch's allocator and under vmheap.

The library's preload mode must be preloaded. Its other mode does not mind that.
"""

import functools
import os

import torch
from torch_memory_saver import torch_memory_saver as saver

import vmheap
from differential.kit import MIB, check, empty, start, write
from stub import driver
from stub.forking import in_child


def held():
    torch.cuda.synchronize()
    return driver.figure("bytes") // MIB


def pause_and_resume(mode):
    saver.hook_mode = mode
    default, side, _, _ = start("device", 512 * MIB)
    write(ordinary := empty(20 * MIB, default), default)
    with saver.region("weights", enable_cpu_backup=True):
        write(weights := empty(30 * MIB, default), default)
    with saver.region("cache"):
        cache = empty(300 * MIB, default)
    paused = 330
    if mode == "preload":
        graph = torch.cuda.CUDAGraph()
        with saver.cuda_graph(graph, stream=side, capture_error_mode="relaxed"):
            write(empty(40 * MIB, side), side)
        paused += 40

    awake = held()
    saver.pause()
    assert held() == awake - paused, f"pause() gave back {awake - held()} MiB of {paused}"
    write(empty(400 * MIB, default), default)
    torch.cuda.empty_cache()
    saver.resume()
    assert held() == awake
    write(cache, default)
    check(weights, default)
    check(ordinary, default)
    if mode == "preload":
        graph.replay()


def pause_everything():
    default, *_ = start()
    tensor = empty(20 * MIB, default)
    saver.pause()
    assert held() == 0 and tensor.is_cuda


def run(allocator, body, **variables):
    os.environ.update(variables)
    if allocator == "vmheap":
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "" if variables else "expandable_segments:True"  # it would refuse
        vmheap.torch.install()
    body()
    held()
    violations = driver.take_violations()
    assert not violations, violations


for allocator in ("pytorch", "vmheap"):
    for mode in ("preload", "torch"):
        in_child(lambda: run(allocator, functools.partial(pause_and_resume, mode)))  # noqa: B023
    in_child(functools.partial(run, allocator, pause_everything, TMS_INIT_ENABLE="1"))
    print(f"{allocator}: passed")
