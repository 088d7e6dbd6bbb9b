"""PyTorch on vmheap. PyTorch is imported only by the functions here."""

from __future__ import annotations

import ctypes
import os
import threading
import warnings
from typing import TYPE_CHECKING, Literal

from .. import _library
from .._errors import Error
from .._heap import Heap, Pool
from .._library import Handle
from . import _inherit

if TYPE_CHECKING:
    import torch

__all__ = ["heap", "install", "is_installed", "pool"]

Target = Literal["cuda", "cpu"]

_NCCL_REGISTRATION = "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"

_layers: dict[str, ctypes.CDLL] = {}
_installing = threading.Lock()


def install(target: Target = "cuda") -> None:
    """Makes vmheap PyTorch's allocator, here and in the Python processes that this one starts.

    Call it before anything uses CUDA; a second call does nothing. The first call for each version of PyTorch
    compiles a small C++ layer. `target="cpu"` puts CPU tensors on a host heap instead, which is for tests.
    """
    if target not in _inherit.TARGETS:
        raise ValueError(f"the target is 'cuda' or 'cpu', not {target!r}")
    _install(target, needs_gpu=True)
    if obstacle := _inherit.obstacle():
        warnings.warn(f"child processes will not inherit vmheap: {obstacle}", stacklevel=2)
    _inherit.bequeath(target)


def is_installed(target: Target = "cuda") -> bool:
    """Whether vmheap is PyTorch's allocator in this process."""
    return target in _layers


def heap(device: torch.device | str | int | None = None) -> Heap:
    """The heap behind a device's tensors. Its calls act on the stream that is current when they are made.

    The default is the current GPU, or the CPU if only that was installed.
    """
    layer, index = _locate(device)
    handle = _ask(layer, "heap", index)
    if layer is _layers.get("cpu"):
        return Heap(handle)
    return Heap(handle, lambda: _ask(layer, "current_stream", index))


def pool(of: torch.cuda.MemPool | tuple[int, int], device: torch.device | str | int | None = None) -> Pool:
    """The pool behind a `MemPool`, or behind a `CUDAGraph.pool()`, so that it can sleep and wake."""
    layer, index = _locate(device)
    if layer is not _layers.get("cuda"):
        raise Error("only GPUs have PyTorch's pools")
    name = of if isinstance(of, tuple) else of.id
    return Pool(heap(device), _ask(layer, "pool", index, *map(ctypes.c_uint64, name)))


def _install(target: str, *, needs_gpu: bool) -> None:
    from . import _build

    torch = _build.import_torch()  # which installs what this process has inherited
    with _installing:
        if target in _layers:
            return
        if target == "cuda":
            _build.require_cuda_build()
            if torch.cuda.is_initialized():
                raise Error(
                    "it is too late to install vmheap: PyTorch has already used CUDA. Call "
                    "vmheap.torch.install() at the top of the program, or run it as `python -m vmheap PROGRAM`."
                )
            if os.environ.get(_NCCL_REGISTRATION, "").lower() in ("1", "y", "yes", "t", "true"):
                raise Error(f"vmheap does not support NCCL buffer registration. Unset {_NCCL_REGISTRATION}.")
            # Counting does not start CUDA, so the program can still fork or set CUDA_VISIBLE_DEVICES.
            if needs_gpu and torch.cuda.device_count() == 0:
                raise Error(
                    "PyTorch sees no GPU for vmheap to manage. Check nvidia-smi and CUDA_VISIBLE_DEVICES. To "
                    "try vmheap with none, use vmheap.torch.install('cpu') or `python -m vmheap --cpu PROGRAM`."
                )
        _library.load()  # the layer finds it, and PyTorch's libraries, among those that are loaded
        path = _build.layer(target)
        try:
            layer = ctypes.CDLL(str(path))
        except OSError as error:
            raise Error(f"cannot load vmheap's layer ({error}). Delete {path}, and it is built again.") from None
        _call(layer, "install")
        if target == "cpu":
            os.register_at_fork(before=_warn_of_fork)
        _layers[target] = layer


def _warn_of_fork() -> None:
    warnings.warn(
        "a forked child crashes if it touches its parent's CPU tensors, which are on vmheap. Start workers "
        "with 'spawn', as in DataLoader(..., multiprocessing_context='spawn').",
        stacklevel=2,
    )


def _locate(device: torch.device | str | int | None) -> tuple[ctypes.CDLL, int]:
    import torch

    if device is None:
        device = "cpu" if list(_layers) == ["cpu"] else "cuda"
    place = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if place.type not in _layers:
        raise Error(f"vmheap is not installed for {place.type}; call vmheap.torch.install() first")
    if place.type == "cpu":
        return _layers["cpu"], 0
    current = torch.cuda.current_device()  # which also starts CUDA
    return _layers["cuda"], current if place.index is None else place.index


def _call(layer: ctypes.CDLL, name: str, *arguments: object) -> None:
    function = getattr(layer, f"vmheap_torch_{name}")
    function.restype = ctypes.c_char_p
    if message := function(*arguments):
        raise Error(message.decode(errors="replace"))


def _ask(layer: ctypes.CDLL, name: str, *arguments: object) -> Handle:
    handle = Handle()
    _call(layer, name, *arguments, ctypes.byref(handle))
    return handle
