"""The CPU time of a tensor's allocation and free: vmheap beside PyTorch's own allocator, on the stub.

Run it from a checkout, with the package installed. It needs no GPU.
"""

import ctypes
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import vmheap
from vmheap import _library
from vmheap.torch import _build

HERE = Path(__file__).parent
ROUNDS, PAIRS = 15, 100_000


def measure(path):
    _library.load()
    timer = ctypes.CDLL(path)
    timer.time_pairs.restype = ctypes.c_double
    timer.remember_native()
    vmheap.torch.install()
    torch.cuda.init()
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")  # back to the default allocator's
    print(f"PyTorch {torch.__version__}; nanoseconds for one allocation and one free, the least of {ROUNDS}")
    print(f"{'stream':10}{'live':>6}{'PyTorch':>10}{'vmheap':>10}")
    for name, stream in [("default", torch.cuda.default_stream()), ("side", torch.cuda.Stream())]:
        for live in (1, 100, 4096):
            with torch.cuda.stream(stream):
                rounds = [[timer.time_pairs(it, live, PAIRS) for it in (True, False)] for _ in range(ROUNDS)]
            native, ours = map(min, zip(*rounds, strict=True))
            print(f"{name:10}{live:6}{native:10.0f}{ours:10.0f}")


def main():
    sys.path.insert(0, str(HERE.parent / "tests"))
    import stub

    with tempfile.TemporaryDirectory() as folder:
        timer = Path(folder, "timer.so")
        subprocess.run([*_build.compiler(), HERE / "allocation.cpp", "-o", timer, *_build.flags("cuda")], check=True)
        subprocess.run([sys.executable, __file__, timer], env=os.environ | stub.build(Path(folder)), check=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(sys.argv[1])
    else:
        main()
