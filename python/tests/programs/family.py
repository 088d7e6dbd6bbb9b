"""Installs vmheap where only the parent runs, and prints the allocator of each kind of child."""

import subprocess
import sys

import torch


def report(who):
    torch.empty(1, device="cuda")
    print(who, torch.cuda.get_allocator_backend(), torch.cuda.memory_allocated(), flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        report(sys.argv[1])
        sys.exit()
    import vmheap

    vmheap.torch.install()
    vmheap.torch.install()
    assert not torch.cuda.is_initialized()
    report("parent")
    child = torch.multiprocessing.get_context("spawn").Process(target=report, args=["spawned"])
    child.start()
    child.join()
    subprocess.run([sys.executable, __file__, "subprocess"], check=True)
