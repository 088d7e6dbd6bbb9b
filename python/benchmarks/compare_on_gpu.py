"""Trains one model under PyTorch's default allocator, its expandable segments and vmheap. It needs a GPU.

Each runs in a process of its own, on the same sequences of varying length.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import time

MIB = 1 << 20
WORDS = 32000
# For each allocator: the backend that PyTorch must report, what goes before the program, and its settings.
ALLOCATORS = {
    "default": ("native", [], {}),
    "expandable segments": ("native", [], {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}),
    "vmheap": ("vmheap", ["-m", "vmheap"], {}),
}


def train(options):
    import torch
    from torch import nn

    torch.manual_seed(0)
    width = options.width
    with torch.device("cuda"):
        layer = nn.TransformerEncoderLayer(width, max(width // 64, 1), 4 * width, batch_first=True)
        body = nn.TransformerEncoder(layer, options.layers, enable_nested_tensor=False)
        model = nn.Sequential(nn.Embedding(WORDS, width), body, nn.Linear(width, WORDS))
    optimizer = torch.optim.AdamW(model.parameters())
    lengths, seconds = random.Random(0), []
    try:
        for _ in range(options.steps):
            length = lengths.randint(max(options.longest // 8, 1), options.longest)
            words = torch.randint(WORDS, (options.batch, length), device="cuda")
            torch.cuda.synchronize()
            start = time.perf_counter()
            with torch.autocast("cuda", torch.bfloat16):
                loss = nn.functional.cross_entropy(model(words).flatten(0, 1), words.flatten())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
    except torch.OutOfMemoryError:
        row = f"out of memory in step {len(seconds) + 1}"
    else:
        reserved, allocated = torch.cuda.max_memory_reserved() / MIB, torch.cuda.max_memory_allocated() / MIB
        # The mean, unlike the median, counts the few steps in which an allocator is slow.
        row = f"{reserved:18.0f}{allocated:20.0f}{1000 * statistics.mean(seconds[len(seconds) // 2 :]):10.1f}"
    return {"backend": torch.cuda.get_allocator_backend(), "gpu": torch.cuda.get_device_name(), "row": row}


def compare():
    ours = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "VMHEAP_TORCH")
    clean = {name: value for name, value in os.environ.items() if name not in ours}
    results = {}
    for name, (backend, launcher, settings) in ALLOCATORS.items():
        command = [sys.executable, *launcher, __file__, "--alone", *sys.argv[1:]]
        run = subprocess.run(command, env=clean | settings, stdout=subprocess.PIPE, check=False)
        if run.returncode != 0:
            sys.exit(f"the run under {name} failed")
        results[name] = json.loads(run.stdout.splitlines()[-1])
        if results[name]["backend"] != backend:
            sys.exit(f"the run under {name} used the {results[name]['backend']} allocator")
    print(f"{results['default']['gpu']}; the step time is the mean of the second half")
    print(f"{'allocator':20}{'peak reserved MiB':>18}{'peak allocated MiB':>20}{'step ms':>10}")
    for name, result in results.items():
        print(f"{name:20}{result['row']}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option, default in {"layers": 12, "width": 1024, "batch": 8, "longest": 2048, "steps": 100}.items():
        parser.add_argument(f"--{option}", type=int, default=default, help="default: %(default)s")
    parser.add_argument("--alone", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.alone:
        print(json.dumps(train(options)))
    else:
        compare()
