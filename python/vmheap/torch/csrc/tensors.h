// The memory that PyTorch holds, on all devices.
//
// `mutex_` covers the books and is never held across a call that may wait. A pointer enters them after the heap has
// given it out and leaves before the heap has it back, so no two threads ever hold the same one.
#pragma once

#include <c10/util/flat_hash_map.h>

#include "devices.h"

namespace vmheap {

struct Allocation {
    Device* device;
    size_t requested;
    c10::StreamId stream;
    MempoolId_t pool;
    Context context;
};

using Allocations = std::vector<std::pair<void*, Allocation>>;

// Empty once the thread is ending: PyTorch's own record is gone by then, yet static tensors are still to be freed.
inline std::optional<CUDAStream> current_stream_if_any(DeviceIndex device) {
    enum class Life : char { kNew, kRunning, kEnding };
    thread_local Life life = Life::kNew;
    if (life == Life::kEnding) return std::nullopt;
    CUDAStream current = c10::cuda::getCurrentCUDAStream(device);
    if (life == Life::kNew) {
        // It is made after PyTorch's record, so it is destroyed before.
        thread_local struct Sentinel {
            ~Sentinel() { life = Life::kEnding; }
        } sentinel;
        life = Life::kRunning;
    }
    return current;
}

class Tensors {
public:
    void add(void* pointer, Allocation allocation) {
        Device& device = *allocation.device;
        size_t requested = allocation.requested;
        {
            std::lock_guard lock(mutex_);
            device.statistics.allocated(requested);
            live_.emplace(pointer, std::move(allocation));
        }
        tell_profiler(device, pointer, Statistics::rounded(requested));
    }

    void free(void* pointer) {
        Allocation allocation = remove(pointer);
        Device& device = *allocation.device;
        // FSDP2 uses memory on streams that it never records: the default one, which the heap allows for by
        // itself, and the one that is current at the free.
        auto current = current_stream_if_any(device.index);
        bool is_plain = !current || current->id() == 0 || current->id() == allocation.stream;
        {
            History::Turn turn(device.history, RecordContext::ALL);
            check(is_plain ? vmheap_free(device.heap, pointer)
                           : vmheap_free_from(device.heap, pointer, device.names.handle_of(*current)));
        }
        if (current) tell_profiler(device, pointer, -int64_t(Statistics::rounded(allocation.requested)));
    }

    Allocation at(const void* pointer) {
        auto allocation = find(pointer);
        TORCH_CHECK(allocation, "invalid device pointer: ", pointer);
        return *allocation;
    }

    Context context_of(const void* pointer) {
        auto allocation = find(pointer);
        return allocation ? allocation->context : nullptr;
    }

    // In address order.
    Allocations in_pool(const Device& device, MempoolId_t pool) {
        Allocations found;
        std::lock_guard lock(mutex_);
        for (const auto& entry : live_) {
            if (entry.second.device == &device && entry.second.pool == pool) found.push_back(entry);
        }
        std::sort(found.begin(), found.end(), [](auto& one, auto& other) { return one.first < other.first; });
        return found;
    }

    // Calls `use` with the device's statistics, brought up to date and locked.
    template <typename Use>
    auto with_statistics(Device& device, Use use) {
        std::vector<Segment> segments = segments_of(device.heap);
        std::lock_guard lock(mutex_);
        device.statistics.measure(segments, device.names);
        return use(device.statistics);
    }

    // Call it before memory goes back, or the sampled peaks would miss that memory.
    void sample(Device& device) {
        with_statistics(device, [](Statistics&) {});
    }

private:
    std::optional<Allocation> find(const void* pointer) {
        std::lock_guard lock(mutex_);
        auto found = live_.find(const_cast<void*>(pointer));
        return found == live_.end() ? std::nullopt : std::optional(found->second);
    }

    Allocation remove(void* pointer) {
        std::lock_guard lock(mutex_);
        auto found = live_.find(pointer);
        TORCH_CHECK(found != live_.end(), "invalid device pointer: ", pointer);
        Allocation allocation = std::move(found->second);
        live_.erase(found);
        allocation.device->statistics.freed(allocation.requested);
        return allocation;
    }

    static void tell_profiler(Device& device, void* pointer, int64_t change) {
        if (!c10::memoryProfilingEnabled()) return;
        auto totals = stats_of(device.heap);
        c10::reportMemoryUsageToProfiler(pointer, change, totals.allocated.current, totals.reserved.current,
                                         c10::Device(c10::kCUDA, device.index));
    }

    std::mutex mutex_;
    ska::flat_hash_map<void*, Allocation> live_;
};

}  // namespace vmheap
