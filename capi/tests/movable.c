// Movable blocks, pins, budgets and DLPack tensors: what they do, and what each mistake gives.

#include "expect.h"

#define COUNT 16
#define SIZE (3 * MIB)

// The start of a `DLManagedTensorVersioned`, as dlpack.h has it.
typedef struct managed {
    uint32_t major, minor;
    void *context;
    void (*deleter)(struct managed *);
    uint64_t flags;
    void *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
} managed;

static vmheap_heap *new_heap(uint32_t backend) {
    vmheap_options options = {.backend = backend, .capacity = COUNT * SIZE};
    vmheap_heap *heap;
    OK(vmheap_heap_create(&options, sizeof options, &heap));
    return heap;
}

static void *pointer_of(vmheap_pinned *pinned) {
    void *pointer;
    OK(vmheap_pinned_pointer(pinned, &pointer));
    return pointer;
}

static void count_move(const vmheap_event *event, void *moves) {
    if (event->kind == VMHEAP_EVENT_MOVE) *(uint64_t *)moves += event->from != event->address && event->size == SIZE;
}

// `heap` may be a pool's handle.
static void blocks_move_within_a_budget(vmheap_heap *heap) {
    uint64_t sizes[COUNT], wanted = 6 * SIZE, moves = 0;
    vmheap_movable *blocks[COUNT];
    vmheap_compaction planned, report;
    for (int nth = 0; nth < COUNT; nth++) sizes[nth] = SIZE;
    OK(vmheap_movable_alloc_batch(heap, NULL, sizes, COUNT, blocks));
    for (int nth = 0; nth < COUNT; nth++) OK(vmheap_movable_write(blocks[nth], SIZE - sizeof nth, &nth, sizeof nth));
    for (int nth = 1; nth < COUNT; nth += 2) OK(vmheap_movable_free(blocks[nth]));

    vmheap_pinned *pins[COUNT];
    for (int nth = 0; nth < COUNT; nth += 2) OK(vmheap_movable_pin(blocks[nth], NULL, &pins[nth]));
    OK(vmheap_compact(heap, NULL, &report, sizeof report));
    EXPECT(report.moved_blocks == 0);
    for (int nth = 0; nth < COUNT; nth += 2) OK(vmheap_unpin(pins[nth]));

    OK(vmheap_plan(heap, NULL, &wanted, 1, &planned, sizeof planned));
    EXPECT(planned.fits && planned.requested_bytes == wanted && planned.copied_bytes > 0);
    uint64_t copied = planned.copied_bytes;
    OK(vmheap_compact_for_within(heap, NULL, &wanted, 1, copied - 1, VMHEAP_UNLIMITED, &report, sizeof report));
    EXPECT(!report.fits && report.copied_bytes == 0);
    OK(vmheap_compact_within(heap, NULL, VMHEAP_UNLIMITED, 0, &report, sizeof report));
    EXPECT(report.copied_bytes == 0);

    vmheap_listener *listener;
    OK(vmheap_listen(heap, count_move, &moves, &listener));
    OK(vmheap_compact_for_within(heap, NULL, &wanted, 1, copied, VMHEAP_UNLIMITED, &report, sizeof report));
    EXPECT(report.fits && report.copied_bytes == copied && report.moved_blocks == moves && moves > 0);
    OK(vmheap_listener_destroy(listener));

    for (int nth = 0, stored; nth < COUNT; nth += 2) {
        OK(vmheap_movable_read(blocks[nth], SIZE - sizeof stored, &stored, sizeof stored));
        EXPECT(stored == nth);
        OK(vmheap_movable_free(blocks[nth]));
    }
    OK(vmheap_validate(heap));
}

static void a_pool_has_the_same_calls(vmheap_heap *heap) {
    vmheap_pool *pool;
    vmheap_heap *in_pool;
    vmheap_block_info info;
    uint64_t id, released;
    void *pointer;
    OK(vmheap_trim(heap, &released));
    OK(vmheap_pool_create(heap, &pool));
    OK(vmheap_pool_as_heap(pool, &in_pool));
    blocks_move_within_a_budget(in_pool);

    OK(vmheap_alloc(in_pool, NULL, SIZE, &pointer));
    OK(vmheap_heap_destroy(in_pool));
    OK(vmheap_pool_id(pool, &id));
    OK(vmheap_describe(heap, pointer, &info, sizeof info));
    EXPECT(info.pool == id);
    OK(vmheap_pool_destroy(pool));
}

static void a_pin_and_its_tensor_outlive_the_block_the_stream_and_the_heap(void) {
    vmheap_heap *heap = new_heap(VMHEAP_BACKEND_HOST);
    vmheap_stream *stream;
    vmheap_movable *block;
    vmheap_pinned *pinned, *of_pointer;
    void *pointer, *result;
    OK(vmheap_stream_create(heap, &stream));
    OK(vmheap_movable_alloc(heap, stream, SIZE, &block));
    OK(vmheap_movable_pin(block, stream, &pinned));
    OK(vmheap_alloc(heap, NULL, 100, &pointer));
    OK(vmheap_pin(heap, pointer, stream, &of_pointer));
    OK(vmheap_movable_free(block));
    OK(vmheap_stream_destroy(stream));
    OK(vmheap_heap_destroy(heap));
    EXPECT(pointer_of(of_pointer) == pointer);
    memset(pointer, 1, 100);
    OK(vmheap_unpin(of_pointer));

    int64_t shape[] = {2, 3, 5};
    vmheap_tensor_layout layout = {.shape = shape, .dimensions = 3, .offset = 8, .type_code = 2, .type_bits = 32};
    OK(vmheap_pinned_to_dlpack(pinned, NULL, &layout, sizeof layout, true, &result));
    managed *tensor = result;
    EXPECT(tensor->data == (char *)pointer_of(pinned) + 8);
    OK(vmheap_unpin(pinned));
    EXPECT(tensor->major == 1 && tensor->device_type == 1 && tensor->ndim == 3 && tensor->bits == 32);
    EXPECT(tensor->shape[2] == 5 && tensor->strides[0] == 15 && tensor->strides[1] == 5 && tensor->strides[2] == 1);
    memset(tensor->data, 1, 120);
    tensor->deleter(tensor);
}

