"""Runs the sleep modes of vLLM, SGLang and verl on the stub, under PyTorch's allocator and under vmheap.

    pip install --no-deps --target FOLDER vllm sglang verl megatron-core torch_memory_saver
    python python/frameworks/sleep_modes.py FOLDER

It is not part of CI. The modules in `REAL` run as they were published, with their compiled allocators. The rest of each
framework is a mock, and the model is a few tensors that the test driver fills and verifies.
"""

import argparse
import ctypes
import functools
import importlib.metadata
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import vmheap

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from mocks import mock_all_but

import stub
from differential.kit import MIB, check, empty, start, write
from stub import driver
from stub.forking import in_child

REAL = (
    "vllm.cumem_allocator",
    "vllm.device_allocator",
    "vllm.distributed.device_communicators.cuda_wrapper",
    "vllm.distributed.device_communicators.custom_all_reduce",
    "vllm.v1.worker.gpu_worker",
    "vllm.v1.worker.worker_base",
    "sglang.srt.constants",
    "sglang.srt.managers.scheduler_components.weight_updater",
    "sglang.srt.utils.torch_memory_saver_adapter",
    "verl.plugin.platform",
    "verl.utils.device",
    "verl.utils.fsdp_utils",
    "verl.utils.memory_utils",
    "megatron.core.distributed.distributed_data_parallel_config",
)
MOCKED = ("vllm", "sglang", "verl", "megatron", "msgspec", "peft", "transformers", "ray")
DEVICE_MIB, WEIGHTS_MIB, CACHE_MIB, GRAPH_MIB = 1024, 60, 700, 40
ROUNDS = 3


def held_mib() -> int:
    torch.cuda.synchronize()
    return int(driver.figure("bytes") // MIB)


def filled(mib: int) -> torch.Tensor:
    stream = torch.cuda.current_stream()
    write(tensor := empty(mib * MIB, stream), stream)
    return tensor


def train_a_step() -> None:
    """It needs most of the device, and so the engine's memory."""
    tensors = [filled(100) for _ in range(8)]
    del tensors[::2]
    tensors += [filled(50) for _ in range(8)]


class Engine:
    """Weights, a KV cache and a graph, each made inside the context that the framework gives for it."""

    def __init__(self, region: Callable[[str], Any], capture: Callable[[torch.cuda.CUDAGraph], Any]) -> None:
        with region("weights"):
            self.weights = filled(WEIGHTS_MIB)
        with region("kv_cache"):
            self.cache = filled(CACHE_MIB)
        self.graph = torch.cuda.CUDAGraph()
        with capture(self.graph):
            check(self.weights, torch.cuda.current_stream())
            filled(GRAPH_MIB)

    def take_turns(self, sleep: Callable[[], object], wake: Callable[[], object], train: Callable[[], None]) -> None:
        awake = held_mib()
        for _ in range(ROUNDS):
            sleep()
            freed = awake - held_mib()
            assert freed == WEIGHTS_MIB + CACHE_MIB + GRAPH_MIB, f"sleeping gave back {freed} MiB"
            train()
            wake()
            write(self.cache, torch.cuda.current_stream())
            self.graph.replay()
            assert held_mib() == awake, f"{held_mib()} MiB are held, and {awake} were before"


def vllm_engine() -> tuple[Engine, Any]:
    platform = import_module("vllm.platforms").current_platform
    platform.is_rocm.return_value = platform.is_xpu.return_value = platform.is_cpu.return_value = False
    import_module("vllm.utils.torch_utils").PIN_MEMORY = False
    import_module("vllm.envs").VLLM_CUDART_SO_PATH = ""  # all that is loaded, so that the stub comes first
    libraries = {"cumem_allocator": import_module("vllm.cumem_allocator").__file__}
    import_module("vllm.utils.system_utils").find_loaded_library = libraries.get

    cumem, gpu_worker = import_module("vllm.device_allocator.cumem"), import_module("vllm.v1.worker.gpu_worker")
    gpu_worker.has_kv_transfer_group.return_value = False
    worker = object.__new__(gpu_worker.Worker)
    worker.vllm_config, worker.model_runner = mock.Mock(), mock.Mock()
    worker.vllm_config.model_config.sleep_mode_backend = "cumem"
    worker._sleep_mode_backend, worker.device = None, torch.device("cuda", 0)
    with cumem.CuMemAllocator.get_instance().cudagraph_pool() as pool:
        capture = functools.partial(torch.cuda.graph, pool=pool, capture_error_mode="relaxed")
        return Engine(worker._maybe_get_memory_pool_context, capture), worker


def vllm_sleep_mode() -> None:
    engine, worker = vllm_engine()
    engine.take_turns(worker.sleep, worker.wake_up, train_a_step)


def vllm_custom_all_reduce() -> None:
    """Its kernels cannot run, so this only makes the call that it makes for each captured tensor."""
    import_module("vllm.distributed.device_communicators.custom_all_reduce")
    with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="relaxed"):
        tensor = filled(GRAPH_MIB)
    handle = ctypes.create_string_buffer(64)
    assert ctypes.CDLL(None).cudaIpcGetMemHandle(handle, ctypes.c_void_p(tensor.data_ptr())) == 0


