// The figures behind `torch.cuda.memory_stats`.
//
// What depends only on the tensors is counted at each allocation and free. The rest is measured from the heap's
// layout whenever it is read, or about to shrink, since listening would slow every allocation.
#pragma once

#include <array>

#include "layout.h"

namespace vmheap {

// Its owner locks it.
class Statistics {
public:
    void allocated(size_t requested) { count<&Stat::increase>(requested); }

    void freed(size_t requested) { count<&Stat::decrease>(requested); }

    void ran_out() { stats_.num_ooms += 1; }

    void measure(const std::vector<Segment>& segments, Names& names) {
        std::map<MempoolId_t, Tally> by_pool;
        Tally runs{}, reserved{}, awaiting{}, awaiting_bytes{}, stranded{}, stranded_size{};
        for (const Segment& segment : segments) {
            auto add = [&](Tally& tally, uint64_t amount) {
                tally[kAll] += amount;
                tally[segment.front().small ? kSmall : kLarge] += amount;
            };
            add(runs, !segment.front().asleep);
            uint64_t size = segment.back().address + segment.back().size - segment.front().address;
            add(reserved, segment.front().asleep ? 0 : size);
            if (segment.front().pool != 0 && !segment.front().asleep) {
                MempoolId_t pool = names.pool_name(segment.front().pool);
                add(by_pool[pool], size);
                reserved_by_pool_.try_emplace(pool);
            }
            for (const vmheap_span& span : segment) {
                if (span.state == VMHEAP_SPAN_AWAITING) {
                    for (size_t kind : {kAll, kind_of(span.size)}) {
                        awaiting[kind] += 1;
                        awaiting_bytes[kind] += span.size;
                    }
                } else if (span.state == VMHEAP_SPAN_FREE && !span.asleep) {
                    add(stranded, stranded_bytes(span) > 0);
                    add(stranded_size, stranded_bytes(span));
                }
            }
        }
        for (size_t kind : {kAll, kSmall, kLarge}) {
            move_to(stats_.segment[kind], runs[kind]);
            move_to(stats_.reserved_bytes[kind], reserved[kind]);
            move_to(stats_.inactive_split[kind], stranded[kind]);
            move_to(stats_.inactive_split_bytes[kind], stranded_size[kind]);
            follow(stats_.active[kind], stats_.allocation[kind], awaiting[kind]);
            follow(stats_.active_bytes[kind], stats_.allocated_bytes[kind], awaiting_bytes[kind]);
            for (auto& [pool, stats] : reserved_by_pool_) move_to(stats[kind], by_pool[pool][kind]);
        }
        std::erase_if(reserved_by_pool_, [](const auto& entry) { return entry.second[kAll].current == 0; });
    }

    // The heap knows two peaks that may fall between measurements.
    DeviceStats read(const vmheap_stats& totals, const vmheap_work& work) const {
        DeviceStats stats = stats_;
        stats.reserved_bytes[kAll].peak = totals.reserved.peak;
        stats.active_bytes[kAll].peak = totals.active.peak;
        stats.num_device_alloc = work.mapped - earlier_work_.mapped;
        stats.num_device_free = work.unmapped - earlier_work_.unmapped;
        stats.num_sync_all_streams = work.host_waits - earlier_work_.host_waits;
        stats.max_split_size = -1;
        add_pools(stats);
        return stats;
    }

    void reset_peaks() { for_each(&Stat::reset_peak); }

    void reset_accumulated(const vmheap_work& work) {
        for_each(&Stat::reset_accumulated);
        stats_.num_ooms = 0;
        earlier_work_ = work;
    }

    static size_t rounded(size_t requested) { return (requested + kAlignment - 1) / kAlignment * kAlignment; }

private:
    using Stat = c10::CachingAllocator::Stat;
    using StatType = c10::CachingAllocator::StatType;
    using Tally = std::array<int64_t, 3>;

    static constexpr size_t kAll = size_t(StatType::AGGREGATE);
    static constexpr size_t kSmall = size_t(StatType::SMALL_POOL);
    static constexpr size_t kLarge = size_t(StatType::LARGE_POOL);
    static constexpr size_t kAlignment = 512, kLargestSmall = 1 << 20;

    // Tensors are told apart as PyTorch does it, and the heap's own memory by its arena.
    static size_t kind_of(size_t size) { return size <= kLargestSmall ? kSmall : kLarge; }

    template <void (Stat::*change)(size_t)>
    void count(size_t requested) {
        size_t size = rounded(requested);
        for (size_t kind : {kAll, kind_of(size)}) {
            (stats_.allocation[kind].*change)(1);
            (stats_.allocated_bytes[kind].*change)(size);
            (stats_.requested_bytes[kind].*change)(requested);
        }
    }

    // Releases after 2.11 have a place for them.
    void add_pools(auto& stats) const {
        if constexpr (requires { stats.reserved_bytes_by_private_pools; }) {
            stats.reserved_bytes_by_private_pools.insert(reserved_by_pool_.begin(), reserved_by_pool_.end());
        }
    }

    static void move_to(Stat& stat, int64_t value) {
        value > stat.current ? stat.increase(value - stat.current) : stat.decrease(stat.current - value);
    }

    // What is active is what is allocated, and what is freed but awaits a stream.
    static void follow(Stat& active, const Stat& allocated, int64_t awaiting) {
        int64_t now = allocated.current + awaiting;
        active.freed += allocated.allocated - active.allocated - (now - active.current);
        active.allocated = allocated.allocated;
        active.current = now;
        active.peak = std::max({active.peak, allocated.peak, now});
    }

    void for_each(void (Stat::*reset)()) {
        for (auto* kinds : {&stats_.allocation, &stats_.segment, &stats_.active, &stats_.inactive_split,
                            &stats_.allocated_bytes, &stats_.reserved_bytes, &stats_.active_bytes,
                            &stats_.inactive_split_bytes, &stats_.requested_bytes}) {
            for (Stat& stat : *kinds) (stat.*reset)();
        }
        for (auto& [_, kinds] : reserved_by_pool_) {
            for (Stat& stat : kinds) (stat.*reset)();
        }
    }

    DeviceStats stats_;
    std::map<MempoolId_t, c10::CachingAllocator::StatArray> reserved_by_pool_;
    vmheap_work earlier_work_{};
};

}  // namespace vmheap
