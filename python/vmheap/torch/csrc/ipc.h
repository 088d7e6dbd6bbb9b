// CUDA IPC: sending a tensor to another process, and receiving one.
//
// PyTorch asks the allocator for a handle, passes its bytes on unread, and has the receiver's allocator open it. The
// handle of a tensor on the heap is the library's, and begins with "vmheap". Any other handle is that of PyTorch's own
// allocator, which makes and opens it. PyTorch's own takes the first byte for a version, so it refuses ours.
#pragma once

#include "sent.h"
#include "tensors.h"

namespace vmheap {

class Ipc {
public:
    Ipc(Devices& devices, Tensors& tensors) : devices_(devices), tensors_(tensors) {}

    ShareableHandle share(void* pointer) {
        SentTensors::start_collecting();
        if (tensors_.is_native(pointer)) return native_allocator().shareIpcHandle(pointer);
        vmheap_share_handle handle;
        vmheap_status status = vmheap_device_export(pointer, &handle);
        TORCH_CHECK(status != VMHEAP_UNKNOWN_POINTER, "invalid device pointer: ", pointer,
                    ". Only memory from the caching allocator can be sent to another process: send a clone.");
        check(status);
        return {0, std::string(reinterpret_cast<const char*>(handle.bytes), sizeof handle.bytes)};
    }

    // PyTorch has made current the device that the receiver asked for, which need not be the one with the memory.
    //
    // It opens a handle once for each storage that it makes, and finds repeats itself. `SentTensors` relies on each of
    // those being an import of its own.
    std::shared_ptr<void> open(std::string handle) {
        if (is_of_pytorch(handle)) return native_allocator().getIpcDevPtr(std::move(handle));
        vmheap_heap* heap = devices_[current_device()].heap;
        std::shared_ptr<vmheap_imported> imported(
            ask<vmheap_imported*>(vmheap_import, heap, handle.data(), handle.size()), close);
        return {imported, ask<void*>(vmheap_imported_pointer, imported.get())};
    }

private:
    // PyTorch's allocator trusts a handle's length, so only what has the form of its own may reach it. That is a bare
    // legacy handle; or a version, and then `c` with a legacy handle, or `e` with a header and a list of pieces.
    static bool is_of_pytorch(std::string_view handle) {
        constexpr size_t kPrefix = 2, kLeastForExpandable = 28;
        if (handle.starts_with("vmheap")) return false;
        if (handle.size() == CUDA_IPC_HANDLE_SIZE) return true;
        if (handle.size() == kPrefix + CUDA_IPC_HANDLE_SIZE && handle[1] == 'c') return true;
        return handle.size() >= kPrefix + kLeastForExpandable && handle[1] == 'e';
    }

    // PyTorch waits for the receiver's stream only afterwards, so the library waits for the device before it unmaps.
    static void close(vmheap_imported* imported) noexcept {
        if (!is_forked_child) for_destructor([&] { check(vmheap_imported_close(imported)); });
    }

    Devices& devices_;
    Tensors& tensors_;
};

VMHEAP_EXPORT const char* vmheap_torch_begin_send() {
    return for_python([] {
        TORCH_CHECK(!is_forked_child, "a child that was forked after CUDA had started cannot send a CUDA tensor");
        SentTensors::begin_send();
    });
}

VMHEAP_EXPORT const char* vmheap_torch_end_send() { return for_python(SentTensors::end_send); }

// PyTorch makes a send's counter after the allocator has returned the handle, so it is Python that reports it.
VMHEAP_EXPORT const char* vmheap_torch_note_send(void* pointer, const char* handle, size_t handle_size,
                                                 const char* counter_file, size_t counter_index) {
    return for_python([&] { sent_tensors.note_send(pointer, {handle, handle_size}, {counter_file, counter_index}); });
}

VMHEAP_EXPORT const char* vmheap_torch_review_sent_tensors() {
    return for_python([] { sent_tensors.review(); });
}

}  // namespace vmheap
