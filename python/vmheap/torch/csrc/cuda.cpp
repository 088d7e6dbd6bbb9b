// PyTorch's CUDA allocator interface, and the functions that Python calls.
//
// The layer only translates. Pointers, streams, pools and statistics are all kept by the library, in the heap that
// it shares on each GPU. The exceptions are a history, which holds Python's stacks, and the pools that
// PyTorch's own allocator serves (native_pools.h).
//
// PyTorch calls `release`, `releasePool`, `setUseOnOOM` and a pool's `emptyCache` from destructors, perhaps after the
// context is lost or in a forked child. Those never throw.

#include "ipc.h"
#include "snapshots.h"
#include "tensors.h"
#include "trackers.h"

namespace vmheap {
namespace {

void release(void* pointer) noexcept;

class Allocator final : public CUDAAllocator {
public:
    Device& device(DeviceIndex index) { return devices_[index]; }

    // Memory.

    c10::DataPtr allocate(size_t size) override {
        DeviceIndex index = current_device();
        if (size == 0) return wrap(nullptr, index);
        return wrap(tensors_.allocate(to_library(c10::cuda::getCurrentCUDAStream(index)), size), index);
    }

    void* raw_alloc(size_t size) override { return allocate(size).release_context(); }

    // A bare handle may be anybody's. The library recognises one that it has met as PyTorch's own.
    void* raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
        if (size == 0) return nullptr;
        vmheap_cuda_stream current = to_library(c10::cuda::getCurrentCUDAStream());
        return tensors_.allocate({stream, current.device, current.permanent && current.handle == stream}, size);
    }

    void raw_delete(void* pointer) override { tensors_.free(pointer); }

    c10::DeleterFnPtr raw_deleter() const override { return release; }

    using CUDAAllocator::recordStream;
    void recordStream(const c10::DataPtr& data, CUDAStream stream) override {
        // Others' memory, as from `from_blob` or DLPack, is theirs to order.
        if (data.get() == nullptr || data.get_deleter() != release) return;
        tensors_.record_stream(data.get_context(), stream);
    }

    void* getBaseAllocation(void* pointer, size_t* size) override {
        if (tensors_.is_native(pointer)) return native_allocator().getBaseAllocation(pointer, size);
        vmheap_block_info block = tensors_.describe(pointer);
        if (size != nullptr) *size = block.size;
        return pointer;
    }

    void copy_data(void* to, const void* from, size_t count) const override {
        C10_CUDA_CHECK(cudaMemcpy(to, from, count, cudaMemcpyDeviceToDevice));
    }

    void enable(bool on) override { tensors_.set_caching(on); }

    bool isEnabled() const override { return tensors_.is_caching(); }

    // Limits.

    void emptyCache(MempoolId_t pool) override {
        auto trim = [&] {
            if (pool == kDefaultPool) {
                sent_tensors.review();
                SentTensors::collect();
            }
            for (Device* used : devices_.in_use()) {
                used->trim(pool);  // first, since it finds the captures that have failed
                used->native_pools.release_idle_memory(pool);
            }
        };
        pool == kDefaultPool ? trim() : for_destructor(trim);
    }

    void setMemoryFraction(double fraction, DeviceIndex index) override {
        device(index).limit.set_fraction(fraction);
    }

    double getMemoryFraction(DeviceIndex index) override { return devices_.fraction_of(index); }

    // cuDNN's benchmark asks how large a workspace it may try.
    void cacheInfo(DeviceIndex index, size_t* largest) override {
        vmheap_heap* heap = device(index).heap;
        *largest = ask<uint64_t>(vmheap_available, heap, current_stream_handle(index).get());
    }

    // Several devices.

    void enablePeerAccess(DeviceIndex user, DeviceIndex owner) override {
        c10::cuda::CUDAGuard guard(user);
        cudaError_t status = cudaDeviceEnablePeerAccess(owner, 0);
        C10_CUDA_CHECK(status == cudaErrorPeerAccessAlreadyEnabled ? (cudaGetLastError(), cudaSuccess) : status);
        check(vmheap_allow_peer(device(owner).heap, user));
    }

    // Without peer access, only the call that names both devices can copy mapped memory between them.
    cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t count,
                            cudaStream_t stream, bool are_peers) override {
        if (are_peers || to_device == from_device) {
            return cudaMemcpyAsync(to, from, count, cudaMemcpyDeviceToDevice, stream);
        }
        return cudaMemcpyPeerAsync(to, to_device, from, from_device, count, stream);
    }

    // Pools and graphs.

    void beginAllocateToPool(DeviceIndex index, MempoolId_t pool, Filter filter) override {
        device(index).native_pools.begin_route(pool, std::move(filter));
    }

