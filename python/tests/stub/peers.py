"""Other processes on the stub, in which a test calls functions."""

import contextlib
import ctypes
import errno
import multiprocessing
import os
import signal
import struct
from pathlib import Path

import torch.multiprocessing  # noqa: F401 (it makes pipes carry tensors)

import vmheap

from . import driver


class Peer:
    """A forked process under "vmheap" or "pytorch". Make it before this process uses CUDA or installs vmheap."""

    def __init__(self, allocator, **variables):
        self._pipe, theirs = multiprocessing.Pipe()
        arguments = (theirs, allocator, variables)
        self._process = multiprocessing.get_context("fork").Process(target=_serve, args=arguments)
        self._process.start()
        theirs.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        for counters in Path("/dev/shm").glob(f"torch_{self._process.pid}_*"):  # PyTorch removes them only at an exit
            counters.unlink(missing_ok=True)

    def call(self, function, *arguments):
        """Returns or raises what the function does there. Tensors travel as they do through any queue."""
        self._pipe.send((function, arguments))
        result, error = self._pipe.recv()
        if error is not None:
            raise error
        return result

    def kill(self):
        self._process.kill()
        self._process.join()

    @contextlib.contextmanager
    def stopped(self):
        os.kill(self._process.pid, signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)
        try:
            yield
        finally:
            os.kill(self._process.pid, signal.SIGCONT)


def _serve(pipe, allocator, variables):
    set_parent_death_signal = 1
    ctypes.CDLL(None).prctl(set_parent_death_signal, ctypes.c_ulong(signal.SIGKILL))
    os.environ.update(variables)
    if allocator == "vmheap":
        vmheap.torch.install()
    while True:
        try:
            pipe.send((_answer(pipe), None))
        except Exception as error:
            pipe.send((None, error.with_traceback(None)))


def _answer(pipe):
    """The arguments are dropped before the caller hears of the result."""
    function, arguments = pipe.recv()
    result = function(*arguments)
    del arguments
    violations = driver.take_violations()
    assert not violations, violations
    return result


def forbid_taking_descriptors():
    """Makes `pidfd_getfd` fail in this process, as it does in a container without the right to ptrace."""
    load_call_number, jump_if_equal, give = 0x20, 0x15, 0x06
    pidfd_getfd, fail_with, allow = 438, 0x0005_0000, 0x7FFF_0000
    steps = [
        (load_call_number, 0, 0, 0),
        (jump_if_equal, 0, 1, pidfd_getfd),
        (give, 0, 0, fail_with | errno.EPERM),
        (give, 0, 0, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl, set_no_new_privileges, set_seccomp, by_filter = ctypes.CDLL(None).prctl, 38, 22, 2
    assert prctl(set_no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert prctl(set_seccomp, ctypes.c_ulong(by_filter), program) == 0
