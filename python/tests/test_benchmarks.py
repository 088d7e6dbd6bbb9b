"""The measuring scripts run. On the stub their times mean nothing, so none is judged."""

from conftest import python
from stub import ROOT


def test_the_comparison_for_a_gpu_runs_all_three_allocators(gpu):
    tiny = ["--layers=1", "--width=64", "--longest=256", "--steps=3"]
    output = python(ROOT / "python/benchmarks/compare_on_gpu.py", *tiny, TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC=0, **gpu)
    rows = {line[:20].strip(): line[20:].split() for line in output.splitlines()[-3:]}
    assert list(rows) == ["default", "expandable segments", "vmheap"]
    assert all(float(reserved) >= float(allocated) > 0 for reserved, allocated, _ in rows.values())
