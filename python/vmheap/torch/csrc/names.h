// PyTorch's names for streams and pools, and the library's.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <map>
#include <mutex>
#include <tuple>
#include <unordered_map>

#include "library.h"

namespace vmheap {

using c10::DeviceIndex;
using c10::MempoolId_t;
using c10::cuda::CUDAStream;
using namespace c10::cuda::CUDACachingAllocator;

inline constexpr MempoolId_t kDefaultPool{0, 0};

// For one heap. Nothing else is locked under its lock, so listeners may use it.
class Names {
public:
    explicit Names(DeviceIndex device) : device_(device) {}

    // Null is the heap's default stream, which is PyTorch's.
    vmheap_stream* handle_of(CUDAStream stream) {
        if (stream.id() == 0 && stream.device_index() == device_) return nullptr;
        cudaStream_t raw = stream.stream();
        // PyTorch's own streams never die. An external one, whose id is its handle, may.
        bool is_external = raw != nullptr && stream.id() == reinterpret_cast<c10::StreamId>(raw);
        // One handle means another stream on each thread.
        thread_local const uint64_t thread = ++threads_;
        Key key{stream.device_index(), raw, is_external, raw == cudaStreamPerThread ? thread : 0};

        std::lock_guard lock(mutex_);
        if (auto known = handles_.find(key); known != handles_.end()) return known->second;
        auto* handle = ask<vmheap_stream*>(vmheap_stream_adopt, stream.device_index(), raw, is_external);
        streams_[ask<uint64_t>(vmheap_stream_id, handle)] = raw;
        if (!is_external) pooled_.emplace(raw, stream);
        return handles_[key] = handle;
    }

    // A bare handle is external, unless it is known to be one of PyTorch's.
    CUDAStream stream_of(cudaStream_t raw) {
        if (raw == nullptr) return c10::cuda::getDefaultCUDAStream(device_);
        if (auto current = c10::cuda::getCurrentCUDAStream(device_); current.stream() == raw) return current;
        std::lock_guard lock(mutex_);
        auto known = pooled_.find(raw);
        return known != pooled_.end() ? known->second : c10::cuda::getStreamFromExternal(raw, device_);
    }

    cudaStream_t raw_stream(uint64_t id) {
        std::lock_guard lock(mutex_);
        auto known = streams_.find(id);
        return known == streams_.end() ? nullptr : known->second;
    }

    // The name is kept for good, since tensors outlive their pool.
    void name_pool(uint64_t id, MempoolId_t name) {
        std::lock_guard lock(mutex_);
        pools_[id] = name;
    }

    MempoolId_t pool_name(uint64_t id) {
        std::lock_guard lock(mutex_);
        auto known = pools_.find(id);
        return known == pools_.end() ? kDefaultPool : known->second;
    }

private:
    using Key = std::tuple<DeviceIndex, cudaStream_t, bool, uint64_t>;

    static inline std::atomic<uint64_t> threads_{0};
    const DeviceIndex device_;
    std::mutex mutex_;
    std::map<Key, vmheap_stream*> handles_;
    std::unordered_map<cudaStream_t, CUDAStream> pooled_;
    std::unordered_map<uint64_t, cudaStream_t> streams_;
    std::unordered_map<uint64_t, MempoolId_t> pools_;
};

}  // namespace vmheap
