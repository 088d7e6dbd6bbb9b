// PyTorch's memory snapshots: every device's segments and history, and the program's annotations.
#pragma once

#include "devices.h"
#include "layout.h"
#include "settings.h"
#include "unsupported.h"

namespace vmheap {

class Snapshots {
public:
    explicit Snapshots(Devices& devices) : devices_(devices) {}

    // Of `pool`, or of all if that is the default one.
    SnapshotInfo take(MempoolId_t pool, bool with_traces) {
        SnapshotInfo snapshot{};
        snapshot.config_metadata = settings::describe();
        snapshot.device_traces.resize(devices_.count());
        for (Device* used : devices_.in_use()) {
            size_t active = add_native_segments(*used, pool, snapshot.segments);
            History::Scope scope(used->history, RecordContext::ALL);
            active += add_segments(*used, pool, snapshot.segments);
            used->history.note(TraceEntry::SNAPSHOT, 0, active, nullptr, scope.context());
            if (with_traces) snapshot.device_traces[used->index] = used->history.entries();
        }
        if (with_traces) add_times_and_annotations(snapshot);
        return snapshot;
    }

    // The segments that NCCL may register, which are those of native pools.
    SnapshotInfo take_for_registration(MempoolId_t pool) {
        SnapshotInfo snapshot{};
        for (Device* used : devices_.in_use()) {
            if (pool != kDefaultPool && users_of(used->index, pool) > 0 && !used->native_pools.serves(pool)) {
                unsupported("registering a MemPool that has no allocator of its own",
                            "Make it with MemPool(backend.mem_allocator) or vmheap.torch.native_pool(), or set "
                            "FLAGS_vmm_native_pools=1.");
            }
            add_native_segments(*used, pool, snapshot.segments);
        }
        return snapshot;
    }

    void configure(const HistorySettings& settings, bool clear) {
        std::lock_guard lock(mutex_);
        settings_ = settings;
        if (clear || !settings.enabled) annotations_.clear();
        devices_.configure_history(settings, clear);
    }

    void annotate(const std::vector<std::pair<std::string, std::string>>& pairs) {
        if (!devices_.is_recording()) return;
        AnnotationEntry entry(current_device(), c10::getApproximateTime());
        for (const auto& [name, value] : pairs) entry.recordUserMetadata(name, value);
        std::lock_guard lock(mutex_);
        if (settings_.enabled) annotations_.push_back(std::move(entry));
        if (annotations_.size() > settings_.most_entries) annotations_.pop_front();
    }

private:
    using AnnotationEntry = c10::CachingDeviceAllocator::AnnotationEntry;

    // These two return the segments' active bytes.

    static size_t add_native_segments(Device& owner, MempoolId_t pool, std::vector<SegmentInfo>& segments) {
        size_t active = 0;
        for (SegmentInfo& segment : owner.native_pools.segments(pool)) {
            active += segment.active_size;
            segments.push_back(std::move(segment));
        }
        return active;
    }

    static size_t add_segments(Device& owner, MempoolId_t pool, std::vector<SegmentInfo>& segments) {
        size_t active = 0;
        for (const Segment& segment : segments_of(owner.heap)) {
            SegmentInfo info = describe(segment, owner.index);
            if (segment.front().asleep || (pool != kDefaultPool && info.owner_private_pool_id != pool)) continue;
            for (size_t nth = 0; nth < segment.size(); nth++) {
                if (!info.blocks[nth].allocated) continue;
                info.blocks[nth].context_when_allocated =
                    owner.history.context_of(reinterpret_cast<void*>(segment[nth].address));
            }
            active += info.active_size;
            segments.push_back(std::move(info));
        }
        return active;
    }

    // `vmheap replay` must know whose history it reads, and annotations are a snapshot's only free text. The key goes
    // into one of the program's own where there is one, so that their number stays the same.
    static void name_the_allocator(std::vector<AnnotationEntry>& annotations) {
        if (annotations.empty()) {
            AnnotationEntry& added = annotations.emplace_back(0, c10::getApproximateTime());
            added.recordUserMetadata("name", "vmheap");
            added.recordUserMetadata("stage", "START");
        }
        annotations.front().recordUserMetadata("allocator", "vmheap");
    }

    void add_times_and_annotations(SnapshotInfo& snapshot) {
        std::lock_guard lock(mutex_);
        if (!settings_.enabled) return;
        snapshot.external_annotations.assign(annotations_.begin(), annotations_.end());
        name_the_allocator(snapshot.external_annotations);
        auto to_nanoseconds = clock_.makeConverter();
        auto convert = [&](auto& entries) {
            for (auto& entry : entries) entry.time_.t_ = to_nanoseconds(entry.time_.approx_t_) / 1000;
        };
        convert(snapshot.external_annotations);
        for (auto& trace : snapshot.device_traces) convert(trace);
    }

    Devices& devices_;

    std::mutex mutex_;
    HistorySettings settings_;
    std::deque<AnnotationEntry> annotations_;
    c10::ApproximateClockToUnixTimeConverter clock_;
};

}  // namespace vmheap
