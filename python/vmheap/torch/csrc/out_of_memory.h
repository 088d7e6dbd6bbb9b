// Running out of memory, as PyTorch's statistics, history, profiler, observers and callers expect to hear of it.
#pragma once

#include "tensors.h"

namespace vmheap {

class OutOfMemory {
public:
    explicit OutOfMemory(Tensors& tensors) : tensors_(tensors) {}

    void attach(OutOfMemoryObserver observer) {
        std::lock_guard lock(mutex_);
        observers_.push_back(std::move(observer));
    }

    // Call it straight after the failure, while the library's last error is the explanation.
    [[noreturn]] void raise(CUDAAllocator& allocator, Device& device, CUDAStream stream, size_t size, Context context) {
        using c10::CachingAllocator::format_size;
        std::string explanation = vmheap_last_error();
        size_t free = 0, total = 0;
        {
            c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
            std::tie(free, total) = allocator.getMemoryInfo(device.index);
        }
        tensors_.with_statistics(device, [](Statistics& statistics) { statistics.ran_out(); });
        device.history.note(TraceEntry::OOM, free, size, stream, std::move(context));
        vmheap_stats totals = stats_of(device.heap);
        c10::reportOutOfMemoryToProfiler(size, totals.allocated.current, totals.reserved.current, stream.device());
        for (const auto& observe : observers()) {
            observe(device.index, size, ask<uint64_t>(vmheap_capacity, device.heap), free);
        }
        // Libraries know this error by its first words, so those are PyTorch's.
        C10_THROW_ERROR(OutOfMemoryError,
                        c10::str("CUDA out of memory. Tried to allocate ", format_size(size), ". GPU ",
                                 int(device.index), " has a total capacity of ", format_size(total), " of which ",
                                 format_size(free), " is free. vmheap: ", explanation));
    }

private:
    // A copy, since an observer may take the GIL or call the allocator.
    std::vector<OutOfMemoryObserver> observers() {
        std::lock_guard lock(mutex_);
        return observers_;
    }

    Tensors& tensors_;
    std::mutex mutex_;
    std::vector<OutOfMemoryObserver> observers_;
};

}  // namespace vmheap
