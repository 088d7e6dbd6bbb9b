"""The same program under vmheap and under PyTorch's own allocator must give the same figures."""

import json
import pickle
import time

import pytest

from conftest import PROGRAMS, command, python

# One worker then makes the two runs.
pytestmark = pytest.mark.xdist_group("statistics")


class Run:
    def __init__(self, folder, *launcher, **variables):
        python(*launcher, PROGRAMS / "figures.py", folder, **variables)
        self.figures = json.loads((folder / "figures.json").read_text())
        self.moments = self.figures["moments"]
        self.snapshot_path = folder / "snapshot.pickle"
        self.snapshot = pickle.loads(self.snapshot_path.read_bytes())
        self.trace = self.snapshot["device_traces"][0]

    def stats(self, *prefixes):
        return [{key: it for key, it in at["memory_stats"].items() if key.startswith(prefixes)} for at in self.moments]

    def entries(self, *actions):
        return [entry for entry in self.trace if entry["action"] in actions]


@pytest.fixture(scope="module")
def ours(gpu, tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("ours"), "-m", "vmheap", **gpu)
    assert run.figures["backend"] == "vmheap"
    return run


@pytest.fixture(scope="module")
def theirs(gpu, tmp_path_factory):
    # Without expandable segments, PyTorch counts up to 1 MiB of unsplit remainder as allocated.
    settings = {"PYTORCH_ALLOC_CONF": "expandable_segments:True", "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": 0}
    run = Run(tmp_path_factory.mktemp("theirs"), **gpu, **settings)
    assert run.figures["backend"] == "native"
    return run


def test_what_depends_only_on_the_program_is_equal(ours, theirs):
    same = ("allocation.", "allocated_bytes.", "active.", "active_bytes.")
    assert ours.stats(*same) == theirs.stats(*same)
    for name in ("memory_allocated", "max_memory_allocated"):
        assert [at[name] for at in ours.moments] == [at[name] for at in theirs.moments]
    assert len({at["max_memory_allocated"] for at in ours.moments}) > 3


def test_requested_bytes_are_equal_but_for_freed_tensors_that_await_a_stream(ours, theirs):
    for mine, native, at in zip(ours.stats("requested_"), theirs.stats("requested_"), ours.moments, strict=True):
        if at["memory_stats"]["active_bytes.all.current"] == at["memory_allocated"]:
            assert mine == native


def test_reserved_is_what_the_driver_holds(ours):
    for at in ours.moments:
        stats = at["memory_stats"]
        assert at["max_memory_reserved"] >= at["memory_reserved"] == at["on_device"]
        assert at["on_device"] == sum(stats[f"reserved_bytes.{kind}_pool.current"] for kind in ("small", "large"))
    trimmed, reset = ours.moments[-3:-1]
    assert trimmed["max_memory_reserved"] > reset["max_memory_reserved"] == reset["memory_reserved"]
    # After a trim, all that is free cannot be given back.
    stranded = reset["memory_stats"]["inactive_split_bytes.all.current"]
    assert stranded == reset["memory_reserved"] - reset["memory_allocated"]


def test_the_summary_and_the_profiler_agree(ours, theirs):
    def allocated_rows(run):
        return run.figures["summary"].split("Allocated memory")[1].split("Reserved memory")[0].split("GPU")[0]

    assert allocated_rows(ours) == allocated_rows(theirs)
    assert ours.figures["profile"] == theirs.figures["profile"]
    assert ours.figures["profile"]["aten::gelu"] >= 2000 * 1500 * 4


def test_the_history_is_equal(ours, theirs):
    def story(run):
        entries = run.entries("alloc", "free_requested")
        return [(it["action"], it["size"], [frame["name"] for frame in it["frames"]][:2]) for it in entries]

    assert story(ours) == story(theirs)
    assert len(story(ours)) > 200
    assert len(ours.entries("free_completed")) == len(ours.entries("free_requested"))
    times = [entry["time_us"] for entry in ours.trace]
    assert times == sorted(times)
    assert abs(times[-1] / 1e6 - time.time()) < 3600


def test_the_snapshot_adds_up_and_can_be_read(ours):
    from torch.cuda import _memory_viz

    last, segments = ours.moments[-1], ours.snapshot["segments"]
    mapped, unmapped = (sum(it["size"] for it in ours.entries(f"segment_{way}")) for way in ("map", "unmap"))
    assert sum(it["total_size"] for it in segments) == mapped - unmapped == last["memory_reserved"]
    live = [block for it in segments for block in it["blocks"] if block["state"] == "active_allocated"]
    assert sum(block["size"] for block in live) == last["memory_allocated"]
    assert any(frame["filename"].endswith("figures.py") for block in live for frame in block["frames"])
    assert "segments:" in _memory_viz.segsum(ours.snapshot)
    assert not json.loads(command("replay", ours.snapshot_path, "--backend", "sim", "--json"))["oom"]
