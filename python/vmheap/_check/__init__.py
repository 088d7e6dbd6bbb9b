"""`python -m vmheap --check`: runs workloads under PyTorch's allocators and under vmheap, and compares them.

The check is a list of stages (`stages`), most of which are workloads (`workloads`). For a workload, `comparison` has
`session` start a process for each allocator, `worker` runs it there, and `verdict` judges the results.

Two things must stay true. This process imports PyTorch but never starts CUDA, installs an allocator or runs a thread,
since the workloads' processes are forked from it. And nothing imports PyTorch before the environment is prepared,
which is why the imports below are inside functions.
"""

import argparse
import contextlib
import gc
import importlib
import math
import os
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import TYPE_CHECKING

from .._errors import Error
from ..torch import _build, _inherit
from . import processes
from .report import Report, describe
from .results import StageResult

if TYPE_CHECKING:
    from .session import Session
    from .stages import Stage

_NOTHING_FAILED, _SOMETHING_FAILED, _COULD_NOT_CHECK, _INTERRUPTED = 0, 1, 2, 130

# Each of these would choose an allocator, or change one, behind the check's back.
_REMOVED_VARIABLES = (
    _inherit.VARIABLE,
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_NO_CUDA_MEMORY_CACHING",
    "FLAGS_gpu_memory_limit_mb",
    "FLAGS_vmm_late_unmap",
)
_DEFAULT_VARIABLES = {
    # cuBLAS repeats its results across streams only with a workspace of a fixed size.
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    # The ranks are all on this machine, which may have no network.
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def main(arguments: list[str]) -> int:
    """Returns the exit status."""
    options = _parser().parse_args(arguments)
    # Being told to stop then unwinds as Ctrl-C does, and that kills the running stage's processes.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with (
            tempfile.TemporaryDirectory(prefix="vmheap-check-", ignore_cleanup_errors=True) as scratch,
            contextlib.nullcontext() if options.cpu else processes.driver_kept_open(),
        ):
            return _check(options, Path(scratch))
    except Error as error:
        print(f"vmheap: {error}", file=sys.stderr)
        return _COULD_NOT_CHECK
    except KeyboardInterrupt:
        print("\nvmheap: the check was interrupted; its report has the stages that had ended", file=sys.stderr)
        return _INTERRUPTED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m vmheap --check",
        description="Tests the GPU's driver, and then runs small PyTorch programs under vmheap and under PyTorch's own "
        "allocators, to compare their results, memory and speed. Use an idle GPU: the check fills its memory.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--cpu", action="store_true", help="use CPU tensors, and skip the stages that need a GPU")
    add("--only", metavar="NAME", action="append", default=[], help="run this stage alone; may be repeated")
    add(
        "--report",
        metavar="FILE",
        type=Path,
        default="vmheap-check.json",
        help="where to write the JSON report; default: %(default)s",
    )
    add(
        "--budget",
        metavar="SECONDS",
        type=_seconds,
        help="the total time to aim for. The searches for the least memory that each program needs are cut short to "
        "meet it; default: 480, or 60 with --cpu",
    )
    add(
        "--timeout",
        metavar="SECONDS",
        type=_seconds,
        default=90,
        help="how long one run of a workload may take before it counts as hung; default: %(default)s",
    )
    return parser


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
    return seconds


def _check(options: argparse.Namespace, scratch: Path) -> int:
    deadline = time.monotonic() + (options.budget or (60 if options.cpu else 480))
    _prepare_environment(scratch, on_cpu=options.cpu)
    stages = _chosen_stages(options.only)

    from .session import Session

    _import_for_the_workloads()  # before the session finds out whether forking still works
    session = Session(on_cpu=options.cpu, scratch=scratch, timeout=options.timeout, deadline=deadline)
    machine = session.machine
    report = Report(options.report, machine)
    report.save(finished=False)
    count = f"{machine.devices} x " if machine.devices > 1 else ""
    print(f"{count}{machine.name}, PyTorch {machine.torch_version}\n", flush=True)

    for index, (name, stage) in enumerate(stages.items()):
        now, stages_left = time.monotonic(), len(stages) - index
        session.stage_deadline = now + (deadline - now) / stages_left
        result = _run_stage(stage, session)
        result.name, result.seconds = name, time.monotonic() - now
        report.stages.append(result)
        report.save(finished=stages_left == 1)
        print(f"{name:19}{describe(result)}", flush=True)

    for part in filter(None, [report.table(), report.summary()]):
        print(f"\n{part}", flush=True)
    return _SOMETHING_FAILED if report.names("failed") else _NOTHING_FAILED


def _prepare_environment(scratch: Path, *, on_cpu: bool) -> None:
    for name in _REMOVED_VARIABLES:
        os.environ.pop(name, None)
    for name, value in _DEFAULT_VARIABLES.items():
        os.environ.setdefault(name, value)
    # With one cache for the whole check, every allocator runs the very same compiled kernels.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(scratch / "inductor")
    os.environ["TRITON_CACHE_DIR"] = str(scratch / "triton")
    if on_cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        # The workloads are then so small that larger chunks would seldom be wholly free.
        os.environ.setdefault("FLAGS_vmm_chunk_size_in_mb", "2")


def _chosen_stages(names: list[str]) -> dict[str, "Stage"]:
    _build.import_torch()
    from . import workloads  # noqa: F401 (it adds its stages to the list)
    from .stages import STAGES

    for name in names:
        if name not in STAGES:
            raise Error(f"there is no stage {name!r}. The stages are: {', '.join(STAGES)}")
    return {name: stage for name, stage in STAGES.items() if name in names or not names}


def _import_for_the_workloads() -> None:
    """Imports, once, what each of their processes would take seconds to import."""
    for module in ("torch._dynamo", "torch._inductor.config", "torch.distributed.fsdp"):
        importlib.import_module(module)
    gc.freeze()  # their collections then pass over all of this


def _run_stage(stage: "Stage", session: "Session") -> StageResult:
    try:
        return stage(session)
    except Error as error:
        return StageResult(outcome="failed", detail=str(error))
    except Exception as error:
        return StageResult(
            outcome="failed", detail=f"the check itself failed: {error!r}", output=traceback.format_exc()
        )
