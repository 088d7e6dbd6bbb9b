"""What a heap reports. Sizes are in bytes. Each class has the fields of its C struct, in order, and may gain more."""

from dataclasses import dataclass

from ._rule import Rule


@dataclass(frozen=True, kw_only=True)
class Usage:
    """A number of bytes, and the most that it has been since the last reset."""

    current: int
    peak: int


@dataclass(frozen=True, kw_only=True)
class Stats:
    """A heap's memory.

    `allocated` is `requested` rounded; `active` adds what awaits a stream or a graph; `reserved` is physical memory.
    The rest count non-empty blocks ever allocated, those freed, and requests that ran out of memory.
    """

    requested: Usage
    allocated: Usage
    active: Usage
    reserved: Usage
    allocations: int
    frees: int
    failures: int


@dataclass(frozen=True, kw_only=True)
class Work:
    """Driver work.

    The first four count chunks. `remapped_bytes` were mapped beyond the growth of peak reserved. The waits are those
    that the heap imposed on the host and on streams. `modelled_ms` comes from the cost model, not a clock.
    """

    created: int
    mapped: int
    unmapped: int
    released: int
    remapped_bytes: int
    host_waits: int
    stream_waits: int
    events_recorded: int
    modelled_ms: float


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """The predictor's answer, and the `Rule` that gave it.

    The figures are the batch's rounded total and the stream's largest free span. They are 0 if one of the first three
    rules decided.
    """

    needs_compact: bool
    rule: int
    requested_bytes: int
    largest_free_bytes: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "rule", Rule(self.rule))


@dataclass(frozen=True, kw_only=True)
class Compaction:
    """What making room did, and whether the request now fits.

    `relocated_bytes` are in free chunks that changed address. `largest_free_*` is the stream's largest free span.
    `requested_bytes` is the rounded total that room was wanted for. The last two count what moved of movable blocks.
    """

    fits: bool
    relocated_bytes: int
    largest_free_before: int
    largest_free_after: int
    reserved_before: int
    reserved_after: int
    work: Work
    requested_bytes: int = 0
    copied_bytes: int = 0
    moved_blocks: int = 0
