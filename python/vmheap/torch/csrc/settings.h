// PYTORCH_ALLOC_CONF, and its older name PYTORCH_CUDA_ALLOC_CONF.
//
// PyTorch goes on parsing them, so that a mistake gets its usual error, and the keys for pinned host memory keep
// working. Of the keys for device memory, `per_process_memory_fraction` is obeyed. Those that tune splitting,
// rounding and garbage collection work around fragmentation that vmheap does not have, and are ignored in silence.
// The rest get a warning.
#pragma once

#include <c10/cuda/CUDAAllocatorConfig.h>

#include <cstdlib>

#include "names.h"

namespace vmheap::settings {

using c10::CachingAllocator::AcceleratorAllocatorConfig;

// The last value that `text` gives to `key`, or "".
inline std::string value_of(const std::string& key, const std::string& text) {
    c10::CachingAllocator::ConfigTokenizer tokens(text);
    std::string value;
    for (size_t index = 0; index + 2 < tokens.size(); index++) {
        if (tokens[index] == key && tokens[index + 1] == ":") value = tokens[index + 2];
    }
    return value;
}

// PyTorch's parser asserts that a `backend` key names the allocator in use. So while one of these lives, and on its
// thread only, the allocator answers to whatever name the settings give.
class AssumedName {
public:
    explicit AssumedName(const std::string& text) : name_(value_of("backend", text)) { current_ = this; }

    ~AssumedName() { current_ = nullptr; }

    static std::string or_else(const char* own) { return current_ && !current_->name_.empty() ? current_->name_ : own; }

private:
    static inline thread_local const AssumedName* current_ = nullptr;
    const std::string name_;
};

// FLAGS_vmm_obey_expandable_segments. Programs such as verl turn expandable segments off around a buffer that they
// send, so that it is `cudaMalloc` memory. A receiver without vmheap needs that; one with vmheap does not.
inline std::atomic<bool> obeys_expandable_segments{false};
inline std::atomic<bool> is_expandable_off_and_obeyed{false};

// Whether tensors outside any private pool are to come from PyTorch's own allocator for now.
inline bool wants_native_tensors() { return is_expandable_off_and_obeyed.load(std::memory_order_relaxed); }

inline void follow_expandable_segments(const std::string& text) {
    std::string value = value_of("expandable_segments", text);
    if (obeys_expandable_segments && !value.empty()) is_expandable_off_and_obeyed = value == "False";
}

// One line, for the settings that are not obeyed and have not been warned of before.
inline void warn_of_surprises(const std::string& text) {
    struct Surprise {
        const char *key, *value, *reason;
    };
    static constexpr Surprise kSurprises[] = {
        {"backend", "native", "vmheap is the allocator"},
        {"backend", "cudaMallocAsync", "vmheap is the allocator"},
        {"expandable_segments", "False",
         "memory is always mapped; for a receiver that has no vmheap, set FLAGS_vmm_obey_expandable_segments"},
        {"graph_capture_record_stream_reuse", "True", "memory that two streams used waits for the capture's end"},
    };
    static std::atomic<bool> has_warned[std::size(kSurprises)];

    std::string message;
    for (size_t index = 0; index < std::size(kSurprises); index++) {
        auto [key, value, reason] = kSurprises[index];
        if (obeys_expandable_segments && key == std::string_view("expandable_segments")) continue;
        if (value_of(key, text) != value || has_warned[index].exchange(true)) continue;
        message += c10::str(message.empty() ? "ignoring the allocator setting " : " and ", key, ":", value, " (",
                            reason, ")");
    }
    if (!message.empty()) warn(message.c_str());
}

// PyTorch reads the variables when it first needs them, and programs set them after `import torch`. So this must
// come no sooner than that, and before anything else makes PyTorch read them.
inline void parse_variables() {
    [[maybe_unused]] static bool once = [] {
        const char* text = std::getenv("PYTORCH_CUDA_ALLOC_CONF");
        if (text == nullptr) text = std::getenv("PYTORCH_ALLOC_CONF");
        if (text == nullptr) text = "";
        AssumedName name(text);
        CUDAAllocatorConfig::instance();
        follow_expandable_segments(text);
        warn_of_surprises(text);
        return true;
    }();
}

// Lets a running program set the same keys, with `torch._C._accelerator_setAllocatorSettings`.
inline void watch_for_changes() {
    auto& hook = AcceleratorAllocatorConfig::getConfigParserHook();
    hook = [parse = hook](const std::string& text) {
        parse_variables();
        AssumedName name(text);
        if (parse) parse(text);
        follow_expandable_segments(text);
        warn_of_surprises(text);
    };
}

// The `expandable_segments` setting is how the rest of PyTorch learns that memory is mapped, and may not be
// registered with NCCL. Parsing leaves it alone unless it is named, so the user's own text can usually be put back.
inline void declare_mapped_memory() {
    auto& config = AcceleratorAllocatorConfig::instance();
    std::string text = c10::CachingAllocator::getAllocatorSettings();
    if (value_of("expandable_segments", text) == "False") {
        config.parseArgs(text.substr(0, text.find_last_not_of(", ") + 1) + ",expandable_segments:True");
    } else {
        config.parseArgs("expandable_segments:True");
        config.parseArgs(text);
    }
}

// For a snapshot. They are PyTorch's own, so that a program can write them back.
inline AllocatorConfigInfo describe() {
    parse_variables();
    AllocatorConfigInfo info{};
    info.garbage_collection_threshold = AcceleratorAllocatorConfig::garbage_collection_threshold();
    info.max_split_size = AcceleratorAllocatorConfig::max_split_size();
    info.expandable_segments = AcceleratorAllocatorConfig::use_expandable_segments();
    info.roundup_power2_divisions = AcceleratorAllocatorConfig::roundup_power2_divisions();
    info.pinned_num_register_threads = CUDAAllocatorConfig::pinned_num_register_threads();
    info.pinned_use_host_register = CUDAAllocatorConfig::pinned_use_cuda_host_register();
    info.release_lock_on_malloc = CUDAAllocatorConfig::release_lock_on_cudamalloc();
    info.graph_capture_record_stream_reuse = CUDAAllocatorConfig::graph_capture_record_stream_reuse();
    info.last_allocator_settings = c10::CachingAllocator::getAllocatorSettings();
    return info;
}

}  // namespace vmheap::settings
