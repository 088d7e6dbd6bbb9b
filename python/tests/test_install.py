"""Getting vmheap into PyTorch: children, the launcher, the build, and the messages when it cannot be done."""

import os
import shlex
import sys

from conftest import PROGRAMS, python
from vmheap.torch import _build

INSTALL = "import vmheap; vmheap.torch.install()"


def test_children_inherit_it(gpu):
    lines = python(PROGRAMS / "family.py", **gpu).splitlines()
    assert lines[-3:] == ["parent vmheap 0", "spawned vmheap 0", "subprocess vmheap 0"]


def test_the_launcher_leaves_the_program_as_it_is(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(
        "import sys\nprint(__name__, sys.argv, sys.path[0], sys.flags.optimize, 'torch' in sys.modules)\nsys.exit(7)\n"
    )
    arguments = [program, "--cpu", "-m", "two words"]
    alone = python("-O", *arguments, status=7)
    for launcher in (["-O", "-m", "vmheap"], ["-Om", "vmheap"], ["-O", "-mvmheap"]):
        assert python(*launcher, *arguments, status=7) == alone
    mistakes = {(): "name a program", ("--gpu", "x.py"): "no option --gpu", ("--prebuild", "x.py"): "give it alone"}
    for wrong, reason in mistakes.items():
        output = python("-m", "vmheap", *wrong, status=2)
        assert output.startswith("usage:") and reason in output.splitlines()[-1]


def test_a_command_runs_on_the_stub():
    script = PROGRAMS.with_name("run_on_stub.py")
    program = "import sys, torch; print(torch.cuda.mem_get_info()[1] >> 20); sys.exit(7)"
    output = python(script, sys.executable, "-m", "vmheap", "-c", program, status=7, STRICT_CUDA_MEMORY="300MiB")
    assert output.splitlines()[-1] == "300"
    assert "there is no program train.py" in python(script, "train.py", status=2)


def test_forking_before_and_after_cuda_starts(gpu):
    lines = python(PROGRAMS / "forks.py", **gpu).splitlines()
    assert lines[-3:] == ["early child: vmheap 512", "late child: refused", "parent: vmheap 1024"]


def test_too_late(gpu):
    output = python("-c", f"import torch; torch.empty(1, device='cuda'); {INSTALL}", status=1, **gpu)
    assert "too late" in output
    assert "at the top of the program" in output


def test_no_gpu(gpu):
    none = gpu | {"STRICT_CUDA_DEVICES": 0, "CUDA_VISIBLE_DEVICES": ""}
    assert "PyTorch sees no GPU" in python("-c", INSTALL, status=1, **none)
    output = python("-m", "vmheap", "-c", "import torch", status=1, **none)
    assert output.startswith("vmheap: PyTorch sees no GPU")
    assert "--cpu" in output
    # A child that was given no GPU carries on.
    python("-c", "import torch; torch.ones(1)", VMHEAP_TORCH="cuda", **none)


def test_a_bad_flag_is_named():
    output = python("-m", "vmheap", "--cpu", "-c", "import torch", status=1, FLAGS_vmm_remap="maybe")
    assert "FLAGS_vmm_remap=maybe is not allowed" in output


def test_the_launcher_refuses_to_do_nothing():
    output = python("-m", "vmheap", "-c", "pass", status=1, TORCH_DEVICE_BACKEND_AUTOLOAD=0)
    assert "TORCH_DEVICE_BACKEND_AUTOLOAD" in output


def test_no_compiler_until_it_is_prebuilt(tmp_path):
    bare = {"VMHEAP_CACHE_DIR": tmp_path, "PATH": "", "CXX": ""}
    program = ["-c", "import vmheap; vmheap.torch.install('cpu')"]
    assert "python -m vmheap --prebuild" in python(*program, status=1, **bare)
    built = python("-m", "vmheap", "--cpu", "--prebuild", VMHEAP_CACHE_DIR=tmp_path).splitlines()[-1]
    assert os.path.dirname(built) == str(tmp_path)
    python(*program, **bare)


def test_eight_ranks_on_a_cold_cache_build_once(tmp_path):
    # The compiler does not start until all eight have found the cache cold and opened the lock. Then it copies a layer.
    compiler, calls, arrivals = tmp_path / "cxx", tmp_path / "calls", tmp_path / "arrivals"
    compiler.write_text(
        f"#!/bin/sh\necho >> {calls}\n"
        f'for _ in $(seq 3000); do [ "$(wc -l < {arrivals})" = 8 ] && break; sleep 0.1; done\n'
        'while [ "$1" != -o ]; do shift; done\n'
        f'exec cp {shlex.quote(str(_build.layer("cpu")))} "$2"\n'
    )
    compiler.chmod(0o755)
    ranks = (
        "import os, sys, torch, vmheap\n"
        f"arrivals = os.open({str(arrivals)!r}, os.O_CREAT | os.O_APPEND | os.O_WRONLY)\n"
        "sys.addaudithook(lambda event, _: event == 'fcntl.flock' and os.write(arrivals, b'\\n'))\n"
        "for _ in range(8):\n"
        "    if os.fork() == 0:\n"
        "        vmheap.torch.install('cpu')\n"
        "        tensor = torch.ones(128)\n"
        "        os.write(1, b'%d\\n' % vmheap.torch.heap().stats().allocated.current)\n"
        "        os._exit(0)\n"
        "assert [os.wait()[1] for _ in range(8)] == [0] * 8"
    )
    output = python("-c", ranks, VMHEAP_CACHE_DIR=tmp_path / "cold", CXX=compiler)
    assert output.splitlines()[-8:] == ["512"] * 8
    assert (arrivals.read_text(), calls.read_text()) == ("\n" * 8, "\n")