    // Releases after 2.11 also call it from a destructor, for a capture that was never finished.
    void endAllocateToPool(DeviceIndex index, MempoolId_t pool) override {
        if (!is_forked_child) for_destructor([&] { device(index).native_pools.end_route(pool); });
    }

    void createOrIncrefPool(DeviceIndex index, MempoolId_t pool, std::shared_ptr<CUDAAllocator> own) override {
        device(index).native_pools.acquire(pool, own.get() == this ? nullptr : std::move(own));
    }

    void releasePool(DeviceIndex index, MempoolId_t pool) override {
        if (!is_forked_child) for_destructor([&] { device(index).native_pools.release(pool); });
    }

    int getPoolUseCount(DeviceIndex index, MempoolId_t pool) override {
        return devices_.if_used(index) ? users_of(index, pool) : 0;
    }

    void setUseOnOOM(DeviceIndex index, MempoolId_t pool, bool on) override {
        if (is_forked_child) return;
        for_destructor([&] { device(index).native_pools.set_fallback(pool, on); });
    }

    void setNoSplit(DeviceIndex index, MempoolId_t pool) override { device(index).native_pools.set_no_split(pool); }

    bool checkPoolLiveAllocations(DeviceIndex index, MempoolId_t pool,
                                  const std::unordered_set<void*>& expected) override {
        std::vector<void*> live = live_pointers(index, pool);
        return std::unordered_set<void*>(live.begin(), live.end()) == expected;
    }

    std::shared_ptr<AllocatorState> getCheckpointState(DeviceIndex index, MempoolId_t pool) override {
        if (NativePools& native = device(index).native_pools; native.serves(pool)) return native.checkpoint(pool);
        return std::make_shared<HeapCheckpoint>(index, pool);
    }

    // PyTorch expects everything in the pool to be freed, and everything saved to be allocated anew.
    CheckpointDelta setCheckpointPoolState(DeviceIndex index, std::shared_ptr<AllocatorState> state) override {
        auto* checkpoint = dynamic_cast<Checkpoint*>(state.get());
        TORCH_CHECK(checkpoint != nullptr, "vmheap: the checkpoint is of another allocator");
        CheckpointDelta delta;
        delta.ptrs_freed = live_pointers(index, checkpoint->pool);
        for (void* pointer : delta.ptrs_freed) tensors_.free(pointer);

        if (auto* native = dynamic_cast<NativeCheckpoint*>(checkpoint)) {
            device(index).native_pools.restore(*native);
        } else {
            History::Scope scope(device(index).history, RecordContext::STATE);
            check(vmheap_checkpoint_restore(static_cast<HeapCheckpoint*>(checkpoint)->handle.get()));
            for (void* pointer : pointers_in(index, checkpoint->pool)) scope.allocated(pointer);
        }
        for (void* pointer : live_pointers(index, checkpoint->pool)) {
            delta.dataptrs_allocd.push_back(wrap(pointer, index));
        }
        return delta;
    }

    // Statistics.

    DeviceStats getDeviceStats(DeviceIndex index) override {
        Device* used = devices_.if_used(index);
        DeviceStats stats = used ? used->statistics.read() : DeviceStats{};
        stats.max_split_size = settings::AcceleratorAllocatorConfig::max_split_size();
        return stats;
    }

    void resetPeakStats(DeviceIndex index) override {
        if (Device* used = devices_.if_used(index)) used->statistics.reset_peaks();
    }

    void resetAccumulatedStats(DeviceIndex index) override {
        if (Device* used = devices_.if_used(index)) used->statistics.reset_accumulated();
    }

