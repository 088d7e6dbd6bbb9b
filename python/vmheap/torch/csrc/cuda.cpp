// PyTorch's CUDA allocator interface, and the functions that Python calls.

#include <c10/cuda/CUDAGuard.h>
#include <torch/csrc/cuda/CUDAPluggableAllocator.h>

#include "out_of_memory.h"
#include "snapshots.h"
#include "unsupported.h"

namespace vmheap {
namespace {

struct PoolCheckpoint final : AllocatorState {
    MempoolId_t pool;
    Owned<vmheap_checkpoint, vmheap_checkpoint_destroy> handle;
    Allocations allocations;
};

void release(void* pointer);

class Allocator final : public CUDAAllocator {
public:
    Device& device(DeviceIndex index) { return devices_[index]; }

    // Memory.

    c10::DataPtr allocate(size_t size) override {
        DeviceIndex index = current_device();
        return wrap(size == 0 ? nullptr : allocate_on(c10::cuda::getCurrentCUDAStream(index), size), index);
    }

    void* raw_alloc(size_t size) override { return allocate(size).release_context(); }

    void* raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
        return size == 0 ? nullptr : allocate_on(device(current_device()).names.stream_of(stream), size);
    }

    void raw_delete(void* pointer) override {
        if (pointer != nullptr && !is_forked_child) tensors_.free(pointer);
    }

    c10::DeleterFnPtr raw_deleter() const override { return release; }

    using CUDAAllocator::recordStream;
    void recordStream(const c10::DataPtr& data, CUDAStream stream) override {
        // Others' memory, as from `from_blob` or DLPack, is theirs to order.
        if (data.get() == nullptr || data.get_deleter() != release) return;
        Device& owner = *tensors_.at(data.get_context()).device;
        check(vmheap_record_stream(owner.heap, data.get_context(), owner.names.handle_of(stream)));
    }

    void* getBaseAllocation(void* pointer, size_t* size) override {
        size_t requested = tensors_.at(pointer).requested;
        if (size != nullptr) *size = Statistics::rounded(requested);
        return pointer;
    }

    void copy_data(void* to, const void* from, size_t count) const override {
        C10_CUDA_CHECK(cudaMemcpy(to, from, count, cudaMemcpyDeviceToDevice));
    }

    // Limits.

    void emptyCache(MempoolId_t pool) override {
        for (Device* used : devices_.in_use()) {
            used->pools.forget_failed_captures();
            tensors_.sample(*used);
            History::Turn turn(used->history, RecordContext::ALL);
            if (pool == kDefaultPool) {
                ask<uint64_t>(vmheap_trim, used->heap);
            } else if (vmheap_pool* handle = used->pools.handle_of(pool)) {
                ask<uint64_t>(vmheap_pool_trim, handle);
            }
        }
    }

    void setMemoryFraction(double fraction, DeviceIndex index) override {
        check(vmheap_set_memory_fraction(device(index).heap, fraction));
        device(index).fraction = fraction;
    }

    double getMemoryFraction(DeviceIndex index) override {
        Device* used = devices_.if_used(index);
        return used ? used->fraction.load() : 1.0;
    }

