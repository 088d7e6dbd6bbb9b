// Allocating and freeing tensors' memory.
//
// The heap knows each pointer's size, stream and pool, and the library finds a pointer's heap, so nothing is kept
// here. Unless a history or a profile is being recorded, an allocation or a free is one call to the library. A pointer
// that the library does not know is of a native pool, or was allocated with caching off.
#pragma once

#include "out_of_memory.h"
#include "sent.h"
#include "settings.h"

namespace vmheap {

class Tensors {
public:
    Tensors(Devices& devices, OutOfMemory& out_of_memory) : devices_(devices), out_of_memory_(out_of_memory) {}

    C10_ALWAYS_INLINE void* allocate(vmheap_cuda_stream stream, size_t size) {
        Device& device = devices_[stream.device];
        if (C10_UNLIKELY(!is_caching() || device.native_pools.has_routes() || is_observed() ||
                         settings::wants_native_tensors() || SentTensors::is_worth_collecting_for(size))) {
            return allocate_slowly(device, stream, size);
        }
        void* pointer;
        vmheap_status status = vmheap_device_alloc(stream, size, &pointer);
        return C10_LIKELY(status == VMHEAP_OK) ? pointer : recover(status, device, stream, size);
    }

    bool is_native(void* pointer) { return native_owner(pointer) != nullptr; }

    // Throws only for a pointer that is not live, which is the caller's mistake. After a lost context, or at the
    // driver's shutdown, there is nothing left to free, and the program must live on to report the real error.
    void free(void* pointer) {
        if (pointer == nullptr || is_forked_child) return;
        vmheap_status status = C10_UNLIKELY(is_observed()) ? free_observed(pointer) : vmheap_device_free(pointer);
        if (C10_UNLIKELY(status == VMHEAP_UNKNOWN_POINTER)) free_outside_heap(pointer);
    }

