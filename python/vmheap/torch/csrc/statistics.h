// The figures behind `torch.cuda.memory_stats`: the heap's, plus those of the native pools. Both are kept up to date,
// so reading takes constant time.
//
// The peak of a sum is not the sum of the peaks. But the native figures change only at calls that end in `set_native`,
// and between two of those the sum peaks where the heap does. So each such call ends a period of the heap's peaks.
#pragma once

#include <mutex>

#include "pools.h"

namespace vmheap {

class Statistics {
public:
    struct Totals {
        uint64_t allocated, reserved;
    };

    Statistics(vmheap_heap* heap, DeviceIndex device) : heap_(heap), device_(device) {}

    void count_out_of_memory() {
        std::lock_guard lock(mutex_);
        failures_ += 1;
    }

    void set_native(DeviceStats native) {
        std::lock_guard lock(mutex_);
        earlier_peaks_ = add_native(ask_struct<vmheap_breakdown>(vmheap_take_breakdown, heap_));
        native_ = std::move(native);
    }

    Totals of_heap() {
        auto heap = ask_struct<vmheap_stats>(vmheap_get_stats, heap_);
        return {heap.allocated.current, heap.reserved.current};
    }

    Totals of_native_pools() {
        std::lock_guard lock(mutex_);
        return {uint64_t(native_.allocated_bytes[kAll].current), uint64_t(native_.reserved_bytes[kAll].current)};
    }

    Totals totals() {
        Totals heap = of_heap(), native = of_native_pools();
        return {heap.allocated + native.allocated, heap.reserved + native.reserved};
    }

    DeviceStats read() {
        std::lock_guard lock(mutex_);
        DeviceStats stats = since_start();
        for (const Figure& figure : kFigures) {
            for (size_t type = 0; type < std::size(kSizeClasses); type++) {
                Stat& stat = (stats.*figure.of_pytorch)[type];
                const Stat& base = (at_reset_.*figure.of_pytorch)[type];
                stat.allocated -= base.allocated;
                stat.freed -= base.freed;
            }
        }
        for (auto count : kCounts) stats.*count -= at_reset_.*count;
        add_private_pools(stats);
        return stats;
    }

    void reset_peaks() {
        std::lock_guard lock(mutex_);
        check(vmheap_reset_peaks(heap_));
        earlier_peaks_ = {};
    }

    // The running totals never go back, so they are reported from this moment on.
    void reset_accumulated() {
        std::lock_guard lock(mutex_);
        at_reset_ = since_start();
    }

private:
    using Stat = c10::CachingAllocator::Stat;

    struct Figure {
        c10::CachingAllocator::StatArray DeviceStats::*of_pytorch;
        vmheap_tally vmheap_size_class::*of_heap;
    };

    static constexpr Figure kFigures[] = {
        {&DeviceStats::allocation, &vmheap_size_class::blocks},
        {&DeviceStats::allocated_bytes, &vmheap_size_class::allocated_bytes},
        {&DeviceStats::requested_bytes, &vmheap_size_class::requested_bytes},
        {&DeviceStats::active, &vmheap_size_class::active_blocks},
        {&DeviceStats::active_bytes, &vmheap_size_class::active_bytes},
        {&DeviceStats::segment, &vmheap_size_class::segments},
        {&DeviceStats::reserved_bytes, &vmheap_size_class::reserved_bytes},
        {&DeviceStats::inactive_split, &vmheap_size_class::free_spans},
        {&DeviceStats::inactive_split_bytes, &vmheap_size_class::stranded_bytes},
    };
    static constexpr int64_t DeviceStats::*kCounts[] = {&DeviceStats::num_ooms, &DeviceStats::num_device_alloc,
                                                        &DeviceStats::num_device_free,
                                                        &DeviceStats::num_sync_all_streams};
    // In the order of PyTorch's `StatType`.
    static constexpr vmheap_size_class vmheap_breakdown::*kSizeClasses[] = {
        &vmheap_breakdown::all, &vmheap_breakdown::small, &vmheap_breakdown::large};
    static constexpr size_t kAll = size_t(c10::CachingAllocator::StatType::AGGREGATE);

    DeviceStats add_native(const vmheap_breakdown& heap) const {
        DeviceStats sum;
        for (const Figure& figure : kFigures) {
            for (size_t type = 0; type < std::size(kSizeClasses); type++) {
                const vmheap_tally& tally = heap.*kSizeClasses[type].*figure.of_heap;
                const Stat& native = (native_.*figure.of_pytorch)[type];
                int64_t earlier_peak = (earlier_peaks_.*figure.of_pytorch)[type].peak;
                (sum.*figure.of_pytorch)[type] = {int64_t(tally.current) + native.current,
                                                  std::max(int64_t(tally.peak) + native.current, earlier_peak),
                                                  int64_t(tally.added) + native.allocated,
                                                  int64_t(tally.removed) + native.freed};
            }
        }
        return sum;
    }

    DeviceStats since_start() const {
        DeviceStats stats = add_native(ask_struct<vmheap_breakdown>(vmheap_get_breakdown, heap_));
        auto work = ask<vmheap_work>(vmheap_get_work, heap_);
        stats.num_ooms = failures_;
        stats.num_device_alloc = work.mapped + native_.num_device_alloc;
        stats.num_device_free = work.unmapped + native_.num_device_free;
        stats.num_sync_all_streams = work.host_waits;
        return stats;
    }

    // Releases after 2.11 have a place for them. The heap keeps only each pool's present total.
    template <typename Stats>
    void add_private_pools(Stats& stats) const {
        if constexpr (requires { stats.reserved_bytes_by_private_pools; }) {
            stats.reserved_bytes_by_private_pools = static_cast<const Stats&>(native_).reserved_bytes_by_private_pools;
            for (auto [pool, reserved] : pools_of(device_)) {
                if (reserved > 0) stats.reserved_bytes_by_private_pools[pool][kAll].increase(reserved);
            }
        }
    }

    vmheap_heap* const heap_;
    const DeviceIndex device_;

    std::mutex mutex_;
    DeviceStats native_;
    // Only its peaks count: the sum's, in the periods that have ended.
    DeviceStats earlier_peaks_;
    DeviceStats at_reset_;
    int64_t failures_ = 0;
};

}  // namespace vmheap
