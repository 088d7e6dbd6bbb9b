"""Installs the C++ layer as PyTorch's allocator, and calls it."""

import ctypes
import functools
import os
import threading
import warnings
from types import ModuleType

from .. import _library, _log
from .._errors import Error
from .._library import Handle, PoolName

TARGETS = ("cuda", "cpu")

installed: dict[str, ctypes.CDLL] = {}
_installing = threading.Lock()


def install(target: str, *, needs_gpu: bool) -> None:
    from . import _build, _frameworks, _sending  # only now, since every `import torch` imports this module

    torch = _build.import_torch()  # which installs what this process has inherited
    with _installing:
        if target in installed:
            return
        if target == "cuda":
            _build.require_cuda_build()
            if torch.cuda.is_initialized():
                raise Error(
                    "it is too late to install vmheap: PyTorch has already used CUDA. Call "
                    "vmheap.torch.install() at the top of the program, or run it as `python -m vmheap PROGRAM`."
                )
            if needs_gpu and _has_no_gpu(torch):
                raise Error(
                    "PyTorch sees no GPU for vmheap to manage. Check nvidia-smi and CUDA_VISIBLE_DEVICES. To "
                    "try vmheap with none, use vmheap.torch.install('cpu') or `python -m vmheap --cpu PROGRAM`."
                )
            native_pools = _frameworks.boolean_flag(_frameworks.NATIVE_POOLS)
            obeys_expandable_segments = _frameworks.boolean_flag("FLAGS_vmm_obey_expandable_segments")
            if _frameworks.must_stand_aside():
                return
        _library.load()  # the layer finds it, and PyTorch's libraries, among those that are loaded
        path = _build.layer(target)
        try:
            layer = ctypes.CDLL(str(path))
        except OSError as error:
            raise Error(f"cannot load vmheap's layer ({error}). Delete {path}, and it is built again.") from None
        _call(layer, "install")
        if target == "cpu":
            os.register_at_fork(before=_warn_of_fork)
        else:
            if obeys_expandable_segments:
                _call(layer, "obey_expandable_segments")
            _sending.follow_sends(torch, functools.partial(_call, layer))
            _frameworks.adapt(native_pools, lambda: _call(layer, "make_new_pools_native"))
        _log.start_polling()
        installed[target] = layer


def _has_no_gpu(torch: ModuleType) -> bool:
    """Finds out without starting CUDA, so that the program can still fork or set CUDA_VISIBLE_DEVICES.

    `torch.cuda.device_count` would start it wherever NVML cannot count, as with MIG. There, a driver has to do.
    """
    count = torch.cuda._device_count_nvml()
    if count >= 0:
        return bool(count == 0)
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return True
    return False


def _warn_of_fork() -> None:
    warnings.warn(
        "a forked child crashes if it touches its parent's CPU tensors, which are on vmheap. Start workers "
        "with 'spawn', as in DataLoader(..., multiprocessing_context='spawn').",
        stacklevel=2,
    )


def _call(layer: ctypes.CDLL, name: str, *arguments: object) -> None:
    function = getattr(layer, f"vmheap_torch_{name}")
    function.restype = ctypes.c_char_p
    if message := function(*arguments):
        raise Error(message.decode(errors="replace"))


def is_native_pool(index: int, name: PoolName) -> bool:
    is_native = ctypes.c_bool()
    _call(installed["cuda"], "is_native_pool", index, name, ctypes.byref(is_native))
    return is_native.value


def segment_functions() -> list[int | None]:
    """The addresses of the two functions of a pool's allocator that calls `cudaMalloc`."""
    functions = ctypes.c_void_p(), ctypes.c_void_p()
    _call(installed["cuda"], "segment_functions", *map(ctypes.byref, functions))
    return [function.value for function in functions]


def ask(target: str, name: str, *arguments: object) -> Handle:
    handle = Handle()
    _call(installed[target], name, *arguments, ctypes.byref(handle))
    return handle
