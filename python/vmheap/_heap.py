"""Heaps, pools and recordings. Sizes are in bytes."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from . import _library, _streams
from ._blocks import Block, Movable
from ._library import (
    Handle,
    TemporaryHandle,
    ask,
    ask_number,
    ask_report,
    call,
    destroy_with,
    size_array,
    size_of,
    unsigned,
)
from ._metrics import Metrics
from ._reports import Compaction, Prediction, Stats, Work
from ._streams import Stream, StreamLike

_UNLIMITED = (1 << 64) - 1


class _Allocator:
    """The calls that allocate and make room, which a heap and a pool both have.

    Each takes a `stream`: a `Stream`, a stream of PyTorch, CuPy or RMM, or a `cudaStream_t` as a number. The default
    is the heap's default stream, or for a library's heap that library's current stream.
    """

    _heap: Heap

    def _target(self) -> Handle:
        """The library's handle for these calls."""
        raise NotImplementedError

    def _on(self, stream: StreamLike) -> tuple[Handle, Handle]:
        return self._target(), self._heap._find_stream(stream)

    def alloc(self, size: int, *, stream: StreamLike = None) -> Block:
        """Allocates a block that keeps its address, making room for it if need be."""
        wanted = ctypes.c_uint64(unsigned(size, "a size"))
        return Block(self._heap, ask_number("alloc", *self._on(stream), wanted), wanted.value)

    def alloc_batch(self, sizes: Iterable[int], *, stream: StreamLike = None) -> list[Block]:
        """Allocates all the blocks in order, or none."""
        array, count = size_array(sizes)
        addresses = (ctypes.c_uint64 * len(array))()
        call("alloc_batch", *self._on(stream), array, count, addresses)
        return [Block(self._heap, address, size) for address, size in zip(addresses, array, strict=True)]

    def alloc_movable(self, size: int, *, stream: StreamLike = None) -> Movable:
        """Allocates a block that compaction may move whenever it is not pinned."""
        wanted = ctypes.c_uint64(unsigned(size, "a size"))
        return Movable(self._heap, ask(Handle, "movable_alloc", *self._on(stream), wanted), wanted.value)

    def alloc_movable_batch(self, sizes: Iterable[int], *, stream: StreamLike = None) -> list[Movable]:
        """Allocates all the movable blocks in order, or none."""
        array, count = size_array(sizes)
        handles = (Handle * len(array))()
        call("movable_alloc_batch", *self._on(stream), array, count, handles)
        return [Movable(self._heap, Handle(handle), size) for handle, size in zip(handles, array, strict=True)]

    def needs_compact(self, sizes: Iterable[int], *, stream: StreamLike = None) -> bool:
        """Whether to call `compact_for` first. Allocation makes room by itself: this chooses when to pay."""
        return self.predict(sizes, stream=stream).needs_compact

    def predict(self, sizes: Iterable[int], *, stream: StreamLike = None) -> Prediction:
        """`needs_compact`, with the rule that decided and its figures."""
        return ask_report(Prediction, "predict", *self._on(stream), *size_array(sizes))

    def try_alloc_batch(self, sizes: Iterable[int], *, stream: StreamLike = None) -> bool:
        """Whether allocating `sizes` in order would find a free span every time. It changes nothing."""
        return bool(ask(ctypes.c_bool, "try_alloc_batch", *self._on(stream), *size_array(sizes)))

    def plan(self, sizes: Iterable[int], *, stream: StreamLike = None) -> Compaction:
        """What `compact_for` would cost and gain. It changes nothing."""
        return ask_report(Compaction, "plan", *self._on(stream), *size_array(sizes))

    def compact_for(
        self,
        sizes: Iterable[int],
        *,
        max_copied_bytes: int | None = None,
        max_modelled_ms: float | None = None,
        stream: StreamLike = None,
    ) -> Compaction:
        """Makes room for `sizes` now. If there is none to be made within the limits, the report's `fits` is false.

        The time is by the cost model, not by a clock. Room that would exceed a limit is not begun.
        """
        budget = _budget(max_copied_bytes, max_modelled_ms)
        return ask_report(Compaction, "compact_for_within", *self._on(stream), *size_array(sizes), *budget)

    def compact(
        self, *, max_copied_bytes: int | None = None, max_modelled_ms: float | None = None, stream: StreamLike = None
    ) -> Compaction:
        """Gathers as much free memory into one span as the limits allow, without growing.

        The time is by the cost model, not by a clock. The next call goes on from where this one stopped.
        """
        return ask_report(Compaction, "compact_within", *self._on(stream), *_budget(max_copied_bytes, max_modelled_ms))

    def available(self, *, stream: StreamLike = None) -> int:
        """The largest request that would succeed now, by any route."""
        return ask_number("available", *self._on(stream))


