// PyTorch's own caching allocator, which it calls "native". vmheap replaces it and keeps it at hand.
#pragma once

#include "names.h"

namespace vmheap {

// The allocator that was in use before vmheap was installed.
inline CUDAAllocator* replaced_allocator = nullptr;

// It is started at its first use, which must come after CUDA's start.
inline CUDAAllocator& native_allocator() {
    static CUDAAllocator& native = []() -> CUDAAllocator& {
        TORCH_CHECK(replaced_allocator->name() == "native", "vmheap: this needs PyTorch's native allocator, but ",
                    replaced_allocator->name(), " was chosen. Remove `backend` from PYTORCH_ALLOC_CONF.");
        DeviceIndex count = c10::cuda::device_count();
        replaced_allocator->init(count);
        // The layer applies the memory fraction, to both allocators together.
        for (DeviceIndex index = 0; index < count; index++) replaced_allocator->setMemoryFraction(1.0, index);
        return *replaced_allocator;
    }();
    return native;
}

}  // namespace vmheap
