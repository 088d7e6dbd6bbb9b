// Native pools: private pools that PyTorch's own allocator serves, beside the heap.
//
// A `MemPool` with its own allocator is one, since its users deal in PyTorch's segments. vLLM unmaps them to sleep,
// NCCL registers them, and symmetric memory needs equal ones on every rank. With FLAGS_vmm_native_pools, every private
// pool is one, and gets its segments from `cudaMalloc`.
//
// # How it works
//
// The library still counts a native pool's users, and keeps its routes in one order with all others. So nesting,
// threads and failed captures follow one set of rules, and the heap knows of every capture. Its own pool of that name
// stays empty: while a route to a native pool is open, the layer asks where each allocation goes, and serves it here.
//
// The native allocator only splits and caches segments. It has a route open for the length of one allocation, and
// keeps no history. It gets each segment through `new_segment`, where the heap can first be made to give way.
//
// # What must stay true
//
// - Nothing touches a live pool's segments, even idle ones. Its allocator may have unmapped them.
// - After each change, `Statistics` has the native figures, so that reading them never waits for `mutex_`.
// - A pool's allocator runs under `mutex_`, as it does under PyTorch's lock. It may run Python, whose collector may
//   free tensors, so the lock is recursive and no `History::Scope` is open. Stacks are gathered before the lock.
#pragma once

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <optional>
#include <set>

#include "memory_limit.h"
#include "native_blocks.h"
#include "statistics.h"

namespace vmheap {

// FLAGS_vmm_native_pools. A pool stays on the side that it began on.
inline std::atomic<bool> are_new_pools_native{false};

struct NativeCheckpoint final : Checkpoint {
    NativeCheckpoint(MempoolId_t pool, std::shared_ptr<AllocatorState> state)
        : Checkpoint(pool), state(std::move(state)) {}

    const std::shared_ptr<AllocatorState> state;
};

class NativePools {
public:
    // How far an allocation may go if no cached block fits.
    enum class Growth {
        kNever,
        // Many pools' allocators end the process when the device is full, so they are not asked then.
        kIfThereIsRoom,
        kAlways,
    };

    struct Request {
        // The default pool's name stands for ordinary tensors that must be in `cudaMalloc` segments.
        MempoolId_t pool;
        cudaStream_t stream;
        size_t size;
        Growth growth;
        Context context;
    };

    NativePools(DeviceIndex device, History& history, Statistics& statistics, MemoryLimit& limit)
        : device_(device), history_(history), statistics_(statistics), limit_(limit), blocks_(device, history) {}

    // Pools and routes, of either side.

    // Adds a user to the pool. `own` is the allocator of a new `MemPool`, if it has one.
    void acquire(MempoolId_t pool, std::shared_ptr<CUDAAllocator> own) {
        std::lock_guard lock(mutex_);
        choose_side(pool, std::move(own));
        check(vmheap_device_pool_acquire(device_, to_library(pool)));
    }

    void release(MempoolId_t pool) {
        std::lock_guard lock(mutex_);
        check(vmheap_device_pool_release(device_, to_library(pool)));
        release_if_unused(pool);
    }

    // The lock keeps a capture from beginning while another thread records or queries an event.
    void begin_route(MempoolId_t pool, Filter filter) {
        std::lock_guard lock(mutex_);
        complete_frees(NativeBlocks::Wait::kNo);
        choose_side(pool, nullptr);
        vmheap::begin_route(device_, pool, serves(pool) ? counted(std::move(filter)) : std::move(filter));
    }

    void end_route(MempoolId_t pool) {
        std::lock_guard lock(mutex_);
        check(vmheap_device_route_end(device_, to_library(pool)));
        complete_frees(NativeBlocks::Wait::kNo);
    }

    // PyTorch's `use_on_oom`.
    void set_fallback(MempoolId_t pool, bool is_fallback) {
        std::lock_guard lock(mutex_);
        if (!serves(pool)) return check(vmheap_device_pool_set_fallback(device_, to_library(pool), is_fallback));
        if (is_fallback) {
            fallbacks_.insert(pool);
        } else {
            fallbacks_.erase(pool);
        }
    }

    // The heap has no segments to split.
    void set_no_split(MempoolId_t pool) {
        std::lock_guard lock(mutex_);
        if (serves(pool)) native_allocator().setNoSplit(device_, pool);
    }

    bool serves(MempoolId_t pool) {
        std::lock_guard lock(mutex_);
        return pools_.contains(pool);
    }