def _budget(copied_bytes: int | None, modelled_ms: float | None) -> tuple[ctypes.c_uint64, ctypes.c_uint64]:
    if modelled_ms is not None and not modelled_ms >= 0:
        raise ValueError(f"max_modelled_ms must be 0 or more, not {modelled_ms}")
    return (
        ctypes.c_uint64(_UNLIMITED if copied_bytes is None else unsigned(copied_bytes, "max_copied_bytes")),
        ctypes.c_uint64(_UNLIMITED if modelled_ms is None else int(min(modelled_ms * 1000, _UNLIMITED))),
    )


class Heap(_Allocator):
    """The memory of one device, tuned by the `FLAGS_*` variables.

    Make one with `cuda`, `host` or `sim`. The one that PyTorch, CuPy and RMM use on a GPU comes from `shared`, or
    from `vmheap.torch.heap` or `vmheap.cupy.heap`, whose calls follow that library's current stream.
    """

    def __init__(self, handle: Handle, current_stream: Callable[[], Handle] = Handle) -> None:
        self._handle = handle
        self._stream = current_stream

    @classmethod
    def cuda(cls, device: int = 0, *, capacity: int | None = None) -> Heap:
        """A heap on a GPU, for work on its legacy default stream. It may reserve all of the GPU, or `capacity`."""
        return cls._create(_library.BACKEND_CUDA, device, capacity)

    @classmethod
    def shared(cls, device: int = 0) -> Heap:
        """The one heap of a GPU that the process shares with PyTorch, CuPy and RMM. It lasts as long as the process."""
        return cls(ask(Handle, "device_heap", ctypes.c_uint32(unsigned(device, "a device", 32))))

    @classmethod
    def host(cls, *, capacity: int | None = None) -> Heap:
        """A heap of real, sparse host memory: 80 GiB unless `capacity` says otherwise."""
        return cls._create(_library.BACKEND_HOST, 0, capacity)

    @classmethod
    def sim(cls, *, capacity: int | None = None) -> Heap:
        """A heap with no memory behind its addresses. It decides as a host heap does."""
        return cls._create(_library.BACKEND_SIM, 0, capacity)

    @classmethod
    def _create(cls, backend: int, device: int, capacity: int | None) -> Heap:
        if capacity == 0:
            raise ValueError("a capacity of 0 holds nothing; None means the whole device")
        options = _library.Options(
            backend=backend,
            device=unsigned(device, "a device", 32),
            capacity=unsigned(capacity or 0, "a capacity"),
        )
        heap = cls(ask(Handle, "heap_create", ctypes.byref(options), size_of(options)))
        destroy_with(heap, "heap_destroy", heap._handle)
        return heap

    @property
    def _heap(self) -> Heap:  # type: ignore[override]
        return self

    def _target(self) -> Handle:
        return self._handle

    @functools.cached_property
    def _device(self) -> tuple[int, int]:
        """Its backend, and the number of its GPU."""
        backend, number = ctypes.c_uint32(), ctypes.c_uint32()
        call("heap_device", self._handle, ctypes.byref(backend), ctypes.byref(number))
        return backend.value, number.value

    def _find_stream(self, stream: StreamLike) -> Handle:
        """The library's handle for a `stream` argument, which lasts at least as long as the result does."""
        if stream is None:
            return self._stream()
        if isinstance(stream, Stream):
            return stream._handle
        handle, gpu = _streams.cuda_handle_of(stream), _streams.gpu_of(stream)
        if gpu is not None and gpu != self._device[1]:
            raise ValueError(f"the stream is of GPU {gpu}, and the heap of GPU {self._device[1]}")
        is_permanent = ctypes.c_bool(_streams.is_permanent(stream, handle))
        return TemporaryHandle(ask(Handle, "stream_of", self._handle, Handle(handle), is_permanent), "stream_destroy")

    def new_stream(self) -> Stream:
        """Another stream on the heap's device."""
        return Stream(ask(Handle, "stream_create", self._handle))

    @contextlib.contextmanager
    def no_compact(self) -> Iterator[None]:
        """Inside it the predictor says no and no block moves. Growing and remapping go on."""
        guard = ask(Handle, "no_compact", self._handle)
        try:
            yield
        finally:
            call("guard_destroy", guard)

    def capacity(self) -> int:
        """The most that the heap may reserve."""
        return ask_number("capacity", self._handle)

    def trim(self) -> int:
        """Gives every wholly free chunk back to the driver, and returns how many bytes that was."""
        return ask_number("trim", self._handle)

    def stats(self) -> Stats:
        """The bytes requested, allocated, active and reserved, with their peaks."""
        return ask_report(Stats, "get_stats", self._handle)

    def metrics(self) -> dict[str, int | float]:
        """What the heap has done for the job and what that cost, by name, for Prometheus or a training logger.

        It takes constant time. docs/monitoring.md says what each figure means.
        """
        return dataclasses.asdict(ask_report(Metrics, "get_metrics", self._handle))

    def work(self) -> Work:
        """The driver work done so far."""
        return ask_report(Work, "get_work", self._handle)

    def reset_peaks(self) -> None:
        """Sets each peak of `stats` to its current value, and the longest stall in `metrics` to zero."""
        call("reset_peaks", self._handle)

    def validate(self) -> None:
        """Checks the heap's own records, and raises if they are wrong."""
        call("validate", self._handle)

    def new_pool(self) -> Pool:
        """Addresses of their own, which can sleep."""
        handle = ask(Handle, "pool_create", self._handle)
        pool = Pool(self, lambda: handle)
        destroy_with(pool, "pool_destroy", handle)
        return pool

    def record(self, folder: str | os.PathLike[str], *, last_events: int | None = None) -> Recording:
        """Starts a trace for `vmheap replay` in a new file in `folder`.

        With `last_events` it keeps only that many of the newest events, in memory, so it can stay on for weeks.
        They are written whenever a request runs out of memory, and when the recording is saved or finished.
        """
        if b"\0" in os.fsencode(folder):
            raise ValueError("a folder's name cannot hold a null character")
        if last_events is None:
            return Recording(ask(Handle, "recorder_start", self._handle, os.fsencode(folder)))
        events = ctypes.c_size_t(unsigned(last_events, "a number of events"))
        return Recording(ask(Handle, "recorder_keep_last", self._handle, os.fsencode(folder), events))

    def save_recording(self) -> Path:
        """Brings the file of the recording that `FLAGS_vmm_record_dir` started up to date, and returns its path."""
        return Path(os.fsdecode(ask(ctypes.c_char_p, "save_recording", self._handle).value))

    def mark_step(self) -> None:
        """Says that a training step or a request has ended.

        Recordings note it. The heap itself finds the ends of steps without it.
        """
        call("mark_step", self._handle)


