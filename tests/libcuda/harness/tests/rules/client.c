/* Writes a buffer from two streams. The argument is "clean", "race" or "leak". */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "strict_cuda.h"

int cuInit(unsigned), cuDeviceTotalMem_v2(size_t *, int), cuCtxSetCurrent(void *);
int cuDevicePrimaryCtxRetain(void **, int), cuDevicePrimaryCtxRelease_v2(int);
int cuStreamCreate(void **, unsigned), cuStreamSynchronize(void *), cuStreamDestroy_v2(void *);
int cuMemAlloc_v2(uint64_t *, size_t), cuMemFree_v2(uint64_t);

#define TRY(call) do { int code = (call); if (code) exit(code); } while (0)

static void late_call(void) { printf("late call gave %d\n", cuCtxSetCurrent(NULL)); }

int main(int argc, char **argv) {
    void *context, *stream;
    uint64_t buffer;
    size_t total;
    atexit(late_call);
    TRY(cuInit(0));
    TRY(cuDeviceTotalMem_v2(&total, 0));
    TRY(cuDevicePrimaryCtxRetain(&context, 0));
    TRY(cuCtxSetCurrent(context));
    int code = cuStreamCreate(&stream, 1);
    if (code) return cuDevicePrimaryCtxRelease_v2(0), code;
    TRY(cuMemAlloc_v2(&buffer, 64));
    TRY(strict_cuda_access(stream, buffer, 64, 1));
    if (strcmp(argv[1], "race")) TRY(cuStreamSynchronize(stream));
    TRY(strict_cuda_access(NULL, buffer, 64, 1));
    printf("%zu bytes\n", total);
    TRY(cuStreamDestroy_v2(stream));
    if (!strcmp(argv[1], "leak")) return 0;
    TRY(cuMemFree_v2(buffer));
    return cuDevicePrimaryCtxRelease_v2(0);
}
