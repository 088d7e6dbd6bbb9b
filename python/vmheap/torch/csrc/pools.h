// PyTorch's private pools. The library counts their users and routes allocations to them. What is left here is
// PyTorch's own: telling a capture from `use_mem_pool`, and the form of a checkpoint.
#pragma once

#include <functional>
#include <map>
#include <vector>

#include "names.h"

namespace vmheap {

using Filter = std::function<bool(cudaStream_t)>;

inline vmheap_filter to_library(Filter filter) {
    auto takes = [](void* context, void* stream) noexcept {
        try {
            return (*static_cast<Filter*>(context))(static_cast<cudaStream_t>(stream));
        } catch (const std::exception&) {
            return false;  // a capture's filter could not query the stream, which is then not part of it
        }
    };
    auto destroy = [](void* context) noexcept { delete static_cast<Filter*>(context); };
    return {takes, destroy, new Filter(std::move(filter))};
}

// PyTorch makes the same call for `use_mem_pool` and just before a capture. They differ in the filter: a capture's
// takes only streams that are being captured, so as yet it refuses the current one.
inline bool is_about_to_capture(CUDAStream current, const Filter& filter) {
    if (current.id() == 0) return false;
    cudaStreamCaptureStatus status{};
    C10_CUDA_CHECK(cudaStreamIsCapturing(current, &status));
    return status == cudaStreamCaptureStatusNone && !filter(current);
}

inline void begin_route(DeviceIndex device, MempoolId_t pool, Filter filter) {
    CUDAStream current = c10::cuda::getCurrentCUDAStream(device);
    auto begin = is_about_to_capture(current, filter) ? vmheap_device_route_capture : vmheap_device_route_begin;
    check(begin(to_library(current), to_library(pool), to_library(std::move(filter))));
}

// Where an allocation on this stream would go.
inline MempoolId_t routed_pool(vmheap_cuda_stream stream) {
    auto name = ask<vmheap_pool_name>(vmheap_device_routed_pool, stream);
    return {name.first, name.second};
}

inline bool is_capturing(DeviceIndex device) { return ask<bool>(vmheap_device_is_capturing, device); }

inline uint32_t users_of(DeviceIndex device, MempoolId_t pool) {
    return ask<uint32_t>(vmheap_device_pool_users, device, to_library(pool));
}

// It keeps the pool's memory, so hold it only for the length of a call.
inline Owned<vmheap_pool, vmheap_pool_destroy> pool_handle(DeviceIndex device, MempoolId_t pool) {
    return {ask<vmheap_pool*>(vmheap_device_pool, device, to_library(pool)), {}};
}

// In address order.
inline std::vector<void*> pointers_in(DeviceIndex device, MempoolId_t pool) {
    auto add = [](const vmheap_block_info* block, void* context) noexcept {
        static_cast<std::vector<void*>*>(context)->push_back(block->pointer);
    };
    std::vector<void*> pointers;
    check(vmheap_pool_visit_blocks(pool_handle(device, pool).get(), add, &pointers));
    return pointers;
}

// Each pool that has users, with the bytes that it has reserved.
inline std::map<MempoolId_t, uint64_t> pools_of(DeviceIndex device) {
    auto add = [](vmheap_pool_name name, uint64_t reserved, void* context) noexcept {
        static_cast<std::map<MempoolId_t, uint64_t>*>(context)->insert({{name.first, name.second}, reserved});
    };
    std::map<MempoolId_t, uint64_t> pools;
    check(vmheap_device_visit_pools(device, add, &pools));
    return pools;
}

struct Checkpoint : AllocatorState {
    explicit Checkpoint(MempoolId_t pool) : pool(pool) {}

    const MempoolId_t pool;
};

struct HeapCheckpoint final : Checkpoint {
    HeapCheckpoint(DeviceIndex device, MempoolId_t pool)
        : Checkpoint(pool),
          handle(ask<vmheap_checkpoint*>(vmheap_checkpoint_create, pool_handle(device, pool).get())) {}

    const Owned<vmheap_checkpoint, vmheap_checkpoint_destroy> handle;
};

}  // namespace vmheap
