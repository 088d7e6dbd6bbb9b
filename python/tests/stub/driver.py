"""The strict test driver's controls, for a process that runs on it."""

import ctypes

import torch
from torch._subclasses import FakeTensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def _call(name, *arguments):
    return getattr(ctypes.CDLL("libcuda.so.1"), f"strict_cuda_{name}")(*arguments)


def figure(name):
    value = ctypes.c_uint64()
    assert _call("get", name.encode(), ctypes.byref(value)) == 0
    return value.value


def take_violations():
    """Those so far, which then no longer fail the process."""
    text, found = ctypes.create_string_buffer(1000), []
    while _call("take_violation", text, ctypes.c_size_t(len(text))) == 0 and text.value:
        found.append(text.value.decode())
    return found


def access(tensor, *, writes):
    """Queues a kernel on the current stream that reads or writes the tensor, from its first byte to its last."""
    if tensor.numel() == 0 or tensor.untyped_storage().nbytes() == 0:
        return
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    extent = map(ctypes.c_uint64, (tensor.data_ptr(), (last + 1) * tensor.element_size()))
    _call("access", ctypes.c_void_p(torch.cuda.current_stream().cuda_stream), *extent, int(writes))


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
