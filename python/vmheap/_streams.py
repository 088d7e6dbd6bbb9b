"""Streams: the heap's own, and other libraries', which are known by their CUDA handles."""

from __future__ import annotations

import ctypes
import operator
from typing import Any

from ._library import Handle, ask, call, destroy_with

# What a `stream` argument may be: None, a `Stream`, another library's stream, or a `cudaStream_t` as a number.
StreamLike = Any

LEGACY_STREAM, PER_THREAD_STREAM = 1, 2
# Other handles are addresses. A small number is a mistake, and the driver would crash on it.
_LOWEST_ADDRESS = 4096
# What `torch.cuda` and Warp, `torch.Stream`, and CuPy call a stream's handle.
_HANDLE_NAMES = ("cuda_stream", "native_handle", "ptr")


class Stream:
    """A queue of work that belongs to a heap. From `Heap.new_stream`.

    On a GPU it is a non-blocking CUDA stream. On the other heaps it is a model, on which nothing can be queued.
    """

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        destroy_with(self, "stream_destroy", handle)

    @property
    def cuda_stream(self) -> int:
        """Its `cudaStream_t`, which is valid while this object lives, or 0 if the heap has no GPU."""
        return int(ask(Handle, "stream_raw", self._handle).value or 0)

    def synchronize(self) -> None:
        """Waits for the work queued so far."""
        call("stream_synchronize", self._handle)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.cuda_stream

    def __repr__(self) -> str:
        return f"Stream({self.cuda_stream:#x})"


def cuda_handle_of(stream: StreamLike) -> int:
    """The `cudaStream_t` of a number or of another library's stream."""
    if hasattr(stream, "__cuda_stream__"):
        version, handle = stream.__cuda_stream__()
        if version != 0:
            raise ValueError(f"only version 0 of the CUDA stream protocol is known, not {version}")
    elif isinstance(stream, ctypes.c_void_p):
        handle = stream.value or 0
    elif hasattr(stream, "wait_event"):
        # Streams without the protocol. The test keeps out buffers, which have a `ptr` too.
        handle = next((getattr(stream, name) for name in _HANDLE_NAMES if hasattr(stream, name)), stream) or 0
    else:
        handle = stream
    if isinstance(handle, bool) or not hasattr(handle, "__index__"):
        raise TypeError(f"a stream is a stream object or a cudaStream_t as a number, not {type(stream).__name__}")
    handle = operator.index(handle)
    if not (0 <= handle <= PER_THREAD_STREAM or _LOWEST_ADDRESS <= handle < 1 << 64):
        raise ValueError(
            f"{handle} is no cudaStream_t: 0 and 1 are the default stream, 2 the thread's, others addresses"
        )
    return int(handle)


def gpu_of(stream: StreamLike) -> int | None:
    """The number of its GPU, if it is a stream of PyTorch or CuPy that has one."""
    number = getattr(stream, "device_index", getattr(stream, "device_id", None))
    return number if isinstance(number, int) and number >= 0 else None


def is_permanent(stream: StreamLike, handle: int) -> bool:
    """PyTorch never destroys its own streams. An external one has its handle as its id."""
    return type(stream).__module__.startswith("torch.") and getattr(stream, "stream_id", handle) != handle
