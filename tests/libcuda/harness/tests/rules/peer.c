/* Another process, which gets one granule of memory: as a descriptor on its standard input, or with an argument, as a
 * legacy handle there. It expects the words 7, 8, ..., writes 9, 10, ..., prints a line, and waits to be killed. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "strict_cuda.h"

typedef struct { char bytes[64]; } ipc_handle;

int cuInit(unsigned), cuCtxSetCurrent(void *), cuDevicePrimaryCtxRetain(void **, int);
int cuMemImportFromShareableHandle(uint64_t *, void *, int), cuMemRelease(uint64_t);
int cuMemAddressReserve(uint64_t *, size_t, size_t, uint64_t, uint64_t);
int cuMemMap(uint64_t, size_t, size_t, uint64_t, uint64_t), cuMemSetAccess(uint64_t, size_t, const int *, size_t);
int cuIpcOpenMemHandle_v2(uint64_t *, ipc_handle, unsigned);

#define TRY(call) do { int code = (call); if (code) printf("error %d\n", code), exit(0); } while (0)

enum { GRANULE = 2 << 20 };

int main(int argc, char **argv) {
    void *context;
    uint64_t address, handle, imported, charged;
    TRY(cuInit(0));
    TRY(cuDevicePrimaryCtxRetain(&context, 0));
    TRY(cuCtxSetCurrent(context));
    if (argc > 1) {
        ipc_handle legacy;
        TRY(read(0, &legacy, sizeof legacy) != sizeof legacy);
        TRY(cuIpcOpenMemHandle_v2(&address, legacy, 1));
    } else {
        TRY(cuMemImportFromShareableHandle(&handle, 0, 1));
        close(0);
        TRY(cuMemAddressReserve(&address, GRANULE, 0, 0, 0));
        TRY(cuMemMap(address, GRANULE, 0, handle, 0));
        TRY(cuMemSetAccess(address, GRANULE, (int[]){1, 0, 3}, 1));
        TRY(cuMemRelease(handle));
    }
    TRY(strict_cuda_expect(NULL, address, GRANULE, 7, 1));
    TRY(strict_cuda_fill(NULL, address, GRANULE, 9, 1));
    TRY(strict_cuda_fill(NULL, address + 8, 4, 1234, 0));
    TRY(strict_cuda_get("imported_bytes", &imported) || strict_cuda_get("bytes", &charged));
    printf("imported %lu, charged %lu\n", imported, charged);
    fflush(stdout);
    return pause();
}
