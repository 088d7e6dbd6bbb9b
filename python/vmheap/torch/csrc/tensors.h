// Allocating and freeing tensors' memory.
//
// The heap knows each pointer's size, stream and pool, and the library finds a pointer's heap, so nothing is kept
// here. Unless a history or a profile is being recorded, an allocation or a free is one call to the library.
#pragma once

#include <torch/csrc/cuda/CUDAPluggableAllocator.h>

#include "native.h"
#include "out_of_memory.h"

namespace vmheap {

class Tensors {
public:
    Tensors(Devices& devices, OutOfMemory& out_of_memory) : devices_(devices), out_of_memory_(out_of_memory) {}

    C10_ALWAYS_INLINE void* allocate(vmheap_cuda_stream stream, size_t size) {
        Device& device = devices_[stream.device];
        if (C10_UNLIKELY(!is_caching())) return allocate_uncached(device, stream, size);
        if (C10_UNLIKELY(is_observed())) return allocate_observed(device, stream, size);
        void* pointer;
        vmheap_status status = vmheap_device_alloc(stream, size, &pointer);
        if (C10_UNLIKELY(status != VMHEAP_OK)) fail(status, device, stream, size, nullptr);
        return pointer;
    }

    // A block of a `cudaMalloc` segment, from PyTorch's own allocator. The stream is of the current device.
    void* allocate_native(vmheap_cuda_stream stream, size_t size) {
        constexpr MempoolId_t kPool{~0ull, 0};
        auto take = [](size_t bytes, int, cudaStream_t) {
            void* segment = nullptr;
            if (cudaMalloc(&segment, bytes) != cudaSuccess) (void)cudaGetLastError();
            return segment;
        };
        auto give_back = [](void* segment, size_t, int, cudaStream_t) { C10_CUDA_CHECK_WARN(cudaFree(segment)); };
        CUDAAllocator& native = native_allocator();
        std::lock_guard lock(native_mutex_);
        if (native_devices_.insert(stream.device).second) {
            auto source = torch::cuda::CUDAPluggableAllocator::createCustomAllocator(take, give_back);
            native.createOrIncrefPool(stream.device, kPool, std::move(source));
            native.beginAllocateToPool(stream.device, kPool, [](cudaStream_t) { return true; });
        }
        return *native_pointers_.insert(native.raw_alloc_with_stream(size, cudaStream_t(stream.handle))).first;
    }

    bool is_native(void* pointer) {
        std::lock_guard lock(native_mutex_);
        return native_pointers_.contains(pointer);
    }

    // Throws only for a pointer that is not live, which is the caller's mistake. After a lost context, or at the
    // driver's shutdown, there is nothing left to free, and the program must live on to report the real error.
    void free(void* pointer) {
        if (pointer == nullptr || is_forked_child) return;
        vmheap_status status = C10_UNLIKELY(is_observed()) ? free_observed(pointer) : vmheap_device_free(pointer);
        if (C10_UNLIKELY(status == VMHEAP_UNKNOWN_POINTER)) free_uncached(pointer);
    }

    void record_stream(void* pointer, CUDAStream stream) {
        vmheap_status status = vmheap_device_record_stream(pointer, to_library(stream));
        // `cudaFree` waits for the device, so uncached memory needs no record.
        if (status != VMHEAP_UNKNOWN_POINTER || !has_uncached_memory_) check(status);
    }

    vmheap_block_info describe(void* pointer) {
        vmheap_block_info block;
        vmheap_status status = vmheap_device_describe(pointer, &block, sizeof block);
        TORCH_CHECK(status != VMHEAP_UNKNOWN_POINTER, "invalid device pointer: ", pointer);
        check(status);
        return block;
    }

    // With caching off, each tensor is a `cudaMalloc` of its own, as under PyTorch. Memory checkers need that.
    void set_caching(bool on) { is_caching_ = on; }

    bool is_caching() const { return is_caching_; }

private:
    bool is_observed() const { return devices_.is_recording() || c10::memoryProfilingEnabled(); }

    [[gnu::noinline]] void* allocate_observed(Device& device, vmheap_cuda_stream stream, size_t size) {
        void* pointer;
        vmheap_status status;
        Context context;
        {
            History::Scope scope(device.history, RecordContext::STATE);
            status = vmheap_device_alloc(stream, size, &pointer);
            if (status == VMHEAP_OK) scope.allocated(pointer);
            context = scope.context();
        }
        if (status != VMHEAP_OK) fail(status, device, stream, size, std::move(context));
        tell_profiler(device, pointer, describe(pointer).size);
        return pointer;
    }

    [[gnu::noinline]] vmheap_status free_observed(void* pointer) {
        vmheap_block_info block;
        vmheap_status status = vmheap_device_describe(pointer, &block, sizeof block);
        if (status != VMHEAP_OK) return vmheap_device_free(pointer);
        Device& device = devices_[block.device];
        {
            History::Scope scope(device.history, RecordContext::ALL);
            scope.about_to_free(pointer);
            status = vmheap_device_free(pointer);
        }
        tell_profiler(device, pointer, -int64_t(block.size));
        return status;
    }

    [[gnu::cold]] void* allocate_uncached(Device& device, vmheap_cuda_stream stream, size_t size) {
        has_uncached_memory_ = true;
        void* pointer = nullptr;
        cudaError_t error = cudaMalloc(&pointer, size);
        if (error == cudaErrorMemoryAllocation) {
            (void)cudaGetLastError();
            out_of_memory_.raise(device, stream, size, nullptr, "caching is off, and cudaMalloc failed");
        }
        C10_CUDA_CHECK(error);
        return pointer;
    }

    [[gnu::cold]] void free_uncached(void* pointer) {
        if (std::lock_guard lock(native_mutex_); native_pointers_.erase(pointer)) {
            return native_allocator().raw_delete(pointer);
        }
        TORCH_CHECK(has_uncached_memory_, "invalid device pointer: ", pointer);
        C10_CUDA_CHECK_WARN(cudaFree(pointer));
    }

    [[noreturn, gnu::cold]] void fail(vmheap_status status, Device& device, vmheap_cuda_stream stream, size_t size,
                                      Context context) {
        if (status != VMHEAP_OUT_OF_MEMORY) throw_failure(status);
        out_of_memory_.raise(device, stream, size, std::move(context), vmheap_last_error());
    }

    static void tell_profiler(Device& device, void* pointer, int64_t change) {
        if (!c10::memoryProfilingEnabled()) return;
        auto totals = ask_struct<vmheap_stats>(vmheap_get_stats, device.heap);
        c10::reportMemoryUsageToProfiler(pointer, change, totals.allocated.current, totals.reserved.current,
                                         c10::Device(c10::kCUDA, device.index));
    }

    Devices& devices_;
    OutOfMemory& out_of_memory_;
    std::atomic<bool> is_caching_{true};
    std::atomic<bool> has_uncached_memory_{false};

    std::mutex native_mutex_;
    std::unordered_set<uint32_t> native_devices_;
    std::unordered_set<void*> native_pointers_;
};

}  // namespace vmheap
