"""Allocating for other libraries on the heap that the process shares on each GPU.

These are the heaps that PyTorch's layer uses, so the order in which the libraries are installed does not matter.
PyTorch's figures and captures take in the others' memory.
"""

import contextlib
import ctypes
import logging
import sys
import threading

from . import _library
from . import torch as vmheap_torch
from ._errors import Error, OutOfMemoryError
from ._library import CudaStream, Handle, ask, ask_number, call

_gpus_in_use: set[int] = set()
_adding_gpu = threading.Lock()


def allocate(device: int, stream: int, size: int) -> int:
    """The address of `size` bytes for work on a `cudaStream_t`, or 0 for none."""
    if size == 0:
        return 0
    if device not in _gpus_in_use:
        _add_gpu(device)
    request = CudaStream(stream, device), ctypes.c_uint64(size)
    try:
        return ask_number("device_alloc_checked", *request)
    except OutOfMemoryError:
        if not _empty_pytorchs_cache():
            raise
    return ask_number("device_alloc_checked", *request)


def _empty_pytorchs_cache() -> bool:
    """Frees what only PyTorch's layer knows to be unused, such as tensors that other processes have done with.

    Returns whether that could be tried.
    """
    if not vmheap_torch.is_installed():
        return False
    cuda = sys.modules["torch"].cuda
    if not cuda.is_initialized() or cuda.is_current_stream_capturing():
        return False
    cuda.empty_cache()
    return True


def _add_gpu(device: int) -> None:
    """Lets the GPUs in use reach each other's heaps.

    A library turns peer access on through the CUDA runtime when it needs it. That covers `cudaMalloc`'s memory and not
    ours, and nobody tells us.
    """
    with _adding_gpu:
        ask(Handle, "device_heap", ctypes.c_uint32(device))  # raises if there is no such GPU
        for other in _gpus_in_use - {device}:
            for owner, peer in ((device, other), (other, device)):
                # Where the hardware has no peer access, the library will find that out for itself.
                with contextlib.suppress(Error):
                    call("allow_peer", ask(Handle, "device_heap", ctypes.c_uint32(owner)), ctypes.c_uint32(peer))
        _gpus_in_use.add(device)


class Freer:
    """Frees what `allocate` gave, and never raises.

    Frees come from destructors, perhaps after the interpreter has emptied this module. So it holds all that it uses.
    """

    def __init__(self) -> None:
        library = _library.load()
        self._free = ctypes.CFUNCTYPE(ctypes.c_uint32, Handle)(("vmheap_device_free", library))
        self._free_on = ctypes.CFUNCTYPE(ctypes.c_uint32, Handle, CudaStream)(("vmheap_device_free_on", library))
        self._stream_type = CudaStream
        self._last_error = library.vmheap_last_error
        self._warn = logging.getLogger("vmheap").warning
        # After a lost context, at the driver's shutdown and in a forked child, there is nothing left to free.
        self._harmless = (0, _library.CONTEXT_LOST, _library.WRONG_STATE)

    def free(self, address: int) -> None:
        """After the work so far on the stream that allocated it."""
        if address:
            self._report(self._free(address))

    def free_on(self, address: int, device: int, stream: int) -> None:
        """After the work so far on that stream, and on `stream`."""
        if address:
            self._report(self._free_on(address, self._stream_type(stream, device)))

    def _report(self, status: int) -> None:
        if status not in self._harmless:
            try:  # noqa: SIM105 (`contextlib` may be gone)
                self._warn("memory could not be freed: %s", self._last_error().decode(errors="replace"))
            except Exception:
                pass
