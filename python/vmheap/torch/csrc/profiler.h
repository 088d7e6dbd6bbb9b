// What PyTorch's profiler hears of memory.
#pragma once

#include <c10/util/ThreadLocalDebugInfo.h>

#include "names.h"

namespace vmheap {

// The native allocator reports to the profiler with totals that leave the heap out. So it runs under one of these,
// and the layer reports for it.
class HiddenFromProfiler {
public:
    HiddenFromProfiler() {
        if (!c10::memoryProfilingEnabled()) return;
        hidden_ = c10::ThreadLocalDebugInfo::current();
        c10::ThreadLocalDebugInfo::_forceCurrentDebugInfo(nullptr);
    }

    HiddenFromProfiler(const HiddenFromProfiler&) = delete;

    ~HiddenFromProfiler() {
        if (hidden_) c10::ThreadLocalDebugInfo::_forceCurrentDebugInfo(std::move(hidden_));
    }

private:
    std::shared_ptr<c10::ThreadLocalDebugInfo> hidden_;
};

}  // namespace vmheap
