// One limit for the memory that the heap and PyTorch's native allocator hold on a device.
//
// The heap enforces its own capacity, so that is kept at the limit less the native segments. With no limit set,
// only the driver refuses: a sleeping pool's segments count as reserved, but hold no memory.
#pragma once

#include <mutex>

#include "names.h"

namespace vmheap {

class MemoryLimit {
public:
    MemoryLimit(vmheap_heap* heap, DeviceIndex device)
        : heap_(heap), device_(device), limit_(ask<uint64_t>(vmheap_capacity, heap)) {}

    double fraction() const { return fraction_; }

    uint64_t bytes() {
        std::lock_guard lock(mutex_);
        return limit_;
    }

    // Whether the heap's capacity is lower than the limit, for the sake of native segments.
    bool is_shared() {
        std::lock_guard lock(mutex_);
        return native_bytes_ > 0 && is_limited();
    }

    void set_fraction(double fraction) {
        std::lock_guard lock(mutex_);
        check(vmheap_set_memory_fraction(heap_, fraction));
        fraction_ = fraction;
        limit_ = ask<uint64_t>(vmheap_capacity, heap_);  // FLAGS_gpu_memory_limit_mb may be lower
        if (native_bytes_ > 0) set_native_bytes(native_bytes_);
    }

    // Counts a new native segment, unless that would exceed the limit.
    [[nodiscard]] bool try_add(uint64_t size) {
        std::lock_guard lock(mutex_);
        // The capacity falls first, so that no other thread can grow the heap after the test.
        set_native_bytes(native_bytes_ + size);
        if (!is_limited()) return true;
        if (ask_struct<vmheap_stats>(vmheap_get_stats, heap_).reserved.current + native_bytes_ <= limit_) return true;
        set_native_bytes(native_bytes_ - size);
        return false;
    }

    void remove(uint64_t size) {
        std::lock_guard lock(mutex_);
        set_native_bytes(native_bytes_ - size);
    }

private:
    bool is_limited() { return limit_ < device_bytes(); }

    uint64_t device_bytes() {
        if (device_bytes_ == 0) {
            cudaDeviceProp properties;
            C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, device_));
            device_bytes_ = properties.totalGlobalMem;
        }
        return device_bytes_;
    }

    void set_native_bytes(uint64_t bytes) {
        if (is_limited()) {
            // The heap rounds the product down, and half a byte keeps it from falling short.
            double capacity = double(limit_ - std::min(bytes, limit_)) + 0.5;
            check(vmheap_set_memory_fraction(heap_, capacity / double(device_bytes())));
        }
        native_bytes_ = bytes;
    }

    vmheap_heap* const heap_;
    const DeviceIndex device_;
    std::atomic<double> fraction_{1.0};

    std::mutex mutex_;
    uint64_t limit_;
    uint64_t native_bytes_ = 0;
    uint64_t device_bytes_ = 0;
};

}  // namespace vmheap
