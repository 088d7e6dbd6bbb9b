"""Runs a fixed program on the GPU, and writes what PyTorch's memory tools say to the folder that it is given."""

import json
import sys
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

folder = Path(sys.argv[1])
figures = {"backend": torch.cuda.get_allocator_backend(), "moments": []}


def note():
    calls = (
        "memory_allocated",
        "max_memory_allocated",
        "memory_reserved",
        "max_memory_reserved",
        "memory_stats",
    )
    moment = {name: getattr(torch.cuda, name)() for name in calls}
    generic = {name: getattr(torch.accelerator, name)() for name in calls}
    assert generic.pop("memory_stats").items() <= moment["memory_stats"].items()
    assert generic.items() <= moment.items()
    free, total = torch.cuda.mem_get_info()
    figures["moments"].append(moment | {"on_device": total - free})


def step(rows):
    model(torch.empty(rows, 300, device="cuda")).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


torch.cuda.memory._record_memory_history(stacks="python")
model = torch.nn.Sequential(torch.nn.Linear(300, 1500), torch.nn.GELU(), torch.nn.Linear(1500, 10)).cuda()
optimizer = torch.optim.AdamW(model.parameters())
note()
for rows in (7, 4000, 333):
    step(rows)
    note()
torch.cuda.reset_peak_memory_stats()
note()
step(900)
torch.accelerator.reset_accumulated_memory_stats()
note()

lent = torch.empty(5_000_000, device="cuda")
lent.record_stream(torch.cuda.Stream())
del lent
note()
torch.accelerator.empty_cache()
note()
torch.accelerator.reset_peak_memory_stats()
note()

with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
    step(2000)
note()
figures["profile"] = {it.key: it.self_device_memory_usage for it in profiler.key_averages()}
figures["summary"] = torch.cuda.memory_summary()
torch.cuda.memory._dump_snapshot(str(folder / "snapshot.pickle"))
(folder / "figures.json").write_text(json.dumps(figures))