    // cuDNN's benchmark asks how large a workspace it may try.
    void cacheInfo(DeviceIndex index, size_t* largest) override {
        vmheap_stream* stream = device(index).names.handle_of(c10::cuda::getCurrentCUDAStream(index));
        *largest = ask<uint64_t>(vmheap_available, device(index).heap, stream);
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

    void beginAllocateToPool(DeviceIndex index, MempoolId_t pool, Pools::Filter filter) override {
        device(index).pools.begin(pool, c10::cuda::getCurrentCUDAStream(index), std::move(filter));
    }

    void endAllocateToPool(DeviceIndex index, MempoolId_t pool) override { device(index).pools.end(pool); }

    void createOrIncrefPool(DeviceIndex index, MempoolId_t pool, std::shared_ptr<CUDAAllocator> own) override {
        if (own && own.get() != this) {
            unsupported("a MemPool with its own allocator", "Use MemPool() with none, or run without vmheap.");
        }
        device(index).pools.acquire(pool);
    }

    void releasePool(DeviceIndex index, MempoolId_t pool) override {
        if (is_forked_child) return;
        tensors_.sample(device(index));
        device(index).pools.release(pool);
    }

    int getPoolUseCount(DeviceIndex index, MempoolId_t pool) override { return device(index).pools.users(pool); }

    // Any pool's free chunks already go where they are needed, unless a graph has them.
    void setUseOnOOM(DeviceIndex, MempoolId_t, bool) override {}

    // There are no segments to split.
    void setNoSplit(DeviceIndex, MempoolId_t) override {}

    bool checkPoolLiveAllocations(DeviceIndex index, MempoolId_t pool,
                                  const std::unordered_set<void*>& expected) override {
        Allocations live = tensors_.in_pool(device(index), pool);
        return live.size() == expected.size() &&
               std::all_of(live.begin(), live.end(), [&](auto& it) { return expected.count(it.first) > 0; });
    }

    std::shared_ptr<AllocatorState> getCheckpointState(DeviceIndex index, MempoolId_t pool) override {
        auto checkpoint = std::make_shared<PoolCheckpoint>();
        checkpoint->pool = pool;
        checkpoint->handle.reset(ask<vmheap_checkpoint*>(vmheap_checkpoint_create, pool_handle(index, pool)));
        checkpoint->allocations = tensors_.in_pool(device(index), pool);
        return checkpoint;
    }

    // PyTorch expects everything in the pool to be freed, and everything saved to be allocated anew.
    CheckpointDelta setCheckpointPoolState(DeviceIndex index, std::shared_ptr<AllocatorState> state) override {
        auto* checkpoint = dynamic_cast<PoolCheckpoint*>(state.get());
        TORCH_CHECK(checkpoint != nullptr, "vmheap: the checkpoint is of another allocator");
        CheckpointDelta delta;
        for (auto& [pointer, _] : tensors_.in_pool(device(index), checkpoint->pool)) {
            tensors_.free(pointer);
            delta.ptrs_freed.push_back(pointer);
        }
        check(vmheap_checkpoint_restore(checkpoint->handle.get()));
        for (auto& [pointer, allocation] : checkpoint->allocations) {
            tensors_.add(pointer, allocation);
            delta.dataptrs_allocd.push_back(wrap(pointer, index));
        }
        return delta;
    }

    vmheap_pool* pool_handle(DeviceIndex index, MempoolId_t pool) {
        vmheap_pool* handle = device(index).pools.handle_of(pool);
        TORCH_CHECK(handle, "vmheap: GPU ", int(index), " has no pool (", pool.first, ", ", pool.second, ")");
        return handle;
    }

    // Statistics.

    DeviceStats getDeviceStats(DeviceIndex index) override {
        Device* used = devices_.if_used(index);
        if (!used) return Statistics().read({}, {});
        auto work = ask<vmheap_work>(vmheap_get_work, used->heap);
        return tensors_.with_statistics(*used, [&](Statistics& statistics) {
            return statistics.read(stats_of(used->heap), work);
        });
    }

    void resetPeakStats(DeviceIndex index) override {
        if (Device* used = devices_.if_used(index)) {
            check(vmheap_reset_peaks(used->heap));
            tensors_.with_statistics(*used, [](Statistics& statistics) { statistics.reset_peaks(); });
        }
    }

    void resetAccumulatedStats(DeviceIndex index) override {
        if (Device* used = devices_.if_used(index)) {
            auto work = ask<vmheap_work>(vmheap_get_work, used->heap);
            tensors_.with_statistics(*used, [&](Statistics& statistics) { statistics.reset_accumulated(work); });
        }
    }

    std::vector<StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex index) override {
        std::vector<StreamSegmentSize> sizes;
        for (const Segment& segment : segments_of(device(index).heap)) {
            SegmentInfo info = describe(segment, index, device(index).names);
            sizes.emplace_back(static_cast<cudaStream_t>(info.stream), !info.is_large, info.total_size);
        }
        return sizes;
    }

    // History.

    SnapshotInfo snapshot(MempoolId_t pool, bool with_traces) override { return snapshots_.take(pool, with_traces); }

