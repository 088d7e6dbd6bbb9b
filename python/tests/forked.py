"""Tests that each need a fresh process on the stub. One server imports PyTorch, and forks for every test.

The server never uses CUDA, so each child can still choose its allocator and configure the driver.
"""

import functools
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile

import pytest


def forked(*allocators):
    """Runs the test once under each of "pytorch" and "vmheap" that is named, or with none named, just once.

    A violation of the driver's rules fails it.
    """

    def decorate(body):
        def test(gpu, allocator):
            if failure := _ask(gpu, "body", body.__module__, body.__name__, allocator):
                pytest.fail(failure, pytrace=False)

        test.body = body
        return pytest.mark.parametrize("allocator", allocators or [None])(test)

    return decorate


def pytest_on_vmheap(gpu, arguments, variables):
    """Runs pytest in a child that has these variables and vmheap. Returns its exit status and all that it printed."""
    return _ask(gpu, "pytest", arguments, {name: str(value) for name, value in variables.items()})


def _ask(gpu, *request):
    server = _server(**gpu)
    print(json.dumps(request), file=server.stdin, flush=True)
    return json.loads(server.stdout.readline())


@functools.cache
def _server(**gpu):
    """It ends with its standard input, when this process does."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("FLAGS_")}
    variables = inherited | gpu | {"OMP_NUM_THREADS": "1"}
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, __file__], env=variables, stdin=pipe, stdout=pipe, text=True)


def _run_body(module, name, allocator):
    """Returns why it failed, or None."""

    def run():
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        body = getattr(importlib.import_module(module), name).body
        if allocator == "vmheap":
            vmheap.torch.install()
        body()
        violations = driver.take_violations()
        assert not violations, violations

    try:
        return in_child(run)
    except ChildProcessError as error:
        return str(error)


def _run_pytest(arguments, variables):
    """The child exits as any program does, so the driver also judges what happens during the exit."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        child = os.fork()
        if child == 0:
            os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
            os.dup2(output.fileno(), sys.stdout.fileno())
            os.dup2(output.fileno(), sys.stderr.fileno())
            signal.alarm(PATIENCE_SECONDS)
            os.environ.update(variables)
            vmheap.torch.install()
            sys.exit(pytest.main(arguments))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        output.seek(0)
        return status, output.read()


if __name__ == "__main__":
    import gc

    import vmheap
    from stub import driver
    from stub.forking import PATIENCE_SECONDS, in_child

    # Otherwise each child's collector walks all of PyTorch's objects, and so copies their pages.
    gc.freeze()
    for line in sys.stdin:
        kind, *request = json.loads(line)
        answer = {"body": _run_body, "pytest": _run_pytest}[kind](*request)
        print(json.dumps(answer), flush=True)
