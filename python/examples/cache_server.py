"""A server whose sessions' caches are movable, so that it can defragment a little between requests.

python python/examples/cache_server.py [host|cuda]
"""

import sys

import torch

import vmheap

MIB = 1 << 20
TOKENS, WIDTH = 768, 1024  # 1.5 MiB of float16
MOST_COPIED = 32 * MIB
LONG_PROMPT = 200 * MIB


class Session:
    def __init__(self, heap: vmheap.Heap, number: int, stream: torch.cuda.Stream | None) -> None:
        self.cache = heap.alloc_movable(TOKENS * WIDTH * 2, stream=stream)
        self.entry = torch.full((WIDTH,), number, dtype=torch.float16)
        self.length = 0
        self.stream = stream

    def serve(self) -> None:
        # The tensor is the cache's own memory, which cannot move until the tensor is gone. So it is not kept.
        cache = torch.from_dlpack(self.cache.view(torch.float16, (TOKENS, WIDTH), stream=self.stream))
        cache[self.length].copy_(self.entry)
        self.length += 1
        assert (cache[: self.length].cpu() == self.entry).all(), "a cache keeps its contents when it moves"


def main(heap: vmheap.Heap, stream: torch.cuda.Stream | None) -> None:
    sessions = [Session(heap, number, stream) for number in range(256)]
    for session in sessions:
        session.serve()

    # Two sessions in three end. What they leave is scattered, much of it in chunks that are still in use.
    sessions = sessions[::3]
    at_once = heap.plan([LONG_PROMPT], stream=stream).copied_bytes
    print(f"A long prompt now would stall while {at_once // MIB} MiB were copied.")

    for session in sessions:
        session.serve()
        if not heap.try_alloc_batch([LONG_PROMPT], stream=stream):
            report = heap.compact(max_copied_bytes=MOST_COPIED, max_modelled_ms=5, stream=stream)
            print(
                f"Between requests, copied {report.copied_bytes // MIB} MiB. "
                f"The largest free span is now {report.largest_free_after // MIB} MiB."
            )

    print(f"When the long prompt comes, it copies {heap.plan([LONG_PROMPT], stream=stream).copied_bytes} bytes.")
    prompt = heap.alloc(LONG_PROMPT, stream=stream)
    for session in sessions:
        session.serve()
    prompt.free()


if __name__ == "__main__":
    # A small heap of its own keeps the example short. A real server would share PyTorch's: `vmheap.torch.heap()`.
    if sys.argv[1:] == ["cuda"]:
        with torch.cuda.stream(torch.cuda.Stream()):
            main(vmheap.Heap.cuda(capacity=384 * MIB), torch.cuda.current_stream())
    else:
        main(vmheap.Heap.host(capacity=384 * MIB), None)
