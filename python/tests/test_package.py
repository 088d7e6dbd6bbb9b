"""The package without PyTorch."""

import ctypes
import dataclasses
import gc
import json
import re
import subprocess
from importlib.metadata import version

import pytest

import vmheap
from conftest import command, python
from vmheap import _library, _log, _metrics

MIB = 1 << 20


def test_importing_it_loads_no_pytorch():
    python("-c", "import sys, vmheap; assert 'torch' not in sys.modules")


def test_importing_all_its_names_does_not_hide_pytorch():
    python("-c", "torch = 'the real one'\nfrom vmheap import *\nassert torch == 'the real one' and Heap")


def test_every_public_name_is_documented():
    public = [getattr(module, name) for module in (vmheap, vmheap.torch) for name in module.__all__]
    owners = [base for it in public for base in getattr(it, "__mro__", [it]) if base.__module__.startswith("vmheap")]
    members = [getattr(it, name) for it in owners for name in vars(it) if not name.startswith("_")]
    assert vmheap.Heap.alloc in members
    assert [it for it in public + members if not it.__doc__] == []


def test_it_comes_with_its_types_and_the_command():
    assert (_library.FOLDER / "py.typed").exists()
    assert command("--version").split() == ["vmheap", version("vmheap")]


def test_its_structs_are_the_headers(tmp_path):
    reports = (vmheap.Usage, vmheap.Stats, vmheap.Work, vmheap.Prediction, vmheap.Compaction, _metrics.Metrics)
    structs = [_log.LogMessage, *map(_library.struct_of, reports)]
    lines = ['#include "vmheap.h"']
    for struct in [_library.Options, _library.CudaStream, _library.TensorLayout, *structs]:
        name = "vmheap" + re.sub("[A-Z]", r"_\g<0>", struct.__name__).lower()
        facts = [f"sizeof({name}) == {ctypes.sizeof(struct)}"]
        for field, _ in struct._fields_:
            facts += [f"offsetof({name}, {field}) == {getattr(struct, field).offset}"]
            facts += [f"sizeof((({name} *)0)->{field}) == {getattr(struct, field).size}"]
        lines += [f'_Static_assert({fact}, "");' for fact in facts]
    (tmp_path / "layouts.c").write_text("\n".join(lines))
    subprocess.run(["cc", "-fsyntax-only", f"-I{_library.FOLDER}", tmp_path / "layouts.c"], check=True)


def test_predicting_and_making_room(monkeypatch):
    monkeypatch.setenv("FLAGS_cur_allocated_threshold_in_gb", "0")
    heap = vmheap.Heap.sim(capacity=64 * MIB)
    blocks = heap.alloc_batch([16 * MIB] * 4)
    del blocks[::2]
    assert dataclasses.astuple(heap.predict([32 * MIB])) == (True, 4, 32 * MIB, 16 * MIB)
    with heap.no_compact():
        assert not heap.needs_compact([32 * MIB])
    assert not heap.try_alloc_batch([32 * MIB])
    assert heap.available() == 32 * MIB

    report = heap.compact_for([32 * MIB])
    assert report.fits
    assert report.work.remapped_bytes == heap.work().remapped_bytes > 0
    assert heap.try_alloc_batch([32 * MIB])
    assert heap.stats().allocated == vmheap.Usage(current=32 * MIB, peak=64 * MIB)
    assert heap.trim() == 32 * MIB
    heap.reset_peaks()
    assert heap.stats().reserved.peak == 32 * MIB


def test_errors_name_their_cause():
    heap = vmheap.Heap.sim(capacity=64 * MIB)
    with pytest.raises(vmheap.OutOfMemoryError, match="What would help"):
        heap.alloc_batch([MIB, 64 * MIB])
    assert heap.stats().allocated.current == 0
    for size in (-1, 1 << 64):
        with pytest.raises(ValueError, match="a size must be"):
            heap.alloc(size)
    with pytest.raises(TypeError):
        heap.alloc(1.5)
    with pytest.raises(vmheap.Error, match="cannot record to /dev/null/traces"):
        heap.record("/dev/null/traces")
    with pytest.raises(vmheap.Error, match="not installed for cuda"):
        vmheap.torch.heap()
    for name in [(0,), (0, 1, 2), (0, -1)]:
        with pytest.raises(ValueError, match="pool's id"):
            vmheap.torch.pool(name)


def test_memory_lasts_through_exit_handlers():
    program = (
        "import atexit\n"
        "atexit.register(lambda: print(heap.stats().requested.current, ctypes.string_at(block.address, 4)))\n"
        "import ctypes, vmheap\n"
        "heap = vmheap.Heap.host()\n"
        "block = heap.new_pool().alloc(1000)\n"
        "ctypes.memmove(block.address, b'kept', 4)"
    )
    assert python("-c", program) == "1000 b'kept'\n"


def test_an_empty_block_has_no_address():
    block = vmheap.Heap.sim().alloc(0)
    assert (block.address, block.size) == (0, 0)
    block.free()


def test_a_pool_sleeps_and_wakes():
    heap = vmheap.Heap.host()
    pool = heap.new_pool()
    block = pool.alloc(4 * MIB)
    ctypes.memmove(block.address, b"kept", 4)
    pool.sleep()
    assert pool.is_asleep()
    assert heap.stats().reserved.current == 0
    pool.wake()
    del heap, pool  # the block keeps both
    gc.collect()
    assert ctypes.string_at(block.address, 4) == b"kept"


def test_a_recording_replays(tmp_path):
    heap = vmheap.Heap.host()
    kept = heap.alloc(1000)
    with heap.record(tmp_path / "new folder") as recording:
        block = heap.alloc(3 * MIB)
        heap.mark_step()
        block.free()
        block.free()
    replayed = json.loads(command("replay", recording.path, "--json"))
    assert replayed["peak_requested_bytes"] == kept.size + 3 * MIB