    // Whether a route to a native pool is open. This is all that the heap's allocations pay.
    bool has_routes() const { return open_routes_.load(std::memory_order_relaxed) > 0; }

    std::set<MempoolId_t> fallbacks() {
        if (!is_in_use_) return {};
        std::lock_guard lock(mutex_);
        return fallbacks_;
    }

    // Blocks.

    // Returns null if memory has run out.
    void* allocate(const Request& request) {
        std::lock_guard lock(mutex_);
        auto at_end = publish_at_end();
        MempoolId_t pool = request.pool == kDefaultPool ? ordinary_pool() : request.pool;
        DeviceStats before = native_allocator().getDeviceStats(device_);
        void* pointer = allocate_in(pool, request);
        if (pointer == nullptr) return nullptr;

        // Only the running totals tell the block's size, which depends on whether it was split.
        DeviceStats after = native_allocator().getDeviceStats(device_);
        auto added = [&](StatType type) {
            return after.allocated_bytes[size_t(type)].allocated - before.allocated_bytes[size_t(type)].allocated;
        };
        size_t size = added(StatType::AGGREGATE);
        blocks_.add({pointer, size, request.size, added(StatType::SMALL_POOL) > 0, request.stream, request.pool},
                    request.context);
        return pointer;
    }

    // The size of a live block of a native pool.
    std::optional<size_t> size_of(void* pointer) { return blocks_.size_of(pointer); }

    void record_stream(void* pointer, CUDAStream stream) {
        std::lock_guard lock(mutex_);
        NativeBlock& block = live_block(pointer);
        bool is_own = stream.device_index() == device_ && stream.stream() == block.stream;
        if (!is_own && std::ranges::count(block.other_streams, stream) == 0) block.other_streams.push_back(stream);
    }

    // Returns the block's size.
    size_t free(void* pointer) {
        Context context = history_.gather(RecordContext::ALL);
        std::lock_guard lock(mutex_);
        auto at_end = publish_at_end();
        size_t size = live_block(pointer).size;
        blocks_.free(pointer, std::move(context));
        return size;
    }

    // Gives back the free segments of one pool that has no users or, for the default pool's name, of all such.
    // Returns whether that, or waiting for freed blocks, has made any memory available.
    bool release_idle_memory(MempoolId_t pool) {
        if (!is_in_use_) return false;
        Context context = history_.gather(RecordContext::ALL);
        std::lock_guard lock(mutex_);
        // `cudaFree` would invalidate a capture, and the native allocator refuses in the middle of an allocation.
        if (request_ != nullptr || is_capturing(device_)) return false;
        if (pool != kDefaultPool && !released_.contains(pool)) return false;
        auto at_end = publish_at_end();
        int64_t before = unavailable_bytes();
        if (pool == kDefaultPool) release_unused_pools();
        blocks_.complete_frees(NativeBlocks::Wait::kYes);
        auto forget_context = c10::make_scope_exit([outer = release_context_] { release_context_ = outer; });
        release_context_ = &context;
        // One by one, since the default pool's name would empty every device's cache, and another may be capturing.
        for (MempoolId_t released : std::set(released_)) {
            if (pool != kDefaultPool && pool != released) continue;
            native_allocator().emptyCache(released);
            if (native_allocator().snapshot(released, false).segments.empty()) released_.erase(released);
        }
        return unavailable_bytes() < before;
    }

    // Of `pool`, or of all if that is the default one.
    std::vector<SegmentInfo> segments(MempoolId_t pool) {
        if (!is_in_use_) return {};
        std::lock_guard lock(mutex_);
        std::vector<SegmentInfo> found = native_allocator().snapshot(pool, false).segments;
        std::erase_if(found, [&](const SegmentInfo& segment) { return segment.device != device_; });
        for (SegmentInfo& segment : found) {
            blocks_.correct(segment);
            segment.owner_private_pool_id = public_name(segment.owner_private_pool_id);
        }
        return found;
    }

    // Checkpoints.

    std::vector<void*> pointers_in(MempoolId_t pool) {
        std::lock_guard lock(mutex_);
        return blocks_.pointers_in(pool);
    }

    std::shared_ptr<AllocatorState> checkpoint(MempoolId_t pool) {
        std::lock_guard lock(mutex_);
        complete_frees(NativeBlocks::Wait::kYes);
        return std::make_shared<NativeCheckpoint>(pool, native_allocator().getCheckpointState(device_, pool));
    }

