#!/usr/bin/env python3
"""Compare vmheap with PyTorch's CUDA caching allocator, without a GPU, and print Markdown tables."""

import argparse
import re
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from allocators import Allocator, PyTorch, RunError, Vmheap, build_harness, torch_version, whole_pages
from rows import Trace, TraceError, pack

ROOT = Path(__file__).resolve().parents[2]
GIB = 1 << 30
ROOMY_BYTES = 160 * GIB
OUT_OF_MEMORY = "out of memory"
PAIR_SIZES = {"4 KiB": (4 << 10, 4 << 10), "256 B to 4 MiB": (256, 4 << 20)}


def print_table(title: str, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print a section with one table, all but whose first column is right-aligned."""
    print(f"\n## {title}\n")
    for cells in [headings, ["---", *["---:"] * (len(headings) - 1)], *rows]:
        print(f"| {' | '.join(cells)} |", flush=True)


def label(trace: Trace) -> str:
    """The trace's name, with Markdown's punctuation escaped."""
    return re.sub(r"[\\`*_|<>\[\]&~]", r"\\\g<0>", " ".join(trace.name.split()))


def above_peak(trace: Trace, percent: int) -> int:
    """A device that much larger than the trace's peak."""
    return whole_pages(trace.peak_bytes * (100 + percent) // 100)


def utilisation(allocator: Allocator, trace: Trace) -> str:
    outcome = allocator.replay(trace, ROOMY_BYTES)
    return f"{trace.peak_bytes / outcome.peak_reserved_bytes:.1%}" if outcome else OUT_OF_MEMORY


def fit(allocator: Allocator, trace: Trace) -> str:
    return "yes" if allocator.replay(trace, above_peak(trace, 1)) else "no"


def driver_work(allocator: Allocator, trace: Trace) -> str:
    outcome = allocator.replay(trace, above_peak(trace, 2), grow_until_full=True)
    return f"{outcome.remapped_bytes / GIB:.1f} / {outcome.host_waits}" if outcome else OUT_OF_MEMORY


def smallest_device(allocator: Allocator, trace: Trace) -> str:
    capacity = allocator.min_capacity(trace)
    return f"{capacity / GIB:.2f} ({capacity / trace.peak_bytes:.2%})" if capacity else OUT_OF_MEMORY


def print_speed(traces: Sequence[Trace], ours: Vmheap, theirs: Sequence[PyTorch]) -> None:
    """Time the allocators back to back on each trace, so that they meet the same noise."""
    allocators: list[Allocator] = [ours, *theirs]
    rows, ratios = [], []
    for trace in traces:
        times = [allocator.ns_per_op(trace, ROOMY_BYTES) for allocator in allocators]
        faster_mode = min(filter(None, times[1:]), default=None)
        ratio = faster_mode / times[0] if faster_mode and times[0] else None
        if ratio:
            ratios.append(ratio)
        cells = [f"{time:.0f}" if time else OUT_OF_MEMORY for time in times]
        rows.append([label(trace), *cells, f"{ratio:.2f}" if ratio else ""])
    if ratios:
        rows.append(["Geometric mean", *[""] * len(allocators), f"{statistics.geometric_mean(ratios):.2f}"])
    headings = ["Trace", *(allocator.name for allocator in allocators), "PyTorch's faster mode / vmheap"]
    print_table("CPU ns per operation, least of five warm passes", headings, rows)


def print_pairs(modes: Sequence[PyTorch]) -> None:
    rows = []
    for name, sizes in PAIR_SIZES.items():
        for threads in (1, 2):
            results = [mode.pairs(ROOMY_BYTES, threads, *sizes) for mode in modes]
            rows.append([name, str(threads), *(f"{nanos:.0f} ({cores:.1f})" for nanos, cores in results)])
    headings = ["Sizes", "Threads", *(mode.name for mode in modes)]
    print_table("Wall ns per free and allocation (busy cores)", headings, rows)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "traces",
        nargs="*",
        type=Path,
        default=sorted(ROOT.glob("traces/*.csv.gz")),
        metavar="TRACE",
        help="a version-1 CSV trace, gzipped or not (default: traces/*.csv.gz)",
    )
    parser.add_argument(
        "--vmheap",
        type=Path,
        default=ROOT / "target/release/vmheap",
        metavar="PATH",
        help="the vmheap command (default: target/release/vmheap)",
    )
    parser.add_argument("--min-capacity", action="store_true", help="also find each smallest device")
    parser.add_argument("--micro", action="store_true", help="also time PyTorch on one and two threads")
    arguments = parser.parse_args()
    if not arguments.vmheap.is_file():
        parser.error(f"{arguments.vmheap} is not a file: run `cargo build --release -p vmheap-cli`")
    return arguments


def compare(arguments: argparse.Namespace, scratch: Path) -> None:
    traces = [pack(path, scratch / str(index)) for index, path in enumerate(arguments.traces)]
    harness = build_harness(ROOT / "target/pytorch")
    ours = Vmheap(arguments.vmheap.resolve())
    theirs = [PyTorch(harness, expandable=False), PyTorch(harness, expandable=True)]
    allocators: list[Allocator] = [ours, *theirs]

    def print_each(title: str, cell: Callable[[Allocator, Trace], str]) -> None:
        rows = [[label(trace), *(cell(allocator, trace) for allocator in allocators)] for trace in traces]
        print_table(title, ["Trace", *(allocator.name for allocator in allocators)], rows)

    print(f"# vmheap and PyTorch {torch_version()}, measured on the host with no GPU")
    print_each(f"Peak requested over peak reserved, on a {ROOMY_BYTES // GIB} GiB device", utilisation)
    print_each("Fits a device 1% larger than the peak", fit)
    print_each("GiB mapped again / host waits, on a device 2% larger than the peak", driver_work)
    print_speed(traces, ours, theirs)
    if arguments.min_capacity:
        print_each("Smallest device in GiB (of the peak)", smallest_device)
    if arguments.micro:
        print_pairs(theirs)


def main() -> int:
    arguments = parse_arguments()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            compare(arguments, Path(scratch))
    except (TraceError, RunError, OSError) as error:
        print(f"compare.py: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
