"""The strict test driver's controls, for a process that runs on it.

The bundle runs some tests on a real GPU. There `configure`, `take_violations` and `access` do what they can.
"""

import ctypes
import functools
import os

import torch
from torch._subclasses import FakeTensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from . import is_loaded


@functools.cache
def _library():
    return ctypes.CDLL("libcuda.so.1")


def control(name, *arguments):
    """Calls `strict_cuda_<name>`, and returns its status."""
    return getattr(_library(), f"strict_cuda_{name}")(*arguments)


def configure(**settings):
    if not is_loaded():
        os.environ.update(FLAGS_gpu_memory_limit_mb=settings["memory"].removesuffix("MiB"))
        return
    for name, value in settings.items():
        assert control("set", name.encode(), str(value).encode()) == 0, name


def figure(name):
    value = ctypes.c_uint64()
    assert control("get", name.encode(), ctypes.byref(value)) == 0
    return value.value


def calls(selected):
    """How many of the driver calls that a filter selects have been made."""
    count = ctypes.c_uint64()
    assert control("calls", selected.encode(), ctypes.byref(count)) == 0
    return count.value


def take_violations():
    """Those so far, which then no longer fail the process."""
    text, found = ctypes.create_string_buffer(1000), []
    while is_loaded() and control("take_violation", text, ctypes.c_size_t(len(text))) == 0 and text.value:
        found.append(text.value.decode())
    return found


def access(tensor, *, writes):
    """Queues a kernel on the current stream that reads or writes the tensor, from its first byte to its last."""
    if tensor.numel() == 0 or tensor.untyped_storage().nbytes() == 0:
        return
    if not is_loaded():
        _ = tensor.fill_(1) if writes else tensor.max()
        return
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    extent = map(ctypes.c_uint64, (tensor.data_ptr(), (last + 1) * tensor.element_size()))
    control("access", ctypes.c_void_p(torch.cuda.current_stream().cuda_stream), *extent, int(writes))


def fill(stream, address, size, first):
    """Queues a kernel that writes the words `first`, `first` + 1, and so on."""
    extent = map(ctypes.c_uint64, (address, size))
    assert control("fill", ctypes.c_void_p(stream.cuda_stream), *extent, ctypes.c_uint32(first), 1) == 0


def expect(stream, address, size, first):
    """Queues a kernel that reads what `fill` writes. Other contents are a violation."""
    extent = map(ctypes.c_uint64, (address, size))
    assert control("expect", ctypes.c_void_p(stream.cuda_stream), *extent, ctypes.c_uint32(first), 1) == 0


class DeclaredAccesses(TorchDispatchMode):
    """Tells the driver what each operator reads and writes, so that it can find races and dead addresses."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes back with the local tensors
        result = operator(*args, **(kwargs or {}))
        name = operator.overloadpacket.__name__
        if operator.is_view or "empty" in name or name in ("record_stream", "set_", "resize_", "wait_tensor"):
            return result
        schema = operator._schema
        given = dict(zip((it.name for it in schema.arguments), args, strict=False)) | (kwargs or {})
        for argument in schema.arguments:
            self._declare(given.get(argument.name), writes=bool(argument.alias_info and argument.alias_info.is_write))
        if not any(returned.alias_info for returned in schema.returns):
            self._declare(result, writes=True)
        return result

    def _declare(self, tensors, *, writes):
        for tensor in tree_leaves(tensors):
            if isinstance(tensor, torch.Tensor) and tensor.is_cuda and not isinstance(tensor, FakeTensor):
                access(tensor, writes=writes)
                self.count += 1
