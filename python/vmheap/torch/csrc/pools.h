// PyTorch's private pools: who holds them, which allocations go to them, and which are being captured into.
#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <thread>
#include <vector>

#include "names.h"

namespace vmheap {

inline bool is_capturing(CUDAStream stream) {
    cudaStreamCaptureStatus status{};
    if (stream.id() != 0) C10_CUDA_CHECK(cudaStreamIsCapturing(stream, &status));
    return status != cudaStreamCaptureStatusNone;
}

class Pools {
public:
    using Filter = std::function<bool(cudaStream_t)>;

    struct Choice {
        MempoolId_t name = kDefaultPool;
        vmheap_pool* pool = nullptr;
    };

    Pools(vmheap_heap* heap, Names& names) : heap_(heap), names_(names) {}

    // Where an allocation on `stream` belongs. The newest route that takes it wins.
    Choice choose(CUDAStream stream) {
        if (!has_routes_.load(std::memory_order_acquire)) return {};
        std::lock_guard lock(mutex_);
        close_failed_captures(false);
        for (auto route = routes_.rbegin(); route != routes_.rend(); ++route) {
            if (route->takes(stream)) return {route->name, pools_.at(route->name).handle.get()};
        }
        return {};
    }

    // PyTorch makes this one call both for `use_mem_pool` and just before a capture. They differ in the filter:
    // a capture's takes only streams that are being captured, so as yet it refuses the current one.
    void begin(MempoolId_t name, CUDAStream current, Filter filter) {
        std::lock_guard lock(mutex_);
        close_failed_captures(true);
        for (Route& route : routes_) {
            if (route.name == name && !route.filter) {
                route.filter = std::move(filter);
                return;
            }
        }
        bool is_announced = std::any_of(routes_.begin(), routes_.end(), [](auto& it) { return it.capture != nullptr; });
        bool is_capture = is_capturing(current) ? !is_announced : current.id() != 0 && !filter(current);
        Pool& pool = open(name);
        vmheap_capture* capture =
            is_capture ? ask<vmheap_capture*>(vmheap_capture_begin, pool.handle.get(), names_.handle_of(current))
                       : nullptr;
        pool.users += 1;
        routes_.push_back({name, std::move(filter), capture, current});
        has_routes_.store(true, std::memory_order_release);
    }

    void end(MempoolId_t name) {
        std::lock_guard lock(mutex_);
        auto route = std::find_if(routes_.rbegin(), routes_.rend(), [&](auto& it) { return it.name == name; });
        // Another thread may have seen the capture end first.
        if (route == routes_.rend()) return;
        if (route->capture != nullptr && is_capturing(route->origin)) {
            route->filter = nullptr;  // a conditional node: `begin` follows, with the body's filter
            route->has_begun = true;
        } else {
            close(std::prev(route.base()));
        }
    }

    void acquire(MempoolId_t name) {
        std::lock_guard lock(mutex_);
        open(name).users += 1;
    }

    // PyTorch does not say which graph is gone, so all are kept until the pool's last user leaves.
    void release(MempoolId_t name) {
        decltype(pools_)::node_type last;  // destroying it waits for the device, so it outlasts the lock
        std::lock_guard lock(mutex_);
        if (--find(name).users > 0) return;
        for (auto route = routes_.begin(); route != routes_.end();) {
            route = route->name == name ? close(route) : route + 1;
        }
        last = pools_.extract(name);
    }

    int users(MempoolId_t name) {
        std::lock_guard lock(mutex_);
        auto pool = pools_.find(name);
        return pool == pools_.end() ? 0 : pool->second.users;
    }

    // Null if there is no such pool.
    vmheap_pool* handle_of(MempoolId_t name) {
        std::lock_guard lock(mutex_);
        auto pool = pools_.find(name);
        return pool == pools_.end() ? nullptr : pool->second.handle.get();
    }

    bool is_empty() {
        std::lock_guard lock(mutex_);
        return pools_.empty();
    }

    void forget_failed_captures() {
        std::lock_guard lock(mutex_);
        close_failed_captures(true);
    }

private:
    struct Pool {
        Owned<vmheap_pool, vmheap_pool_destroy> handle;
        std::vector<Owned<vmheap_graph, vmheap_graph_destroy>> graphs;
        int users = 0;
    };

    struct Route {
        MempoolId_t name;
        Filter filter;
        vmheap_capture* capture;
        CUDAStream origin;
        std::thread::id thread = std::this_thread::get_id();
        // The driver's capture has been seen under way.
        bool has_begun = false;

        bool takes(CUDAStream stream) const {
            if (capture == nullptr) return filter(stream);
            return stream == origin || (filter && is_capturing(stream) && filter(stream));
        }
    };

    Pool& find(MempoolId_t name) {
        auto pool = pools_.find(name);
        TORCH_CHECK(pool != pools_.end(), "vmheap: there is no pool (", name.first, ", ", name.second, ")");
        return pool->second;
    }

    Pool& open(MempoolId_t name) {
        if (auto known = pools_.find(name); known != pools_.end()) return known->second;
        Pool pool;
        pool.handle.reset(ask<vmheap_pool*>(vmheap_pool_create, heap_));
        names_.name_pool(ask<uint64_t>(vmheap_pool_id, pool.handle.get()), name);
        return pools_[name] = std::move(pool);
    }

    std::vector<Route>::iterator close(std::vector<Route>::iterator route) {
        if (route->capture != nullptr) {
            find(route->name).graphs.emplace_back(ask<vmheap_graph*>(vmheap_capture_end, route->capture));
        }
        route = routes_.erase(route);
        has_routes_.store(!routes_.empty(), std::memory_order_release);
        return route;
    }

    // When a capture fails PyTorch may never call `end`, and the heap would only grow from then on. One that is
    // not under way has ended if it was seen to begin, or if its own thread has gone on to something else.
    void close_failed_captures(bool thread_has_moved_on) {
        for (auto route = routes_.begin(); route != routes_.end();) {
            bool has_ended = false;
            if (route->capture != nullptr && is_capturing(route->origin)) {
                route->has_begun = true;
            } else if (route->capture != nullptr) {
                has_ended = route->has_begun || (thread_has_moved_on && route->thread == std::this_thread::get_id());
            }
            route = has_ended ? close(route) : route + 1;
        }
    }

    vmheap_heap* const heap_;
    Names& names_;
    std::mutex mutex_;
    std::map<MempoolId_t, Pool> pools_;
    std::vector<Route> routes_;
    std::atomic<bool> has_routes_{false};
};

}  // namespace vmheap
