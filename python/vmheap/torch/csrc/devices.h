// The library's shared heap on each device, with the native pools, history and statistics that go beside it.
#pragma once

#include <array>

#include "native_pools.h"

namespace vmheap {

inline DeviceIndex current_device() {
    DeviceIndex index = 0;
    // The macro makes a call even on success, and this runs for every tensor.
    if (cudaError_t error = c10::cuda::GetDevice(&index); error != cudaSuccess) C10_CUDA_CHECK(error);
    return index;
}

struct Device {
    Device(DeviceIndex index, vmheap_heap* heap)
        : index(index),
          heap(heap),
          history(heap, index),
          statistics(heap, index),
          limit(heap, index),
          native_pools(index, history, statistics, limit) {}

    // Gives back the heap's free memory: one pool's or, for the default pool's name, all.
    void trim(MempoolId_t pool) {
        History::Scope scope(history, RecordContext::ALL);
        ask<uint64_t>(vmheap_device_trim, index, to_library(pool));
    }

    const DeviceIndex index;
    vmheap_heap* const heap;
    History history;
    Statistics statistics;
    MemoryLimit limit;
    NativePools native_pools;
};

class Devices {
public:
    // `fraction` is the share of each device that may be used, until the program sets another.
    void init(int count, double fraction) {
        initial_fraction_ = fraction;
        count_ = count;
    }

    int count() const { return count_; }

    // A heap makes a CUDA context, so each waits for its device's first use.
    C10_ALWAYS_INLINE Device& operator[](DeviceIndex index) {
        Device* known = if_used(index);
        return known ? *known : open(index);
    }

    C10_ALWAYS_INLINE Device* if_used(DeviceIndex index) {
        if (C10_UNLIKELY(index < 0 || index >= count_)) refuse(index);
        return is_forked_child ? nullptr : devices_[index].load(std::memory_order_acquire);
    }

    std::vector<Device*> in_use() {
        std::vector<Device*> used;
        for (DeviceIndex index = 0; index < count_; index++) {
            if (Device* one = if_used(index)) used.push_back(one);
        }
        return used;
    }

    double fraction_of(DeviceIndex index) {
        Device* used = if_used(index);
        return used ? used->limit.fraction() : initial_fraction_.load();
    }

    // For those in use, and for those to come.
    void configure_history(const HistorySettings& settings, bool clear) {
        std::lock_guard lock(mutex_);
        history_ = settings;
        is_recording_ = settings.enabled;
        for (Device* used : in_use()) used->history.configure(settings, clear);
    }

    bool is_recording() const { return is_recording_; }

private:
    [[noreturn, gnu::cold]] static void refuse(DeviceIndex index) {
        C10_THROW_ERROR(Error, c10::str("Invalid device argument ", int(index), ": did you call init?"));
    }

    [[gnu::cold]] Device& open(DeviceIndex index) {
        TORCH_CHECK(!is_forked_child, "vmheap: a child that was forked after CUDA had started cannot use it; ",
                    "start it with 'spawn'");
        std::lock_guard lock(mutex_);
        if (Device* known = if_used(index)) return *known;
        auto opened = std::make_unique<Device>(index, ask<vmheap_heap*>(vmheap_device_heap, index));
        if (initial_fraction_ < 1.0) opened->limit.set_fraction(initial_fraction_);
        opened->history.configure(history_, false);
        devices_[index].store(opened.get(), std::memory_order_release);
        return *opened.release();  // tensors are freed until the process ends
    }

    std::atomic<int> count_{0};
    std::atomic<double> initial_fraction_{1.0};
    std::atomic<bool> is_recording_{false};
    std::array<std::atomic<Device*>, C10_COMPILE_TIME_MAX_GPUS> devices_{};

    // For opening a device, and for `history_`.
    std::mutex mutex_;
    HistorySettings history_;
};

}  // namespace vmheap
