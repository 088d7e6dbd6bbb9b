"""Views: pinned memory described as an array, which other libraries take over through DLPack with no copy.

The library makes the DLPack tensor, and has both its deleter and its capsule's destructor. So no Python code runs when
an array dies, and that is safe on any thread and while the interpreter shuts down.
"""

from __future__ import annotations

import ctypes
import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from . import _library
from ._library import Handle, ask, destroy_with, size_of, unsigned
from ._streams import LEGACY_STREAM

if TYPE_CHECKING:
    from ._heap import Heap

_DEVICE_CPU, _DEVICE_CUDA = 1, 2
_NO_ORDERING = -1
_MOST_DIMENSIONS = 64

# DLPack's numbers for the kinds of element.
_INT, _UINT, _FLOAT, _BFLOAT, _COMPLEX, _BOOL, _FLOAT8_E4M3FN, _FLOAT8_E5M2 = 0, 1, 2, 4, 5, 6, 10, 12


class _ElementType(NamedTuple):
    code: int
    bits: int


_ELEMENT_TYPES = {
    "bool": _ElementType(_BOOL, 8),
    **{f"int{bits}": _ElementType(_INT, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": _ElementType(_UINT, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": _ElementType(_FLOAT, bits) for bits in (16, 32, 64)},
    "bfloat16": _ElementType(_BFLOAT, 16),
    "float8_e4m3fn": _ElementType(_FLOAT8_E4M3FN, 8),
    "float8_e5m2": _ElementType(_FLOAT8_E5M2, 8),
    **{f"complex{bits}": _ElementType(_COMPLEX, bits) for bits in (64, 128)},
}

# A prototype of our own, since other packages set different argument types on `pythonapi.PyCapsule_New`.
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, Handle, ctypes.c_char_p, Handle)(("PyCapsule_New", ctypes.pythonapi))
# A capsule keeps only a pointer to its name, and may outlive this module. So these are never freed.
_CAPSULE_NAMES = {False: b"dltensor", True: b"dltensor_versioned"}
_library.keep_forever(_CAPSULE_NAMES.copy())


class PinHandle:
    """The library's pin, which ends when the last `Pinned` or `View` that refers to this has let go."""

    def __init__(self, heap: Heap, handle: Handle) -> None:
        self.heap = heap
        self.handle = handle
        destroy_with(self, "unpin", handle)


class View:
    """Pinned memory with a type and a shape, for `from_dlpack` of NumPy, PyTorch, CuPy or JAX. From `Pinned.view`.

    The block stays pinned until this and every array made of it are gone. Those arrays may be used on any stream
    of the heap's GPU, and may outlive the block, the stream and the heap.
    """

    def __init__(self, pin: PinHandle, size: int, dtype: object, shape: int | Sequence[int], offset: int) -> None:
        self._pin = pin
        self._dtype = _name_of(dtype)
        self._offset = unsigned(offset, "an offset")
        element_size = _ELEMENT_TYPES[self._dtype].bits // 8
        if self._offset % element_size != 0:
            raise ValueError(f"the offset of a view of {self._dtype} is a multiple of {element_size}, not {offset}")
        if self._offset > size:
            raise ValueError(f"the offset {offset} is outside a block of {size} bytes")
        self._shape = _fit_shape(shape, element_size, size - self._offset)

    @property
    def dtype(self) -> str:
        """The name of its elements' type."""
        return self._dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each dimension."""
        return self._shape

    def __dlpack_device__(self) -> tuple[int, int]:
        backend, number = self._pin.heap._device
        if backend == _library.BACKEND_SIM:
            raise BufferError("a simulated heap has no contents to view")
        return _DEVICE_CUDA if backend == _library.BACKEND_CUDA else _DEVICE_CPU, number

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """A capsule for one importer, whose `stream` is made to wait for the work so far on the pin's stream."""
        device = self.__dlpack_device__()
        if copy:
            raise BufferError("a view is never copied; import it, and then copy the array")
        if dl_device is not None and tuple(dl_device) != device:
            raise BufferError(f"the memory is on DLPack device {device}, and cannot be viewed on {tuple(dl_device)}")
        consumer = self._consumer(stream, on_gpu=device[0] == _DEVICE_CUDA)

        element = _ELEMENT_TYPES[self._dtype]
        layout = _library.TensorLayout(
            shape=(ctypes.c_int64 * len(self._shape))(*self._shape),
            dimensions=len(self._shape),
            offset=self._offset,
            type_code=element.code,
            type_bits=element.bits,
        )
        is_versioned = max_version is not None and max_version[0] >= 1
        arguments = ctypes.byref(layout), size_of(layout), ctypes.c_bool(is_versioned)
        tensor = ask(Handle, "pinned_to_dlpack", self._pin.handle, consumer, *arguments)
        destructor = ctypes.cast(_library.load().vmheap_dlpack_capsule_destructor, Handle)
        return _new_capsule(tensor, _CAPSULE_NAMES[is_versioned], destructor)

    def __array__(self, *arguments: object, **options: object) -> NoReturn:
        # NumPy would otherwise make an array with this object as its one element.
        raise TypeError("a view becomes an array through from_dlpack, as in numpy.from_dlpack(view)")

    def _consumer(self, stream: int | None, *, on_gpu: bool) -> Handle:
        """The stream that must wait, or null for none."""
        if stream == _NO_ORDERING or (stream is None and not on_gpu):
            return Handle()
        if not on_gpu:
            raise ValueError(f"host memory is exported with stream=None, not {stream}")
        if stream == 0:
            raise ValueError("DLPack forbids stream 0: pass 1 for the legacy default stream, or 2 for the thread's")
        return self._pin.heap._find_stream(LEGACY_STREAM if stream is None else stream)

    def __repr__(self) -> str:
        return f"View({self.dtype}, {self.shape})"


def _name_of(dtype: object) -> str:
    # A class such as `numpy.float32` has a name. NumPy's and PyTorch's dtype objects print theirs.
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype)
    name = name.removeprefix("torch.").removesuffix("_")
    if name not in _ELEMENT_TYPES:
        raise ValueError(f"a view cannot have the type {dtype!r}; the types are {', '.join(_ELEMENT_TYPES)}")
    return name


def _fit_shape(shape: int | Sequence[int], element_size: int, room: int) -> tuple[int, ...]:
    """The shape with any -1 worked out, if it fits in `room` bytes."""
    lengths = [operator.index(length) for length in (shape if isinstance(shape, Sequence) else [shape])]
    known = [length for length in lengths if length != -1]
    if len(lengths) > _MOST_DIMENSIONS:
        raise ValueError(f"a shape has at most {_MOST_DIMENSIONS} dimensions, not {len(lengths)}")
    if len(known) < len(lengths) - 1 or not all(0 <= length < 1 << 63 for length in known):
        raise ValueError(f"the lengths of a shape are from 0 to 2**63 - 1, but for at most one -1, not {shape}")
    known_bytes = math.prod(known) * element_size
    if len(known) == len(lengths):
        if known_bytes > room:
            raise ValueError(f"the shape {shape} takes {known_bytes} bytes, and the block has {room} from the offset")
        return tuple(lengths)
    if known_bytes == 0 or room % known_bytes != 0:
        raise ValueError(f"the shape {shape} cannot take up exactly {room} bytes with elements of {element_size}")
    return tuple(room // known_bytes if length == -1 else length for length in lengths)
