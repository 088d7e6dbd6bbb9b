"""The allocators that are compared, and how a process chooses one and reads its figures."""

import ctypes
import gc
import os
from dataclasses import dataclass
from pathlib import Path

import torch

from .. import _library
from .. import torch as vmheap_torch
from .._errors import Error
from .results import MIB, Machine, Run
from .timer import Timer


@dataclass(frozen=True)
class Allocator:
    name: str
    is_vmheap: bool = False
    expandable_segments: bool = False
    late_unmap: bool = False


DEFAULT = Allocator("PyTorch default")
EXPANDABLE = Allocator("PyTorch expandable", expandable_segments=True)
VMHEAP = Allocator("vmheap", is_vmheap=True, late_unmap=True)
VMHEAP_EARLY_UNMAP = Allocator("vmheap, late unmap off", is_vmheap=True)


def of_pytorch(machine: Machine) -> list[Allocator]:
    return [DEFAULT, EXPANDABLE] if machine.target == "cuda" else [DEFAULT]


def of_vmheap() -> list[Allocator]:
    return [VMHEAP, VMHEAP_EARLY_UNMAP]


class Installed:
    """The allocator of this process, on one device. Make it before anything uses CUDA.

    PyTorch's CPU allocator has neither figures nor a limit, so for that one only the time is measured.
    """

    def __init__(self, allocator: Allocator, machine: Machine, rank: int, timer: Path | None) -> None:
        self._on_gpu = machine.target == "cuda"
        self.device = torch.device("cuda", rank) if self._on_gpu else torch.device("cpu")
        if allocator.is_vmheap:
            os.environ.update(FLAGS_vmm_late_unmap=str(allocator.late_unmap))
            vmheap_torch.install(machine.target)
        elif allocator.expandable_segments:
            torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
        self._timer = Timer(timer) if timer else None
        if self._on_gpu:
            torch.cuda.set_device(self.device)
            _confirm_choice(allocator)
        self.heap = vmheap_torch.heap(self.device) if allocator.is_vmheap else None
        self._total = torch.cuda.mem_get_info()[1] if self._on_gpu else self.heap.capacity() if self.heap else None
        self._remapped_before = 0

    def begin(self, limit: int | None) -> Run:
        """Gives back all cached memory, sets the limit, and starts the figures afresh."""
        if self._total is None:
            limit = None
        # The extra byte keeps the product from rounding down to one chunk fewer.
        fraction = min((limit + 1) / self._total, 1.0) if limit and self._total else 1.0
        if self._on_gpu:
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction(fraction)
            torch.cuda.reset_peak_memory_stats()
        elif self.heap:
            self.heap.trim()
            _library.call("set_memory_fraction", self.heap._handle, ctypes.c_double(fraction))
            self.heap.reset_peaks()
        self._remapped_before = self.remapped_chunks()
        if self._timer:
            self._timer.take()
        return Run(limit_bytes=limit)

    def end(self, run: Run) -> None:
        """Fills in the run's figures, and has vmheap recount its books."""
        if self._timer:
            run.allocator_time = self._timer.take()
        if self._on_gpu:
            figures = torch.cuda.memory_stats()
            run.peak_requested_bytes = figures["requested_bytes.all.peak"]
            run.peak_reserved_bytes = figures["reserved_bytes.all.peak"]
        elif self.heap:
            stats = self.heap.stats()
            run.peak_requested_bytes, run.peak_reserved_bytes = stats.requested.peak, stats.reserved.peak
        if self.heap:
            run.remapped_chunks = self.remapped_chunks() - self._remapped_before
            self.heap.validate()
            if run.limit_bytes and (run.peak_reserved_bytes or 0) > run.limit_bytes:
                raise Error(f"{run.peak_reserved_bytes} bytes were reserved under a limit of {run.limit_bytes}")

    def refusals(self) -> int:
        """How many requests have run out of memory."""
        if self._on_gpu:
            return int(torch.cuda.memory_stats()["num_ooms"])
        return self.heap.stats().failures if self.heap else 0

    def clean_up(self) -> bool:
        """Frees what a run left behind. Returns whether all of it went, so that another run would start level."""
        gc.collect()
        if self._on_gpu:
            torch.cuda.synchronize()
            torch._C._cuda_clearCublasWorkspaces()
            return bool(torch.cuda.memory_allocated() < MIB)
        return self.heap is None or self.heap.stats().allocated.current < MIB

    def remapped_chunks(self) -> int:
        # Unlike `remapped_bytes`, this leaves out growing again after a trim.
        if self.heap is None:
            return 0
        work = self.heap.work()
        return work.mapped - work.created


def _confirm_choice(allocator: Allocator) -> None:
    """Raises unless a tensor really comes from the allocator, since a row under the wrong name would mislead."""
    tensor = torch.empty(1, device="cuda")
    backend = torch.cuda.get_allocator_backend()
    if backend != ("vmheap" if allocator.is_vmheap else "native"):
        raise Error(f"PyTorch's allocator is {backend!r}, not {allocator.name}")
    is_expandable = any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
    if not allocator.is_vmheap and is_expandable != allocator.expandable_segments:
        raise Error(f"PyTorch's expandable segments are {'on' if is_expandable else 'off'}, against its setting")
    del tensor
