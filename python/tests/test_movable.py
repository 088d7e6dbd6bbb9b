"""Movable blocks, pins, views and streams."""

import ctypes
import gc
import re
import runpy
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import vmheap
from conftest import python, run

MIB = 1 << 20
SIZE = 3 * MIB
ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "python/examples/cache_server.py"


def fragmented(allocator, stream=None):
    """Fills 48 MiB, and keeps every other block. Each begins with its number."""
    blocks = allocator.alloc_movable_batch([SIZE] * 16, stream=stream)[::2]
    for number, block in enumerate(blocks):
        block.write(0, bytes([number]))
    return blocks


def are_intact(blocks):
    return [block.read(0, 1)[0] for block in blocks] == list(range(len(blocks)))


def is_pinned(heap, block):
    """Frees the heap's only block, and sees whether its memory can go."""
    block.free()
    heap.trim()
    return heap.stats().reserved.current > 0


@pytest.mark.parametrize("in_pool", [False, True])
def test_blocks_move_within_a_budget(in_pool):
    heap = vmheap.Heap.host(capacity=48 * MIB)
    allocator, stream = heap.new_pool() if in_pool else heap, heap.new_stream()
    blocks, wanted = fragmented(allocator, stream), [6 * SIZE]
    planned = allocator.plan(wanted, stream=stream)
    assert planned.fits and planned.requested_bytes == 6 * SIZE and planned.moved_blocks > 1
    assert not allocator.compact_for(wanted, max_copied_bytes=planned.copied_bytes - 1, stream=stream).fits
    assert allocator.compact(max_modelled_ms=0, stream=stream).copied_bytes == 0
    with heap.no_compact():
        assert allocator.compact(stream=stream).copied_bytes == 0
    assert allocator.compact(max_copied_bytes=SIZE, stream=stream).copied_bytes == SIZE
    assert allocator.compact_for(wanted, max_modelled_ms=float("inf"), stream=stream).fits
    assert allocator.try_alloc_batch(wanted, stream=stream)
    assert are_intact(blocks)
    heap.validate()


