// vmheap for C++17: the calls of vmheap.h, with ownership and exceptions. Link with -lvmheap_c.
//
//   auto on = heap.on(cuda_stream);
//   if (on.needs_compact({q_bytes, k_bytes})) on.compact_for({q_bytes, k_bytes});
//   vmheap::Block q = on.alloc(q_bytes);
//
// Each object keeps alive what it needs, so they can be destroyed in any order and on any thread. For a call that has
// no wrapper here, pass `get()` to the C function, and its status to `vmheap::check`.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <stdexcept>
#include <utility>
#include <vector>

#include "vmheap.h"

namespace vmheap {
// The PyTorch layer has names of its own in `vmheap`. This keeps the two apart in one process.
inline namespace v1 {

// A call failed. `what()` names the cause.
class Error : public std::runtime_error {
public:
    Error(vmheap_status status, const char* message) : std::runtime_error(message), status_(status) {}

    vmheap_status status() const noexcept { return status_; }

private:
    vmheap_status status_;
};

// No route makes room for the request. The heap is whole, and `what()` says what would help.
class OutOfMemory : public Error {
public:
    using Error::Error;
};

// Throws unless a C call has succeeded.
inline void check(vmheap_status status) {
    if (status == VMHEAP_OUT_OF_MEMORY) throw OutOfMemory(status, vmheap_last_error());
    if (status != VMHEAP_OK) throw Error(status, vmheap_last_error());
}

namespace detail {

template <auto destroy>
struct Destroyer {
    template <typename Handle>
    void operator()(Handle* handle) const noexcept {
        destroy(handle);
    }
};

template <typename Handle, auto destroy>
using Owned = std::unique_ptr<Handle, Destroyer<destroy>>;

// The result of a call that writes one through its last parameter.
template <typename Result, typename Call, typename... Arguments>
Result ask(Call call, Arguments... arguments) {
    Result result{};
    check(call(arguments..., &result));
    return result;
}

// The same, for a struct that may grow, and so is passed with its size.
template <typename Result, typename Call, typename... Arguments>
Result ask_struct(Call call, Arguments... arguments) {
    Result result{};
    check(call(arguments..., &result, sizeof result));
    return result;
}

}  // namespace detail

// Sizes in bytes.
using Sizes = std::vector<std::uint64_t>;

// The most that a compaction may do. The time is by the cost model, not by a clock.
struct Budget {
    std::optional<std::uint64_t> copied_bytes = std::nullopt;
    std::optional<std::chrono::microseconds> modelled_time = std::nullopt;
};

// A queue of device work. Copies are the same stream. One that is made with no argument is the heap's default stream.
class Stream {
public:
    Stream() = default;

    // Takes over a handle.
    explicit Stream(vmheap_stream* handle) : handle_(handle, vmheap_stream_destroy) {}

    // Its `cudaStream_t`, or null if the heap has no GPU.
    void* cuda_stream() const { return detail::ask<void*>(vmheap_stream_raw, get()); }

    void synchronize() const { check(vmheap_stream_synchronize(get())); }

    vmheap_stream* get() const noexcept { return handle_.get(); }

private:
    std::shared_ptr<vmheap_stream> handle_;
};

// A block held still for work on one stream. Queue that work before this is destroyed.
class [[nodiscard]] Pinned {
public:
    // Takes over a handle.
    explicit Pinned(vmheap_pinned* handle) : handle_(handle) {}

    template <typename Element = void>
    Element* data() const& {
        return static_cast<Element*>(detail::ask<void*>(vmheap_pinned_pointer, get()));
    }

    // `block.pin(stream).data()` would give an address that is stale by the next statement.
    template <typename Element = void>
    Element* data() const&& = delete;

    std::uint64_t size() const { return detail::ask<std::uint64_t>(vmheap_pinned_size, get()); }

    vmheap_pinned* get() const noexcept { return handle_.get(); }

private:
    detail::Owned<vmheap_pinned, vmheap_unpin> handle_;
};

// Memory that keeps its address until it is destroyed. There is no need to wait for its own stream's work first.
class Block {
public:
    Block() = default;

    // Takes over a pointer of the heap.
    Block(std::shared_ptr<vmheap_heap> heap, void* pointer, std::uint64_t size)
        : pointer_(pointer, Free{std::move(heap)}), size_(size) {}

    // Null if it is empty.
    template <typename Element = void>
    Element* data() const noexcept {
        return static_cast<Element*>(pointer_.get());
    }

    std::uint64_t size() const noexcept { return pointer_ ? size_ : 0; }

    // Declares that another stream uses the block until it is destroyed.
    void record_stream(const Stream& stream) const {
        if (pointer_) check(vmheap_record_stream(heap(), data(), stream.get()));
    }

    // Declares that the work queued so far on another stream uses the block.
    void finish_on(const Stream& stream) const {
        if (pointer_) check(vmheap_finish_on(heap(), data(), stream.get()));
    }

    // Lends the block, which must not be empty, to another stream. That stream first waits for the block's own.
    Pinned pin(const Stream& stream) const {
        return Pinned(detail::ask<vmheap_pinned*>(vmheap_pin, heap(), data(), stream.get()));
    }

private:
    struct Free {
        std::shared_ptr<vmheap_heap> heap;

        void operator()(void* pointer) const noexcept { vmheap_free(heap.get(), pointer); }
    };

    vmheap_heap* heap() const noexcept { return pointer_.get_deleter().heap.get(); }

    std::unique_ptr<void, Free> pointer_;
    std::uint64_t size_ = 0;
};

// Memory that compaction may move whenever it is not pinned, so only a pin tells its address.
class Movable {
public:
    Movable() = default;

    // Takes over a handle.
    explicit Movable(vmheap_movable* handle) : handle_(handle) {}

    std::uint64_t size() const { return detail::ask<std::uint64_t>(vmheap_movable_size, get()); }

    Pinned pin(const Stream& stream = {}) const {
        return Pinned(detail::ask<vmheap_pinned*>(vmheap_movable_pin, get(), stream.get()));
    }

    // Both copy after the work of the block's own stream, and wait.
    void read(std::uint64_t offset, void* into, std::size_t count) const {
        check(vmheap_movable_read(get(), offset, into, count));
    }

    void write(std::uint64_t offset, const void* from, std::size_t count) {
        check(vmheap_movable_write(get(), offset, from, count));
    }

    vmheap_movable* get() const noexcept { return handle_.get(); }

private:
    detail::Owned<vmheap_movable, vmheap_movable_free> handle_;
};

// A heap's calls on one stream. From `Heap::on`.
class On {
public:
    On(std::shared_ptr<vmheap_heap> heap, Stream stream) : heap_(std::move(heap)), stream_(std::move(stream)) {}

    const Stream& stream() const noexcept { return stream_; }

    // Allocating. Each makes room by itself if need be, and a batch is all or nothing.

    Block alloc(std::uint64_t size) const { return {heap_, ask<void*>(vmheap_alloc, size), size}; }

    std::vector<Block> alloc_batch(const Sizes& sizes) const {
        std::vector<void*> pointers(sizes.size());
        std::vector<Block> blocks;
        blocks.reserve(sizes.size());  // so that nothing can throw while the pointers have no owner
        check(vmheap_alloc_batch(heap_.get(), stream_.get(), sizes.data(), sizes.size(), pointers.data()));
        for (std::size_t nth = 0; nth < sizes.size(); nth++) blocks.emplace_back(heap_, pointers[nth], sizes[nth]);
        return blocks;
    }

    Movable alloc_movable(std::uint64_t size) const {
        return Movable(ask<vmheap_movable*>(vmheap_movable_alloc, size));
    }

    std::vector<Movable> alloc_movable_batch(const Sizes& sizes) const {
        std::vector<vmheap_movable*> handles(sizes.size());
        std::vector<Movable> blocks;
        blocks.reserve(sizes.size());
        check(vmheap_movable_alloc_batch(heap_.get(), stream_.get(), sizes.data(), sizes.size(), handles.data()));
        for (vmheap_movable* handle : handles) blocks.emplace_back(handle);
        return blocks;
    }

    // Asking. None of these changes anything.

    bool needs_compact(const Sizes& sizes) const { return predict(sizes).needs_compact; }

    vmheap_prediction predict(const Sizes& sizes) const {
        return report<vmheap_prediction>(vmheap_predict, sizes.data(), sizes.size());
    }

    bool try_alloc_batch(const Sizes& sizes) const {
        return ask<bool>(vmheap_try_alloc_batch, sizes.data(), sizes.size());
    }

    vmheap_compaction plan(const Sizes& sizes) const {
        return report<vmheap_compaction>(vmheap_plan, sizes.data(), sizes.size());
    }

    std::uint64_t available() const { return ask<std::uint64_t>(vmheap_available); }

    // Making room.

    // Does nothing unless the budget covers it all. The report's `fits` says whether there is room.
    vmheap_compaction compact_for(const Sizes& sizes, const Budget& budget = {}) const {
        return report<vmheap_compaction>(vmheap_compact_for_within, sizes.data(), sizes.size(),
                                         budget.copied_bytes.value_or(VMHEAP_UNLIMITED), microseconds(budget));
    }

    // Gathers as much free memory into one span as the budget pays for. The next call goes on from there.
    vmheap_compaction compact(const Budget& budget = {}) const {
        return report<vmheap_compaction>(vmheap_compact_within, budget.copied_bytes.value_or(VMHEAP_UNLIMITED),
                                         microseconds(budget));
    }

private:
    template <typename Result, typename Call, typename... Arguments>
    Result ask(Call call, Arguments... arguments) const {
        return detail::ask<Result>(call, heap_.get(), stream_.get(), arguments...);
    }

    template <typename Result, typename Call, typename... Arguments>
    Result report(Call call, Arguments... arguments) const {
        return detail::ask_struct<Result>(call, heap_.get(), stream_.get(), arguments...);
    }

    // A deadline that has passed leaves a negative time, which pays for nothing.
    static std::uint64_t microseconds(const Budget& budget) {
        if (!budget.modelled_time) return VMHEAP_UNLIMITED;
        return budget.modelled_time->count() < 0 ? 0 : static_cast<std::uint64_t>(budget.modelled_time->count());
    }

    std::shared_ptr<vmheap_heap> heap_;
    Stream stream_;
};

// While one lives, the predictor says no and no block moves. From `Heap::no_compact`.
using NoCompact = detail::Owned<vmheap_guard, vmheap_guard_destroy>;

// The memory of one device. Copies are the same heap.
class Heap {
public:
    explicit Heap(const vmheap_options& options)
        : handle_(detail::ask<vmheap_heap*>(vmheap_heap_create, &options, sizeof options), vmheap_heap_destroy) {}

    // The one heap of a GPU that the process shares with PyTorch, CuPy and RMM.
    static Heap shared(std::uint32_t device) {
        auto* handle = detail::ask<vmheap_heap*>(vmheap_device_heap, device);
        return Heap(std::shared_ptr<vmheap_heap>(handle, [](vmheap_heap*) {}));
    }

    // A heap of your own. A capacity of 0 is the whole GPU, or 80 GiB of sparse host memory.
    static Heap cuda(std::uint32_t device, std::uint64_t capacity = 0) {
        return with_backend(VMHEAP_BACKEND_CUDA, device, capacity);
    }

    static Heap host(std::uint64_t capacity = 0) { return with_backend(VMHEAP_BACKEND_HOST, 0, capacity); }

    // The heap's stream for a `cudaStream_t`. Unless it is `permanent`, that may be destroyed before its blocks and pins.
    Stream stream_of(void* cuda_stream, bool permanent = false) const {
        return Stream(detail::ask<vmheap_stream*>(vmheap_stream_of, get(), cuda_stream, permanent));
    }

    Stream new_stream() const { return Stream(detail::ask<vmheap_stream*>(vmheap_stream_create, get())); }

    On on(Stream stream = {}) const { return {handle_, std::move(stream)}; }

    On on(void* cuda_stream) const { return on(stream_of(cuda_stream)); }

    [[nodiscard]] NoCompact no_compact() const {
        return NoCompact(detail::ask<vmheap_guard*>(vmheap_no_compact, get()));
    }

    // Gives every wholly free chunk back to the driver, and returns how many bytes that was.
    std::uint64_t trim() const { return detail::ask<std::uint64_t>(vmheap_trim, get()); }

    vmheap_stats stats() const { return detail::ask_struct<vmheap_stats>(vmheap_get_stats, get()); }

    vmheap_heap* get() const noexcept { return handle_.get(); }

private:
    explicit Heap(std::shared_ptr<vmheap_heap> handle) : handle_(std::move(handle)) {}

    static Heap with_backend(std::uint32_t backend, std::uint32_t device, std::uint64_t capacity) {
        vmheap_options options{};
        options.backend = backend;
        options.device = device;
        options.capacity = capacity;
        return Heap(options);
    }

    std::shared_ptr<vmheap_heap> handle_;
};

}  // namespace v1
}  // namespace vmheap
