"""PyTorch's own tools read the snapshots that a heap writes. Needs torch, with or without CUDA, and cargo."""

import json
import pickle
import pickletools
import subprocess
from pathlib import Path

import pytest
from torch.cuda import _memory_viz

MIB = 1 << 20


@pytest.fixture(scope="module")
def pickled(tmp_path_factory):
    path = tmp_path_factory.mktemp("snapshot") / "heap.pickle"
    # With the whole workspace's features, this is the build that `cargo test --workspace` makes.
    command = ["cargo", "build", "--workspace", "--example=dump_snapshot", "--message-format=json-render-diagnostics"]
    messages = map(json.loads, subprocess.check_output(command, cwd=Path(__file__).parent).splitlines())
    [example] = [message["executable"] for message in messages if message.get("executable")]
    subprocess.run([example, path], check=True)
    return path.read_bytes()


@pytest.fixture
def snapshot(pickled):
    return pickle.loads(pickled)


def test_the_summary_adds_up(snapshot):
    summary = _memory_viz.segsum(snapshot)
    assert "total_reserved: 202.0MiB" in summary
    assert "total_allocated: 140.0MiB" in summary


def test_the_history_is_listed(snapshot):
    listing = _memory_viz.trace(snapshot)
    assert listing.count("\ndel ") == 2
    assert listing.count("# free completed") == 1
    assert "raise OutOfMemoryError # 2.0GiB requested, 822.0MiB free in CUDA" in listing


def test_the_flame_graphs_account_for_each_state(snapshot):
    totals = {}
    for line in _memory_viz.memory(snapshot, format_flamegraph=str).splitlines():
        stack, size = line.rsplit(" ", 1)
        state = stack.split(";")[1]
        totals[state] = totals.get(state, 0) + int(size)
    assert totals["active_allocated"] == 140 * MIB + 1024
    assert totals["active_pending_free"] == 8 * MIB
    assert sum(totals.values()) == 202 * MIB


def test_only_opcodes_that_the_browser_viewer_knows_are_used(pickled):
    framing = {"PROTO", "MARK", "STOP", "BINPUT", "BINGET"}
    containers = {"EMPTY_DICT", "SETITEMS", "EMPTY_LIST", "APPENDS", "TUPLE2"}
    scalars = {"BININT", "BININT1", "LONG1", "NEWTRUE", "NEWFALSE", "BINUNICODE"}
    assert {opcode.name for opcode, _, _ in pickletools.genops(pickled)} <= framing | containers | scalars
