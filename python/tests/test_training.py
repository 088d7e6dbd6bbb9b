"""Real numbers: CPU tensors on a host heap, under a limit that only remapping meets."""

import json
import socket

from conftest import PROGRAMS, command, python

TRAIN = PROGRAMS / "train.py"
LIMIT_MIB = 236
LIMIT = {"FLAGS_gpu_memory_limit_mb": LIMIT_MIB}
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]


def results(output):
    found = [json.loads(line.removeprefix("RESULT ")) for line in output.splitlines() if line.startswith("RESULT ")]
    return sorted(found, key=lambda result: result["rank"])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def check(ours, plain):
    assert "remapped" not in plain
    assert plain["losses"][-1] < plain["losses"][0]
    assert (ours["weights"], ours["losses"]) == (plain["weights"], plain["losses"])
    assert ours["remapped"] > 0
    assert ours["reserved"] <= LIMIT_MIB << 20


def test_training_gives_the_same_bits():
    [plain] = results(python(TRAIN))
    [ours] = results(python("-m", "vmheap", "--cpu", TRAIN, **LIMIT))
    check(ours, plain)


def test_growth_alone_exceeds_the_limit():
    growth_only = {"FLAGS_vmm_remap": 0, "FLAGS_enable_compact_mem": 0}
    output = python("-m", "vmheap", "--cpu", TRAIN, status=1, **LIMIT, **growth_only)
    assert "torch.OutOfMemoryError: CPU out of memory." in output
    assert "FLAGS_vmm_remap=true" in output


def test_two_ranks_give_the_same_bits_and_a_trace_each(tmp_path):
    def torchrun(*arguments, **variables):
        port = f"--master-port={free_port()}"
        return results(python(*TORCHRUN, port, *arguments, GLOO_SOCKET_IFNAME="lo", **variables))

    plain = torchrun(TRAIN)
    ours = torchrun("-m", "vmheap", "--cpu", TRAIN, FLAGS_vmm_record_dir=tmp_path, **LIMIT)
    assert len(ours) == len(list(tmp_path.iterdir())) == 2
    for rank, plain_rank in zip(ours, plain, strict=True):
        check(rank, plain_rank)
        trace = tmp_path / f"vmheap-{rank['process']}-device0.csv"
        replayed = json.loads(command("replay", trace, "--capacity", f"{LIMIT_MIB}MiB", "--json"))
        assert replayed["peak_requested_bytes"] == rank["requested"]
        assert replayed["verified_blocks"] > 1000
    assert ours[0]["requested"] != ours[1]["requested"]
