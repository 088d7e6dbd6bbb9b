"""CUDA tensors that are sent to another process. PyTorch's own allocator is the control wherever it can be."""

import ctypes
import os
import resource
import threading
import time
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

import vmheap
from forked import forked
from stub import driver
from stub.peers import Peer, forbid_taking_descriptors

MIB = 1 << 20
# Places among the arguments of `rebuild_cuda_tensor`.
DEVICE, HANDLE = 6, 7
# Places among the bytes of a handle.
IN_NAME_VERSION_AND_TOKEN = (0, 6, 32, 47)
EXPANDABLE = {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}

# What a process keeps between the calls that a test makes in it.
held = {}


def filled(size, first):
    tensor = torch.empty(size, dtype=torch.uint8, device="cuda")
    write(tensor, first)
    return tensor


def write(tensor, first):
    driver.fill(torch.cuda.current_stream(), tensor.data_ptr(), tensor.nbytes, first)


def expect(tensor, first):
    driver.expect(torch.cuda.current_stream(tensor.device), tensor.data_ptr(), tensor.nbytes, first)
    assert not driver.take_violations()


def hold(name, value):
    held[name] = value


def drop(name):
    del held[name]


def on_held(name, function, *arguments):
    return function(held[name], *arguments)


def make(name, size, first):
    held[name] = filled(size, first)
    return held[name]


def describe(name, size, first):
    """Sends a tensor the way that the frameworks do, as the arguments that rebuild it."""
    return list(reduce_tensor(make(name, size, first))[1])


def rebuild(name, arguments):
    held[name] = rebuild_cuda_tensor(*arguments)


def allocated_after_collecting():
    torch.cuda.ipc_collect()
    return torch.cuda.memory_allocated()


def bytes_on_device():
    torch.cuda.ipc_collect()
    torch.cuda.empty_cache()
    return driver.figure("bytes")


def eventually(condition):
    """The sender hears of a receiver's death on another thread."""
    give_up = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.01)


def exchange(sender, receiver):
    """Each side sees the other's writes, and the memory comes back only when both have let go."""
    for size in (400, 30 * MIB):
        sender.call(make_quietly, "neighbour", 512)
        receiver.call(rebuild, "weights", sender.call(describe, "weights", size, 1))
        receiver.call(on_held, "weights", expect, 1)
        receiver.call(on_held, "weights", write, 2)
        sender.call(on_held, "weights", expect, 2)
        for name in ("weights", "neighbour"):
            sender.call(drop, name)
        assert sender.call(allocated_after_collecting) >= size
        receiver.call(on_held, "weights", expect, 2)
        receiver.call(drop, "weights")
        assert receiver.call(driver.figure, "imported_bytes") == 0
        assert sender.call(bytes_on_device) == 0


def make_quietly(name, size):
    make(name, size, 0)


@forked()
def test_tensors_are_shared_without_the_right_to_ptrace():
    for sender, receiver in [("pytorch", "pytorch"), ("vmheap", "vmheap"), ("pytorch", "vmheap")]:
        with Peer(sender) as one, Peer(receiver) as other:
            other.call(forbid_taking_descriptors)
            exchange(one, other)
    with Peer("pytorch", **EXPANDABLE) as one, Peer("pytorch") as other:
        other.call(forbid_taking_descriptors)
        with pytest.raises(RuntimeError, match="pidfd_getfd"):
            exchange(one, other)


def allow_siblings_to_ptrace():
    """Under Yama, a sibling may take a process's descriptors only if that is allowed."""
    set_ptracer = 0x59616D61
    ctypes.CDLL(None).prctl(set_ptracer, *map(ctypes.c_ulong, (os.getppid(), 0, 0, 0)))


@forked()
def test_expandable_segments_are_received():
    with Peer("pytorch", **EXPANDABLE) as sender, Peer("pytorch") as control, Peer("vmheap") as receiver:
        sender.call(allow_siblings_to_ptrace)
        try:
            exchange(sender, control)
        except RuntimeError as error:
            assert "pidfd" in str(error)  # as in a default container
            with pytest.raises(RuntimeError, match="pidfd"):
                exchange(sender, receiver)
        else:
            exchange(sender, receiver)


def in_native_pool(name, size, first):
    held["pool"] = vmheap.torch.native_pool()
    with torch.cuda.use_mem_pool(held["pool"]):
        return describe(name, size, first)


def set_expandable_segments(on):
    torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{on}")


