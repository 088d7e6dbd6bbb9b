"""The figures behind `Heap.metrics`."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Metrics:
    """The fields of `vmheap_metrics`, in order. docs/monitoring.md says what each means."""

    capacity_bytes: int
    reserved_bytes: int
    peak_reserved_bytes: int
    allocated_bytes: int
    peak_allocated_bytes: int
    awaiting_bytes: int
    stranded_bytes: int
    allocations: int
    failures: int
    rescued_requests: int
    compactions: int
    defrag_remapped_bytes: int
    copied_bytes: int
    moved_blocks: int
    host_waits: int
    stream_waits: int
    stalls: int
    driver_seconds: float
    wait_seconds: float
    longest_stall_seconds: float
