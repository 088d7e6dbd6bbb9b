"""What vmheap does about libraries that assume PyTorch's own allocator. docs/serving.md has the reasons.

Such libraries guard against mapped memory by reading PYTORCH_CUDA_ALLOC_CONF, which says nothing of vmheap. Most are
imported after it is installed, so a finder on `sys.meta_path` notes their names. It loads and patches nothing.
"""

import ctypes
import os
import sys
from collections.abc import Callable

from .._errors import Error

NATIVE_POOLS = "FLAGS_vmm_native_pools"

# They take legacy IPC handles of the tensors that a graph captures, and only `cudaMalloc` memory has those.
_EXPORT_GRAPH_BUFFERS = (
    "vllm.distributed.device_communicators.custom_all_reduce",
    "sglang.srt.distributed.device_communicators.custom_all_reduce",
)
# It takes such handles of weights, and leaves that optimisation off if PyTorch's settings name expandable segments.
_EXPORT_WEIGHTS = ("sglang.srt.layers.muse_spark.muse_spark_dynamic_guests",)
# They refuse `expandable_segments:True` for the sake of their pools, which under vmheap it does not reach.
_REFUSE_EXPANDABLE_SEGMENTS = (
    "torch_memory_saver.entrypoint",
    "megatron.core.distributed.distributed_data_parallel_config",
    "megatron.core.distributed.fsdp.src.megatron_fsdp.distributed_data_parallel_config",
    "megatron_fsdp.distributed_data_parallel_config",
)
# They hand tensors to a NIC or a peer. These are submodules, since programs also look for packages that they never use.
_REGISTER_TENSORS = ("nixl._api", "nixl_cu12._api", "nixl_cu13._api", "mooncake.engine", "mooncake.store")


def warn(message: str) -> None:
    """Not a Python warning, which a program may have made an error, and which would then break an import."""
    print(f"vmheap: warning: {message}", file=sys.stderr)


def boolean_flag(name: str) -> bool | None:
    """Reads one of the layer's own flags as the library reads the others. None is unset."""
    text = os.environ.get(name, "").strip(" \t\r\n\"'")
    if not text:
        return None
    if text.lower() in ("1", "true", "on", "yes"):
        return True
    if text.lower() in ("0", "false", "off", "no"):
        return False
    raise Error(f"{name}={text} is not allowed: it must be 1 or 0, true or false, on or off, yes or no")


def _is_memory_saver_preloaded() -> bool:
    return hasattr(ctypes.CDLL(None), "tms_pause")


def must_stand_aside() -> bool:
    """Whether torch_memory_saver is to pause every tensor, which it cannot do for any that the heap holds."""
    is_on = os.environ.get("TMS_INIT_ENABLE", "").lower() in ("1", "true", "yes")
    if not (is_on and _is_memory_saver_preloaded()):
        return False
    warn("staying off in this process: with TMS_INIT_ENABLE, torch_memory_saver must see every allocation")
    return True


def adapt(native_pools: bool | None, make_new_pools_native: Callable[[], None]) -> None:
    """Call it once the layer is installed. `native_pools` is the flag's value."""
    # NCCL would register a captured collective's buffers, and hangs if one crosses a mapping on only some ranks.
    if os.environ.setdefault("NCCL_GRAPH_REGISTER", "0") != "0":
        warn("NCCL_GRAPH_REGISTER is on, so a collective that is captured in a CUDA graph can hang. Set it to 0.")

    def need_native_pools(because: str) -> None:
        if native_pools is False:
            warn(f"{NATIVE_POOLS} is off, so {because}")
        else:
            make_new_pools_native()

    if native_pools:
        make_new_pools_native()
    if _is_memory_saver_preloaded():
        need_native_pools("torch_memory_saver's pause() frees nothing")

    watcher = _ImportWatcher()
    watcher.watch(_EXPORT_GRAPH_BUFFERS, lambda: need_native_pools("a custom all-reduce fails in CUDA graphs"))
    watcher.watch(_EXPORT_WEIGHTS, _name_expandable_segments)
    watcher.watch(_REFUSE_EXPANDABLE_SEGMENTS, _drop_expandable_segments)
    watcher.watch(_REGISTER_TENSORS, _warn_of_registration)
    sys.meta_path.insert(0, watcher)


def _name_expandable_segments() -> None:
    import torch

    if read := getattr(torch._C, "_accelerator_getAllocatorSettings", None):  # the guard needs it too
        torch._C._accelerator_setAllocatorSettings(f"{read().strip(', ')},expandable_segments:True".lstrip(","))


def _drop_expandable_segments() -> None:
    variable = "PYTORCH_CUDA_ALLOC_CONF"
    settings = os.environ.get(variable, "").split(",")
    kept = [setting for setting in settings if setting.strip() != "expandable_segments:True"]
    if kept != settings:
        os.environ[variable] = ",".join(kept)


def _warn_of_registration() -> None:
    warn(
        "a tensor in the heap is made of many physical handles, which NIXL and Mooncake may fail to register, or "
        "move slowly. Keep what they transfer in a pool of its own: --enable-cumem-allocator in vLLM, "
        "--enable-memory-saver in SGLang, or vmheap.torch.native_pool(). Over EFA only the last will do."
    )


class _ImportWatcher:
    def __init__(self) -> None:
        self._actions: dict[str, Callable[[], None]] = {}

    def watch(self, modules: tuple[str, ...], action: Callable[[], None]) -> None:
        """Calls `action` once, before the first of the modules runs, or now if one has been imported."""
        if any(name in sys.modules for name in modules):
            action()
        else:
            self._actions |= dict.fromkeys(modules, action)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if action := self._actions.get(name):
            self._actions = {other: it for other, it in self._actions.items() if it is not action}
            action()
