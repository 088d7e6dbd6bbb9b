// What vmheap cannot do for PyTorch, and how it says so.
#pragma once

#include <cstdio>

#include "devices.h"
#include "layout.h"

namespace vmheap {

[[noreturn]] inline void unsupported(const char* feature, const char* advice) {
    C10_THROW_ERROR(NotImplementedError, c10::str("vmheap does not support ", feature, ". ", advice));
}

// NCCL's tracker registers each segment's physical memory once, and remapping moves it. So a tracker is never
// called, and NCCL goes without, as it does for expandable segments: newer releases attach one for every process
// group. But NCCL also registers what a snapshot shows as it attaches one, which only a refusal can prevent.
inline void refuse_if_nccl_would_register(Devices& devices) {
    bool skips_default_pool = c10::CachingAllocator::AcceleratorAllocatorConfig::use_expandable_segments();
    for (Device* used : devices.in_use()) {
        auto segments = segments_of(used->heap);
        auto is_exposed = [&](const Segment& it) { return it.front().pool != 0 || !skips_default_pool; };
        if (pools_of(used->index).empty() && std::none_of(segments.begin(), segments.end(), is_exposed)) continue;
        const char* message =
            "vmheap does not support NCCL buffer registration. Do not call register_mem_pool or turn "
            "expandable_segments off, and make the first process group before any CUDA graph or MemPool.";
        std::fprintf(stderr, "%s\n", message);  // if it is making a process group, PyTorch may abort
        C10_THROW_ERROR(NotImplementedError, message);
    }
}

}  // namespace vmheap
