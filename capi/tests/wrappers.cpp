// The classes of vmheap.hpp: ownership in any order, and failures as exceptions. The shared heap is never given back,
// so leaks are judged by the statistics.

#include "expect.h"
#include "vmheap.hpp"

template <typename Exception, typename Body>
static bool throws(vmheap_status status, Body body) {
    try {
        body();
    } catch (const Exception& error) {
        return error.status() == status && *error.what() != '\0';
    }
    return false;
}

static void objects_outlive_their_heap() {
    vmheap::Block block;
    vmheap::Movable movable;
    {
        vmheap::Heap heap = vmheap::Heap::host(64 * MIB);
        block = std::move(heap.on(nullptr).alloc_batch({0, 1000})[1]);
        movable = std::move(heap.on(heap.new_stream()).alloc_movable_batch({MIB})[0]);
        EXPECT(heap.stats().requested.current == MIB + 1000);
    }
    memset(block.data(), 1, block.size());
    vmheap::Pinned pinned = movable.pin();
    movable = {};
    pinned.data<char>()[pinned.size() - 1] = 1;
    EXPECT(throws<vmheap::Error>(VMHEAP_NULL_POINTER, [&] { (void)movable.pin(); }));
}

static void the_shared_heap_is_the_frameworks() {
    vmheap::Heap heap = vmheap::Heap::shared(1);
    vmheap::Stream side = heap.new_stream();
    {
        vmheap::Block block = heap.on(side.cuda_stream()).alloc(MIB);
        vmheap_block_info info;
        OK(vmheap_device_describe(block.data(), &info, sizeof info));
        EXPECT(info.device == 1);
        block.record_stream({});
        block.finish_on(side);
        vmheap::Pinned pinned = block.pin(side);
        EXPECT(pinned.data() == block.data());
    }
    EXPECT(heap.stats().allocated.current == 0 && heap.trim() > 0);
    EXPECT(throws<vmheap::Error>(VMHEAP_UNAVAILABLE, [] { vmheap::Heap::shared(2); }));
}

static void a_guard_or_a_spent_budget_holds_moves_off() {
    vmheap::Heap heap = vmheap::Heap::host(48 * MIB);
    vmheap::On on = heap.on();
    std::vector<vmheap::Movable> blocks = on.alloc_movable_batch(vmheap::Sizes(16, 3 * MIB));
    for (size_t nth = 1; nth < blocks.size(); nth += 2) blocks[nth] = {};
    {
        vmheap::NoCompact guard = heap.no_compact();
        EXPECT(throws<vmheap::OutOfMemory>(VMHEAP_OUT_OF_MEMORY, [&] { on.alloc(18 * MIB); }));
    }
    EXPECT(!on.compact_for({18 * MIB}, {std::nullopt, std::chrono::milliseconds(-1)}).fits);
    EXPECT(!on.try_alloc_batch({18 * MIB}) && on.available() >= 18 * MIB);
    EXPECT(on.compact_for({18 * MIB}).fits && on.try_alloc_batch({18 * MIB}));
}

int main() {
    objects_outlive_their_heap();
    the_shared_heap_is_the_frameworks();
    a_guard_or_a_spent_budget_holds_moves_off();
}
