"""The C library, through ctypes. A test checks these layouts against its header."""

import ctypes
import dataclasses
import functools
import importlib
import operator
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar, cast

from . import _log
from ._errors import Error, OutOfMemoryError
from ._reports import Work

FOLDER = Path(__file__).parent
PATH = FOLDER / "libvmheap_c.so"

BACKEND_CUDA, BACKEND_HOST, BACKEND_SIM = range(3)
_OUT_OF_MEMORY, CONTEXT_LOST, WRONG_STATE = 1, 8, 9

Handle = ctypes.c_void_p
_Report = TypeVar("_Report")


class TemporaryHandle(Handle):
    """A handle for one call, which `vmheap_<destroyer>` gives up once Python has done with it."""

    def __init__(self, handle: Handle, destroyer: str) -> None:
        super().__init__(handle.value)
        self._destroy = getattr(load(), f"vmheap_{destroyer}")

    def __del__(self) -> None:
        self._destroy(self)


class PoolName(ctypes.Structure):
    _fields_ = (("first", ctypes.c_uint64), ("second", ctypes.c_uint64))


class CudaStream(ctypes.Structure):
    _fields_ = (("handle", Handle), ("device", ctypes.c_uint32), ("permanent", ctypes.c_bool))


class TensorLayout(ctypes.Structure):
    _fields_ = (
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("dimensions", ctypes.c_uint64),
        ("offset", ctypes.c_uint64),
        ("type_code", ctypes.c_uint32),
        ("type_bits", ctypes.c_uint32),
    )


class Options(ctypes.Structure):
    _fields_ = (
        ("backend", ctypes.c_uint32),
        ("device", ctypes.c_uint32),
        ("default_stream", Handle),
        ("capacity", ctypes.c_uint64),
        ("features", ctypes.c_uint64),
    )


@functools.cache
def load() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(PATH))
    except OSError as error:
        raise Error(f"cannot load vmheap's library ({error}); install the package again with pip") from None
    library.vmheap_last_error.restype = ctypes.c_char_p
    _log.connect(library)
    return library


def call(name: str, *arguments: object) -> None:
    """Calls `vmheap_<name>` with ctypes values, and raises if it fails."""
    status = getattr(load(), f"vmheap_{name}")(*arguments)
    # This comes first, since a handler of the log may make a call of its own that fails.
    message = load().vmheap_last_error().decode(errors="replace") if status else ""
    _log.flush_log()
    if status:
        raise (OutOfMemoryError if status == _OUT_OF_MEMORY else Error)(message)


def ask(result_type: Any, name: str, *arguments: object) -> Any:
    """Makes a call whose last parameter is its result."""
    result = result_type()
    call(name, *arguments, ctypes.byref(result))
    return result


def ask_number(name: str, *arguments: object) -> int:
    return int(ask(ctypes.c_uint64, name, *arguments).value)


def ask_report(report: type[_Report], name: str, *arguments: object) -> _Report:
    """Makes a call whose last parameters are a struct to fill in and, if that can grow, its size."""
    result = struct_of(cast(Any, report))()
    size = [] if report is Work else [size_of(result)]
    call(name, *arguments, ctypes.byref(result), *size)
    return cast(_Report, _read(report, result))


def destroy_with(owner: object, name: str, *handles: Handle) -> "weakref.finalize[Any, Any]":
    """Has `vmheap_<name>` called once: by calling the result, or when `owner` is collected."""
    destroy = weakref.finalize(owner, getattr(load(), f"vmheap_{name}"), *handles)
    destroy.atexit = False  # exit handlers and daemon threads may still use the memory
    return destroy


def keep_forever(value: object) -> None:
    """Keeps an object that native code points to, even through the interpreter's shutdown."""
    ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))(value)


def import_optional(module: str, package: str) -> Any:
    """Imports a library that vmheap does not depend on."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Error(f"cannot import {module} ({error}); install {package}, or its build for your CUDA") from error


def size_of(struct: ctypes.Structure) -> ctypes.c_size_t:
    return ctypes.c_size_t(ctypes.sizeof(struct))


@functools.cache
def struct_of(report: Any) -> Any:
    """The C struct behind a class of `_reports`."""

    def c_type(field: dataclasses.Field[Any]) -> Any:
        if field.name == "rule":
            return ctypes.c_uint32
        scalars: dict[Any, Any] = {int: ctypes.c_uint64, bool: ctypes.c_bool, float: ctypes.c_double}
        return scalars.get(field.type) or struct_of(cast(Any, field.type))

    fields = [(field.name, c_type(field)) for field in dataclasses.fields(report)]
    return type(report.__name__, (ctypes.Structure,), {"_fields_": fields})


def _read(report: Any, value: Any) -> Any:
    if not isinstance(value, ctypes.Structure):
        return value
    return report(**{field.name: _read(field.type, getattr(value, field.name)) for field in dataclasses.fields(report)})


def unsigned(number: int, what: str, bits: int = 64) -> int:
    """Refuses what ctypes would silently wrap around."""
    if not 0 <= operator.index(number) < 1 << bits:
        raise ValueError(f"{what} must be from 0 to 2**{bits} - 1, not {number}")
    return operator.index(number)


def size_array(sizes: Iterable[int]) -> tuple[ctypes.Array[ctypes.c_uint64], ctypes.c_size_t]:
    checked = [unsigned(size, "a size") for size in sizes]
    return (ctypes.c_uint64 * len(checked))(*checked), ctypes.c_size_t(len(checked))
