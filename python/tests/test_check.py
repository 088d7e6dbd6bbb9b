"""`python -m vmheap --check`: on CPU tensors, where arithmetic is real, and on the stub, where every stage can run."""

import dataclasses
import json
import os
import re
import subprocess
import time
from pathlib import Path

import pytest

from conftest import PROGRAMS, python, run
from vmheap import Error, _library
from vmheap._check import colocated, limits, processes, verdict
from vmheap._check.report import Report
from vmheap._check.results import MIB, Machine, Row, Run

CHECK = ["-m", "vmheap", "--check"]
# No time to search for limits, and no hurry on a busy machine.
BRIEFLY = ["--budget=0.001", "--timeout=300"]
# One worker then makes the shared run.
on_the_stub = pytest.mark.xdist_group("check")


def stages_of(path):
    report = json.loads(path.read_text())
    assert report["finished"]
    return {stage["name"]: stage for stage in report["stages"]}


def with_outcome(stages, outcome):
    return {name for name, stage in stages.items() if stage["outcome"] == outcome}


# On CPU tensors.


def test_cpu_tensors_agree_to_the_bit(tmp_path):
    output = python(*CHECK, "--cpu", "--report", tmp_path / "report.json", *BRIEFLY)
    stages = stages_of(tmp_path / "report.json")
    compared = {"transformer", "transformer-tight", "kernels-tight", "convolutions", "generation", "ddp", "fsdp2"}
    assert {name for name, stage in stages.items() if stage["compared"]} == compared
    assert with_outcome(stages, "passed") == compared | {"doctor", "launcher"}
    assert all(stages[name]["detail"] for name in with_outcome(stages, "skipped"))
    assert stages["doctor"]["doctor"]["finished"]
    for row in stages["transformer-tight"]["rows"][1:]:
        assert row["measured"]["remapped_chunks"] > 0
        assert row["measured"]["peak_reserved_bytes"] <= row["measured"]["limit_bytes"]
    assert re.search(r"vmheap, late unmap off +\d+ +\? +[\d.]+ +[\d.]+ +[\d.]+ +\d+\n", output)
    assert "nothing was learnt about a GPU" in output
    assert list(tmp_path.iterdir()) == [tmp_path / "report.json"]


def test_it_catches_an_allocator_that_hands_out_live_memory(tmp_path):
    broken, report = tmp_path / "broken.so", tmp_path / "report.json"
    run("cc", "-shared", "-fPIC", f"-I{_library.FOLDER}", PROGRAMS / "hands_out_live_memory.c", "-o", broken)
    variables = {"LD_PRELOAD": broken, "REAL_LIBRARY": _library.PATH}
    output = python(*CHECK, "--cpu", "--only", "generation", "--report", report, *BRIEFLY, status=1, **variables)
    [stage] = stages_of(report).values()
    assert stage["outcome"] == "failed"
    assert re.match(r"under vmheap: results differ from PyTorch's from step \d, .* agree in 3 runs", stage["detail"])
    assert "1 failed (generation)" in output


# On the stub.


@pytest.fixture(scope="module")
def stub_stages(gpu, tmp_path_factory):
    report = tmp_path_factory.mktemp("check") / "report.json"
    # A workload's process ends with `_exit`, so a violation has to end it at once.
    settings = {"STRICT_CUDA_MEMORY": "6GiB", "STRICT_CUDA_DEVICES": 2, "STRICT_CUDA_FATAL": 1}
    program = PROGRAMS / "check_with_more_stages.py"
    python(program, report, *BRIEFLY, status=1, TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC=0, **settings, **gpu)
    return stages_of(report)


@on_the_stub
def test_every_gpu_stage_runs_but_claims_no_comparison(stub_stages):
    failed = {name: stub_stages[name] for name in with_outcome(stub_stages, "failed") - {"crashes", "hangs"}}
    assert not failed, [(name, stage["detail"], stage["output"]) for name, stage in failed.items()]
    assert with_outcome(stub_stages, "skipped") == {"inductor", "reduce-overhead", "cupy"}
    assert stub_stages["cupy"]["detail"].startswith("CuPy does not work here even without vmheap")
    assert stub_stages["doctor"]["doctor"]["device"]["name"] == "Strict test device"
    for name in with_outcome(stub_stages, "passed"):
        if rows := stub_stages[name]["rows"]:
            assert not stub_stages[name]["compared"]
            assert "no results were compared" in stub_stages[name]["detail"]
            assert len(rows) == 4
            assert "failed" not in [row["measured"]["ending"] for row in rows], name


