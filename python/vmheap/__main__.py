"""`python -m vmheap train.py`: runs a Python program with vmheap as PyTorch's allocator."""

import os
import re
import sys

from ._errors import Error
from .torch import _build, _inherit

_USAGE = """\
usage: python -m vmheap [--cpu] (PROGRAM | -m MODULE | -c CODE) [ARGUMENT ...]
       python -m vmheap [--cpu] --prebuild
       python -m vmheap --check [--cpu] [--only NAME] [--report FILE]
       torchrun [OPTION ...] -m vmheap PROGRAM [ARGUMENT ...]

Runs a Python program, unchanged, with vmheap in place of PyTorch's CUDA allocator.
Python processes that the program starts use vmheap too. For a command that you cannot start
this way, such as `vllm serve`, set VMHEAP_TORCH=cuda instead.

  --cpu       manage CPU tensors instead, so that you can try vmheap with no GPU
  --prebuild  compile the small C++ library that connects vmheap to the installed PyTorch, and
              print its path. Otherwise that happens at first use. It needs no GPU
  --check     run test workloads under vmheap and under PyTorch's own allocator, and compare
              their results, memory and speed; see --check --help

Environment variables named FLAGS_* set how the allocator behaves, and `vmheap flags` lists them.
To find out why a job ran out of memory, see `vmheap replay --help`."""


def _interpreter_options() -> list[str]:
    """Those before `-m vmheap`, such as the `-u` of torchrun."""
    before = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv[1:])]
    if before[-1:] == ["vmheap"]:
        before.pop()
    if before:
        before[-1] = re.sub(r"m(vmheap)?$", "", before[-1])
    return [option for option in before if option != "-"]


def _mistake(own: set[str], arguments: list[str]) -> str | None:
    """Why the arguments that follow our own options are not a program to run."""
    if not arguments:
        return "name a program to run"
    if arguments[0].startswith("--"):
        return f"there is no option {arguments[0]}; a program's own options go after its name"
    if "--prebuild" in own:
        return "--prebuild runs no program, so give it alone"
    return None


def _main(arguments: list[str]) -> int:
    own = set()
    while arguments and arguments[0] in ("--cpu", "--prebuild", "--check", "--help", "-h"):
        own.add(arguments.pop(0))
    if "--check" in own:
        from . import _check

        return _check.main([*(own - {"--check"}), *arguments])
    target = "cpu" if "--cpu" in own else "cuda"
    if own & {"--help", "-h"}:
        print(_USAGE)
        return 0
    if "--prebuild" in own and not arguments:
        print(_build.prebuild(target))
        return 0
    if mistake := _mistake(own, arguments):
        print(f"{_USAGE}\n\nvmheap: {mistake}", file=sys.stderr)
        return 2
    if obstacle := _inherit.obstacle():
        raise Error(obstacle)
    # Becoming the program, with PyTorch not yet imported, leaves it exactly as it would be on its own.
    _inherit.bequeath(target)
    os.environ[_inherit.LAUNCHED] = str(os.getpid())
    os.execv(sys.executable, [sys.executable, *_interpreter_options(), *arguments])


if __name__ == "__main__":
    try:
        sys.exit(_main(sys.argv[1:]))
    except Error as error:
        sys.exit(f"vmheap: {error}")
