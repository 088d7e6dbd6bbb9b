// Running out of memory, as PyTorch's statistics, history, profiler, observers and callers expect to hear of it.
#pragma once

#include <c10/cuda/CUDAGuard.h>

#include "devices.h"

namespace vmheap {

class OutOfMemory {
public:
    void attach(OutOfMemoryObserver observer) {
        std::lock_guard lock(mutex_);
        observers_.push_back(std::move(observer));
    }

    // `explanation` is a copy, since the library's last error does not outlast further calls.
    [[noreturn]] void raise(Device& device, vmheap_cuda_stream stream, size_t size, Context context,
                            std::string explanation) {
        using c10::CachingAllocator::format_size;
        auto [free, total] = memory_of(device.index);
        device.statistics.count_out_of_memory();
        device.history.note(TraceEntry::OOM, free, size, static_cast<cudaStream_t>(stream.handle), std::move(context));
        auto totals = device.statistics.totals();
        c10::reportOutOfMemoryToProfiler(size, totals.allocated, totals.reserved, c10::Device(c10::kCUDA, device.index));
        for (const auto& observe : observers()) observe(device.index, size, device.limit.bytes(), free);
        // Libraries know this error by its first words, so those are PyTorch's. Our answer comes straight after them.
        auto [answer, details] = split_answer(explanation);
        C10_THROW_ERROR(OutOfMemoryError,
                        c10::str("CUDA out of memory. Tried to allocate ", format_size(size), ". vmheap: ", answer,
                                 ". GPU ", int(device.index), " has a total capacity of ", format_size(total),
                                 " of which ", format_size(free), " is free.", details));
    }

private:
    // The library's message is "out of memory: ANSWER. DETAILS". Other explanations may be all answer.
    static std::pair<std::string, std::string> split_answer(std::string explanation) {
        const std::string opening = "out of memory: ";
        if (explanation.rfind(opening, 0) == 0) explanation.erase(0, opening.size());
        size_t end = explanation.find(". ");
        if (end == std::string::npos) return {explanation, ""};
        return {explanation.substr(0, end), explanation.substr(end + 1)};
    }

    // The free and total bytes. If the driver cannot even say that, the error must still be the one above.
    static std::pair<size_t, size_t> memory_of(DeviceIndex device) {
        c10::cuda::CUDAGuard guard(device);
        c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
        size_t free = 0, total = 0;
        if (cudaMemGetInfo(&free, &total) != cudaSuccess) (void)cudaGetLastError();
        return {free, total};
    }

    // A copy, since an observer may take the GIL or call the allocator.
    std::vector<OutOfMemoryObserver> observers() {
        std::lock_guard lock(mutex_);
        return observers_;
    }

    std::mutex mutex_;
    std::vector<OutOfMemoryObserver> observers_;
};

}  // namespace vmheap