static void mistakes_are_named(void) {
    vmheap_heap *heap = new_heap(VMHEAP_BACKEND_HOST), *sim = new_heap(VMHEAP_BACKEND_SIM);
    vmheap_heap *gpu = new_heap(VMHEAP_BACKEND_CUDA);
    vmheap_stream *stream;
    vmheap_movable *block, *blocks[2];
    vmheap_pinned *pinned;
    vmheap_stats stats;
    uint64_t sizes[] = {MIB, COUNT * SIZE};
    void *result;
    FAILS(vmheap_movable_alloc_batch(heap, NULL, sizes, 2, blocks), VMHEAP_OUT_OF_MEMORY, "");
    FAILS(vmheap_movable_alloc_batch(heap, NULL, sizes, 1, NULL), VMHEAP_NULL_POINTER, "array");
    FAILS(vmheap_movable_alloc(heap, NULL, 1, NULL), VMHEAP_NULL_POINTER, "result");
    OK(vmheap_get_stats(heap, &stats, sizeof stats));
    EXPECT(stats.allocated.current == 0);
    FAILS(vmheap_stream_of(heap, &result, false, &stream), VMHEAP_INVALID_ARGUMENT, "not on a GPU");

    OK(vmheap_movable_alloc(heap, NULL, 64, &block));
    FAILS(vmheap_movable_read(block, 60, &result, 8), VMHEAP_INVALID_ARGUMENT, "outside a block of 64");
    FAILS(vmheap_movable_write(block, UINT64_MAX, &result, 8), VMHEAP_INVALID_ARGUMENT, "outside");
    FAILS(vmheap_movable_write(block, 0, NULL, 8), VMHEAP_NULL_POINTER, "buffer");
    OK(vmheap_stream_of(gpu, NULL, false, &stream));
    FAILS(vmheap_movable_pin(block, stream, &pinned), VMHEAP_INVALID_ARGUMENT, "another device");
    FAILS(vmheap_pin(heap, &result, NULL, &pinned), VMHEAP_UNKNOWN_POINTER, "no live block");
    OK(vmheap_movable_pin(block, NULL, &pinned));
    FAILS(vmheap_pinned_share(pinned, stream), VMHEAP_INVALID_ARGUMENT, "another device");
    FAILS(vmheap_unpin((vmheap_pinned *)block), VMHEAP_UNKNOWN_POINTER, "no live pin");

    const int64_t too_long[] = {17}, negative[] = {-1, -1}, wraps[] = {INT64_C(1) << 62, 4};
    const struct {
        vmheap_tensor_layout layout;
        const char *words;
    } cases[] = {
        {{too_long, 1, 0, 2, 32}, "does not lie within"}, {{negative, 2, 0, 2, 32}, "does not lie within"},
        {{wraps, 1, 0, 2, 32}, "does not lie within"},    {{wraps, 2, 0, 2, 32}, "does not lie within"},
        {{NULL, 0, 64, 2, 32}, "does not lie within"},    {{NULL, 0, 2, 2, 32}, "not a multiple"},
        {{NULL, 0, 0, 2, 0}, "no type"},                  {{NULL, 65, 0, 2, 32}, "at most 64"},
    };
    for (size_t nth = 0; nth < sizeof cases / sizeof *cases; nth++) {
        FAILS(vmheap_pinned_to_dlpack(pinned, NULL, &cases[nth].layout, sizeof cases[nth].layout, false, &result),
              VMHEAP_INVALID_ARGUMENT, cases[nth].words);
    }
    OK(vmheap_unpin(pinned));
    FAILS(vmheap_unpin(pinned), VMHEAP_UNKNOWN_POINTER, "no live pin");
    OK(vmheap_movable_free(block));
    FAILS(vmheap_movable_pin(block, NULL, &pinned), VMHEAP_UNKNOWN_POINTER, "no live movable");

    vmheap_tensor_layout scalar = {.type_bits = 8};
    OK(vmheap_movable_alloc(sim, NULL, 64, &block));
    OK(vmheap_movable_pin(block, NULL, &pinned));
    FAILS(vmheap_pinned_to_dlpack(pinned, NULL, &scalar, sizeof scalar, true, &result), VMHEAP_INVALID_ARGUMENT, "no contents");
    OK(vmheap_unpin(pinned));
    OK(vmheap_movable_free(block));
    OK(vmheap_stream_destroy(stream));
    OK(vmheap_heap_destroy(heap));
    OK(vmheap_heap_destroy(sim));
    OK(vmheap_heap_destroy(gpu));
}

int main(void) {
    for (uint32_t backend = VMHEAP_BACKEND_CUDA; backend <= VMHEAP_BACKEND_HOST; backend++) {
        vmheap_heap *heap = new_heap(backend);
        blocks_move_within_a_budget(heap);
        a_pool_has_the_same_calls(heap);
        OK(vmheap_heap_destroy(heap));
    }
    a_pin_and_its_tensor_outlive_the_block_the_stream_and_the_heap();
    mistakes_are_named();
    return 0;
}