class Pool(_Allocator):
    """Addresses of their own, sharing a heap's capacity. From `Heap.new_pool` or `vmheap.torch.pool`."""

    def __init__(self, heap: Heap, get_handle: Callable[[], Handle]) -> None:
        self._heap = heap
        self._get_handle = get_handle

    def _target(self) -> Handle:
        return TemporaryHandle(ask(Handle, "pool_as_heap", self._get_handle()), "heap_destroy")

    def sleep(self, *, save_contents: bool = True) -> None:
        """Waits for the device and gives back the pool's physical memory. Its addresses stay.

        Until it wakes, nothing may touch its blocks or replay its graphs. Saved contents wait in host memory.
        """
        call("pool_sleep", self._get_handle(), ctypes.c_bool(save_contents))

    def wake(self) -> None:
        """Backs the same addresses with memory again. If it fails, the pool sleeps on and nothing is lost."""
        call("pool_wake", self._get_handle())

    def is_asleep(self) -> bool:
        """Whether it is asleep."""
        return bool(ask(ctypes.c_bool, "pool_is_asleep", self._get_handle()))


class Recording:
    """A trace being written, until `finish`, the end of a `with`, or the end of the process. From `Heap.record`."""

    def __init__(self, handle: Handle) -> None:
        self._path = Path(os.fsdecode(ask(ctypes.c_char_p, "recorder_path", handle).value))
        self._handle: Handle | None = handle

    @property
    def path(self) -> Path:
        """Its file."""
        return self._path

    def save(self) -> Path:
        """Brings its file up to date, and returns its path. The recording goes on, unless it is finished."""
        if self._handle is not None:
            call("recorder_save", self._handle)
        return self.path

    def finish(self) -> Path:
        """Saves it, ends it and returns its path, or raises if something cut it short."""
        handle, self._handle = self._handle, None
        if handle is not None:
            call("recorder_finish", handle)
        return self.path

    def __enter__(self) -> Recording:
        return self

    def __exit__(self, *exception: object) -> None:
        self.finish()
