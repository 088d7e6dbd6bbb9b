"""How vmheap reaches a process that never calls `install`.

At the end of `import torch`, PyTorch calls every `torch.backends` entry point, and ours installs what a
variable asks for. So nothing runs at interpreter start-up, and children that do not use PyTorch pay nothing.
"""

import os

from .._errors import Error
from . import _layer

VARIABLE = "VMHEAP_TORCH"
# The id of the process that `python -m vmheap` became.
LAUNCHED = "VMHEAP_TORCH_LAUNCHED"


def _inherited() -> list[str]:
    return os.environ.get(VARIABLE, "").replace(",", " ").split()


def bequeath(target: str) -> None:
    os.environ[VARIABLE] = ",".join(sorted({*_inherited(), target}))


def obstacle() -> str | None:
    """Why PyTorch would not call `on_torch_import`."""
    from importlib.metadata import entry_points

    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        return "TORCH_DEVICE_BACKEND_AUTOLOAD turns PyTorch's entry points off; unset it"
    if not entry_points(group="torch.backends", name="vmheap"):
        return "the package's entry point is missing; install vmheap with pip"
    return None


def on_torch_import() -> None:
    # A child may have been given no GPU on purpose.
    was_launched = os.environ.get(LAUNCHED) == str(os.getpid())
    try:
        for target in _inherited():
            if target not in _layer.TARGETS:
                raise Error(f"{VARIABLE}={os.environ[VARIABLE]} is not allowed: it must be cuda, cpu or both")
            _layer.install(target, needs_gpu=was_launched)
    except Error as error:
        # PyTorch would bury an exception under its advice to turn entry points off.
        raise SystemExit(f"vmheap: {error}") from None
