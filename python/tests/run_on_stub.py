"""Runs a command on the imitation of CUDA that the tests use, so that real PyTorch finds a GPU.

    STRICT_CUDA_MEMORY=1GiB python python/tests/run_on_stub.py python -m vmheap train.py

Memory and copies are real there, but kernels compute nothing. tests/libcuda/README.md lists the other settings.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import stub


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if not shutil.which(options.program):
        parser.error(f"there is no program {options.program}; for a Python script, put `python` before it")
    with tempfile.TemporaryDirectory() as folder:
        return subprocess.call([options.program, *options.arguments], env=os.environ | stub.build(Path(folder)))


if __name__ == "__main__":
    sys.exit(main())
