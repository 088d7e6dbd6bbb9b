"""A GPU memory allocator that defragments by remapping physical memory.

For PyTorch, call `vmheap.torch.install()`, or run `python -m vmheap train.py`. Importing this package
imports neither PyTorch nor CUDA.
"""

from . import torch as torch
from ._errors import Error, OutOfMemoryError
from ._heap import Block, Heap, Pool, Recording
from ._reports import Compaction, Prediction, Stats, Usage, Work

# Not `torch`, or `from vmheap import *` would hide PyTorch.
__all__ = [
    "Block",
    "Compaction",
    "Error",
    "Heap",
    "OutOfMemoryError",
    "Pool",
    "Prediction",
    "Recording",
    "Stats",
    "Usage",
    "Work",
]
