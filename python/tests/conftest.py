"""An allocator is installed once and for good, so most tests run in a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import forked
import stub

PROGRAMS = Path(__file__).parent / "programs"
FAILURE = "any failure"
INSIDE = "VMHEAP_TEST_IS_ON_STUB"
# The bundle sets this for the tests of python/bundle/gpu_tests.txt, which then run on a real GPU instead of the stub.
ON_GPU = "VMHEAP_TEST_ON_GPU" in os.environ
# Importing PyTorch reads no variable that begins like this. A test that sets only these is forked after the import.
READ_LATE = ("STRICT_CUDA_", "FLAGS_", "HF_")


def pytest_configure(config):
    config.addinivalue_line(
        "markers",
        "on_stub(**variables): run in a new process, under vmheap, on the strict test driver",
    )


def run(*command, status=0, **variables):
    """Runs a command with more variables, checks its exit status, and returns all that it printed."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("FLAGS_")}
    environment = inherited | {"OMP_NUM_THREADS": "1"} | {name: str(it) for name, it in variables.items()}
    result = subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=400
    )
    expect_status(status, result.returncode, result.stdout)
    return result.stdout


def expect_status(expected, actual, output):
    if actual == 0 if expected is FAILURE else actual != expected:
        pytest.fail(f"exit status {actual}, not {expected}:\n{output[-8000:]}", pytrace=False)


def python(*arguments, **options):
    return run(sys.executable, *arguments, **options)


def command(*arguments, **options):
    """Runs the `vmheap` command that was installed with the package."""
    return run(Path(sys.executable).with_name("vmheap"), *arguments, **options)


@pytest.fixture(scope="session")
def gpu(tmp_path_factory):
    """The variables that put a process on the stub. A violation makes its exit status 86."""
    return {} if ON_GPU or INSIDE in os.environ else stub.build(tmp_path_factory.mktemp("stub"))


@pytest.fixture(scope="session", autouse=True)
def _layer_cache(tmp_path_factory):
    os.environ.setdefault("VMHEAP_CACHE_DIR", str(tmp_path_factory.mktemp("layers")))


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    marker = pyfuncitem.get_closest_marker("on_stub")
    if marker is None or INSIDE in os.environ:
        return None
    gpu, variables = pyfuncitem._request.getfixturevalue("gpu"), marker.kwargs | {INSIDE: 1}
    test = f"{pyfuncitem.path}::{pyfuncitem.name}"
    arguments = ["-q", "--tb=short", "--disable-plugin-autoload", "-pno:logging", "-pno:cacheprovider", test]
    if all(name.startswith(READ_LATE) for name in marker.kwargs):
        status, output = forked.pytest_on_vmheap(gpu, arguments, variables)
        expect_status(0, status, output)
    else:
        output = python("-m", "vmheap", "-m", "pytest", *arguments, **(gpu | variables))
    assert "1 passed" in output
    return True
