"""Metrics, the log, the recorder of the newest events, and the out-of-memory message."""

import json
import logging
import os
import re
import socket
import threading
import time
from pathlib import Path

import pytest

import vmheap
from conftest import command, python
from vmheap import _library

MIB = 1 << 20


def fragmented():
    heap = vmheap.Heap.host(capacity=64 * MIB)
    return heap, heap.alloc_batch([16 * MIB] * 4)[1::2]


def test_metrics_are_flat_and_count_a_rescue():
    heap, _blocks = fragmented()
    heap.alloc(32 * MIB)
    metrics = heap.metrics()
    assert {type(value) for value in metrics.values()} == {int, float}
    assert (metrics["rescued_requests"], metrics["compactions"], metrics["stalls"]) == (1, 1, 2)
    assert 0 < metrics["longest_stall_seconds"] < metrics["driver_seconds"]

    heap.trim()
    heap.alloc(32 * MIB)
    assert heap.work().remapped_bytes > heap.metrics()["defrag_remapped_bytes"] == 32 * MIB


def test_the_manual_and_the_header_have_the_same_metrics_and_rules():
    docs, header = Path(__file__).parents[2] / "docs", (_library.FOLDER / "vmheap.h").read_text()
    metrics = list(vmheap.Heap.sim().metrics())
    struct = re.search(r"struct vmheap_metrics \{(.*?)\}", header, re.DOTALL)[1]
    assert re.findall(r"(\w+);", re.sub("//.*", "", struct)) == metrics
    assert [name for name in metrics if f"`{name}`" not in (docs / "monitoring.md").read_text()] == []
    for rule in vmheap.Rule:
        assert f"#define VMHEAP_RULE_{rule.name} {rule.value}\n" in header
        assert f"| {rule.value} | `{rule.name.lower()}` |" in (docs / "operators.md").read_text()
    assert vmheap.Heap.sim().predict([1]).rule is vmheap.Rule.LITTLE_RESERVED


def test_the_log_follows_the_level_and_a_handler_may_call_the_heap(caplog):
    heap, _blocks = fragmented()
    heap.compact()
    assert caplog.records == []

    seen, logger = [], logging.getLogger("vmheap")
    handler = logging.Handler()
    handler.emit = lambda record: seen.append(heap.metrics()["failures"])
    logger.addHandler(handler)
    began = time.time()
    with caplog.at_level(logging.INFO, "vmheap"), pytest.raises(vmheap.OutOfMemoryError, match="MiB short"):
        heap.alloc(40 * MIB)
    logger.removeHandler(handler)
    [record] = caplog.records
    assert (record.name, record.levelname, seen) == ("vmheap", "INFO", [1])
    assert record.getMessage().startswith("device 0 is out of memory: not fragmentation: 8.00 MiB short.")
    assert began <= record.created <= time.time()


def test_the_log_survives_a_fork_and_the_exit():
    program = """
import atexit, logging, os, sys
atexit.register(lambda: (os.environ.update(FLAGS_vmm_remp="1"), vmheap.Heap.sim()))
import vmheap
def rescue():
    heap = vmheap.Heap.sim(capacity=64 << 20)
    blocks = heap.alloc_batch([16 << 20] * 4)
    del blocks[::2]
    heap.alloc(32 << 20)
logging.basicConfig(level=logging.INFO, format="%(name)s %(levelname)s %(message).10s")
rescue()
vmheap._log.start_polling()
if os.fork() == 0:
    rescue()
    os._exit(0)
os.wait()
"""
    lines = python("-W", "ignore", "-c", program).splitlines()
    assert lines[:2] == ["vmheap INFO compaction"] * 2
    assert [line.split(" is ")[0] for line in lines[2:]] == ["vmheap: warning: FLAGS_vmm_remp"]


def test_the_newest_events_explain_a_failure(tmp_path):
    heap = vmheap.Heap.sim(capacity=64 * MIB)
    with pytest.raises(vmheap.Error, match="FLAGS_vmm_record_dir was not set"):
        heap.save_recording()
    with pytest.raises(vmheap.Error, match="at least one event"):
        heap.record(tmp_path, last_events=0)
    with pytest.raises(ValueError, match="number of events"):
        heap.record(tmp_path, last_events=-1)

    recording = heap.record(tmp_path, last_events=10)
    _weights = heap.alloc(48 * MIB)
    for _ in range(100):
        heap.alloc(1000)
    assert len(recording.save().read_text().splitlines()) < 20
    with pytest.raises(vmheap.OutOfMemoryError):
        heap.alloc(20 * MIB)
    assert "4.00 MiB" in command("replay", recording.path, "--backend", "sim").splitlines()[0]
    assert recording.finish() == recording.save()


def test_memory_that_others_hold_counts_towards_a_rescue_and_a_shortfall(gpu):
    program = """
import vmheap
others = vmheap.Heap.cuda().alloc(768 << 20)
heap = vmheap.Heap.cuda()
blocks = heap.alloc_batch([64 << 20] * 4)
del blocks[::2]
blocks.append(heap.alloc(128 << 20))
print(heap.metrics()["rescued_requests"])
for mib in (100, 2000):
    try:
        heap.alloc(mib << 20)
    except MemoryError as error:
        print(error)
"""
    rescued, within_capacity, beyond_it = python("-c", program, **gpu, STRICT_CUDA_MEMORY="1GiB").splitlines()
    assert rescued == "1"
    assert within_capacity.startswith("out of memory: not fragmentation: 100.00 MiB short.")
    assert beyond_it.startswith("out of memory: not fragmentation: 1.95 GiB short.")
    assert "Other programs, and the CUDA context, hold 768.00 MiB" in beyond_it


@pytest.mark.on_stub(STRICT_CUDA_MEMORY="1GiB")
def test_watching_pytorch(tmp_path):
    import torch

    os.environ.update(RANK="5", FLAGS_vmm_record_dir=str(tmp_path), FLAGS_vmm_record_last_events="20")
    heard, has_warned = [], threading.Event()
    handler = logging.Handler()
    handler.emit = lambda record: (
        heard.append(record.getMessage()),
        record.levelname == "WARNING" and has_warned.set(),
    )
    logging.getLogger("vmheap").addHandler(handler)

    def empty(mib):
        return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")

    torch.cuda.set_per_process_memory_fraction(0.25)
    _kept = [empty(64) for _ in range(4)][1::2]
    logging.getLogger("vmheap").setLevel(logging.INFO)
    for _ in range(50):
        empty(128)
    with pytest.raises(torch.OutOfMemoryError) as raised:
        empty(200)
    assert str(raised.value).startswith(
        "CUDA out of memory. Tried to allocate 200.00 MiB. vmheap: not fragmentation: 72.00 MiB short, under a memory "
        "fraction of 0.25 (256.00 MiB). GPU 0 has a total capacity of 1024.00 MiB of which 768.00 MiB is free. What "
    )

    # Nothing here has called the package, so the polling thread must bring these.
    assert has_warned.wait(60)
    [path] = tmp_path.iterdir()
    assert path.name == f"vmheap-{socket.gethostname()}-rank5-{os.getpid()}-device0.csv"
    assert heard[0].startswith("compaction for an allocation of 128.0 MiB")
    assert heard[1].endswith(f"the events before it are in {path}")
    assert vmheap.torch.heap().metrics()["rescued_requests"] == 1
    assert vmheap.torch.heap().save_recording() == path
    replayed = json.loads(command("replay", path, "--backend", "sim", "--json"))
    assert (replayed["peak_requested_bytes"], replayed["recorded_oom"]["device_bytes"]) == (256 * MIB, 256 * MIB)
