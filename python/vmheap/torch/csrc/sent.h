// Tensors that this process has sent to others, and how their memory comes back.
//
// PyTorch counts the receivers itself. Each send sets a counter in a shared file to 1, and the receiver lowers it when
// it drops the tensor. If the sender drops the tensor first, PyTorch puts the block on a list that it calls limbo, and
// frees it only when somebody asks it to collect. So the allocator must ask, before it grows or gives up.
//
// A receiver that is killed never lowers its counter, and under PyTorch's own allocator the block is then lost. Here
// the library knows how many of a block's importers have died. Each import stands for one counter, so once no more
// counters are raised than importers have died, all of those counters belong to the dead and are lowered for them.
//
// A handle that is opened twice takes its counter below 0, which PyTorch reads as a huge count. That is put right too.
// Neither repair can free memory that is in use, since the library keeps a block for as long as it is imported.
#pragma once

#include <ATen/MapAllocator.h>

#include <algorithm>
#include <chrono>
#include <limits>
#include <map>
#include <mutex>
#include <shared_mutex>
#include <unordered_map>
#include <vector>

#include "library.h"
#include "names.h"

namespace vmheap {

// One of PyTorch's counters of receivers.
struct ReceiverCounter {
    std::string file;
    size_t index;
};

// Reaches the counters as a receiver does, and maps each file once.
class CounterFiles {
public:
    // Null if PyTorch has finished with all the file's counters, and has removed it.
    int64_t* find(const ReceiverCounter& counter) {
        auto [entry, is_new] = files_.try_emplace(counter.file);
        if (is_new) entry->second = open(counter.file);
        auto* counters = static_cast<int64_t*>(entry->second.get());
        return counters != nullptr && counter.index < kCountersInAFile ? counters + counter.index : nullptr;
    }

private:
    // PyTorch's CUDA_IPC_REF_COUNTER_FILE_SIZE.
    static constexpr size_t kCountersInAFile = 10000;

    static c10::DataPtr open(const std::string& name) {
        int flags = at::ALLOCATOR_MAPPED_SHAREDMEM | at::ALLOCATOR_MAPPED_NOCREATE;
        size_t size = kCountersInAFile * sizeof(int64_t);
        try {
            return at::RefcountedMapAllocator::makeDataPtr(name.c_str(), flags, size, nullptr);
        } catch (const c10::Error&) {
            return {};
        }
    }

    std::map<std::string, c10::DataPtr> files_;
};

class SentTensors {
public:
    // Collecting takes a lock and walks PyTorch's whole list. A program that sends nothing never pays for that, and
    // one that does pays only for requests that are large enough to be worth not growing for.
    static bool is_worth_collecting_for(size_t size) { return size >= threshold_.load(std::memory_order_relaxed); }

    static void start_collecting() { threshold_ = kLargeRequest; }

    // Frees the tensors that their receivers have let go. It calls the allocator, so the caller must hold no lock.
    //
    // It does nothing while another thread sends. PyTorch's collection removes the file of counters if none is in use,
    // and its send takes a counter from that file without a lock, so the two together can crash.
    static void collect() {
        if (is_forked_child) return;
        if (std::unique_lock lock(sending_, std::try_to_lock); lock) run_callbacks();
    }

    // The last resort before running out, which also finds those whose receivers have died. It cannot wait for a send
    // for long, since the sender may want a GIL that this thread holds. It then goes ahead, as PyTorch always does.
    bool collect_thoroughly() {
        if (is_forked_child) return false;
        review();
        std::unique_lock lock(sending_, kPatienceWithSends);
        return run_callbacks();
    }

    // Call these around each send, on one thread. Call the first without the GIL, which a collection may need.
    static void begin_send() { sending_.lock_shared(); }

    static void end_send() { sending_.unlock_shared(); }

    // Remembers the counter of a send that PyTorch has just made.
    void note_send(void* pointer, const std::string& handle, ReceiverCounter counter) {
        std::lock_guard lock(mutex_);
        Block& block = blocks_[pointer];
        if (block.handle != handle) block = Block{handle};  // the address has been freed and used again
        block.counters.push_back(std::move(counter));
        if (blocks_.size() >= next_review_) review_blocks();
    }

    // Repairs the counters that would keep a block in limbo for good.
    void review() {
        if (is_forked_child) return;
        std::lock_guard lock(mutex_);
        review_blocks();
    }

private:
    struct Block {
        std::string handle;
        std::vector<ReceiverCounter> counters;
        // Dead importers whose counters have been lowered.
        uint64_t written_off = 0;
    };

    static constexpr size_t kLargeRequest = 1 << 20;
    static constexpr size_t kFirstReview = 1024;
    static constexpr std::chrono::milliseconds kPatienceWithSends{100};

    static bool run_callbacks() {
        static const auto& callbacks = *new auto(registered_callbacks());  // tensors are made until the process ends
        bool has_freed = false;
        for (const auto& callback : callbacks) has_freed |= callback->Execute();
        return has_freed;
    }

    static std::vector<std::unique_ptr<c10::FreeMemoryCallback>> registered_callbacks() {
        std::vector<std::unique_ptr<c10::FreeMemoryCallback>> callbacks;
        for (const std::string& name : c10::FreeCudaMemoryCallbacksRegistry()->Keys()) {
            callbacks.push_back(c10::FreeCudaMemoryCallbacksRegistry()->Create(name));
        }
        return callbacks;
    }

    // Also forgets the blocks that have been freed, which spares every free a look-up here.
    void review_blocks() {
        CounterFiles files;
        for (auto entry = blocks_.begin(); entry != blocks_.end();) {
            auto& [pointer, block] = *entry;
            vmheap_import_counts imports;
            if (vmheap_device_import_counts(pointer, &imports, sizeof imports) != VMHEAP_OK) {
                entry = blocks_.erase(entry);
                continue;
            }
            if (imports.open == 0) repair_counters(block, imports.abandoned, files);
            ++entry;
        }
        next_review_ = std::max(kFirstReview, 2 * blocks_.size());
    }

    // No receiver has the block open.
    static void repair_counters(Block& block, uint64_t abandoned, CounterFiles& files) {
        std::vector<int64_t*> raised;
        std::vector<ReceiverCounter> kept;
        for (const ReceiverCounter& counter : block.counters) {
            int64_t* value = files.find(counter);
            if (value == nullptr) continue;
            if (*value < 0) *value = 0;
            if (*value > 0) raised.push_back(value);
            // The newest handle may yet be opened again.
            if (*value > 0 || &counter == &block.counters.back()) kept.push_back(counter);
        }
        block.counters = std::move(kept);

        // With more, a handle is still on its way to a receiver, and nothing tells which counter is that one's.
        if (raised.size() > abandoned - block.written_off) return;
        for (int64_t* value : raised) *value = 0;
        block.written_off = abandoned;
    }

    static inline std::shared_timed_mutex sending_;
    static inline std::atomic<size_t> threshold_{std::numeric_limits<size_t>::max()};

    std::mutex mutex_;
    std::unordered_map<void*, Block> blocks_;
    size_t next_review_ = kFirstReview;
};

// Never destroyed: tensors are made until the process ends.
inline SentTensors& sent_tensors = *new SentTensors;

}  // namespace vmheap