@forked()
def test_sending_to_a_process_without_vmheap():
    obeying = {"FLAGS_vmm_obey_expandable_segments": "true"}
    with Peer("vmheap") as sender, Peer("vmheap", **obeying) as obedient, Peer("pytorch") as receiver:
        receiver.call(forbid_taking_descriptors)
        receiver.call(rebuild, "weights", sender.call(in_native_pool, "weights", 30 * MIB, 1))
        receiver.call(on_held, "weights", expect, 1)
        receiver.call(drop, "weights")

        for peer in (sender, obedient):
            peer.call(set_expandable_segments, False)
        exchange(obedient, receiver)
        obedient.call(set_expandable_segments, True)
        for peer in (sender, obedient):
            with pytest.raises(RuntimeError, match="future version of torch"):
                exchange(peer, receiver)


def limit_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))


def count_descriptors():
    return len(os.listdir("/proc/self/fd"))


def expect_each(tensors):
    for index, tensor in enumerate(tensors):
        expect(tensor, index)


@forked()
def test_a_huge_tensor_and_many_small_ones_need_few_descriptors():
    limit_descriptors()
    with Peer("vmheap") as receiver:
        vmheap.torch.install()
        tensors = [filled(16 << 30, 0), *(filled(4 * index, index) for index in range(1, 1500))]
        receiver.call(hold, "tensors", tensors)
        assert max(count_descriptors(), receiver.call(count_descriptors)) < 64
        receiver.call(on_held, "tensors", expect_each)
        del tensors
        receiver.call(drop, "tensors")
        assert bytes_on_device() == 0


def share_a_storage(tensors):
    return len({tensor.untyped_storage()._cdata for tensor in tensors}) == 1


@forked("pytorch", "vmheap")
def test_a_handle_names_one_tensor_for_good():
    tensor = filled(30 * MIB, 1)
    handle = reduce_tensor(tensor)[1][HANDLE]
    assert reduce_tensor(tensor[8:])[1][HANDLE] == handle
    assert reduce_tensor(filled(30 * MIB, 1))[1][HANDLE] != handle
    assert reduce_tensor(tensor.new_empty(0))[1][HANDLE] is None


@forked()
def test_the_sender_defragments_and_collects_before_it_grows_or_fails():
    driver.configure(memory="1GiB")
    with Peer("vmheap") as receiver:
        vmheap.torch.install()
        before, weights, after = filled(301 * MIB, 0), filled(100 * MIB, 1), filled(301 * MIB, 0)
        receiver.call(hold, "views", [weights, weights[4:]])
        assert receiver.call(on_held, "views", share_a_storage)
        receiver.call(hold, "weights", weights)
        receiver.call(drop, "views")
        del before, weights, after
        filled(900 * MIB, 2)
        receiver.call(on_held, "weights", expect, 1)
        with pytest.raises(torch.OutOfMemoryError):
            filled(1000 * MIB, 2)
        receiver.call(drop, "weights")
        filled(1000 * MIB, 2)

        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        for first in range(3):
            receiver.call(hold, "bucket", filled(100 * MIB, first))
            receiver.call(drop, "bucket")
        assert torch.cuda.max_memory_reserved() == 100 * MIB

        # Small requests do not collect before they grow, but they do before they fail.
        receiver.call(hold, "all", filled(1024 * MIB, 0))
        receiver.call(drop, "all")
        filled(4, 0)


@forked()
def test_allocating_does_not_collect_in_the_middle_of_a_send():
    """PyTorch's send and its collection are not safe together."""
    entered, may_go_on = threading.Event(), threading.Event()
    share = torch.UntypedStorage._share_cuda_

    def slow_share(storage):
        entered.set()
        may_go_on.wait()
        return share(storage)

    with Peer("vmheap") as receiver:
        torch.UntypedStorage._share_cuda_ = slow_share
        vmheap.torch.install()
        may_go_on.set()
        receiver.call(hold, "old", filled(8 * MIB, 0))
        new = filled(512, 0)
        receiver.call(drop, "old")

        entered.clear()
        may_go_on.clear()
        sender = threading.Thread(target=reduce_tensor, args=(new,))
        sender.start()
        entered.wait()
        filled(MIB, 0)
        torch.cuda.empty_cache()
        assert torch.cuda.memory_allocated() == 8 * MIB + 512
        may_go_on.set()
        sender.join()
        filled(MIB, 0)
        assert torch.cuda.memory_allocated() == 512


def copy_to_device_zero(tensor):
    return tensor.device.index, tensor.to("cuda:0").cpu()[:8].tolist()


