// The C library, with exceptions and ownership.
#pragma once

#include <c10/util/Exception.h>
#include <pthread.h>

#include <atomic>
#include <memory>
#include <string>

#include "vmheap.h"

#define VMHEAP_EXPORT extern "C" __attribute__((visibility("default")))

namespace vmheap {

inline void check(vmheap_status status) {
    TORCH_CHECK(status == VMHEAP_OK, "vmheap: ", vmheap_last_error());
}

// The result of a call that writes one through its last parameter.
template <typename Result, typename Call, typename... Arguments>
Result ask(Call call, Arguments... arguments) {
    Result result;
    check(call(arguments..., &result));
    return result;
}

inline vmheap_heap* new_heap(const vmheap_options& options) {
    return ask<vmheap_heap*>(vmheap_heap_create, &options, sizeof options);
}

inline vmheap_stats stats_of(vmheap_heap* heap) {
    vmheap_stats stats;
    check(vmheap_get_stats(heap, &stats, sizeof stats));
    return stats;
}

template <auto destroy>
struct Destroyer {
    template <typename Handle>
    void operator()(Handle* handle) const {
        destroy(handle);
    }
};

template <typename Handle, auto destroy>
using Owned = std::unique_ptr<Handle, Destroyer<destroy>>;

// Runs the body of a function that Python calls. Returns null, or what went wrong.
template <typename Body>
const char* for_python(Body body) noexcept {
    thread_local std::string message;
    try {
        body();
        return nullptr;
    } catch (const c10::Error& error) {
        message = error.what_without_backtrace();
    } catch (const std::exception& error) {
        message = error.what();
    }
    return message.c_str();
}

// A forked child takes no lock, whose holder it may not have inherited, and leaves its parent's memory alone.
inline bool is_forked_child = false;

inline void watch_for_forks() {
    pthread_atfork(nullptr, nullptr, [] { is_forked_child = true; });
}

}  // namespace vmheap
