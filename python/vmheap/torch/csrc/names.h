// PyTorch's names for streams and pools, and the library's.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include "library.h"

namespace vmheap {

using c10::DeviceIndex;
using c10::MempoolId_t;
using c10::cuda::CUDAStream;
using namespace c10::cuda::CUDACachingAllocator;

inline constexpr MempoolId_t kDefaultPool{0, 0};

inline vmheap_pool_name to_library(MempoolId_t pool) { return {pool.first, pool.second}; }

// PyTorch never destroys its own streams. An external one, whose id is its handle, may go at any time.
inline vmheap_cuda_stream to_library(CUDAStream stream) {
    if (stream.id() == 0) return {nullptr, uint32_t(stream.device_index()), true};
    cudaStream_t handle = stream.stream();
    return {handle, uint32_t(stream.device_index()), stream.id() != reinterpret_cast<c10::StreamId>(handle)};
}

inline cudaStream_t handle_of(vmheap_cuda_stream stream) { return static_cast<cudaStream_t>(stream.handle); }

// For the library's calls that take a stream handle.
inline Owned<vmheap_stream, vmheap_stream_destroy> current_stream_handle(DeviceIndex device) {
    return {ask<vmheap_stream*>(vmheap_device_stream, to_library(c10::cuda::getCurrentCUDAStream(device))), {}};
}

// The stream that spans and events know by `id`. One that is long gone goes by that number, to keep it apart.
inline cudaStream_t stream_of_id(DeviceIndex device, uint64_t id) noexcept {
    void* handle = reinterpret_cast<void*>(id);
    if (id != 0) vmheap_device_stream_of_id(device, id, &handle);
    return static_cast<cudaStream_t>(handle);
}

inline MempoolId_t pool_of_id(DeviceIndex device, uint64_t id) noexcept {
    vmheap_pool_name name{};
    if (id != 0) vmheap_device_pool_of_id(device, id, &name);
    return {name.first, name.second};
}

}  // namespace vmheap
