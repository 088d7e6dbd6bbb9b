"""Tells the layer what PyTorch's allocator interface does not: when a send is under way, and which counter it has.

With that, the layer can collect safely, and release a tensor whose receiver was killed. `csrc/sent.h` explains how.
"""

import ctypes
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any


def follow_sends(torch: ModuleType, call_layer: Callable[..., None]) -> None:
    """Wraps two of PyTorch's functions, whose arguments and results stay as they are."""
    share, collect = torch.UntypedStorage._share_cuda_, torch._C._cuda_ipc_collect

    @functools.wraps(share)
    def share_and_note(storage: Any) -> Any:
        call_layer("begin_send")
        try:
            shared = share(storage)
        finally:
            call_layer("end_send")
        _device, handle, _size, _offset, counter_file, counter_index, *_event = shared
        if handle is not None and handle.startswith(b"vmheap"):
            pointer, handle_size = ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(len(handle))
            call_layer("note_send", pointer, handle, handle_size, counter_file, ctypes.c_size_t(counter_index))
        return shared

    @functools.wraps(collect)
    def review_and_collect() -> Any:
        call_layer("review_sent_tensors")
        return collect()

    torch.UntypedStorage._share_cuda_ = share_and_note
    torch._C._cuda_ipc_collect = review_and_collect
