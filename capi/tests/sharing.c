// Two processes share blocks, and a range is registered. The program forks before it touches CUDA.

#define _POSIX_C_SOURCE 200809L
#include <sys/wait.h>
#include <unistd.h>

#include "expect.h"

static const char TEXT[] = "from the other process";

// The two processes take turns, and a handle goes with each turn.
static int to_other, from_other;

static void send_handle(vmheap_share_handle handle) {
    EXPECT(write(to_other, &handle, sizeof handle) == sizeof handle);
}

static vmheap_share_handle receive_handle(void) {
    vmheap_share_handle handle;
    EXPECT(read(from_other, &handle, sizeof handle) == sizeof handle);
    return handle;
}

static vmheap_heap *make_heap(uint32_t backend) {
    vmheap_options options = {.backend = backend};
    vmheap_heap *heap;
    OK(vmheap_heap_create(&options, sizeof options, &heap));
    return heap;
}

static uint64_t active_bytes(vmheap_heap *heap) {
    vmheap_stats stats;
    OK(vmheap_get_stats(heap, &stats, sizeof stats));
    return stats.active.current;
}

static void export_three_kinds(void) {
    vmheap_heap *host = make_heap(VMHEAP_BACKEND_HOST), *gpu = make_heap(VMHEAP_BACKEND_CUDA);
    vmheap_share_handle handle, again;
    vmheap_import_counts counts;
    void *pointer;

    OK(vmheap_alloc(host, NULL, 1000, &pointer));
    strcpy(pointer, TEXT);
    FAILS(vmheap_get_import_counts(host, pointer, &counts, sizeof counts), VMHEAP_INVALID_ARGUMENT, "not exported");
    FAILS(vmheap_export(host, (char *)pointer + 1, &handle), VMHEAP_UNKNOWN_POINTER, "no live block");
    OK(vmheap_export(host, pointer, &handle));
    OK(vmheap_export(host, pointer, &again));
    EXPECT(memcmp(&handle, &again, sizeof handle) == 0);
    send_handle(handle), receive_handle();
    OK(vmheap_get_import_counts(host, pointer, &counts, sizeof counts));
    EXPECT(counts.open == 1 && counts.abandoned == 0 && *(char *)pointer == 'F');
    OK(vmheap_withdraw_export(host, pointer));
    OK(vmheap_free(host, pointer));
    EXPECT(active_bytes(host) == 1024);
    send_handle(handle), receive_handle();
    EXPECT(active_bytes(host) == 0);

    vmheap_block *block;
    OK(vmheap_block_alloc(gpu, NULL, 20 * MIB, &block));
    OK(vmheap_block_export(block, &handle));
    send_handle(handle), receive_handle();
    OK(vmheap_block_import_counts(block, &counts, sizeof counts));
    EXPECT(counts.open == 1);
    OK(vmheap_block_withdraw_export(block));
    OK(vmheap_block_free(block));
    OK(vmheap_heap_destroy(gpu));

    OK(vmheap_device_alloc((vmheap_cuda_stream){.device = 1}, 30 * MIB, &pointer));
    OK(vmheap_device_export(pointer, &handle));
    send_handle(handle), receive_handle();
    OK(vmheap_device_import_counts(pointer, &counts, sizeof counts));
    EXPECT(counts.open == 1);
    OK(vmheap_device_withdraw_export(pointer));
    // It exits with both imports open.
}

static vmheap_imported *import(vmheap_heap *heap, vmheap_share_handle handle, uint64_t expected_size) {
    vmheap_imported *imported;
    uint64_t size;
    OK(vmheap_import(heap, &handle, sizeof handle, &imported));
    OK(vmheap_imported_size(imported, &size));
    EXPECT(size == expected_size);
    return imported;
}

static void import_three_kinds(pid_t exporter) {
    vmheap_heap *host = make_heap(VMHEAP_BACKEND_HOST), *gpu;
    vmheap_share_handle handle = receive_handle();
    vmheap_imported *imported = import(host, handle, 1000), *never;
    void *pointer;
    OK(vmheap_imported_pointer(imported, &pointer));
    EXPECT(strcmp(pointer, TEXT) == 0);
    *(char *)pointer = 'F';
    send_handle(handle), receive_handle();
    FAILS(vmheap_import(host, &handle, sizeof handle, &never), VMHEAP_SHARING_ERROR, "has been freed");
    FAILS(vmheap_import(host, &handle, 64, &never), VMHEAP_INVALID_ARGUMENT, "has 128 bytes");
    FAILS(vmheap_import(host, NULL, sizeof handle, &never), VMHEAP_NULL_POINTER, "null");
    OK(vmheap_imported_close(imported));
    FAILS(vmheap_imported_close(imported), VMHEAP_UNKNOWN_POINTER, "no live import");

    for (uint32_t expected = 0; expected < 2; expected++) {
        uint32_t device;
        send_handle(handle), handle = receive_handle();
        OK(vmheap_share_handle_device(&handle, sizeof handle, &device));
        EXPECT(device == expected);
        OK(vmheap_device_heap(device, &gpu));
        imported = import(gpu, handle, (20 + 10 * expected) * MIB);
    }

    int status;
    send_handle(handle);
    EXPECT(waitpid(exporter, &status, 0) == exporter && status == 0);
    FAILS(vmheap_import(gpu, &handle, sizeof handle, &never), VMHEAP_SHARING_ERROR, "has ended");
    OK(vmheap_imported_close(imported));
}

static void a_registration_outlasts_its_pointer(void) {
    vmheap_heap *heap;
    vmheap_registration *whole, *part;
    vmheap_chunks chunks;
    void *pointer;
    int descriptor;
    OK(vmheap_device_heap(0, &heap));
    OK(vmheap_alloc(heap, NULL, 24 * MIB, &pointer));
    OK(vmheap_register(heap, pointer, 24 * MIB, &whole));
    OK(vmheap_device_register((char *)pointer + 9 * MIB, 8 * MIB, &part));
    FAILS(vmheap_register(heap, pointer, 24 * MIB + 1, &part), VMHEAP_INVALID_ARGUMENT, "within one block");
    OK(vmheap_registration_chunks(part, &chunks, sizeof chunks));
    EXPECT(chunks.address == (uintptr_t)pointer + 8 * MIB && chunks.chunk_size == 8 * MIB && chunks.count == 2);
    OK(vmheap_registration_export_chunk(part, 1, &descriptor));
    EXPECT(close(descriptor) == 0);

    OK(vmheap_free(heap, pointer));
    OK(vmheap_registration_destroy(whole));
    EXPECT(active_bytes(heap) == 24 * MIB);
    OK(vmheap_registration_destroy(part));
    EXPECT(active_bytes(heap) == 0);
    FAILS(vmheap_device_register(pointer, 1, &part), VMHEAP_UNKNOWN_POINTER, "no live block");
}

int main(void) {
    int down[2], up[2];
    EXPECT(pipe(down) == 0 && pipe(up) == 0);
    pid_t child = fork();
    int *out = child == 0 ? up : down, *in = child == 0 ? down : up;
    to_other = out[1], from_other = in[0];
    EXPECT(child >= 0 && close(out[0]) == 0 && close(in[1]) == 0);
    if (child == 0) {
        export_three_kinds();
    } else {
        import_three_kinds(child);
        a_registration_outlasts_its_pointer();
    }
    return 0;
}
