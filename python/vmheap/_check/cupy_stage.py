"""The stage for CuPy: its results on vmheap and on its own pool, one heap with PyTorch, and views of moving blocks."""

import functools
import hashlib
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from .. import cupy as vmheap_cupy
from .. import torch as vmheap_torch
from .._heap import Heap
from . import processes
from .results import MIB, StageResult
from .session import Session

# CuPy compiles each kernel at its first use.
_TIMEOUTS_TO_COMPILE = 2


def stage(session: Session) -> StageResult:
    if session.machine.target != "cuda":
        return StageResult(outcome="skipped", detail="CuPy needs a GPU")
    if importlib.util.find_spec("cupy") is None:
        return StageResult(outcome="skipped", detail="CuPy is not installed")

    def run(on_vmheap: bool) -> processes.Ended:
        task = functools.partial(_work, on_vmheap)
        return processes.run([task], timeout=session.timeout * _TIMEOUTS_TO_COMPILE, method=session.start_method)

    control = run(on_vmheap=False)
    if control.failure:
        detail = f"CuPy does not work here even without vmheap: its process {control.failure}"
        return StageResult(outcome="skipped", detail=detail, output=control.output)
    session.build()
    return judge(control, run(on_vmheap=True))


def judge(control: processes.Ended, ours: processes.Ended) -> StageResult:
    if ours.failure:
        return StageResult(outcome="failed", detail=f"under vmheap: {ours.failure}", output=ours.output)
    if ours.messages != control.messages:
        return StageResult(outcome="failed", detail="under vmheap: results differ from those on CuPy's own pool")
    detail = "the same bits as on CuPy's own pool; it shared PyTorch's memory, and viewed blocks that moved"
    return StageResult(outcome="passed", detail=detail)


def _work(on_vmheap: bool, send: processes.Send) -> None:
    cupy = importlib.import_module("cupy")
    if on_vmheap:
        vmheap_cupy.install()
        vmheap_torch.install()
        share_with_pytorch(cupy)
        with cupy.cuda.Stream(non_blocking=True) as stream:
            view_blocks_that_move(cupy, Heap.cuda(capacity=48 * MIB), stream)
    send(compute(cupy, lambda: [cupy.cuda.Stream(non_blocking=True) for _ in range(3)]))
    if on_vmheap:
        vmheap_cupy.heap().validate()


def compute(cupy: Any, new_streams: Callable[[], Sequence[AbstractContextManager[Any]]]) -> str:
    """A hash of integer work with temporaries of many sizes, on streams that come and go."""
    digest = hashlib.sha256()
    for step in range(1, 9):
        streams, results = new_streams(), []
        for nth, stream in enumerate(streams, 1):
            with stream:
                values = cupy.arange((step * 5 + nth * 3) % 11 * 70_001 + 1, dtype="int64") * 2_654_435_761 % 1_000_003
                results.append(cupy.cumsum(cupy.sort(values))[::997].copy())
        for stream, result in zip(streams, results, strict=True):
            with stream:
                digest.update(result.tobytes())
    return digest.hexdigest()


def share_with_pytorch(cupy: Any) -> None:
    size = 256 * MIB
    torch.empty(size, dtype=torch.uint8, device="cuda")
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    array = cupy.empty(size, dtype="uint8")
    assert torch.cuda.memory_allocated() == allocated + size, "PyTorch does not count CuPy's array"
    del array
    torch.empty(size, dtype=torch.uint8, device="cuda")
    assert torch.cuda.memory_reserved() == reserved, "memory that one library freed did not serve the other"
    try:
        cupy.empty(2 * vmheap_torch.heap().capacity(), dtype="uint8")
    except cupy.cuda.memory.OutOfMemoryError:
        return
    raise AssertionError("an array larger than the GPU was allocated")


def view_blocks_that_move(cupy: Any, heap: Heap, stream: Any) -> None:
    """CuPy fills the blocks on one stream, they move, and PyTorch reads them on another."""
    blocks = heap.alloc_movable_batch([3 * MIB] * 16, stream=stream)[::2]
    for number, block in enumerate(blocks):
        cupy.from_dlpack(block.view("int32", stream=stream)).fill(number)
    assert heap.compact(stream=stream).moved_blocks > 0, "no block moved"
    for number, block in enumerate(blocks):
        tensor = torch.from_dlpack(block.view("int32", stream=stream))
        assert (tensor.cpu() == number).all(), "a block lost its contents when it moved"
