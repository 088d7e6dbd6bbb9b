"""CuPy on vmheap. CuPy is imported only by the functions here."""

from __future__ import annotations

import functools
import gc
from typing import Any

from . import _shared
from ._errors import OutOfMemoryError
from ._heap import Heap
from ._library import import_optional

__all__ = ["heap", "install", "is_installed"]


def install() -> None:
    """Makes CuPy allocate from the heap that it shares on each GPU with PyTorch and RMM.

    Call it at any time, and again if something has set another allocator. Arrays that exist keep the memory that
    they have. It does not start CUDA.
    """
    _import_cupy().cuda.set_allocator(_allocator())


def is_installed() -> bool:
    """Whether vmheap is CuPy's allocator on this thread."""
    return _allocator.cache_info().currsize > 0 and _import_cupy().cuda.get_allocator() is _allocator()


def heap(device: int | None = None) -> Heap:
    """The shared heap of a GPU, by default CuPy's current one. Its calls act on CuPy's current stream there."""
    cuda = _import_cupy().cuda
    number = cuda.runtime.getDevice() if device is None else device
    shared = Heap.shared(number)
    return Heap(shared._handle, lambda: shared._find_stream(cuda.get_current_stream(number)))


def _import_cupy() -> Any:
    return import_optional("cupy", "cupy-cuda13x")


@functools.cache
def _allocator() -> _Allocator:
    return _Allocator(_import_cupy())


class _Owner:
    """CuPy drops this with the last array of the memory, on any thread and perhaps at exit."""

    __slots__ = ("_address", "_freer")

    def __init__(self, address: int, freer: _shared.Freer) -> None:
        self._address = address
        self._freer = freer

    def __del__(self) -> None:
        self._freer.free(self._address)


class _Allocator:
    """What CuPy calls for memory. As in CuPy's own pool, the memory belongs to the stream that is current then."""

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy
        self._freer = _shared.Freer()
        self._error_type = _out_of_memory_type(cupy)

    def __call__(self, size: int) -> Any:
        cuda = self._cupy.cuda
        device = cuda.runtime.getDevice()
        owner = _Owner(self._allocate(device, cuda.get_current_stream(device).ptr, size), self._freer)
        return cuda.MemoryPointer(cuda.UnownedMemory(owner._address, size, owner, device), 0)

    def _allocate(self, device: int, stream: int, size: int) -> int:
        try:
            return _shared.allocate(device, stream, size)
        except OutOfMemoryError:
            pass
        # CuPy's pool collects garbage before it gives up. That pool may also hold memory from before the installation.
        gc.collect()
        self._cupy.get_default_memory_pool().free_all_blocks()
        try:
            return _shared.allocate(device, stream, size)
        except OutOfMemoryError as error:
            raise self._error_type(str(error)) from None


def _out_of_memory_type(cupy: Any) -> type[OutOfMemoryError]:
    """Some of CuPy's routines recover from its own error alone, and programs catch either."""

    class CuPyOutOfMemoryError(OutOfMemoryError, cupy.cuda.memory.OutOfMemoryError):  # type: ignore[misc]
        def __init__(self, message: str) -> None:
            MemoryError.__init__(self, message)  # CuPy's takes figures, and words a message of its own

        def __reduce__(self) -> tuple[Any, ...]:
            return OutOfMemoryError, self.args  # another process cannot look this class up

    return CuPyOutOfMemoryError
