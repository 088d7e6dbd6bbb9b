"""RMM on vmheap, and through it cuDF, cuML, Numba and Warp. RMM is imported only by the functions here."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterable
from typing import Any

from . import _shared
from ._errors import Error
from ._heap import Heap
from ._library import import_optional, keep_forever, unsigned

__all__ = ["heap", "install", "is_installed", "memory_resource"]


def install(devices: int | Iterable[int] | None = None) -> None:
    """Makes RMM allocate from the heap that it shares on each GPU with PyTorch and CuPy.

    `devices` are the GPUs' numbers. The default is all of them, and counting them starts the CUDA driver. Call it
    at any time, and again after `rmm.reinitialize`. Buffers that exist keep the memory that they have.
    """
    rmm = _import_rmm()
    if devices is None:
        devices = range(_count_gpus())
    numbers = [_gpu_number(device) for device in (devices if isinstance(devices, Iterable) else [devices])]
    for number in numbers:
        rmm.mr.set_per_device_resource(number, memory_resource(number))


def is_installed(device: int = 0) -> bool:
    """Whether vmheap's resource, with nothing wrapped around it, is RMM's for a GPU."""
    number = _gpu_number(device)
    return _resource.cache_info().currsize > 0 and _import_rmm().mr.get_per_device_resource(number) is _resource(number)


def memory_resource(device: int = 0) -> Any:
    """The `DeviceMemoryResource` for a GPU's shared heap, to pass to a call or to wrap in one of RMM's adaptors."""
    return _resource(_gpu_number(device))


def heap(device: int = 0) -> Heap:
    """The shared heap of a GPU. Its calls act on the default stream unless they name another."""
    return Heap.shared(device)


def _import_rmm() -> Any:
    return import_optional("rmm", "rmm-cu13")


def _gpu_number(device: int) -> int:
    return unsigned(device, "a device", 31)


@functools.cache
def _resource(device: int) -> Any:
    freer = _shared.Freer()

    # RMM turns a `MemoryError` into its own `out_of_memory`, on which cuDF spills to the host.
    def allocate(size: int, stream: Any) -> int:
        return _shared.allocate(device, stream.__cuda_stream__()[1], size)

    def deallocate(address: int, size: int, stream: Any) -> None:
        freer.free_on(address, device, stream.__cuda_stream__()[1])

    resource = _import_rmm().mr.CallbackMemoryResource(allocate, deallocate)
    # Buffers made in C++ hold bare pointers to the two functions, and may be freed until the process ends.
    keep_forever(resource)
    return resource


def _count_gpus() -> int:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise Error(f"there is no CUDA driver to count the GPUs with ({error})") from None
    count = ctypes.c_int()
    if status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        raise Error(f"the CUDA driver finds no GPU (error {status}). Check nvidia-smi and CUDA_VISIBLE_DEVICES.")
    return count.value