def verl_on_vllm() -> None:
    """The order of `ActorRolloutRefWorker.update_weights`, with the trainer and the engine in one process."""
    os.environ["VERL_PLATFORM"] = "nvidia"
    fsdp_utils = import_module("verl.utils.fsdp_utils")
    set_expandable_segments = import_module("verl.utils.device").set_expandable_segments
    engine, worker = vllm_engine()
    actor = torch.nn.Linear(2048, 2048, bias=False)
    original = actor.weight.detach().clone()

    def train() -> None:
        set_expandable_segments(True)
        fsdp_utils.load_fsdp2_model_to_gpu(actor)
        train_a_step()

    def wake() -> None:
        set_expandable_segments(False)
        import_module("verl.utils.memory_utils").aggressive_empty_cache()
        worker.wake_up(["weights"])
        fsdp_utils.offload_fsdp2_model_to_cpu(actor)
        worker.wake_up(["kv_cache"])

    engine.take_turns(worker.sleep, wake, train)
    assert torch.equal(actor.weight, original)


def sglang_memory_saver() -> None:
    import_module("sglang.srt.utils.device").is_xpu.return_value = False
    weight_updater = import_module("sglang.srt.managers.scheduler_components.weight_updater")
    saver = import_module("sglang.srt.utils.torch_memory_saver_adapter").TorchMemorySaverAdapter.create(enable=True)
    engine = Engine(
        lambda tag: saver.region(tag, enable_cpu_backup=tag == "weights"),
        lambda graph: saver.cuda_graph(cuda_graph=graph, tag="cuda_graph", capture_error_mode="relaxed"),
    )
    manager = weight_updater.SchedulerWeightUpdaterManager(
        tp_worker=mock.MagicMock(),
        draft_worker=None,
        memory_saver_adapter=saver,
        flush_cache=mock.Mock(),
        is_fully_idle=mock.Mock(),
    )
    everything = mock.Mock(tags=None)

    def wake() -> None:
        torch.cuda.empty_cache()  # the trainer's part, as under PyTorch
        manager.resume_memory_occupation(everything)

    engine.take_turns(lambda: manager.release_memory_occupation(everything), wake, train_a_step)


def megatron_accepts_nccl_ub() -> None:
    """Under vmheap, also with the setting that it refuses."""
    if vmheap.torch.is_installed():
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    from megatron.core.distributed.distributed_data_parallel_config import DistributedDataParallelConfig

    DistributedDataParallelConfig(nccl_ub=True)


PLAIN = (vllm_sleep_mode, vllm_custom_all_reduce, verl_on_vllm, megatron_accepts_nccl_ub)
PRELOADED = (sglang_memory_saver,)


def run(scenario: Callable[[], None], allocator: str) -> None:
    if allocator == "vmheap":
        vmheap.torch.install()
    start("device", DEVICE_MIB * MIB)
    scenario()
    held_mib()
    violations = driver.take_violations()
    assert not violations, violations


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the frameworks are installed")
    folder = parser.parse_args().folder.resolve()
    mock_all_but(REAL, MOCKED, folder)
    if not stub.is_loaded():
        names = ("torch", "vllm", "sglang", "verl", "megatron-core", "torch_memory_saver")
        print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in names), flush=True)
        with tempfile.TemporaryDirectory() as built:
            plain = stub.build(Path(built))
            setups = plain, stub.with_memory_saver(plain, folder)
            return max(subprocess.call([sys.executable, *sys.argv], env=os.environ | it) != 0 for it in setups)

    failures = 0
    for scenario in PRELOADED if "torch_memory_saver" in os.environ["LD_PRELOAD"] else PLAIN:
        for allocator in ("pytorch", "vmheap"):
            try:
                in_child(functools.partial(run, scenario, allocator))
                outcome = "passed"
            except ChildProcessError as error:
                outcome, failures = f"FAILED: {error}", failures + 1
            print(f"{scenario.__name__:26} {allocator:7}  {outcome}", flush=True)
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main())
