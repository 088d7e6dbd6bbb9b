// Allocator trace trackers, through which NCCL registers segments with its transports.
//
// A registration holds on to a segment's physical memory, and the heap remaps and releases its own. So a tracker hears
// only of native pools. But its owner also registers what snapshots show, and a snapshot does not say who wants it.
// The caller's address does: the library that attached a tracker is shown the native pools alone.
//
// PyTorch 2.16's NCCL backend takes its first snapshot before it attaches its tracker. So its library, and that of
// torchcomms, from which the backend was ported, are also recognised by name.
#pragma once

#include <dlfcn.h>

#include <mutex>
#include <set>
#include <string_view>

#include "native.h"

namespace vmheap {

class Trackers {
public:
    void attach(AllocatorTraceTracker tracker, const void* caller) {
        if (has_native_allocator()) native_allocator().attachAllocatorTraceTracker(std::move(tracker));
        std::lock_guard lock(mutex_);
        libraries_.insert(locate(caller).dli_fbase);
    }

    // Whether the code at `caller` takes snapshots in order to register their segments.
    bool is_registering(const void* caller) {
        Dl_info code = locate(caller);
        // Snapshots for people are taken by Python's bindings, and by a pickler that shares a library with NCCL's.
        if (contains(code.dli_fname, "libtorch_python") || contains(code.dli_sname, "snapshot_pickled")) return false;
        if (contains(code.dli_fname, "libtorch_cuda.so") || contains(code.dli_fname, "torchcomms")) return true;
        std::lock_guard lock(mutex_);
        return libraries_.contains(code.dli_fbase);
    }

private:
    static Dl_info locate(const void* code) {
        Dl_info found;
        return dladdr(code, &found) != 0 ? found : Dl_info{};
    }

    static bool contains(const char* name, std::string_view part) {
        return name != nullptr && std::string_view(name).find(part) != std::string_view::npos;
    }

    std::mutex mutex_;
    // Their load addresses.
    std::set<const void*> libraries_;
};

}  // namespace vmheap
