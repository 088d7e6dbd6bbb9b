// PyTorch's own caching allocator, which it calls "native". vmheap replaces it and keeps it at hand.
#pragma once

#include <c10/cuda/CUDAAllocatorConfig.h>
#include <torch/csrc/cuda/CUDAPluggableAllocator.h>

#include "names.h"

namespace vmheap {

using torch::cuda::CUDAPluggableAllocator::createCustomAllocator;

// The allocator that was in use before vmheap was installed.
inline CUDAAllocator* replaced_allocator = nullptr;

// PyTorch offers no way to it if the settings chose another backend.
inline bool has_native_allocator() { return replaced_allocator->name() == "native"; }

// It is started at its first use, which must come after CUDA's start.
inline CUDAAllocator& native_allocator() {
    static CUDAAllocator& native = []() -> CUDAAllocator& {
        TORCH_CHECK(has_native_allocator(), "vmheap: this needs PyTorch's native allocator, but ",
                    replaced_allocator->name(), " was chosen. Remove `backend` from PYTORCH_ALLOC_CONF.");
        DeviceIndex count = c10::cuda::device_count();
        replaced_allocator->init(count);
        if (CUDAAllocatorConfig::per_process_memory_fraction() < 1.0) {
            // `MemoryLimit` applies the fraction, and the program may yet raise it.
            for (DeviceIndex index = 0; index < count; index++) replaced_allocator->setMemoryFraction(1.0, index);
        }
        return *replaced_allocator;
    }();
    return native;
}

// Returns null if memory has run out.
inline void* try_cuda_malloc(size_t size) {
    void* pointer = nullptr;
    cudaError_t error = cudaMalloc(&pointer, size);
    if (error == cudaErrorMemoryAllocation) {
        (void)cudaGetLastError();
        return nullptr;
    }
    C10_CUDA_CHECK(error);
    return pointer;
}

// A pool's allocator that calls `cudaMalloc`, and so whatever intercepts it. A native pool with no allocator would
// get expandable segments instead, whenever that setting is on.

inline void* allocate_segment(size_t size, int, cudaStream_t) { return try_cuda_malloc(size); }

inline void free_segment(void* segment, size_t, int, cudaStream_t) { C10_CUDA_CHECK_WARN(cudaFree(segment)); }

inline std::shared_ptr<CUDAAllocator> cuda_malloc_allocator() {
    return createCustomAllocator(allocate_segment, free_segment);
}

}  // namespace vmheap