@on_the_stub
def test_the_tight_limit_is_too_small_for_the_default_allocator(stub_stages):
    for name in ("transformer-tight", "kernels-tight"):
        default, _, *ours = (row["measured"] for row in stub_stages[name]["rows"])
        assert default["ending"] == "out_of_memory"
        assert all(run["remapped_chunks"] > 100 for run in ours)


@on_the_stub
def test_a_colocated_trainer_and_engine_exchange_weights(stub_stages):
    assert re.match(r"6 rounds of weights arrived intact, .*; [1-9]\d* chunks were", stub_stages["colocated"]["detail"])


def test_memory_that_grows_fails_the_colocated_loop():
    flat = colocated.Usage(allocated=MIB, reserved=2 * MIB, used_on_device=100 * MIB)
    assert colocated.growth("engine", [flat] * 4) is None
    for field in ("allocated", "reserved", "used_on_device"):
        grown = dataclasses.replace(flat, **{field: 140 * MIB})
        assert "from round 2 to round 4" in colocated.growth("engine", [flat, flat, flat, grown])


@on_the_stub
def test_the_timer_sees_the_same_calls_under_every_allocator(stub_stages):
    times = [row["measured"]["allocator_time"] for row in stub_stages["side-streams"]["rows"]]
    # Each of 96 turns allocates and frees four tensors, and half of them record a stream.
    assert len({it["calls"] for it in times}) == 1
    assert times[0]["calls"] >= 96 * 4 * 2 + 48
    assert all(it["total_ms"] > it["longest_call_ms"] > 0 for it in times)


@on_the_stub
def test_a_crash_or_a_hang_does_not_stop_the_next_stage(stub_stages):
    assert stub_stages["crashes"]["detail"] == "under vmheap: crashed: Killed"
    assert "last words" in stub_stages["crashes"]["output"]
    assert stub_stages["hangs"]["detail"].startswith("it fails without vmheap, so it says nothing about vmheap")
    assert stub_stages["reads_the_report"]["detail"] == "False hangs"


@on_the_stub
def test_the_smallest_limit_is_one_that_completed(stub_stages):
    for name in ("searched", "searched_in_new_processes"):
        for row in stub_stages[name]["rows"]:
            assert row["search_finished"]
            completed = [run["limit_bytes"] for run in row["search"] if run["ending"] == "completed"]
            assert row["smallest_limit_bytes"] == min(completed) >= row["measured"]["peak_requested_bytes"]
    assert stub_stages["searched"]["rows"][0]["smallest_limit_bytes"] <= 53 * MIB
    default = stub_stages["searched_in_new_processes"]["rows"][0]
    assert default["smallest_limit_bytes"] >= 80 * MIB
    assert "out_of_memory" in [run["ending"] for run in default["search"]]


# When it cannot start.


def test_no_gpu(tmp_path):
    report = tmp_path / "report.json"
    output = python(*CHECK, "--report", report, status=2, CUDA_VISIBLE_DEVICES="")
    assert output.startswith("vmheap: PyTorch finds no GPU")
    assert "--cpu" in output
    assert not report.exists()


def test_bad_arguments():
    assert "no stage 'trnsformer'. The stages are: doctor, " in python(*CHECK, "--only=trnsformer", status=2)
    assert "'-1' is not a number of seconds" in python(*CHECK, "--timeout=-1", status=2)
    assert "unrecognized arguments: train.py" in python(*CHECK, "train.py", status=2)


