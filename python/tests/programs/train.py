"""Trains a small transformer on the CPU, with sequences of varying length, and prints a digest of its weights.

It does nothing to install vmheap. Under torchrun the ranks train together.
"""

import hashlib
import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

WORDS, WIDTH, BATCH = 4096, 64, 8
LENGTHS = [60, 200, 90, 160, 230, 120, 180, 256]


def main():
    rank = int(os.environ.get("RANK", 0))
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(WIDTH, nhead=4, dim_feedforward=8 * WIDTH, batch_first=True)
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), nn.TransformerEncoder(layer, 2), nn.Linear(WIDTH, WORDS))
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())

    torch.manual_seed(1 + rank)
    losses = []
    for length in LENGTHS:
        words = torch.randint(WORDS // 64, (BATCH, length - rank))
        logits = model(words)  # the last step's are still alive, and in the way
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), words.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    weights = b"".join(parameter.detach().numpy().tobytes() for parameter in model.parameters())
    result = {"rank": rank, "weights": hashlib.sha256(weights).hexdigest(), "losses": losses}
    if (vmheap := sys.modules.get("vmheap")) and vmheap.torch.is_installed("cpu"):
        heap = vmheap.torch.heap()
        heap.validate()
        stats = heap.stats()
        result |= {"remapped": heap.work().remapped_bytes, "reserved": stats.reserved.peak}
        result |= {"requested": stats.requested.peak, "process": os.getpid()}
    sys.stdout.write(f"\nRESULT {json.dumps(result)}\n")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
