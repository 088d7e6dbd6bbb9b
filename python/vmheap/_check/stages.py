"""The list of stages, and the two that run a program instead of a workload."""

import functools
import json
import os
import shutil
import sys
import sysconfig
from collections.abc import Callable
from typing import Any, TypeVar

from .. import _library
from . import colocated, cupy_stage, processes
from .comparison import compare
from .results import StageResult
from .session import Session
from .trial import Trial, Workload

Stage = Callable[[Session], StageResult]
_Function = TypeVar("_Function", bound=Callable[[Trial], None])

# In the order in which they run.
STAGES: dict[str, Stage] = {}

# The doctor has time limits of its own, which add up to about four minutes.
_TIMEOUTS_FOR_THE_DOCTOR = 3

_PROGRAM = """
import sys, torch, vmheap
target = sys.argv[1]
assert vmheap.torch.is_installed(target), "the launcher did not install vmheap"
kept = torch.arange(1 << 20).to(target)
assert vmheap.torch.heap().stats().requested.current >= kept.nbytes, "the tensor is not on the heap"
assert kept[-1].item() == (1 << 20) - 1, "the tensor has changed"
"""


def workload(name: str, **options: Any) -> Callable[[_Function], _Function]:
    """Makes a function of a `Trial` into a stage that compares the allocators. The options are `Workload`'s."""

    def register(function: _Function) -> _Function:
        STAGES[name] = functools.partial(compare, Workload(function=function, **options))
        return function

    return register


def doctor(session: Session) -> StageResult:
    """`vmheap doctor`, whose report becomes part of this one."""
    # `pip install --target` puts commands in `bin`, beside the package.
    folders = [_library.FOLDER.parent / "bin", sysconfig.get_path("scripts"), os.environ.get("PATH", "")]
    command = shutil.which("vmheap", path=os.pathsep.join(map(str, folders)))
    if command is None:
        return StageResult(outcome="failed", detail="the `vmheap` command is missing; install the package with pip")
    on_gpu = session.machine.target == "cuda"
    path = session.scratch / "doctor.json"
    arguments = [command, "doctor", "--no-provoke", "--report", str(path)]
    task = functools.partial(processes.execute, arguments)
    ended = processes.run([task], timeout=session.timeout * _TIMEOUTS_FOR_THE_DOCTOR)
    try:
        report = json.loads(path.read_text())
    except (OSError, ValueError):
        report = None

    result = StageResult(outcome="failed", detail="", output=ended.output, doctor=report)
    if ended.failure or report is None:
        result.detail = f"`vmheap doctor` {ended.failure or 'wrote no report'}"
        result.notes = _failures_in(report or {})
    elif on_gpu and report["no_gpu"]:
        result.detail = f"PyTorch has a GPU, but the doctor found none: {report['no_gpu']}"
    else:
        result.outcome = "passed"
        result.detail = "it examined the host driver, and no GPU" if report["no_gpu"] else "it found nothing wrong"
        if report.get("prices"):
            result.notes.append(f"FLAGS_vmm_prices={report['prices']['flag']}")
    return result


def _failures_in(report: dict[str, Any]) -> list[str]:
    findings = [finding for part in ("conformance", "heap", "probes") for finding in report.get(part, [])]
    failed = [f"{it['name']}: {it['detail']}" for it in findings if it["outcome"] == "failed"]
    return failed + list(report.get("errors", []))


def launcher(session: Session) -> StageResult:
    """A program under `python -m vmheap`. Unlike a workload, it has no timer, and runs its exit handlers."""
    session.build()
    target = session.machine.target
    arguments = [sys.executable, "-m", "vmheap", *(["--cpu"] if target == "cpu" else []), "-c", _PROGRAM, target]
    ended = processes.run([functools.partial(processes.execute, arguments)], timeout=session.timeout)
    if ended.failure:
        return StageResult(outcome="failed", detail=f"the program {ended.failure}", output=ended.output)
    return StageResult(outcome="passed", detail="a program started on vmheap, and exited with a tensor alive")


STAGES.update(doctor=doctor, launcher=launcher, cupy=cupy_stage.stage, colocated=colocated.stage)
