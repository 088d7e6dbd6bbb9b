// The trace behind `_record_memory_history`, written from the heap's events.
//
// An event does not say which Python call caused it. So while a history is recorded, a device's calls to the heap
// are serialised: each gathers its stack, takes `call_mutex_`, and then hears its own events on its own thread.
// `mutex_` covers the entries, and nothing that locks is called under it.
#pragma once

#include <c10/util/ApproximateClock.h>

#include <deque>
#include <mutex>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "names.h"

namespace vmheap {

using Context = std::shared_ptr<c10::GatheredContext>;

// What PyTorch labels a thread's entries with.
struct Labels {
    std::vector<std::string> compile_contexts;
    std::string user_metadata;

    // Null until the thread sets one. They are never freed, since a thread frees tensors to its very end.
    static inline thread_local Labels* of_thread = nullptr;

    static Labels& edit() { return *(of_thread ? of_thread : of_thread = new Labels); }
};

struct HistorySettings {
    bool enabled = false;
    CreateContextFn gather = nullptr;
    size_t most_entries = 1;
    RecordContext when = RecordContext::NEVER;
    std::unordered_set<TraceEntry::Action> skipped;
};

class History {
public:
    // Surrounds one call to the heap, and gives its entries the caller's stack if the settings reach `level`.
    class Scope {
    public:
        Scope(History& history, RecordContext level) : history_(history) {
            if (!history.enabled_.load(std::memory_order_acquire)) return;
            context_ = history.gather(level);
            lock_ = std::unique_lock(history.call_mutex_);
            context_of_call_ = &context_;
        }

        ~Scope() {
            if (lock_) context_of_call_ = nullptr;
        }

        const Context& context() const { return context_; }

        void allocated(void* pointer) { history_.remember(pointer, context_); }

        // As in PyTorch, a free that has no stack of its own shows the allocation's.
        void about_to_free(void* pointer) {
            if (Context of_allocation = history_.forget(pointer); !context_) context_ = std::move(of_allocation);
        }

    private:
        History& history_;
        Context context_;
        std::unique_lock<std::mutex> lock_;
    };

    History(vmheap_heap* heap, DeviceIndex device) : heap_(heap), device_(device) {}

    void configure(const HistorySettings& settings, bool clear) {
        std::lock_guard no_call(call_mutex_);
        {
            std::lock_guard lock(mutex_);
            settings_ = settings;
            if (clear || !settings.enabled) entries_.clear();
            if (!settings.enabled) {
                live_contexts_.clear();
                freed_.clear();
            }
        }
        gather_ = settings.gather;
        when_ = settings.when;
        if (!settings.enabled) {
            listener_.reset();
        } else if (!listener_) {
            auto hear = [](const vmheap_event* event, void* self) noexcept {
                static_cast<History*>(self)->hear(*event);
            };
            listener_.reset(ask<vmheap_listener*>(vmheap_listen, heap_, +hear, this));
        }
        enabled_.store(settings.enabled, std::memory_order_release);
    }

    // The caller's stack, if the settings reach `level`. It may take the GIL, so call it before taking any lock.
    Context gather(RecordContext level) {
        CreateContextFn gather = gather_;
        return enabled_.load(std::memory_order_acquire) && gather && when_ >= level ? gather() : nullptr;
    }

    // For what the heap's events do not tell.
    void note(TraceEntry::Action action, size_t address, size_t size, cudaStream_t stream, Context context,
              MempoolId_t pool = kDefaultPool) {
        std::lock_guard lock(mutex_);
        append(action, address, size, stream, pool, std::move(context));
    }

    // Snapshots show an allocation's stack for as long as the pointer is live.
    void remember(const void* pointer, const Context& context) {
        std::lock_guard lock(mutex_);
        if (context && settings_.enabled) live_contexts_[pointer] = context;
    }

    Context forget(const void* pointer) {
        std::lock_guard lock(mutex_);
        auto entry = live_contexts_.extract(pointer);
        return entry ? std::move(entry.mapped()) : nullptr;
    }

    std::vector<TraceEntry> entries() {
        std::lock_guard lock(mutex_);
        return {entries_.begin(), entries_.end()};
    }

