// The blocks that PyTorch's native allocator has handed out on one device, from their allocation to their reuse.
//
// A freed block that other streams have used *awaits* them here, and the native allocator hears of the free only
// afterwards. It could do that itself, but it looks at its events only during allocations outside any pool, and those
// all go to the heap. This way it records no event, and so need not be told of captures either.
//
// The caller holds the lock of `NativePools`, but for `size_of`.
#pragma once

#include <c10/core/Event.h>
#include <c10/cuda/CUDAGuard.h>

#include <list>
#include <optional>

#include "history.h"
#include "native.h"
#include "pools.h"
#include "profiler.h"

namespace vmheap {

struct NativeBlock {
    void* pointer;
    size_t size;
    size_t requested;
    bool is_small;
    cudaStream_t stream;
    MempoolId_t pool;
    // The other streams that use it, until the free records an event on each.
    std::vector<CUDAStream> other_streams{};
};

class NativeBlocks {
public:
    NativeBlocks(DeviceIndex device, History& history) : device_(device), history_(history) {}

    void add(NativeBlock block, const Context& context) {
        history_.remember(block.pointer, context);
        note(TraceEntry::ALLOC, block, context);
        std::lock_guard lock(live_mutex_);
        live_.emplace(block.pointer, std::move(block));
    }

    // A free asks every device, and must not wait for one whose lock is held across `cudaFree`.
    std::optional<size_t> size_of(void* pointer) {
        std::lock_guard lock(live_mutex_);
        NativeBlock* block = find(pointer);
        return block ? std::optional(block->size) : std::nullopt;
    }

    NativeBlock* find(void* pointer) {
        auto found = live_.find(pointer);
        return found == live_.end() ? nullptr : &found->second;
    }

    std::vector<void*> pointers_in(MempoolId_t pool) const {
        std::vector<void*> pointers;
        for (const auto& [pointer, block] : live_) {
            if (block.pool == pool) pointers.push_back(pointer);
        }
        return pointers;
    }

    void free(void* pointer, Context context) {
        NativeBlock block = take(pointer);
        // As in PyTorch, a free that has no stack of its own shows the allocation's.
        if (Context of_allocation = history_.forget(pointer); !context) context = std::move(of_allocation);
        note(TraceEntry::FREE_REQUESTED, block, context);
        if (block.other_streams.empty()) return complete(block, context);
        count_awaiting(block, +1);
        awaiting_.push_back({std::move(block), std::move(context), {}});
        if (!is_capturing(device_)) record_events(awaiting_.back());
    }

    enum class Wait { kNo, kYes };

    // Completes the frees whose streams have finished. A capture forbids asking, so then they all stay.
    void complete_frees(Wait wait) {
        if (awaiting_.empty() || is_capturing(device_)) return;
        c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);  // another device may capture
        for (auto it = awaiting_.begin(); it != awaiting_.end();) {
            record_events(*it);
            bool is_finished = true;
            for (const c10::Event& event : it->events) {
                if (wait == Wait::kYes) event.synchronize();
                is_finished = is_finished && event.query();
            }
            if (!is_finished) {
                ++it;
                continue;
            }
            Awaiting finished = std::move(*it);
            it = awaiting_.erase(it);
            count_awaiting(finished.block, -1);
            complete(finished.block, finished.context);
        }
    }

    // The native allocator takes awaiting blocks for allocated. These two correct what it reports.

    void correct(DeviceStats& stats) const {
        auto count_as_freed = [](c10::CachingAllocator::Stat& stat, int64_t amount) {
            stat.current -= amount;
            stat.freed += amount;
        };
        for (size_t type = 0; type < kStatTypes; type++) {
            count_as_freed(stats.allocation[type], awaiting_blocks_[type]);
            count_as_freed(stats.allocated_bytes[type], awaiting_bytes_[type]);
        }
    }

    void correct(SegmentInfo& segment) {
        size_t address = segment.address;
        for (BlockInfo& block : segment.blocks) {
            void* pointer = reinterpret_cast<void*>(std::exchange(address, address + block.size));
            if (!block.allocated) continue;
            if (live_.contains(pointer)) {
                block.context_when_allocated = history_.context_of(pointer);
            } else {
                block.allocated = false;
                segment.allocated_size -= block.size;
            }
        }
    }

private:
    using StatType = c10::CachingAllocator::StatType;
    static constexpr size_t kStatTypes = size_t(StatType::NUM_TYPES);

    struct Awaiting {
        NativeBlock block;
        Context context;
        std::vector<c10::Event> events;
    };

    NativeBlock take(void* pointer) {
        std::lock_guard lock(live_mutex_);
        return std::move(live_.extract(pointer).mapped());
    }

    static void record_events(Awaiting& freed) {
        for (auto& streams = freed.block.other_streams; !streams.empty(); streams.pop_back()) {
            freed.events.emplace_back(c10::kCUDA).record(streams.back());
        }
    }

    void complete(const NativeBlock& block, const Context& context) {
        note(TraceEntry::FREE_COMPLETED, block, context);
        HiddenFromProfiler hidden;
        native_allocator().raw_delete(block.pointer);
    }

    void count_awaiting(const NativeBlock& block, int64_t sign) {
        for (StatType type : {StatType::AGGREGATE, block.is_small ? StatType::SMALL_POOL : StatType::LARGE_POOL}) {
            awaiting_blocks_[size_t(type)] += sign;
            awaiting_bytes_[size_t(type)] += sign * int64_t(block.size);
        }
    }

    void note(TraceEntry::Action action, const NativeBlock& block, const Context& context) {
        history_.note(action, reinterpret_cast<size_t>(block.pointer), block.requested, block.stream, context,
                      block.pool);
    }

    const DeviceIndex device_;
    History& history_;
    // Adding and removing take this too, so either lock is enough for looking.
    std::mutex live_mutex_;
    std::unordered_map<void*, NativeBlock> live_;
    std::list<Awaiting> awaiting_;
    std::array<int64_t, kStatTypes> awaiting_blocks_{}, awaiting_bytes_{};
};

}  // namespace vmheap
