"""What vmheap does about the libraries of docs/serving.md. python/frameworks runs the larger ones' own code."""

import contextlib
import ctypes
import importlib
import importlib.util
import io
import os
import sys
import tempfile
from pathlib import Path

import pytest

import stub
import vmheap
from conftest import PROGRAMS, python
from differential.kit import MIB, begin_capture, empty, end_capture, start
from forked import forked

ALL_REDUCE = "vllm.distributed.device_communicators.custom_all_reduce"


def test_torch_memory_saver_gives_the_memory_back_in_both_modes(gpu):
    site = Path(importlib.util.find_spec("torch_memory_saver").origin).parents[1]
    variables = stub.with_memory_saver(gpu, site)
    output = python(PROGRAMS / "memory_saver.py", PYTHONPATH=f"{PROGRAMS.parent}{os.pathsep}{site}", **variables)
    assert "vmheap: passed" in output


def import_empty(name):
    """Imports an empty module of this name, and returns what vmheap said."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()) as said:
        Path(folder, *name.split(".")).mkdir(parents=True)
        sys.path.append(folder)
        importlib.import_module(name)
    return said.getvalue()


def can_export_what_a_graph_allocates(stream):
    graph = begin_capture(stream)
    tensor = empty(12 * MIB, stream)
    end_capture(graph)
    handle, runtime = ctypes.create_string_buffer(64), ctypes.CDLL(None)
    status = runtime.cudaIpcGetMemHandle(handle, ctypes.c_void_p(tensor.data_ptr()))
    runtime.cudaGetLastError()
    return status == 0


@forked("vmheap")
def test_importing_a_library_brings_what_it_needs():
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "max_split_size_mb:64,expandable_segments:True"
    _, side, _, _ = start()
    assert not can_export_what_a_graph_allocates(side)
    assert import_empty(ALL_REDUCE) == ""
    assert can_export_what_a_graph_allocates(side)

    import_empty("megatron.core.distributed.distributed_data_parallel_config")
    assert os.environ["PYTORCH_CUDA_ALLOC_CONF"] == "max_split_size_mb:64"
    assert "--enable-cumem-allocator" in import_empty("nixl._api")
    assert import_empty("mooncake.engine") == ""  # once is enough


@forked()
def test_the_flag_can_forbid_native_pools_and_must_be_a_boolean():
    os.environ["FLAGS_vmm_native_pools"] = "sometimes"  # noqa: SIM112
    with pytest.raises(vmheap.Error, match="FLAGS_vmm_native_pools=sometimes is not allowed"):
        vmheap.torch.install()
    os.environ["FLAGS_vmm_native_pools"] = ' "OFF" '  # noqa: SIM112
    vmheap.torch.install()
    assert "a custom all-reduce fails" in import_empty(ALL_REDUCE)
    assert not can_export_what_a_graph_allocates(start()[1])
