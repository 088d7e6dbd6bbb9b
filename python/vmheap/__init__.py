"""A GPU memory allocator that defragments by remapping physical memory.

For PyTorch, call `vmheap.torch.install()`, or run `python -m vmheap train.py`. CuPy and RMM have
`vmheap.cupy.install()` and `vmheap.rmm.install()`. Importing this package imports none of them, nor CUDA.
"""

from . import cupy as cupy
from . import rmm as rmm
from . import torch as torch
from ._blocks import Block, Movable, Pinned
from ._errors import Error, OutOfMemoryError
from ._heap import Heap, Pool, Recording
from ._log import flush_log
from ._reports import Compaction, Prediction, Stats, Usage, Work
from ._rule import Rule
from ._streams import Stream
from ._views import View

# Not `torch`, `cupy` or `rmm`, or `from vmheap import *` would hide those libraries.
__all__ = [
    "Block",
    "Compaction",
    "Error",
    "Heap",
    "Movable",
    "OutOfMemoryError",
    "Pinned",
    "Pool",
    "Prediction",
    "Recording",
    "Rule",
    "Stats",
    "Stream",
    "Usage",
    "View",
    "Work",
    "flush_log",
]
