// Fills a heap, frees every other block, and allocates the free half as one piece.
//
//   cargo build --release -p vmheap-capi
//   cc capi/examples/defragment.c -Icapi/include -Ltarget/release -lvmheap_c -o defragment
//   LD_LIBRARY_PATH=target/release ./defragment [host|cuda]

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "vmheap.h"

#define MIB (UINT64_C(1) << 20)

static void check(vmheap_status status) {
    if (status != VMHEAP_OK) {
        fprintf(stderr, "vmheap: %s\n", vmheap_last_error());
        exit(1);
    }
}

int main(int argc, char **argv) {
    bool on_gpu = argc > 1 && strcmp(argv[1], "cuda") == 0;
    vmheap_options options = {.backend = on_gpu ? VMHEAP_BACKEND_CUDA : VMHEAP_BACKEND_HOST, .capacity = 256 * MIB};
    vmheap_heap *heap;
    vmheap_stream *side;
    check(vmheap_heap_create(&options, sizeof options, &heap));
    check(vmheap_stream_create(heap, &side));

    uint64_t quarters[4] = {64 * MIB, 64 * MIB, 64 * MIB, 64 * MIB};
    void *blocks[4];
    check(vmheap_alloc_batch(heap, NULL, quarters, 4, blocks));
    if (!on_gpu) strcpy(blocks[1], "still here");
    check(vmheap_record_stream(heap, blocks[0], side));  // its reuse must wait for `side` too
    check(vmheap_free(heap, blocks[0]));
    check(vmheap_free(heap, blocks[2]));

    // Allocation would make room by itself. Asking first chooses when to pay.
    uint64_t half = 128 * MIB;
    vmheap_compaction report;
    check(vmheap_compact_for(heap, NULL, &half, 1, &report, sizeof report));
    printf("largest free span: %" PRIu64 " MiB\n", report.largest_free_after / MIB);

    // A block is memory with a handle, for another library to own.
    vmheap_block *block;
    void *pointer;
    check(vmheap_block_alloc(heap, NULL, half, &block));
    check(vmheap_block_pointer(block, &pointer));
    if (!on_gpu) {
        memset(pointer, 0xff, half);
        printf("its neighbour is %s\n", (char *)blocks[1]);
    }

    vmheap_stats stats;
    check(vmheap_get_stats(heap, &stats, sizeof stats));
    printf("allocated %" PRIu64 " MiB, reserved %" PRIu64 " MiB\n", stats.allocated.current / MIB,
           stats.reserved.peak / MIB);
    if (vmheap_alloc(heap, NULL, MIB, &pointer) == VMHEAP_OUT_OF_MEMORY) puts(vmheap_last_error());

    check(vmheap_block_free(block));
    check(vmheap_stream_destroy(side));
    check(vmheap_heap_destroy(heap));  // and with it blocks 1 and 3
    return 0;
}