def test_a_report_that_cannot_be_written(tmp_path):
    machine = Machine(target="cpu", name="", devices=1, torch_version="", cuda_version=None, computes=True)
    os.mkfifo(tmp_path / "pipe")
    for name, reason in [("missing/report.json", "No such file"), ("pipe", "not a regular file")]:
        with pytest.raises(Error, match=f"cannot write the report to .*{reason}"):
            Report(tmp_path / name, machine).save(finished=False)
    assert [(it.name, it.is_fifo()) for it in tmp_path.iterdir()] == [("pipe", True)]


# The parts that need no PyTorch.


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def test_a_hung_task_is_killed_with_all_that_it_started():
    def waits_for_its_child(send):
        child = subprocess.Popen(["sleep", "600"])
        send(child.pid)
        child.wait()

    ended = processes.run([waits_for_its_child], timeout=2)
    assert ended.failure == "hung: no answer in 2 s"
    assert "in waits_for_its_child" in ended.output
    [[child]] = ended.messages
    give_up = time.monotonic() + 60
    while is_running(child):
        assert time.monotonic() < give_up
        time.sleep(0.01)


def test_one_rank_failing_ends_the_others():
    ended = processes.run([lambda send: time.sleep(600), lambda send: os._exit(3)], timeout=600)
    assert ended.failure == "exited with status 3"


@pytest.mark.parametrize("needed", [1000, 1003, 1234, 1999, 2000, 2300])
def test_the_search_finds_the_limit_to_one_percent(needed):
    figures = {"peak_requested_bytes": 1000 * MIB, "peak_reserved_bytes": 2000 * MIB}
    runs = [Run(**figures)]
    while limit := limits.next_to_try(runs):
        runs.append(Run(limit_bytes=limit, ending="completed" if limit >= needed * MIB else "out_of_memory", **figures))
        assert len(runs) < 25
    assert needed <= limits.smallest(runs) / MIB <= needed + 10


def judge(theirs, ours, *, must_remap=False):
    rows = [Row(allocator="PyTorch", is_vmheap=False, measured=it) for it in theirs]
    rows += [Row(allocator="vmheap", is_vmheap=True, measured=ours[0], search=ours[1:])]
    result = verdict.judge(rows, computes=True, must_remap=must_remap)
    return result.outcome, result.compared, " ".join([result.detail, *result.notes])


def gave(digests, **more):
    return Run(digests=list(digests), **more)


TOO_SMALL = Run(ending="out_of_memory", limit_bytes=9 * MIB)


@pytest.mark.parametrize(
    ("theirs", "ours", "outcome", "compared", "words"),
    [
        ([gave("abc")], [gave("abc", remapped_chunks=7), TOO_SMALL], "passed", True, "7 chunks were remapped"),
        ([gave("abc")], [gave("abc")], "passed", True, "nothing was remapped"),
        ([gave("abc")], [gave("axy")], "failed", True, "from step 2"),
        ([gave("abc")], [gave("abc"), gave("abx", limit_bytes=MIB)], "failed", True, "limit of 1 MiB: results differ"),
        ([gave("abc"), gave("abd")], [gave("abe")], "skipped", False, "PyTorch's own results differ"),
        ([gave([""])], [gave([""])], "skipped", False, "recorded no results"),
        ([gave("abc")], [TOO_SMALL], "failed", False, "limit of 9 MiB"),
        ([gave("abc", limit_bytes=8 * MIB)], [gave("abc"), TOO_SMALL], "passed", True, "PyTorch completed under 8"),
    ],
)
def test_verdicts(theirs, ours, outcome, compared, words):
    found = judge(theirs, ours)
    assert found[:2] == (outcome, compared)
    assert words in found[2]


def test_a_tight_limit_that_forces_no_remap_does_not_pass():
    assert judge([gave("abc")], [gave("abc", remapped_chunks=0)], must_remap=True)[:2] == ("skipped", False)
    assert judge([gave("abc")], [gave("abc", remapped_chunks=1)], must_remap=True)[:2] == ("passed", True)


def test_the_bundle_names_tests_that_exist():
    tests = Path(__file__).parent
    for line in (tests.parent / "bundle/gpu_tests.txt").read_text().splitlines():
        file, name = line.removesuffix("[vmheap]").split("::")
        assert f"\ndef {name}(" in (tests / file).read_text()
