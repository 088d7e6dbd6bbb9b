"""Runs the weight-transfer modules of vLLM, SGLang and verl on the stub, between two processes. It is not part of CI.

    pip install --no-deps --target FOLDER vllm sglang verl pyzmq pybase64
    python python/frameworks/weight_transfer.py FOLDER

The modules in `REAL` run as they were published. The rest of each framework, and what it would import for serving, are
mocks. The stub computes nothing, so the two kernels that pack tensors are replaced by copies.
"""

import argparse
import asyncio
import functools
import importlib.metadata
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import vmheap

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from mocks import mock_all_but

import stub
from stub import driver
from stub.forking import in_child
from stub.peers import Peer, forbid_taking_descriptors

REAL = (
    "vllm.distributed.weight_transfer.base",
    "vllm.distributed.weight_transfer.ipc_engine",
    "vllm.distributed.weight_transfer.packed_tensor",
    "vllm.utils.math_utils",
    "sglang.srt.model_executor.model_runner_components.weight_updater",
    "sglang.srt.utils.patch_torch",
    "sglang.srt.utils.serialization",
    "sglang.srt.weight_sync.tensor_bucket",
    "verl.plugin.platform",
    "verl.utils.device",
    "verl.workers.rollout.utils",
    "verl.workers.rollout.vllm_rollout.bucketed_weight_transfer",
)
MOCKED = ("vllm", "sglang", "verl", "ray", "uvicorn", "fastapi")
ROUNDS = 3
BUCKET_MIB = 8
# Elements of int32. The last is larger than a bucket.
SIZES = {"bias": 300, "attention": 1_000_003, "mlp": 1_500_000, "embedding": 3_000_017}

Weights = Iterable[tuple[str, torch.Tensor]]


def load_frameworks(folder: Path) -> None:
    mock_all_but(REAL, MOCKED, folder)
    device = importlib.import_module("sglang.srt.utils.device")
    device.is_mlu.return_value = device.is_npu.return_value = False
    serializer = importlib.import_module("sglang.srt.utils.serialization").MultiprocessingSerializer
    sys.modules["sglang.srt.utils"].MultiprocessingSerializer = serializer
    importlib.import_module("sglang.srt.runtime_context").get_parallel.return_value = mock.Mock(
        tp_size=1, tp_rank=0, pp_rank=0
    )
    os.environ["VERL_PLATFORM"] = "nvidia"
    torch._foreach_copy_ = copy_each
    torch.cat = join_by_copying


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def join_by_copying(parts: list[torch.Tensor], dim: int = 0) -> torch.Tensor:
    sizes = [len(part) for part in parts]
    whole = parts[0].new_empty(sum(sizes))
    copy_each(whole.split(sizes, dim), parts)
    return whole


def values(name: str, round_number: int) -> torch.Tensor:
    first = (round_number * len(SIZES) + list(SIZES).index(name)) << 24
    return torch.arange(first, first + SIZES[name], dtype=torch.int32)


def trained(round_number: int) -> Weights:
    return [(name, values(name, round_number).cuda()) for name in SIZES]


class Model:
    """The engine's. It keeps what it is given on the host."""

    def __init__(self) -> None:
        self._loaded: dict[str, torch.Tensor] = {}

    def load_weights(self, weights: Weights, _is_last: bool = False) -> None:
        self._loaded.update((name, tensor.cpu()) for name, tensor in weights)

    def verify(self, round_number: int) -> None:
        for name in SIZES:
            assert torch.equal(self._loaded.pop(name), values(name, round_number)), f"{name} has wrong contents"


model = Model()


def verify(round_number: int) -> None:
    model.verify(round_number)
    assert driver.figure("imported_bytes") == 0, "the engine still maps the trainer's memory"


# vLLM: both sides of its IPC backend. The client between them, which is HTTP or Ray in real use, is a pipe.


@functools.cache
def vllm_worker() -> Any:
    from vllm.distributed.weight_transfer.ipc_engine import IPCWeightTransferEngine

    return IPCWeightTransferEngine(mock.Mock(), mock.Mock(), torch.device("cuda", 0), model)


def call_vllm_worker(method: str, *arguments: Any) -> None:
    worker = vllm_worker()
    if method == "init_weight_transfer_engine":
        worker.init_transfer_engine(worker.parse_init_info(*arguments))
    else:
        getattr(worker, method)(*arguments)


class VllmClient:
    def __init__(self, engine: Peer) -> None:
        self._engine = engine

    def __getattr__(self, method: str) -> Callable[..., None]:
        return functools.partial(self._engine.call, call_vllm_worker, method)


def send_with_vllm(engine: Peer, weights: Weights, *, packed: bool) -> None:
    from vllm.distributed.weight_transfer.base import ModuleSource
    from vllm.distributed.weight_transfer.ipc_engine import IPCTrainerInitInfo, IPCTrainerWeightTransferEngine

    module = torch.nn.ParameterDict({name: torch.nn.Parameter(it, requires_grad=False) for name, it in weights})
    options = IPCTrainerInitInfo(rank=0, packed=packed, packed_buffer_size_bytes=BUCKET_MIB << 20)
    sender = IPCTrainerWeightTransferEngine.trainer_init(
        options, client=VllmClient(engine), source=ModuleSource(module)
    )
    sender.send_weights()


