// One heap for each device, with what the layer keeps beside it.
#pragma once

#include <array>

#include "history.h"
#include "pools.h"
#include "statistics.h"

namespace vmheap {

inline DeviceIndex current_device() {
    DeviceIndex index = 0;
    C10_CUDA_CHECK(c10::cuda::GetDevice(&index));
    return index;
}

struct Device {
    Device(DeviceIndex index, vmheap_heap* heap)
        : index(index), heap(heap), names(index), pools(heap, names), history(heap, index, names) {}

    const DeviceIndex index;
    vmheap_heap* const heap;
    Names names;
    Pools pools;
    History history;
    Statistics statistics;
    std::atomic<double> fraction{1.0};
};

class Devices {
public:
    void set_count(int count) { count_ = count; }

    int count() const { return count_; }

    // A heap makes a CUDA context, so each waits for its device's first use.
    Device& operator[](DeviceIndex index) {
        Device* known = if_used(index);
        return known ? *known : open(index);
    }

    Device* if_used(DeviceIndex index) {
        TORCH_CHECK(index >= 0 && index < count_, "Invalid device argument ", int(index), ": did you call init?");
        return devices_[index].load(std::memory_order_acquire);
    }

    std::vector<Device*> in_use() {
        std::vector<Device*> used;
        for (DeviceIndex index = 0; index < count_ && !is_forked_child; index++) {
            if (Device* one = if_used(index)) used.push_back(one);
        }
        return used;
    }

    // For those in use, and for those to come.
    void configure_history(const HistorySettings& settings, bool clear) {
        std::lock_guard lock(mutex_);
        history_ = settings;
        for (Device* used : in_use()) used->history.configure(settings, clear);
    }

private:
    Device& open(DeviceIndex index) {
        std::lock_guard lock(mutex_);
        if (Device* known = if_used(index)) return *known;
        vmheap_heap* heap =
            new_heap({.backend = VMHEAP_BACKEND_CUDA, .device = uint32_t(index), .features = VMHEAP_UNDECLARED_USES});
        auto* opened = new Device(index, heap);
        opened->history.configure(history_, false);
        devices_[index].store(opened, std::memory_order_release);
        return *opened;
    }

    std::atomic<int> count_{0};
    std::array<std::atomic<Device*>, C10_COMPILE_TIME_MAX_GPUS> devices_{};

    // For opening a device, and for `history_`.
    std::mutex mutex_;
    HistorySettings history_;
};

}  // namespace vmheap
