"""PYTORCH_ALLOC_CONF and the other variables, on the stub."""

import os

import pytest
import torch

from forked import forked
from stub import driver
from test_tensors import MIB, empty

# Every key that PyTorch 2.11 knows, but for those that the tests below are about.
TUNING = (
    "large_segment_size_mb:32,max_split_size_mb:128,max_non_split_rounding_mb:64,garbage_collection_threshold:0.6,"
    "roundup_power2_divisions:[64:8,>:1],expandable_segments:True,release_lock_on_cudamalloc:True,"
    "pinned_use_background_threads:False,pinned_use_cuda_host_register:False,pinned_num_register_threads:4,"
    "pinned_reserve_segment_size_mb:8"
)


def reported():
    return torch.cuda.memory._snapshot()["allocator_settings"]


@pytest.mark.on_stub(STRICT_CUDA_MEMORY="256MiB", STRICT_CUDA_DEVICES=2)
def test_the_fraction_is_obeyed_and_tuning_is_harmless(capfd):
    text = os.environ["PYTORCH_ALLOC_CONF"] = f"{TUNING},per_process_memory_fraction:0.25"  # after the import
    empty(64)
    assert torch.cuda.get_per_process_memory_fraction(1) == 0.25
    for device in ("cuda:0", "cuda:1"):
        with pytest.raises(torch.OutOfMemoryError):
            empty(66, device)
    saved = reported()
    assert (saved["PYTORCH_CUDA_ALLOC_CONF"], saved["max_split_size"]) == (text, 128 * MIB)

    torch._C._accelerator_setAllocatorSettings("max_split_size_mb:512")
    assert reported() != saved
    torch._C._accelerator_setAllocatorSettings(saved["PYTORCH_CUDA_ALLOC_CONF"])
    assert reported() == saved
    assert capfd.readouterr().err == ""
    assert os.environ["NCCL_GRAPH_REGISTER"] == "0"


@pytest.mark.on_stub(PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync,expandable_segments:False", NCCL_GRAPH_REGISTER=1)
def test_what_is_not_obeyed_gets_one_warning(capfd):
    empty(1)
    torch._C._accelerator_setAllocatorSettings(reported()["PYTORCH_CUDA_ALLOC_CONF"])
    [warning] = capfd.readouterr().err.splitlines()
    assert "backend:cudaMallocAsync" in warning and "expandable_segments:False" in warning

    torch._C._accelerator_setAllocatorSettings("backend:native")
    assert "backend:native" in capfd.readouterr().err
    with pytest.raises(ValueError, match="no_such_key"):
        torch._C._accelerator_setAllocatorSettings("no_such_key:1")
    assert torch.cuda.get_allocator_backend() == "vmheap"
    assert os.environ["NCCL_GRAPH_REGISTER"] == "1"


@forked("pytorch", "vmheap")
def test_with_no_caching_each_tensor_is_the_drivers():
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    tensor = empty(16)
    assert (torch.cuda.memory_reserved(), driver.figure("bytes")) == (0, 16 * MIB)
    del tensor
    assert driver.figure("bytes") == 0