    void recordHistory(bool enabled, CreateContextFn gather, size_t most_entries, RecordContext when, bool clear,
                       const std::vector<std::string>& skipped) override {
        HistorySettings settings{enabled, gather, std::max<size_t>(most_entries, 1), when, {}};
        for (const std::string& action : skipped) {
            settings.skipped.insert(c10::CachingDeviceAllocator::parseTraceEntryAction(action));
        }
        snapshots_.configure(settings, clear);
    }

    bool isHistoryEnabled() override { return snapshots_.is_recording(); }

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

    Context getContextForPointer(const void* pointer) { return tensors_.context_of(pointer); }

    // It is for a policy of refusing early, which vmheap does not have.
    void attachOomRejectionObserver(std::function<void(int64_t, size_t, size_t, size_t)>) {}

    // What is not supported.

    ShareableHandle shareIpcHandle(void*) override { refuse_ipc(); }

    std::shared_ptr<void> getIpcDevPtr(std::string) override { refuse_ipc(); }

    void attachAllocatorTraceTracker(AllocatorTraceTracker) override { refuse_if_nccl_would_register(devices_); }

    void enable(bool on) override {
        if (!on) unsupported("turning the caching allocator off", "Run without vmheap.");
    }

    // Itself.

    bool isEnabled() const override { return true; }

    void init(int device_count) override {
        keep_nccl_from_registering();
        devices_.set_count(device_count);
    }

    bool initialized() override { return devices_.count() > 0; }

    std::string name() override { return "vmheap"; }

private:
    static c10::DataPtr wrap(void* pointer, DeviceIndex index) {
        return {pointer, pointer, release, c10::Device(c10::kCUDA, index)};
    }

    void* allocate_on(CUDAStream stream, size_t size) {
        TORCH_CHECK(!is_forked_child, "vmheap: a forked child cannot use CUDA; start it with 'spawn'");
        Device& owner = device(stream.device_index());
        vmheap_stream* handle = owner.names.handle_of(stream);
        Pools::Choice choice = owner.pools.choose(stream);
        void* pointer;
        vmheap_status status;
        Context context;
        {
            History::Turn turn(owner.history, RecordContext::STATE);
            status = choice.pool ? vmheap_pool_alloc(choice.pool, handle, size, &pointer)
                                 : vmheap_alloc(owner.heap, handle, size, &pointer);
            context = std::move(turn.context);
        }
        if (status == VMHEAP_OUT_OF_MEMORY) out_of_memory_.raise(*this, owner, stream, size, context);
        check(status);
        tensors_.add(pointer, {&owner, size, stream.id(), choice.name, std::move(context)});
        return pointer;
    }

    Devices devices_;
    Tensors tensors_;
    Snapshots snapshots_{devices_, tensors_};
    OutOfMemory out_of_memory_{tensors_};
};

// Never destroyed: tensors are freed until the process ends.
Allocator* installed = nullptr;

void release(void* pointer) { installed->raw_delete(pointer); }

}  // namespace

VMHEAP_EXPORT const char* vmheap_torch_install() {
    return for_python([] {
        installed = new Allocator;
        torch::cuda::CUDAPluggableAllocator::changeCurrentAllocator({installed, [](CUDAAllocator*) {}});
        c10::SetAllocator(c10::kCUDA, installed, 1);  // where `torch.accelerator` looks
        watch_for_forks();
    });
}

VMHEAP_EXPORT const char* vmheap_torch_heap(int index, vmheap_heap** heap) {
    return for_python([&] { *heap = installed->device(index).heap; });
}

VMHEAP_EXPORT const char* vmheap_torch_current_stream(int index, vmheap_stream** stream) {
    return for_python([&] {
        *stream = installed->device(index).names.handle_of(c10::cuda::getCurrentCUDAStream(index));
    });
}

VMHEAP_EXPORT const char* vmheap_torch_pool(int index, uint64_t first, uint64_t second, vmheap_pool** pool) {
    return for_python([&] { *pool = installed->pool_handle(index, {first, second}); });
}

}  // namespace vmheap
