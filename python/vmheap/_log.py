"""Hands the library's log to the logger named "vmheap".

The library never calls into Python. A message arises on whichever thread is allocating, perhaps one of autograd's that
holds a lock of PyTorch's, and waiting for the GIL there could deadlock. So the library queues its messages, and Python
takes them: after each of its own calls, and from a thread when a framework is calling the library directly.

The library queues every level, and the logger's level is applied as messages are taken. That is why a level that is set
later takes effect.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import logging
import os
import threading

_POLL_SECONDS = 0.2
# A handler that never returns must not keep the process from ending.
_EXIT_TIMEOUT_SECONDS = 2.0

_logger = logging.getLogger("vmheap")
_library: ctypes.CDLL | None = None
_poller: _Poller | None = None
_this_thread = threading.local()


class LogMessage(ctypes.Structure):
    _fields_ = (("text", ctypes.c_char_p), ("time", ctypes.c_double), ("level", ctypes.c_uint64))


_MESSAGE_SIZE = ctypes.c_size_t(ctypes.sizeof(LogMessage))


def flush_log() -> None:
    """Passes the heaps' waiting messages to the logger named "vmheap" now.

    That happens by itself after each call into this package, at exit, and five times a second under PyTorch.
    """
    library = _library
    if library is None or not library.vmheap_log_has_messages():
        return
    # A handler may call a heap, which comes back here.
    if getattr(_this_thread, "is_flushing", False):
        return
    _this_thread.is_flushing = True
    try:
        message = LogMessage()
        while True:
            library.vmheap_log_take(_logger.getEffectiveLevel(), ctypes.byref(message), _MESSAGE_SIZE)
            if message.text is None:
                return
            _pass_on(message)
    finally:
        _this_thread.is_flushing = False


def _pass_on(message: LogMessage) -> None:
    if not _logger.isEnabledFor(message.level):
        return
    text = message.text.decode(errors="replace")
    record = _logger.makeRecord(_logger.name, message.level, "vmheap", 0, "%s", (text,), None)
    record.relativeCreated -= (record.created - message.time) * 1000
    record.created, record.msecs = message.time, float(int(message.time % 1 * 1000))
    _logger.handle(record)


class _Poller(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="vmheap log", daemon=True)
        self.must_stop = threading.Event()

    def run(self) -> None:
        while not self.must_stop.wait(_POLL_SECONDS):
            flush_log()


def connect(library: ctypes.CDLL) -> None:
    """Has the library queue its log. Call it once, when the library is loaded."""
    global _library
    library.vmheap_log_has_messages.restype = ctypes.c_bool
    _library = library
    library.vmheap_log_to_queue(logging.INFO)
    atexit.register(_disconnect)
    os.register_at_fork(after_in_child=_reconnect_in_child)


def start_polling() -> None:
    """For a framework that calls the library without passing through Python. A second call does nothing."""
    global _poller
    if _poller is None:
        poller = _Poller()
        # A process that is ending, or may have no more threads, still gets its messages from `flush_log`.
        with contextlib.suppress(RuntimeError):
            poller.start()
            _poller = poller


def _reconnect_in_child() -> None:
    """The queue and its messages are the parent's, and the polling thread has not survived the fork."""
    global _poller
    if _library is None:
        return
    _library.vmheap_log_to_queue(logging.INFO)
    if _poller is not None:
        _poller = None
        start_polling()


def _disconnect() -> None:
    """Runs before `logging` shuts down, since exit handlers run in reverse. Later warnings go to standard error."""
    global _library
    if _poller is not None:
        _poller.must_stop.set()
        _poller.join(_EXIT_TIMEOUT_SECONDS)
    flush_log()
    library, _library = _library, None
    if library is not None:
        library.vmheap_log_to(logging.WARNING, None, None)
