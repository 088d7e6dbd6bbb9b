"""A `MemPool` with an allocator of its own that can sleep, in the way that inference engines such as vLLM have one.

Each segment is a reservation of the driver's. Sleeping releases the memory behind all of them without PyTorch's
knowledge, and waking maps new memory at the same addresses. The contents are lost.
"""

import ctypes
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import torch

from .._errors import Error

_Allocate = ctypes.CFUNCTYPE(c_void_p, c_size_t, c_int, c_void_p)
_Free = ctypes.CFUNCTYPE(None, c_void_p, c_size_t, c_int, c_void_p)
_PINNED, _ON_DEVICE, _READ_WRITE = 1, 1, 3
_ZERO = c_uint64(0)


class SleepingPool:
    """On the current device. It must outlive its tensors, and be awake when they are used or freed."""

    def __init__(self) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        device = torch.cuda.current_device()
        # A CUmemAllocationProp and a CUmemAccessDesc.
        self._properties = (c_int * 8)(_PINNED, 0, _ON_DEVICE, device)
        self._access = (c_int * 3)(_ON_DEVICE, device, _READ_WRITE)
        # Sizes, by address.
        self._segments: dict[int, int] = {}
        self._callbacks = _Allocate(self._allocate), _Free(self._free)
        self._allocator = torch._C._cuda_customAllocator(*(ctypes.cast(it, c_void_p).value for it in self._callbacks))
        self.pool = torch.cuda.MemPool(self._allocator)

    def holds(self, tensor: torch.Tensor) -> bool:
        return any(0 <= tensor.data_ptr() - address < size for address, size in self._segments.items())

    def sleep(self) -> None:
        torch.cuda.synchronize()
        for address, size in self._segments.items():
            self._call("cuMemUnmap", c_uint64(address), c_size_t(size))

    def wake(self) -> None:
        for address, size in self._segments.items():
            self._map_new_memory(address, size)

    def _allocate(self, size: int, _device: int, _stream: int | None) -> int:
        address = c_uint64()
        self._call("cuMemAddressReserve", byref(address), c_size_t(size), _ZERO, _ZERO, _ZERO)
        self._map_new_memory(address.value, size)
        self._segments[address.value] = size
        return address.value

    def _free(self, address: int, size: int, _device: int, _stream: int | None) -> None:
        torch.cuda.synchronize()
        del self._segments[address]
        self._call("cuMemUnmap", c_uint64(address), c_size_t(size))
        self._call("cuMemAddressFree", c_uint64(address), c_size_t(size))

    def _map_new_memory(self, address: int, size: int) -> None:
        """The mapping holds the only reference, so unmapping releases the memory."""
        handle = c_uint64()
        self._call("cuMemCreate", byref(handle), c_size_t(size), self._properties, _ZERO)
        self._call("cuMemMap", c_uint64(address), c_size_t(size), _ZERO, handle, _ZERO)
        self._call("cuMemRelease", handle)
        self._call("cuMemSetAccess", c_uint64(address), c_size_t(size), self._access, c_size_t(1))

    def _call(self, name: str, *arguments: object) -> None:
        if code := getattr(self._driver, name)(*arguments):
            raise Error(f"{name} failed with code {code}")