    // The stack that allocated a live pointer, if it was recorded.
    Context context_of(const void* pointer) {
        std::lock_guard lock(mutex_);
        auto found = live_contexts_.find(pointer);
        return found == live_contexts_.end() ? nullptr : found->second;
    }

private:
    // PyTorch's tools add up the maps and unmaps to get the reserved bytes. So they stand here for memory taken
    // from the driver and given back, and a remap, which changes no total, has no entry.
    void hear(const vmheap_event& event) {
        cudaStream_t stream = stream_of_id(device_, event.stream);
        MempoolId_t pool = pool_of_id(device_, event.pool);
        std::lock_guard lock(mutex_);
        auto add = [&](TraceEntry::Action action, size_t address, size_t size) {
            append(action, address, size, stream, pool, context_of_call_ ? *context_of_call_ : nullptr);
        };
        switch (event.kind) {
            case VMHEAP_EVENT_ALLOCATE:
                return add(TraceEntry::ALLOC, event.address, event.requested);
            case VMHEAP_EVENT_FREE:
                freed_[event.address] = event.requested;
                return add(TraceEntry::FREE_REQUESTED, event.address, event.requested);
            case VMHEAP_EVENT_REUSABLE: {
                auto freed = freed_.extract(event.address);
                return add(TraceEntry::FREE_COMPLETED, event.address, freed ? freed.mapped() : event.size);
            }
            case VMHEAP_EVENT_MOVE:  // of another client's movable block; PyTorch's tools know one by its address
                add(TraceEntry::FREE_REQUESTED, event.from, event.size);
                add(TraceEntry::FREE_COMPLETED, event.from, event.size);
                return add(TraceEntry::ALLOC, event.address, event.size);
            case VMHEAP_EVENT_RESERVE:
                unplaced_bytes_ += event.size;
                return;
            case VMHEAP_EVENT_MAP:
                if (unplaced_bytes_ < event.size) return;
                unplaced_bytes_ -= event.size;
                return add(TraceEntry::SEGMENT_MAP, event.address, event.size);
            case VMHEAP_EVENT_UNMAP:
                unmapped_.push_back(event.address);
                if (unmapped_.size() > kRememberedUnmaps) unmapped_.pop_front();
                return;
            case VMHEAP_EVENT_RELEASE:
                if (unplaced_bytes_ >= event.size) {
                    unplaced_bytes_ -= event.size;
                    return;
                }
                add(TraceEntry::SEGMENT_UNMAP, unmapped_.empty() ? 0 : unmapped_.back(), event.size);
                if (!unmapped_.empty()) unmapped_.pop_back();
                return;
        }
    }

    void append(TraceEntry::Action action, size_t address, size_t size, cudaStream_t stream, MempoolId_t pool,
                Context context) {
        if (!settings_.enabled || settings_.skipped.count(action)) return;
        if (settings_.when < RecordContext::ALLOC) context = nullptr;
        const Labels* labels = Labels::of_thread;
        bool is_compiling = labels && !labels->compile_contexts.empty();
        entries_.emplace_back(action, device_, address, size, stream, pool, c10::getApproximateTime(),
                              std::move(context), is_compiling ? labels->compile_contexts.back() : "N/A",
                              labels ? labels->user_metadata : "");
        while (entries_.size() > settings_.most_entries) entries_.pop_front();
    }

    // More than a trim of a whole device makes.
    static constexpr size_t kRememberedUnmaps = 1 << 16;
    static inline thread_local const Context* context_of_call_ = nullptr;

    vmheap_heap* const heap_;
    const DeviceIndex device_;
    std::atomic<bool> enabled_{false};
    std::atomic<CreateContextFn> gather_{nullptr};
    std::atomic<RecordContext> when_{RecordContext::NEVER};

    std::mutex call_mutex_;
    Owned<vmheap_listener, vmheap_listener_destroy> listener_;

    std::mutex mutex_;
    HistorySettings settings_;
    std::deque<TraceEntry> entries_;
    std::unordered_map<const void*, Context> live_contexts_;
    // The requested sizes of blocks that are freed and not yet reusable.
    std::unordered_map<uint64_t, uint64_t> freed_;
    // The bytes of new chunks that are not mapped yet.
    uint64_t unplaced_bytes_ = 0;
    // The latest unmapped addresses. A release names none, and PyTorch's entry needs one.
    std::deque<uint64_t> unmapped_;
};

}  // namespace vmheap