    std::vector<StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex index) override {
        std::vector<StreamSegmentSize> sizes;
        for (const Segment& segment : segments_of(device(index).heap)) {
            SegmentInfo info = describe(segment, index);
            sizes.emplace_back(static_cast<cudaStream_t>(info.stream), !info.is_large, info.total_size);
        }
        return sizes;
    }

    // History.

    SnapshotInfo snapshot(MempoolId_t pool, bool with_traces) override {
        if (trackers_.is_registering(__builtin_return_address(0))) return snapshots_.take_for_registration(pool);
        return snapshots_.take(pool, with_traces);
    }

    void recordHistory(bool enabled, CreateContextFn gather, size_t most_entries, RecordContext when, bool clear,
                       const std::vector<std::string>& skipped) override {
        HistorySettings settings{enabled, gather, std::max<size_t>(most_entries, 1), when, {}};
        for (const std::string& action : skipped) {
            settings.skipped.insert(c10::CachingDeviceAllocator::parseTraceEntryAction(action));
        }
        snapshots_.configure(settings, clear);
    }

    bool isHistoryEnabled() override { return devices_.is_recording(); }

    void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& pairs) override {
        snapshots_.annotate(pairs);
    }

    void pushCompileContext(std::string& context) override { Labels::edit().compile_contexts.push_back(context); }

    void popCompileContext() override {
        if (auto& contexts = Labels::edit().compile_contexts; !contexts.empty()) contexts.pop_back();
    }

    void setUserMetadata(const std::string& metadata) override { Labels::edit().user_metadata = metadata; }

    std::string getUserMetadata() override { return Labels::edit().user_metadata; }

    void attachOutOfMemoryObserver(OutOfMemoryObserver observer) override {
        out_of_memory_.attach(std::move(observer));
    }

    // These override only in releases after 2.11.

    bool supportsUserMetadata() { return true; }

    Context getContextForPointer(const void* pointer) {
        for (Device* used : devices_.in_use()) {
            if (Context context = used->history.context_of(pointer)) return context;
        }
        return nullptr;
    }

    // It is for a policy of refusing early, which vmheap does not have.
    void attachOomRejectionObserver(std::function<void(int64_t, size_t, size_t, size_t)>) {}

    // Other processes.

    ShareableHandle shareIpcHandle(void* pointer) override { return ipc_.share(pointer); }

    std::shared_ptr<void> getIpcDevPtr(std::string handle) override { return ipc_.open(std::move(handle)); }

    void attachAllocatorTraceTracker(AllocatorTraceTracker tracker) override {
        trackers_.attach(std::move(tracker), __builtin_return_address(0));
    }

    // Itself.

    // PyTorch calls it as CUDA starts.
    void init(int device_count) override {
        settings::parse_variables();
        settings::declare_mapped_memory();
        const char* no_caching = std::getenv("PYTORCH_NO_CUDA_MEMORY_CACHING");
        if (no_caching != nullptr && std::string_view(no_caching) != "0") tensors_.set_caching(false);
        watch_for_forks();
        devices_.init(device_count, CUDAAllocatorConfig::per_process_memory_fraction());
    }

    bool initialized() override { return devices_.count() > 0; }

    std::string name() override { return settings::AssumedName::or_else("vmheap"); }

private:
    static c10::DataPtr wrap(void* pointer, DeviceIndex index) {
        return {pointer, pointer, release, c10::Device(c10::kCUDA, index)};
    }

    std::vector<void*> live_pointers(DeviceIndex index, MempoolId_t pool) {
        NativePools& native = device(index).native_pools;
        return native.serves(pool) ? native.pointers_in(pool) : pointers_in(index, pool);
    }

    Devices devices_;
    OutOfMemory out_of_memory_;
    Tensors tensors_{devices_, out_of_memory_};
    Snapshots snapshots_{devices_};
    Trackers trackers_;
    Ipc ipc_{devices_, tensors_};
};

// Never destroyed: tensors are freed until the process ends.
Allocator* installed = nullptr;

void release(void* pointer) noexcept {
    for_destructor([&] { installed->raw_delete(pointer); });
}

}  // namespace

VMHEAP_EXPORT const char* vmheap_torch_install() {
    return for_python([] {
        replaced_allocator = c10::cuda::CUDACachingAllocator::get();
        installed = new Allocator;
        torch::cuda::CUDAPluggableAllocator::changeCurrentAllocator({installed, [](CUDAAllocator*) {}});
        c10::SetAllocator(c10::kCUDA, installed, 1);  // where `torch.accelerator` looks
        settings::watch_for_changes();
    });
}

VMHEAP_EXPORT const char* vmheap_torch_heap(int index, vmheap_heap** heap) {
    return for_python([&] { *heap = installed->device(index).heap; });
}

VMHEAP_EXPORT const char* vmheap_torch_make_new_pools_native() {
    are_new_pools_native = true;
    return nullptr;
}

VMHEAP_EXPORT const char* vmheap_torch_obey_expandable_segments() {
    settings::obeys_expandable_segments = true;
    return nullptr;
}

VMHEAP_EXPORT const char* vmheap_torch_is_native_pool(int index, vmheap_pool_name pool, bool* is_native) {
    return for_python([&] { *is_native = installed->device(index).native_pools.serves({pool.first, pool.second}); });
}

// The two functions of a `MemPool`'s allocator that calls `cudaMalloc`.
VMHEAP_EXPORT const char* vmheap_torch_segment_functions(void** allocate, void** free) {
    *allocate = reinterpret_cast<void*>(allocate_segment);
    *free = reinterpret_cast<void*>(free_segment);
    return nullptr;
}

// The caller destroys the handle.
VMHEAP_EXPORT const char* vmheap_torch_current_stream(int index, vmheap_stream** stream) {
    return for_python([&] { *stream = current_stream_handle(index).release(); });
}

}  // namespace vmheap