@forked()
def test_a_receiver_that_numbers_its_devices_otherwise():
    driver.configure(devices=2)
    with Peer("vmheap") as sender, Peer("vmheap") as receiver, Peer("vmheap") as blind:
        # The sender's device 0 is the receiver's device 1.
        sender.call(configure, {"first_device": 1, "devices": 1})
        blind.call(configure, {"devices": 1})
        for device in (1, 0):
            arguments = sender.call(describe, "weights", 30 * MIB, 7)
            arguments[DEVICE] = device
            receiver.call(rebuild, "weights", arguments)
            receiver.call(on_held, "weights", expect, 7)
            assert receiver.call(on_held, "weights", copy_to_device_zero) == (device, [7, 0, 0, 0, 8, 0, 0, 0])
        with pytest.raises(RuntimeError, match=r"vmheap: .*cannot be imported here"):
            blind.call(rebuild, "weights", arguments)


def configure(settings):
    driver.configure(**settings)


@forked()
def test_a_killed_receiver_lets_go():
    driver.configure(memory="1GiB")
    with Peer("vmheap") as first, Peer("vmheap") as second, Peer("vmheap") as third:
        vmheap.torch.install()
        weights = filled(600 * MIB, 1)
        first.call(hold, "weights", weights)
        on_its_way = bytes(ForkingPickler.dumps(weights))
        del weights
        first.kill()
        time.sleep(0.1)
        assert allocated_after_collecting() == 600 * MIB
        second.call(hold_pickled, "weights", on_its_way)
        second.call(on_held, "weights", expect, 1)
        second.call(drop, "weights")
        eventually(lambda: allocated_after_collecting() == 0)

        third.call(hold, "weights", filled(600 * MIB, 1))
        with third.stopped():
            assert not fits(600 * MIB)
        third.kill()
        eventually(lambda: fits(1000 * MIB))


@forked()
def test_one_handle_for_two_receivers():
    with Peer("vmheap") as first, Peer("vmheap") as second:
        vmheap.torch.install()
        for sender_drops_first in (True, False):
            arguments = describe("weights", 30 * MIB, 1)
            for receiver in (first, second):
                receiver.call(rebuild, "weights", arguments)
            if sender_drops_first:
                drop("weights")
            first.call(drop, "weights")
            filled(30 * MIB, 2)
            second.call(on_held, "weights", expect, 1)
            second.call(drop, "weights")
            held.clear()
            assert bytes_on_device() == 0


@forked()
def test_a_pool_sleeps_between_sends():
    with Peer("vmheap") as receiver:
        vmheap.torch.install()
        with torch.cuda.use_mem_pool(memory := torch.cuda.MemPool()):
            weights = filled(4 * MIB, 1)
        pool = vmheap.torch.pool(memory)
        for _ in range(2):
            receiver.call(hold, "weights", weights)
            receiver.call(on_held, "weights", expect, 1)
            with pytest.raises(vmheap.Error, match="imported by another process"):
                pool.sleep()
            receiver.call(drop, "weights")
            pool.sleep()
            assert driver.figure("bytes") == 0
            pool.wake()


def hold_pickled(name, pickled):
    held[name] = ForkingPickler.loads(pickled)


def fits(size):
    try:
        filled(size, 0)
    except torch.OutOfMemoryError:
        return False
    return True


@forked()
def test_bad_handles_and_lost_senders_give_errors():
    with Peer("vmheap") as sender, Peer("vmheap", FLAGS_vmm_share_timeout_in_s="1") as receiver:
        opened, unopened = (sender.call(describe, name, 30 * MIB, 1) for name in ("opened", "unopened"))
        receiver.call(rebuild, "opened", opened)
        handle = unopened[HANDLE]
        flipped = [handle[:at] + bytes([handle[at] ^ 1]) + handle[at + 1 :] for at in IN_NAME_VERSION_AND_TOKEN]
        for bad in [b"?", b"\2c", b"\2e", handle[:-1], handle[:64], handle + b"\0", bytes(128), *flipped]:
            with pytest.raises(RuntimeError, match="vmheap: "):
                receiver.call(rebuild, "bad", [*unopened[:HANDLE], bad, *unopened[HANDLE + 1 :]])

        with sender.stopped(), pytest.raises(RuntimeError, match=r"vmheap: .*answer"):
            receiver.call(rebuild, "unopened", unopened)
        sender.kill()
        with pytest.raises(RuntimeError, match=r"vmheap: .*ended"):
            receiver.call(rebuild, "unopened", unopened)
        receiver.call(on_held, "opened", expect, 1)
        receiver.call(drop, "opened")
        assert receiver.call(driver.figure, "imported_bytes") == 0
