"""Real PyTorch with no GPU: a stub CUDA runtime on the strict test driver."""

import fcntl
import hashlib
import json
import os
import subprocess
from pathlib import Path

from vmheap.torch import _build

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
RUNTIME = "libstub_runtime.so"


def is_loaded() -> bool:
    """Whether this process is on the stub."""
    return RUNTIME in os.environ.get("LD_PRELOAD", "")


def build(folder: Path) -> dict[str, str]:
    """Builds both, links them into `folder`, and returns the variables that put a process on them."""
    driver = _build_driver()
    runtime = _build_runtime(driver)
    for name, library in [("libcuda.so.1", driver), (RUNTIME, runtime), ("libnvidia-ml.so.1", runtime)]:
        (folder / name).symlink_to(library)
    # The wheel's own search path outranks LD_LIBRARY_PATH, so the runtime must be preloaded.
    return {
        "LD_PRELOAD": str(folder / RUNTIME),
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])),
        "TORCH_CUDNN_V8_API_DISABLED": "1",
    }


def with_memory_saver(variables: dict[str, str], site: Path) -> dict[str, str]:
    """What `build` returned, with the torch_memory_saver that is installed in `site` preloaded as well."""
    torch = _build.import_torch()
    major = torch.version.cuda.split(".")[0]
    library = site / f"torch_memory_saver_hook_mode_preload_cu{major}.abi3.so"
    # It links to the real runtime, which is loaded after the stub and so answers none of the stub's calls.
    runtime = next(Path(torch.__path__[0]).parent.glob(f"nvidia/*/lib/libcudart.so.{major}"))
    return variables | {
        "LD_PRELOAD": f"{library}:{variables['LD_PRELOAD']}",
        "LD_LIBRARY_PATH": f"{variables['LD_LIBRARY_PATH']}:{runtime.parent}",
    }


def _build_driver() -> Path:
    command = ["cargo", "build", "--locked", "-p", "strict-libcuda", "--message-format=json-render-diagnostics"]
    messages = subprocess.check_output(command, cwd=ROOT).splitlines()
    files = [name for message in messages for name in json.loads(message).get("filenames", [])]
    return Path(next(name for name in files if name.endswith("libstrict_libcuda.so")))


def _build_runtime(driver: Path) -> Path:
    """It is kept beside the driver, where other workers and later runs find it."""
    sources, headers = sorted(HERE.glob("*.cpp")), [*sorted(HERE.glob("*.h")), ROOT / "tests/libcuda/strict_cuda.h"]
    options = ["-std=c++17", "-O2", "-shared", "-fPIC", f"-I{ROOT / 'tests/libcuda'}", *_build.cuda_includes()]
    command = [*_build.compiler(), *sources, driver, *options]
    digest = hashlib.sha256(repr([command, [path.read_bytes() for path in sources + headers]]).encode())
    runtime = driver.with_name(f"stub-runtime-{digest.hexdigest()[:16]}.so")
    with open(driver.with_name("stub-runtime.lock"), "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not runtime.exists():
            unfinished = runtime.with_suffix(".tmp")
            subprocess.run([*command, "-o", unfinished], check=True)
            unfinished.replace(runtime)
    return runtime
