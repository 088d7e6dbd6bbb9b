"""What a heap reports. Sizes are in bytes. Each class has the fields of its C struct, in order."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Usage:
    """A number of bytes, and the most that it has been since the last reset."""

    current: int
    peak: int


@dataclass(frozen=True)
class Stats:
    """A heap's memory. `allocated` is `requested` rounded; `active` adds what awaits a stream or a graph."""

    requested: Usage
    allocated: Usage
    active: Usage
    reserved: Usage
    allocations: int
    frees: int
    failures: int


@dataclass(frozen=True)
class Work:
    """Driver work. The first four count chunks. `modelled_ms` comes from the cost model, not a clock."""

    created: int
    mapped: int
    unmapped: int
    released: int
    remapped_bytes: int
    host_waits: int
    stream_waits: int
    events_recorded: int
    modelled_ms: float


@dataclass(frozen=True)
class Prediction:
    """The predictor's answer, and which of its rules, 0 to 6, gave it. Rules 0 to 2 leave the figures 0."""

    needs_compact: bool
    rule: int
    requested_bytes: int
    largest_free_bytes: int


@dataclass(frozen=True)
class Compaction:
    """What making room did, and whether the request now fits."""

    fits: bool
    relocated_bytes: int
    largest_free_before: int
    largest_free_after: int
    reserved_before: int
    reserved_after: int
    work: Work
