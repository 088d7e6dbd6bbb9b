"""PyTorch on vmheap. PyTorch is imported only by the functions here."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Literal

from .._errors import Error
from .._heap import Heap, Pool
from .._library import Handle, PoolName, TemporaryHandle, ask, unsigned
from . import _inherit, _layer

if TYPE_CHECKING:
    import torch

__all__ = ["heap", "install", "is_installed", "native_pool", "pool"]


def install(target: Literal["cuda", "cpu"] = "cuda") -> None:
    """Makes vmheap PyTorch's allocator, here and in the Python processes that this one starts.

    Call it before anything uses CUDA; a second call does nothing. The first call for each version of PyTorch
    compiles a small C++ layer. `target="cpu"` puts CPU tensors on a host heap instead, which is for tests.
    """
    if target not in _layer.TARGETS:
        raise ValueError(f"the target is 'cuda' or 'cpu', not {target!r}")
    _layer.install(target, needs_gpu=True)
    if obstacle := _inherit.obstacle():
        warnings.warn(f"child processes will not inherit vmheap: {obstacle}", stacklevel=2)
    _inherit.bequeath(target)


def is_installed(target: Literal["cuda", "cpu"] = "cuda") -> bool:
    """Whether vmheap is PyTorch's allocator in this process."""
    return target in _layer.installed


def heap(device: torch.device | str | int | None = None) -> Heap:
    """The heap behind a device's tensors. Its calls act on the stream that is current when they are made.

    The default is the current GPU, or the CPU if only that was installed.
    """
    target, index = _locate(device)
    handle = _layer.ask(target, "heap", index)
    if target == "cpu":
        return Heap(handle)
    return Heap(handle, lambda: TemporaryHandle(_layer.ask(target, "current_stream", index), "stream_destroy"))


def pool(of: torch.cuda.MemPool | tuple[int, int], /, *, device: torch.device | str | int | None = None) -> Pool:
    """The pool behind a `MemPool`, or behind a `CUDAGraph.pool()`, so that it can sleep and wake.

    It is usable for as long as PyTorch keeps that pool. The default device is the current GPU.
    """
    name = of if isinstance(of, tuple) else of.id
    if len(name) != 2:
        raise ValueError(f"a pool's id is a pair of numbers, not {name}")
    numbers = [unsigned(number, "each half of a pool's id") for number in name]
    target, index = _locate(device)
    if target != "cuda":
        raise Error("only GPUs have PyTorch's pools")
    if _layer.is_native_pool(index, PoolName(*numbers)):
        raise Error(
            f"PyTorch's own allocator serves pool {name}, so vmheap cannot put it to sleep. It has an allocator of "
            "its own, or FLAGS_vmm_native_pools is in effect."
        )

    # A lasting handle would keep the pool's memory after PyTorch has let it go.
    def get_handle() -> Handle:
        return TemporaryHandle(ask(Handle, "device_pool", index, PoolName(*numbers)), "pool_destroy")

    found = Pool(heap(device), get_handle)
    get_handle()  # raises now if there is no such pool
    return found


def native_pool() -> torch.cuda.MemPool:
    """A new `MemPool` on the current GPU, whose tensors lie in `cudaMalloc` segments as they do without vmheap.

    It is for buffers that another library registers with a NIC, or exports with `cudaIpcGetMemHandle`.
    """
    import torch

    _locate("cuda")
    return torch.cuda.MemPool(torch._C._cuda_customAllocator(*_layer.segment_functions()))


def _locate(device: torch.device | str | int | None) -> tuple[str, int]:
    import torch

    if device is None:
        device = "cpu" if list(_layer.installed) == ["cpu"] else "cuda"
    place = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if place.type not in _layer.installed:
        call = "install('cpu')" if place.type == "cpu" else "install()"
        raise Error(
            f"vmheap is not installed for {place.type}; call vmheap.torch.{call} first, or ask "
            "vmheap.torch.is_installed() if the program also runs without vmheap"
        )
    if place.type == "cpu":
        return "cpu", 0
    current = torch.cuda.current_device()  # which also starts CUDA
    return "cuda", current if place.index is None else place.index