    // Allocates again what was live at the checkpoint. The caller has freed all that was live in the pool.
    void restore(const NativeCheckpoint& checkpoint) {
        Context context = history_.gather(RecordContext::STATE);
        std::lock_guard lock(mutex_);
        auto at_end = publish_at_end();
        blocks_.complete_frees(NativeBlocks::Wait::kYes);
        HiddenFromProfiler hidden;
        CheckpointDelta delta = native_allocator().setCheckpointPoolState(device_, checkpoint.state);
        for (c10::DataPtr& restored : delta.dataptrs_allocd) restored.release_context();
        for (const SegmentInfo& segment : native_allocator().snapshot(checkpoint.pool, false).segments) {
            if (segment.device == device_) add_live_blocks(segment, context);
        }
    }

private:
    using StatType = c10::CachingAllocator::StatType;

    // Leaves the native allocator before it reports running out, while the layer can still make room.
    struct NoRoom {};

    // The driver needs some memory beside a segment, for page tables.
    static constexpr size_t kDriversShare = 16 << 20;
    // The first half of the names of `ordinary_pool`. PyTorch counts its own names up from 1.
    static constexpr c10::CaptureId_t kOrdinary = ~0ull;

    static MempoolId_t public_name(MempoolId_t pool) { return pool.first == kOrdinary ? kDefaultPool : pool; }

    // Pools.

    void choose_side(MempoolId_t pool, std::shared_ptr<CUDAAllocator> own) {
        if (serves(pool) || (!own && (!are_new_pools_native || users_of(device_, pool) > 0))) return;
        create(pool, own ? std::move(own) : cuda_malloc_allocator());
        pools_.insert(pool);
    }

    // The native allocator counts one user, until the library counts none.
    void create(MempoolId_t pool, std::shared_ptr<CUDAAllocator> source) {
        auto allocate = [=, this](size_t size, int, cudaStream_t) { return new_segment(pool, *source, size); };
        auto free = [=, this](void* segment, size_t size, int, cudaStream_t stream) {
            release_segment(pool, *source, segment, size, stream);
        };
        native_allocator().createOrIncrefPool(device_, pool, createCustomAllocator(allocate, free));
        is_in_use_ = true;
    }

    // The native allocator's default pool would follow the `expandable_segments` setting, so a private one stands in.
    // Only a pool with no users gives memory back, so emptying the cache releases it, and the next has a new name.
    MempoolId_t ordinary_pool() {
        blocks_.complete_frees(NativeBlocks::Wait::kNo);
        if (!ordinary_pool_) {
            MempoolId_t name{kOrdinary, ordinary_pools_so_far_++};
            create(name, cuda_malloc_allocator());
            ordinary_pool_ = name;
        }
        return *ordinary_pool_;
    }

    void release_natively(MempoolId_t pool) {
        native_allocator().releasePool(device_, pool);
        released_.insert(pool);
    }

    void release_if_unused(MempoolId_t pool) {
        if (!serves(pool) || users_of(device_, pool) > 0) return;
        pools_.erase(pool);
        fallbacks_.erase(pool);
        release_natively(pool);
    }

    // The library releases a failed capture's pool by itself.
    void release_unused_pools() {
        for (MempoolId_t pool : std::set(pools_)) release_if_unused(pool);
        if (ordinary_pool_) release_natively(*std::exchange(ordinary_pool_, std::nullopt));
    }

    // The route counts as open for as long as the library keeps its filter.
    Filter counted(Filter filter) {
        open_routes_ += 1;
        std::shared_ptr<void> uncount(nullptr, [this](void*) { open_routes_ -= 1; });
        return [filter = std::move(filter), uncount](cudaStream_t stream) { return filter(stream); };
    }

    // Blocks.

    NativeBlock& live_block(void* pointer) {
        NativeBlock* block = blocks_.find(pointer);
        TORCH_CHECK(block != nullptr, "invalid device pointer: ", pointer);
        return *block;
    }

    void* allocate_in(MempoolId_t pool, const Request& request) {
        CUDAAllocator& native = native_allocator();
        native.beginAllocateToPool(device_, pool, [](cudaStream_t) { return true; });
        const Request* outer = std::exchange(request_, &request);
        auto end_route = c10::make_scope_exit([&] {
            request_ = outer;
            native.endAllocateToPool(device_, pool);
            native.releasePool(device_, pool);
        });
        try {
            HiddenFromProfiler hidden;
            return native.raw_alloc_with_stream(request.size, request.stream);
        } catch (const NoRoom&) {
            return nullptr;
        } catch (const c10::OutOfMemoryError&) {
            return nullptr;  // its message knows nothing of the heap
        }
    }

