"""Blocks, movable and not, and the pins that hold them still. Sizes are in bytes."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ._errors import Error
from ._library import Handle, ask, ask_number, call, destroy_with, unsigned
from ._streams import StreamLike
from ._views import PinHandle, View

if TYPE_CHECKING:
    from ._heap import Heap


class _Memory:
    """What both kinds of block can do."""

    def __init__(self, heap: Heap, size: int, destroyer: str, *handles: Handle) -> None:
        self._heap = heap
        self._size = size
        self._free = destroy_with(self, destroyer, *handles)

    @property
    def size(self) -> int:
        """The size that was asked for."""
        return self._size

    def pin(self, stream: StreamLike = None) -> Pinned:
        """Holds the block still for work on `stream`, until the pin is released or collected.

        The first pin on a stream other than the block's own makes that stream wait for the block's.
        """
        self._ensure_live()
        return Pinned(PinHandle(self._heap, self._pin(self._heap._find_stream(stream))))

    def _pin(self, stream: Handle) -> Handle:
        raise NotImplementedError

    def view(
        self,
        dtype: object = "uint8",
        shape: int | Sequence[int] = -1,
        *,
        offset: int = 0,
        stream: StreamLike = None,
    ) -> View:
        """Pins the block on `stream`, and describes it as an array for `from_dlpack`. See `Pinned.view`."""
        with self.pin(stream) as pinned:
            return pinned.view(dtype, shape, offset=offset)

    def free(self) -> None:
        """Frees it now. Doing so again does nothing. Its pins and views keep the memory until they are gone."""
        self._free()

    def _ensure_live(self) -> None:
        if not self._free.alive:
            raise Error("the block has been freed")


class Block(_Memory):
    """Memory that keeps its address until it is freed or collected. From `Heap.alloc` or `Pool.alloc`."""

    def __init__(self, heap: Heap, address: int, size: int) -> None:
        # An empty block has a null address, which the library declines to free.
        super().__init__(heap, size, "free", heap._handle, Handle(address))
        self._address = address

    @property
    def address(self) -> int:
        """Its first byte, or 0 if it is empty."""
        return self._address

    def _pin(self, stream: Handle) -> Handle:
        if self._address == 0:
            return self._heap.alloc_movable(0)._pin(stream)
        pin: Handle = ask(Handle, "pin", self._heap._handle, Handle(self._address), stream)
        return pin

    def __repr__(self) -> str:
        return f"Block({self.size} bytes at {self.address:#x})"


class Movable(_Memory):
    """Memory that compaction may move whenever it is not pinned, so only a pin tells its address.

    It lasts until it is freed or collected. From `Heap.alloc_movable` or `Pool.alloc_movable`.
    """

    def __init__(self, heap: Heap, handle: Handle, size: int) -> None:
        super().__init__(heap, size, "movable_free", handle)
        self._handle = handle

    def _pin(self, stream: Handle) -> Handle:
        pin: Handle = ask(Handle, "movable_pin", self._handle, stream)
        return pin

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        """Copies `size` bytes at `offset`, or all the rest, to the host. It waits for the block's own stream."""
        self._ensure_live()
        count = max(self.size - unsigned(offset, "an offset"), 0) if size is None else unsigned(size, "a size")
        self._ensure_within(offset, count)
        buffer = ctypes.create_string_buffer(count)
        call("movable_read", self._handle, ctypes.c_uint64(offset), buffer, ctypes.c_size_t(count))
        return buffer.raw

    def write(self, offset: int, data: Any) -> None:
        """Copies `bytes`, or any other buffer, from the host to `offset`. It waits for the block's own stream."""
        self._ensure_live()
        contents = data if isinstance(data, bytes) else memoryview(data).tobytes()
        self._ensure_within(offset, len(contents))
        call("movable_write", self._handle, ctypes.c_uint64(offset), contents, ctypes.c_size_t(len(contents)))

    def _ensure_within(self, offset: int, count: int) -> None:
        if unsigned(offset, "an offset") + count > self.size:
            raise ValueError(f"{count} bytes at {offset} are outside a block of {self.size}")

    def __repr__(self) -> str:
        return f"Movable({self.size} bytes)"


class Pinned:
    """A block held still for work on one stream. From `Movable.pin` or `Block.pin`.

    Queue that work before the pin is released: by `release`, at the end of a `with`, or when it is collected. Given
    to `from_dlpack`, it becomes an array of its bytes.
    """

    def __init__(self, pin: PinHandle) -> None:
        self._pin: PinHandle | None = pin
        self._size = ask_number("pinned_size", pin.handle)

    @property
    def address(self) -> int:
        """The block's first byte, or 0 if it is empty. It is valid only until the pin is released."""
        pin = self._held()
        return ask_number("pinned_pointer", pin.handle)

    @property
    def size(self) -> int:
        """The size that was asked for."""
        return self._size

    def view(self, dtype: object = "uint8", shape: int | Sequence[int] = -1, *, offset: int = 0) -> View:
        """Describes the bytes from `offset` on as a row-major array, for any library's `from_dlpack`.

        `dtype` is a name such as "float16", or a type of NumPy, CuPy or PyTorch. One length in `shape` may be -1,
        which takes up the rest of the block. The block stays pinned while the view, or an array made of it, lives.
        """
        return View(self._held(), self._size, dtype, shape, offset)

    def release(self) -> None:
        """Ends the pin without waiting, or leaves that to its last view. Doing so again does nothing."""
        self._pin = None

    def _held(self) -> PinHandle:
        pin = self._pin
        if pin is None:
            raise Error("the pin has been released, and the block may have moved; pin it again")
        return pin

    def __enter__(self) -> Pinned:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __dlpack__(self, **options: Any) -> object:
        return self.view().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.view().__dlpack_device__()

    def __repr__(self) -> str:
        return f"Pinned({self.size} bytes{', released' if self._pin is None else f' at {self.address:#x}'})"