def test_a_block_moves_only_once_its_last_array_is_gone():
    heap = vmheap.Heap.host(capacity=48 * MIB)
    blocks = fragmented(heap)
    with blocks[0].pin() as pinned:
        first = np.from_dlpack(pinned)
        assert (first.ctypes.data, first.nbytes) == (pinned.address, SIZE)
    arrays = [first, *(np.from_dlpack(block.view("float32", (-1, 256))) for block in blocks[1:])]
    assert arrays[1].shape == (SIZE // 1024, 256)
    arrays[1][-1, -1] = 2.5
    slices = [array[1:] for array in arrays]
    del first, arrays
    assert heap.compact().moved_blocks == 0
    del slices
    assert heap.compact().moved_blocks > 0
    assert np.frombuffer(blocks[1].read(SIZE - 4), "float32") == 2.5 and are_intact(blocks)


@pytest.mark.parametrize("max_version", [None, (1, 0)])
def test_a_capsule_holds_the_pin_whether_or_not_it_is_imported(max_version):
    class Exporter:
        def __dlpack__(self, **_):
            return capsule

    for is_imported in (False, True):
        heap = vmheap.Heap.host()
        block = heap.alloc(MIB)
        capsule = block.view("int16", 3, offset=2).__dlpack__(max_version=max_version)
        assert is_pinned(heap, block)
        if is_imported:
            array = np.from_dlpack(Exporter())
            assert (array.ctypes.data, array.dtype, array.shape) == (block.address + 2, np.int16, (3,))
            capsule = None
            assert is_pinned(heap, block)
            del array
        capsule = None
        assert not is_pinned(heap, block)


def test_types_and_shapes():
    block = vmheap.Heap.host().alloc_movable(48)
    for dtype in (np.bool_, np.uint16, np.dtype("complex128"), "int64", np.float16):
        assert np.from_dlpack(block.view(dtype)).dtype == dtype
    for shape, expected in [((), ()), (0, (0,)), ([2, -1, 3], (2, 2, 3)), ((5, 0), (5, 0)), (np.int64(2), (2,))]:
        view = block.view("float32", shape)
        assert np.from_dlpack(view).shape == view.shape == expected
    heap = vmheap.Heap.host()
    for empty in (heap.alloc(0), heap.alloc_movable(0)):
        assert np.from_dlpack(empty.view("float32")).shape == (0,)


def test_an_array_outlives_its_block_stream_and_heap_and_dies_on_another_thread():
    heap = vmheap.Heap.host()
    stream = heap.new_stream()
    arrays = [np.from_dlpack(alloc(MIB).view(stream=stream)) for alloc in (heap.alloc, heap.alloc_movable)]
    del heap, stream
    gc.collect()
    for nth in range(2):
        arrays[nth][:] = nth
    assert [array.sum() for array in arrays] == [0, MIB]
    thread = threading.Thread(target=arrays.clear)
    thread.start()
    thread.join()


def test_arrays_and_capsules_may_live_until_the_interpreter_ends():
    program = (
        "import atexit, builtins, numpy, vmheap\n"
        "block = vmheap.Heap.host().alloc_movable(4)\n"
        "builtins.kept = [numpy.from_dlpack(block.view()), block.view().__dlpack__(), block.pin()]\n"
        "kept.append(kept)\n"
        "block.write(0, b'kept')\n"
        "del block\n"
        "atexit.register(lambda: print(kept[0].tobytes()))"
    )
    assert python("-X", "dev", "-c", program) == "b'kept'\n"


def test_mistakes_are_named():
    heap = vmheap.Heap.host(capacity=48 * MIB)
    block = heap.alloc_movable(64)
    mistakes = [
        (ValueError, "cannot have the type", lambda: block.view(">f4")),
        (ValueError, "takes 68 bytes", lambda: block.view("int32", 17)),
        (ValueError, "takes 64 bytes, and the block has 60", lambda: block.view("int32", 16, offset=4)),
        (ValueError, "multiple of 4", lambda: block.view("int32", offset=2)),
        (ValueError, "outside a block", lambda: block.view(offset=65)),
        (ValueError, "exactly 64 bytes", lambda: block.view("int32", (3, -1))),
        (ValueError, "at most one -1", lambda: block.view("int32", (-1, -1))),
        (ValueError, "at most one -1", lambda: block.view("int32", (0, 1 << 64))),
        (TypeError, "float", lambda: block.view("int32", (2.0,))),
        (TypeError, "through from_dlpack", lambda: np.asarray(block.view())),
        (BufferError, "never copied", lambda: np.from_dlpack(block.view(), copy=True)),
        (BufferError, "cannot be viewed on", lambda: block.view().__dlpack__(dl_device=(2, 0))),
        (ValueError, "stream=None", lambda: block.view().__dlpack__(stream=1)),
        (BufferError, "no contents", lambda: np.from_dlpack(vmheap.Heap.sim().alloc(1).view())),
        (ValueError, "outside a block of 64", lambda: block.read(60, 1 << 60)),
        (ValueError, "outside a block of 64", lambda: block.write(60, np.zeros(1))),
        (TypeError, "str", lambda: block.write(0, "text")),
        (TypeError, "a stream is", lambda: heap.alloc(1, stream="cuda")),
        (TypeError, "a stream is", lambda: block.pin(True)),
        (ValueError, "no cudaStream_t", lambda: heap.needs_compact([1], stream=3)),
        (ValueError, "no cudaStream_t", lambda: heap.compact(stream=-1)),
        (vmheap.Error, "not on a GPU", lambda: heap.alloc(1, stream=1 << 40)),
        (ValueError, "max_modelled_ms", lambda: heap.compact(max_modelled_ms=float("nan"))),
        (ValueError, "max_copied_bytes", lambda: heap.compact_for([1], max_copied_bytes=-1)),
        (vmheap.OutOfMemoryError, "would help", lambda: heap.alloc_movable_batch([MIB, 48 * MIB])),
    ]
    for kind, words, mistake in mistakes:
        with pytest.raises(kind, match=words):
            mistake()
    with block.pin() as pinned:
        pass
    with pytest.raises(vmheap.Error, match="has been released"):
        _ = pinned.address
    # The last exception's frames may still refer to a view.
    gc.collect()
    assert not is_pinned(heap, block)

    fixed = heap.alloc(64)
    fixed.free()
    successor = heap.alloc(64)
    assert successor.address == fixed.address
    for mistake in (block.pin, block.read, fixed.view):
        with pytest.raises(vmheap.Error, match="has been freed"):
            mistake()


@pytest.mark.on_stub(STRICT_CUDA_DEVICES=2, FLAGS_cur_allocated_threshold_in_gb=0)
def test_tensors_and_raw_streams_on_a_gpu(capsys, monkeypatch):
    import torch

    from stub import driver

    cuda = ctypes.CDLL("libcuda.so.1")
    torch.empty(1, device="cuda")
    driver.configure(fatal=1)
    shared = vmheap.torch.heap()
    torch.cuda.set_per_process_memory_fraction(50.5 * MIB / shared.capacity())

    for heap in (vmheap.Heap.cuda(capacity=48 * MIB), shared):
        # One stream allocates the blocks and moves them, by its handle alone, and is destroyed before they are.
        raw, consumer, unnamed = ctypes.c_void_p(), torch.cuda.Stream(), torch.cuda.Stream()
        assert cuda.cuStreamCreate(ctypes.byref(raw), 1) == 0
        blocks = fragmented(heap, raw.value)
        for block in blocks:
            with block.pin(raw.value) as pinned, torch.cuda.stream(consumer):
                driver.control("access", raw, ctypes.c_uint64(pinned.address), ctypes.c_uint64(SIZE), 1)
                tensor = torch.from_dlpack(pinned.view(torch.bfloat16, (3, -1)))
                assert (tensor.data_ptr(), tensor.dtype, tensor.device.type) == (pinned.address, torch.bfloat16, "cuda")
                driver.access(tensor, writes=False)
            unnamed.wait_stream(consumer)
            with torch.cuda.stream(unnamed):
                driver.access(tensor, writes=False)
        del tensor
        assert heap.needs_compact([6 * SIZE], stream=raw)
        assert heap.available(stream=torch.accelerator.current_stream()) >= 6 * SIZE
        assert heap.compact_for([6 * SIZE], stream=raw.value).moved_blocks > 0
        driver.control("access", raw, ctypes.c_uint64(heap.alloc(6 * SIZE, stream=raw.value).address), 6 * SIZE, 1)
        late = blocks[0].pin(raw.value)
        assert cuda.cuStreamDestroy_v2(raw) == 0

        assert torch.from_dlpack(late.view(torch.float8_e4m3fn)).dtype == torch.float8_e4m3fn
        assert [torch.from_dlpack(block.view())[:1].cpu().item() for block in blocks] == list(range(8))
        with pytest.raises(ValueError, match="of GPU 1, and the heap of GPU 0"):
            heap.alloc(1, stream=torch.cuda.Stream(1))
        with pytest.raises(ValueError, match="forbids stream 0"):
            late.__dlpack__(stream=0)
        del late, block, blocks
        heap.validate()

    for backend in ("host", "cuda"):
        monkeypatch.setattr(sys, "argv", [str(EXAMPLE), backend])
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        output = capsys.readouterr().out
        assert output.count("Between requests") > 1 and output.endswith("it copies 0 bytes.\n"), output


def examples_in(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", (ROOT / "docs" / page).read_text())


def test_the_manuals_examples_run(tmp_path):
    for example in examples_in("python.md", "python"):
        exec(example, {})
    folder = Path(vmheap.__file__).parent
    for language, compiler in [("c", ["cc", "-std=c99"]), ("cpp", ["c++", "-std=c++17"])]:
        for example in examples_in("c-api.md", language):
            source, program = tmp_path / f"example.{language}", tmp_path / "example"
            source.write_text(example if "main(" in example else example + "int main(void) { return 0; }\n")
            run(*compiler, "-Wall", "-Werror", source, f"-I{folder}", f"-L{folder}", "-lvmheap_c", "-o", program)
            run(program, LD_LIBRARY_PATH=folder)
