"""The stage `colocated`: a trainer and an inference engine take turns on one GPU, as in reinforcement learning.

In each round the engine sleeps while the trainer fragments its memory. The engine then wakes, and the trainer sends it
new weights as CUDA tensors and fragments again before the engine copies them. All contents are written and verified by
copies, so the stage means the same on a device that computes nothing.
"""

import functools
import multiprocessing
from dataclasses import dataclass
from multiprocessing.connection import Connection

import torch

from . import processes
from .allocators import DEFAULT, VMHEAP, Allocator, Installed
from .processes import Send
from .results import MIB, Machine, StageResult
from .session import Session
from .sleeping_pool import SleepingPool

_ROUNDS = 6
# Elements of int32. Several share a chunk, and the last spans chunks.
_WEIGHT_SIZES = [1, 300, 70_001, 1_000_003, 5_000_011]
_CACHE_BYTES = 256 * MIB
# The driver's own use of memory varies. Losing the weights in each round would take three times this.
_DRIVER_SLACK_BYTES = 32 * MIB


@dataclass(frozen=True)
class Usage:
    """A process's view at the end of a round, when both are idle."""

    allocated: int
    reserved: int
    used_on_device: int
    # Remapped during this round, while the engine had the weights open.
    remapped_chunks: int = 0


def stage(session: Session) -> StageResult:
    if session.machine.target != "cuda":
        return StageResult(outcome="skipped", detail="only GPU memory is shared through the allocator")
    session.build()
    remapped = 0
    for allocator in (DEFAULT, VMHEAP):
        ends = multiprocessing.Pipe()
        with ends[0], ends[1]:
            roles = zip((_train, _serve), ends, strict=True)
            tasks = [functools.partial(role, allocator, session.machine, end) for role, end in roles]
            ended = processes.run(tasks, timeout=session.timeout, method=session.start_method)
        trainer, engine = ended.messages
        problem = (
            f"a process {ended.failure}" if ended.failure else growth("trainer", trainer) or growth("engine", engine)
        )
        if problem:
            whose = (
                "under vmheap" if allocator.is_vmheap else "it fails without vmheap, so it says nothing about vmheap"
            )
            return StageResult(outcome="failed", detail=f"{whose}: {problem}", output=ended.output)
        remapped += sum(usage.remapped_chunks for usage in trainer)
    if not remapped:
        return StageResult(
            outcome="skipped", detail="it ran to the end, but nothing was remapped while weights were shared"
        )
    detail = f"{_ROUNDS} rounds of weights arrived intact, and memory stayed flat"
    return StageResult(outcome="passed", detail=f"{detail}; {remapped} chunks were remapped while they were shared")


def growth(role: str, rounds: list[Usage]) -> str | None:
    """The first round loads kernels and fills caches, so the others are held against the second."""
    settled = rounds[1]
    for number, usage in enumerate(rounds[2:], 3):
        for what, grown, allowed in [
            ("allocated memory", usage.allocated - settled.allocated, 0),
            ("reserved memory", usage.reserved - settled.reserved, 0),
            ("view of the device's memory", usage.used_on_device - settled.used_on_device, _DRIVER_SLACK_BYTES),
        ]:
            if grown > allowed:
                return f"the {role}'s {what} grew by {grown / MIB:.1f} MiB from round 2 to round {number}"
    return None


def _values(round_number: int, index: int) -> torch.Tensor:
    """What a weight holds in a round. It differs from every other at every place."""
    first = (round_number * len(_WEIGHT_SIZES) + index) << 24
    return torch.arange(first, first + _WEIGHT_SIZES[index], dtype=torch.int32)


def _usage(remapped_chunks: int = 0) -> Usage:
    free, total = torch.cuda.mem_get_info()
    return Usage(torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), total - free, remapped_chunks)


def _fragment() -> None:
    """Leaves holes between live tensors, and then needs more in one piece than any hole has."""
    activations = [torch.ones(48 * MIB, dtype=torch.uint8, device="cuda") for _ in range(8)]
    del activations[::2]
    torch.ones(160 * MIB, dtype=torch.uint8, device="cuda")


def _train(allocator: Allocator, machine: Machine, engine: Connection, send: Send) -> None:
    installed = Installed(allocator, machine, 0, None)
    # One weight is kept and sent again in every round. The others are made anew, and dropped as soon as they are sent.
    kept = _values(0, 0).cuda()
    for round_number in range(_ROUNDS):
        engine.recv()  # it is asleep
        _fragment()
        torch.cuda.empty_cache()
        kept.copy_(_values(round_number, 0))
        engine.send([kept, *(_values(round_number, index).cuda() for index in range(1, len(_WEIGHT_SIZES)))])

        engine.recv()  # it is awake, and has opened the weights
        remapped_before = installed.remapped_chunks()
        _fragment()
        remapped = installed.remapped_chunks() - remapped_before
        torch.cuda.synchronize()
        engine.send("copy them")

        engine.recv()  # it has let them go
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()
        send(_usage(remapped))
        engine.send("next round")
    del kept
    torch.cuda.ipc_collect()  # which also removes PyTorch's file of counters
    if installed.heap:
        installed.heap.validate()


def _serve(allocator: Allocator, machine: Machine, trainer: Connection, send: Send) -> None:
    Installed(allocator, machine, 0, None)
    memory = SleepingPool()
    with torch.cuda.use_mem_pool(memory.pool):
        weights = [torch.empty(size, dtype=torch.int32, device="cuda") for size in _WEIGHT_SIZES]
        cache = torch.empty(_CACHE_BYTES, dtype=torch.uint8, device="cuda")
    if not all(memory.holds(tensor) for tensor in [*weights, cache]):
        raise AssertionError("a tensor of the pool is not in its allocator's memory, so sleeping would not free it")

    for round_number in range(_ROUNDS):
        memory.sleep()
        trainer.send("asleep")
        received = trainer.recv()
        memory.wake()
        trainer.send("opened")

        trainer.recv()  # it has fragmented its memory around them
        for index, weight in enumerate(weights):
            weight.copy_(received[index])
        del received
        cache.zero_()
        for index, weight in enumerate(weights):
            if not torch.equal(weight.cpu(), _values(round_number, index)):
                raise AssertionError(f"weight {index} arrived with wrong contents in round {round_number + 1}")
        trainer.send("done")

        trainer.recv()  # it has given its memory back
        send(_usage())