    void record_stream(void* pointer, CUDAStream stream) {
        vmheap_status status = vmheap_device_record_stream(pointer, to_library(stream));
        if (status == VMHEAP_UNKNOWN_POINTER) {
            if (Device* owner = native_owner(pointer)) return owner->native_pools.record_stream(pointer, stream);
            if (has_uncached_memory_) return;  // `cudaFree` waits for the device
        }
        check(status);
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
    using Growth = NativePools::Growth;

    bool is_observed() const { return devices_.is_recording() || c10::memoryProfilingEnabled(); }

    [[gnu::noinline]] void* allocate_slowly(Device& device, vmheap_cuda_stream stream, size_t size) {
        if (!is_caching()) return allocate_uncached(device, stream, size);
        if (SentTensors::is_worth_collecting_for(size)) SentTensors::collect();
        if (device.native_pools.has_routes() || settings::wants_native_tensors()) {
            MempoolId_t pool = routed_pool(stream);
            bool is_native = pool == kDefaultPool ? settings::wants_native_tensors() : device.native_pools.serves(pool);
            if (is_native) return allocate_in_native_pool(device, pool, stream, size);
        }
        void* pointer;
        vmheap_status status = try_heap(device, stream, size, pointer);
        return status == VMHEAP_OK ? pointer : recover(status, device, stream, size);
    }

    // The heap.

    vmheap_status try_heap(Device& device, vmheap_cuda_stream stream, size_t size, void*& pointer) {
        if (!is_observed()) return vmheap_device_alloc(stream, size, &pointer);
        {
            History::Scope scope(device.history, RecordContext::STATE);
            if (vmheap_status status = vmheap_device_alloc(stream, size, &pointer); status != VMHEAP_OK) return status;
            scope.allocated(pointer);
        }
        tell_profiler(device, pointer, describe(pointer).size);
        return VMHEAP_OK;
    }

    // The heap has failed a request. If it ran out, memory that it does not know of may still serve.
    [[gnu::cold]] void* recover(vmheap_status status, Device& device, vmheap_cuda_stream stream, size_t size) {
        if (status != VMHEAP_OUT_OF_MEMORY) throw_failure(status);
        std::string explanation = vmheap_last_error();
        if (release_outside_heap(device)) {
            void* pointer;
            status = try_heap(device, stream, size, pointer);
            if (status == VMHEAP_OK) return pointer;
            if (status != VMHEAP_OUT_OF_MEMORY) throw_failure(status);
            explanation = vmheap_last_error();
        }
        Context context = device.history.gather(RecordContext::STATE);
        for (MempoolId_t pool : device.native_pools.fallbacks()) {
            if (routed_pool(stream) != kDefaultPool) break;
            if (void* pointer = try_native(device, {pool, handle_of(stream), size, Growth::kNever, context})) {
                return pointer;
            }
        }
        if (auto native = device.statistics.of_native_pools(); native.reserved > 0) {
            explanation += c10::str("\nPools that PyTorch's own allocator serves hold another ", in_words(native), ".");
        }
        if (device.limit.is_shared()) {
            explanation += c10::str(" The heap's capacity and fraction above are what those leave of the limit of ",
                                    c10::CachingAllocator::format_size(device.limit.bytes()), ".");
        }
        out_of_memory_.raise(device, stream, size, std::move(context), std::move(explanation));
    }

    // Returns whether anything came free.
    static bool release_outside_heap(Device& device) {
        bool has_freed = sent_tensors.collect_thoroughly();
        return device.native_pools.release_idle_memory(kDefaultPool) || has_freed;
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

    // Native pools.

    void* allocate_in_native_pool(Device& device, MempoolId_t pool, vmheap_cuda_stream stream, size_t size) {
        // Rounding a larger size up would overflow.
        TORCH_CHECK_WITH(OutOfMemoryError, size < size_t{1} << 60,
                         "CUDA out of memory. Tried to allocate more than 1EB memory.");
        Context context = device.history.gather(RecordContext::STATE);
        NativePools::Request request{pool, handle_of(stream), size, Growth::kIfThereIsRoom, context};
        if (void* pointer = try_native(device, request)) return pointer;

        release_outside_heap(device);
        device.trim(kDefaultPool);
        request.growth = Growth::kAlways;
        if (void* pointer = try_native(device, request)) return pointer;
        out_of_memory_.raise(device, stream, size, std::move(context),
                             c10::str("PyTorch's own allocator serves this request, and got no new segment. Its pools "
                                      "hold ", in_words(device.statistics.of_native_pools()), ", and the heap holds ",
                                      in_words(device.statistics.of_heap()), ". The two may use ",
                                      c10::CachingAllocator::format_size(device.limit.bytes()), " together."));
    }

    static void* try_native(Device& device, const NativePools::Request& request) {
        void* pointer = device.native_pools.allocate(request);
        if (pointer != nullptr) tell_profiler(device, pointer, device.native_pools.size_of(pointer).value());
        return pointer;
    }

    Device* native_owner(void* pointer) {
        for (Device* used : devices_.in_use()) {
            if (used->native_pools.size_of(pointer)) return used;
        }
        return nullptr;
    }

    [[gnu::noinline]] void free_outside_heap(void* pointer) {
        if (Device* owner = native_owner(pointer)) {
            return tell_profiler(*owner, pointer, -int64_t(owner->native_pools.free(pointer)));
        }
        TORCH_CHECK(has_uncached_memory_, "invalid device pointer: ", pointer);
        C10_CUDA_CHECK_WARN(cudaFree(pointer));
    }

    // No caching.

    [[gnu::cold]] void* allocate_uncached(Device& device, vmheap_cuda_stream stream, size_t size) {
        has_uncached_memory_ = true;
        void* pointer = try_cuda_malloc(size);
        if (pointer != nullptr) return pointer;
        out_of_memory_.raise(device, stream, size, nullptr, "caching is off, and cudaMalloc failed");
    }

    // Reporting.

    static void tell_profiler(Device& device, void* pointer, int64_t change) {
        if (!c10::memoryProfilingEnabled()) return;
        auto [allocated, reserved] = device.statistics.totals();
        c10::reportMemoryUsageToProfiler(pointer, change, allocated, reserved, c10::Device(c10::kCUDA, device.index));
    }

    static std::string in_words(Statistics::Totals totals) {
        using c10::CachingAllocator::format_size;
        return c10::str(format_size(totals.reserved), " (", format_size(totals.allocated), " allocated)");
    }

    Devices& devices_;
    OutOfMemory& out_of_memory_;
    std::atomic<bool> is_caching_{true};
    std::atomic<bool> has_uncached_memory_{false};
};

}  // namespace vmheap
