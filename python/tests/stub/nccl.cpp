// NCCL, as far as PyTorch's process group needs it. A collective moves no data, so ranks never wait for each other.

#include <cstddef>

#define SUCCEEDS(name) \
    int name() { return 0; }

namespace {

// Every communicator is the same one, with the rank and size of the last that was made.
struct Communicator {
    int rank;
    int size;
} communicator;

struct UniqueId {
    char bytes[128];
};

}  // namespace

extern "C" {

int ncclGetUniqueId(UniqueId* id) { return *id = {}, 0; }
int ncclCommInitRankConfig(void** made, int size, UniqueId, int rank, void*) {
    communicator = {rank, size};
    return *made = &communicator, 0;
}
int ncclCommUserRank(void*, int* rank) { return *rank = communicator.rank, 0; }
int ncclCommCount(void*, int* size) { return *size = communicator.size, 0; }
int ncclCommGetAsyncError(void*, int* error) { return *error = 0, 0; }
// The bytes that are registered now. A registration's handle is its size.
size_t stub_nccl_registered_bytes = 0;

int ncclCommRegister(void*, void*, size_t size, size_t* handle) { return stub_nccl_registered_bytes += *handle = size, 0; }
int ncclCommDeregister(void*, size_t handle) { return stub_nccl_registered_bytes -= handle, 0; }
int ncclCommWindowRegister(void*, void* start, size_t size, size_t* handle) {
    return ncclCommRegister(nullptr, start, size, handle);
}
int ncclCommWindowDeregister(void*, size_t handle) { return ncclCommDeregister(nullptr, handle); }

SUCCEEDS(ncclCommFinalize)
SUCCEEDS(ncclCommDestroy)
SUCCEEDS(ncclCommAbort)
SUCCEEDS(ncclGroupStart)
SUCCEEDS(ncclGroupEnd)
SUCCEEDS(ncclAllGather)
SUCCEEDS(ncclAllReduce)
SUCCEEDS(ncclBcast)
SUCCEEDS(ncclBroadcast)
SUCCEEDS(ncclReduceScatter)

}  // extern "C"
