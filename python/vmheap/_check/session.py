"""What the stages of one check share: the machine, the clock, and the way to start a workload's processes."""

import dataclasses
import functools
import itertools
from pathlib import Path

from .._errors import Error
from ..torch import _build
from . import processes, timer, worker
from .allocators import Allocator
from .results import Machine, Run
from .trial import Workload

# Compiling kernels for the first time takes far longer than any other run.
_TIMEOUTS_TO_COMPILE = 4


class Session:
    def __init__(self, *, on_cpu: bool, scratch: Path, timeout: float, deadline: float) -> None:
        """Looks at the machine, and raises if it has nothing to check."""
        self.scratch = scratch
        self.timeout = timeout
        self.machine, self.start_method = _examine(on_cpu, timeout)
        # All searches for a smallest limit stop at the first. The slow ones, which start processes, stop at the second.
        self.deadline = deadline
        self.stage_deadline = deadline
        self._launches = itertools.count()

    def build(self) -> list[str]:
        """Builds the C++ layer and the timer, once. Raises if there is no layer, and returns notes on the timer."""
        built = self._built
        if isinstance(built, Error):
            raise built
        return [built] if isinstance(built, str) else []

    @functools.cached_property
    def _built(self) -> Path | str | Error:
        """The timer, or why there is no timer, or why there is no layer."""
        try:
            layer = _build.layer(self.machine.target)
        except Error as error:
            return error
        try:
            return timer.build(self.machine.target, layer, self.scratch)
        except Error as error:
            return f"the time inside the allocator was not measured: {error}"

    def run(self, workload: Workload, allocator: Allocator, limit: int | None = None) -> Run:
        """One run, in a new process for each rank."""
        runs = self._launch(workload, allocator, limit, search=None)
        return runs[-1]

    def run_and_search(
        self, workload: Workload, allocator: Allocator, limit: int | None, earlier: list[Run]
    ) -> list[Run]:
        """One run in a new process, which then goes on with the search for as long as it safely can."""
        # A rank that runs out of memory leaves the others waiting for it.
        can_go_on = not workload.captures and self._ranks(workload) == 1
        return self._launch(workload, allocator, limit, search=earlier if can_go_on else None)

    def _ranks(self, workload: Workload) -> int:
        if not workload.distributed:
            return 1
        return self.machine.devices if self.machine.target == "cuda" else 2

    def _launch(
        self, workload: Workload, allocator: Allocator, limit: int | None, search: list[Run] | None
    ) -> list[Run]:
        job = worker.Job(
            workload=workload,
            allocator=allocator,
            machine=self.machine,
            timer=self._built if isinstance(self._built, Path) else None,
            limit=limit,
            search=search,
            deadline=self.deadline,
            ranks=self._ranks(workload),
            rendezvous=self.scratch / f"rendezvous-{next(self._launches)}",
        )
        tasks = [functools.partial(worker.work, job, rank) for rank in range(job.ranks)]
        timeout = self.timeout * (_TIMEOUTS_TO_COMPILE if workload.compiles else 1)
        ended = processes.run(tasks, timeout=timeout, method=self.start_method)

        runs: list[Run] = [run for of_rank in ended.messages for run in of_rank]
        if job.ranks > 1 and (stopped := [run for run in runs if not run.completed]):
            # Once one rank has run out of memory, the others may fail for the lack of it.
            return [min(stopped, key=lambda run: run.ending == "failed")]
        if job.ranks > 1:
            runs = [] if ended.failure else [_of_all_ranks(runs)]
        if not runs or (ended.failure and runs[-1].ending != "failed"):
            reason = ended.failure or "ended without a result"
            runs.append(Run(limit_bytes=None if runs else limit, ending="failed", reason=reason, output=ended.output))
        return runs


def _examine(on_cpu: bool, timeout: float) -> tuple[Machine, processes.StartMethod]:
    """Forking saves each process the seconds that importing PyTorch takes.

    It works as long as no import has started CUDA. Another package's may have, so `spawn` gets a second try.
    """
    task = functools.partial(worker.describe_machine, on_cpu)
    methods: list[processes.StartMethod] = ["fork", "spawn"]
    for method in methods:
        ended = processes.run([task], timeout=timeout, method=method)
        answer = next(iter(ended.messages[0]), None)
        if isinstance(answer, Machine):
            return answer, method
    if isinstance(answer, Error):
        raise Error(f"{answer}. See nvidia-smi and CUDA_VISIBLE_DEVICES, or add --cpu to check CPU tensors.")
    raise Error(f"PyTorch does not work here, even without vmheap. A first process {ended.failure}:\n{ended.output}")


def _of_all_ranks(runs: list[Run]) -> Run:
    """Every rank's results, and the worst rank's figures."""

    def most(figures: list[int | None]) -> int | None:
        return max((figure for figure in figures if figure is not None), default=None)

    times = [run.allocator_time for run in runs if run.allocator_time]
    return dataclasses.replace(
        runs[0],
        digests=[" ".join(step).strip() for step in zip(*(run.digests for run in runs), strict=True)],
        step_ms=[max(step) for step in zip(*(run.step_ms for run in runs), strict=True)],
        peak_requested_bytes=most([run.peak_requested_bytes for run in runs]),
        peak_reserved_bytes=most([run.peak_reserved_bytes for run in runs]),
        remapped_chunks=most([run.remapped_chunks for run in runs]),
        allocator_time=max(times, key=lambda it: it.total_ms, default=None),
    )