    void add_live_blocks(const SegmentInfo& segment, const Context& context) {
        auto* address = reinterpret_cast<char*>(segment.address);
        for (const BlockInfo& block : segment.blocks) {
            void* pointer = std::exchange(address, address + block.size);
            if (!block.allocated) continue;
            blocks_.add({pointer, block.size, block.requested_size, !segment.is_large,
                         static_cast<cudaStream_t>(segment.stream), segment.owner_private_pool_id},
                        context);
        }
    }

    void complete_frees(NativeBlocks::Wait wait) {
        if (!is_in_use_) return;
        auto at_end = publish_at_end();
        blocks_.complete_frees(wait);
    }

    // Segments.

    void* new_segment(MempoolId_t pool, CUDAAllocator& source, size_t size) {
        const Request& request = *request_;
        bool is_last_try = request.growth == Growth::kAlways;
        bool may_ask = is_last_try || (request.growth == Growth::kIfThereIsRoom && has_room_for(size));
        void* segment = nullptr;
        if (may_ask && limit_.try_add(size)) {
            auto uncount = c10::make_scope_exit([&] {
                if (segment == nullptr) limit_.remove(size);
            });
            try {
                segment = source.raw_alloc(size);
            } catch (const std::exception&) {
                if (is_last_try) throw;  // some allocators throw when memory runs out
            }
        }
        // On the last try, the native allocator may still release oversize blocks, as `max_split_size_mb` lets it.
        if (segment == nullptr && is_last_try) return nullptr;
        if (segment == nullptr) throw NoRoom{};
        history_.note(TraceEntry::SEGMENT_ALLOC, reinterpret_cast<size_t>(segment), size, request.stream,
                      request.context, public_name(pool));
        return segment;
    }

    void release_segment(MempoolId_t pool, CUDAAllocator& source, void* segment, size_t size, cudaStream_t stream) {
        history_.note(TraceEntry::SEGMENT_FREE, reinterpret_cast<size_t>(segment), size, stream,
                      release_context_ ? *release_context_ : nullptr, public_name(pool));
        source.raw_delete(segment);
        limit_.remove(size);
    }

    static bool has_room_for(size_t size) {
        c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
        size_t free = 0, total = 0;
        C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
        return free >= size + kDriversShare;
    }

    // Statistics.

    // It falls when a segment goes back, and when a freed block becomes reusable.
    int64_t unavailable_bytes() {
        DeviceStats stats = native_allocator().getDeviceStats(device_);
        constexpr auto kAll = size_t(StatType::AGGREGATE);
        return stats.reserved_bytes[kAll].current + stats.active_bytes[kAll].current;
    }

    void publish() {
        DeviceStats stats = native_allocator().getDeviceStats(device_);
        blocks_.correct(stats);
        statistics_.set_native(std::move(stats));
    }

    struct PublishAtEnd {
        NativePools& pools;

        ~PublishAtEnd() {
            for_destructor([&] { pools.publish(); });
        }
    };

    PublishAtEnd publish_at_end() { return {*this}; }

    const DeviceIndex device_;
    History& history_;
    Statistics& statistics_;
    MemoryLimit& limit_;
    std::atomic<int> open_routes_{0};
    // Whether there has ever been a native pool. Until then the native allocator is not even started.
    std::atomic<bool> is_in_use_{false};

    // Each device has its own, as in PyTorch: one thread's `cudaFree` may wait for another's half of a collective.
    std::recursive_mutex mutex_;
    NativeBlocks blocks_;
    // Those that have users.
    std::set<MempoolId_t> pools_, fallbacks_;
    // Those that have none, until their last segment is gone.
    std::set<MempoolId_t> released_;
    std::optional<MempoolId_t> ordinary_pool_;
    static inline std::atomic<uint64_t> ordinary_pools_so_far_{0};
    // The allocation that the native allocator is calling back for.
    const Request* request_ = nullptr;
    // The stack of the release that it is calling back for, which may be of another device's pool of the same name.
    static inline thread_local const Context* release_context_ = nullptr;
};

}  // namespace vmheap