# SGLang: its serializer, with devices named by UUID, and its restricted unpickler. slime sends flattened buckets.


def send_with_sglang(engine: Peer, weights: Weights, *, flattened: bool) -> None:
    from sglang.srt.utils.patch_torch import monkey_patch_torch_reductions
    from sglang.srt.utils.serialization import MultiprocessingSerializer
    from sglang.srt.weight_sync.tensor_bucket import FlattenedTensorBucket

    monkey_patch_torch_reductions()
    if flattened:
        bucket = FlattenedTensorBucket(named_tensors=weights)
        parts = {"flattened_tensor": bucket.get_flattened_tensor(), "metadata": bucket.get_metadata()}
        engine.call(receive_sglang_bucket, MultiprocessingSerializer.serialize(parts))
    else:
        engine.call(receive_sglang_tensors, [(name, MultiprocessingSerializer.serialize(it)) for name, it in weights])


def receive_sglang_tensors(serialized: list[tuple[str, bytes]]) -> None:
    from sglang.srt.model_executor.model_runner_components.weight_updater import (
        LocalSerializedTensor,
        unwrap_local_serialized_tensors,
    )

    wrapped = [(name, LocalSerializedTensor([data])) for name, data in serialized]
    model.load_weights(unwrap_local_serialized_tensors(wrapped, "cuda"))


def receive_sglang_bucket(serialized: bytes) -> None:
    from sglang.srt.utils.patch_torch import monkey_patch_torch_reductions
    from sglang.srt.utils.serialization import MultiprocessingSerializer
    from sglang.srt.weight_sync.tensor_bucket import FlattenedTensorBucket

    monkey_patch_torch_reductions()
    model.load_weights(FlattenedTensorBucket(**MultiprocessingSerializer.deserialize(serialized)).reconstruct_tensors())


# verl: its bucket over ZeroMQ, with expandable segments turned off around it as its worker does.


def send_with_verl(engine: Peer, weights: Weights) -> None:
    from verl.utils.device import set_expandable_segments
    from verl.workers.rollout.vllm_rollout.bucketed_weight_transfer import BucketedWeightSender

    def send(address: str) -> None:
        # FSDP gathers each weight anew while it is being sent.
        gathered = ((name, it.clone()) for name, it in weights)
        asyncio.run(BucketedWeightSender(address, BUCKET_MIB).async_send_weights(gathered))

    set_expandable_segments(False)
    with tempfile.TemporaryDirectory() as folder:
        # The sender would wait for ever for a receiver that has failed, so it is the one that gets a thread.
        sender = threading.Thread(target=send, args=(f"ipc://{folder}/weights",), daemon=True)
        sender.start()
        engine.call(receive_with_verl, f"ipc://{folder}/weights")
        sender.join()
    set_expandable_segments(True)


def receive_with_verl(address: str) -> None:
    from verl.workers.rollout.vllm_rollout.bucketed_weight_transfer import BucketedWeightReceiver

    BucketedWeightReceiver(address, torch.device("cuda", 0)).receive_weights(model.load_weights)


TRANSFERS: dict[str, Callable[[Peer, Weights], None]] = {
    "vllm": functools.partial(send_with_vllm, packed=False),
    "vllm, packed": functools.partial(send_with_vllm, packed=True),
    "sglang": functools.partial(send_with_sglang, flattened=False),
    "sglang, flattened": functools.partial(send_with_sglang, flattened=True),
    "verl": send_with_verl,
}


def train(transfer: str, allocator: str, engine_allocator: str) -> None:
    forbid_taking_descriptors()
    with Peer(engine_allocator) as engine:
        if allocator == "vmheap":
            os.environ.update(FLAGS_vmm_obey_expandable_segments=str(engine_allocator == "pytorch"))
            vmheap.torch.install()
        for round_number in range(ROUNDS):
            TRANSFERS[transfer](engine, trained(round_number))
            engine.call(verify, round_number)
            torch.cuda.ipc_collect()
            torch.cuda.empty_cache()
            assert driver.figure("bytes") == 0, "the trainer's memory has not come back"
    assert not driver.take_violations()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the frameworks are installed")
    folder = parser.parse_args().folder
    if not stub.is_loaded():
        with tempfile.TemporaryDirectory() as built:
            return subprocess.call([sys.executable, *sys.argv], env=os.environ | stub.build(Path(built)))

    load_frameworks(folder)
    print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "vllm", "sglang", "verl")))
    pairs = [("pytorch", "pytorch"), ("vmheap", "vmheap"), ("pytorch", "vmheap")]
    runs = [(transfer, *pair) for transfer in TRANSFERS for pair in pairs] + [("verl", "vmheap", "pytorch")]
    failures = 0
    for transfer, trainer, engine in runs:
        try:
            in_child(functools.partial(train, transfer, trainer, engine))
            outcome = "passed"
        except ChildProcessError as error:
            outcome, failures = f"FAILED: {error}", failures + 1
        print(f"{transfer:18} from {trainer:7} to {engine:7}  {outcome}", flush=True)
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main())
