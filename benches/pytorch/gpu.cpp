// The CUDA calls that PyTorch's allocator makes. The executable exports them, so the dynamic linker
// prefers them to libcudart's. There is no lock: the allocator holds its own around each call that
// changes anything here.
#include "gpu.h"

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <string_view>
#include <unordered_map>
#include <vector>

// Where in its stream's queue an event was recorded.
struct CUevent_st {
  gpu::Stream stream = 0;
  uint64_t position = 0;
};

namespace {

constexpr uint64_t kPageBytes = 2 << 20;
// PyTorch takes a stream handle for a foreign one only if it looks like an aligned pointer.
constexpr uintptr_t kHandleStride = 64;

struct Queue {
  uint64_t recorded = 0;
  uint64_t completed = 0;
};

struct Device {
  uint64_t capacity_bytes = 0;
  uint64_t lowest_address = uint64_t{1} << 56;
  gpu::Ledger ledger;
  std::vector<Queue> queues;
  std::unordered_map<void*, uint64_t> malloc_bytes;
};

// Never destroyed, since PyTorch's static destructors may still call in.
Device& device = *new Device;

uint64_t whole_pages(uint64_t bytes) { return (bytes + kPageBytes - 1) / kPageBytes * kPageBytes; }

uint64_t free_bytes() { return device.capacity_bytes - device.ledger.held_bytes; }

uint64_t new_addresses(uint64_t bytes) { return device.lowest_address -= whole_pages(bytes); }

bool try_hold(uint64_t bytes) {
  if (whole_pages(bytes) > free_bytes()) return false;
  device.ledger.held_bytes += whole_pages(bytes);
  return true;
}

void release(uint64_t bytes) {
  device.ledger.held_bytes -= whole_pages(bytes);
}

gpu::Stream number(cudaStream_t stream) { return reinterpret_cast<uintptr_t>(stream) / kHandleStride; }

template <typename T, typename Value>
cudaError_t answer(T* out, Value value) {
  *out = value;
  return cudaSuccess;
}

// The driver's entry points. A physical handle is its own size, which is all that a release needs.

CUresult mem_create(CUmemGenericAllocationHandle* handle, size_t bytes, const CUmemAllocationProp*,
                    unsigned long long) {
  if (!try_hold(bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = bytes;
  return CUDA_SUCCESS;
}

CUresult mem_release(CUmemGenericAllocationHandle handle) {
  release(handle);
  return CUDA_SUCCESS;
}

CUresult address_reserve(CUdeviceptr* address, size_t bytes, size_t, CUdeviceptr, unsigned long long) {
  *address = new_addresses(bytes);
  return CUDA_SUCCESS;
}

CUresult no_attribute(int* value, CUdevice_attribute, CUdevice) {
  *value = 0;
  return CUDA_SUCCESS;
}

CUresult error_string(CUresult, const char** text) {
  *text = "the stub driver does not support this call";
  return CUDA_SUCCESS;
}

// These two ignore their arguments, which the C calling convention allows.
CUresult succeed() { return CUDA_SUCCESS; }
CUresult refuse() { return CUDA_ERROR_NOT_SUPPORTED; }

void* entry_point(std::string_view name) {
  if (name == "cuMemCreate") return reinterpret_cast<void*>(mem_create);
  if (name == "cuMemRelease") return reinterpret_cast<void*>(mem_release);
  if (name == "cuMemAddressReserve") return reinterpret_cast<void*>(address_reserve);
  if (name == "cuDeviceGetAttribute") return reinterpret_cast<void*>(no_attribute);
  if (name == "cuGetErrorString") return reinterpret_cast<void*>(error_string);
  if (name == "cuMemMap" || name == "cuMemUnmap" || name == "cuMemSetAccess" || name == "cuMemAddressFree") {
    return reinterpret_cast<void*>(succeed);
  }
  // PyTorch looks up many more than it calls, and insists that each exists.
  return reinterpret_cast<void*>(refuse);
}

}  // namespace

namespace gpu {

void power_on(uint64_t capacity_bytes, Stream streams) {
  device.capacity_bytes = capacity_bytes;
  device.queues.resize(streams);
}

const Ledger& ledger() { return device.ledger; }

CUstream_st* handle(Stream stream) { return reinterpret_cast<CUstream_st*>(stream * kHandleStride); }

void finish(Stream stream) { device.queues[stream].completed = device.queues[stream].recorded; }

void finish_all() {
  for (Queue& queue : device.queues) queue.completed = queue.recorded;
}

}  // namespace gpu

extern "C" {

// PyTorch opens NVML to describe an out-of-memory. A real one would not know this device.
void* dlopen(const char*, int) noexcept { return nullptr; }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  if (status) *status = cudaDriverEntryPointSuccess;
  return answer(function, entry_point(name));
}

cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDA_VERSION); }
cudaError_t cudaGetDeviceCount(int* count) { return answer(count, 1); }
cudaError_t cudaGetDevice(int* index) { return answer(index, 0); }
cudaError_t cudaSetDevice(int) { return cudaSuccess; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return answer(status, cudaStreamCaptureStatusNone);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = *greatest = 0;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  properties->totalGlobalMem = device.capacity_bytes;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = free_bytes();
  *total = device.capacity_bytes;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, size_t bytes) {
  if (!try_hold(bytes)) return cudaErrorMemoryAllocation;
  *address = reinterpret_cast<void*>(new_addresses(bytes));
  device.malloc_bytes[*address] = bytes;
  return cudaSuccess;
}

cudaError_t cudaFree(void* address) {
  const auto allocation = device.malloc_bytes.extract(address);
  if (!allocation) return cudaErrorInvalidValue;
  release(allocation.mapped());
  ++device.ledger.cuda_frees;
  gpu::finish_all();
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return answer(event, new CUevent_st); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  *event = {number(stream), ++device.queues[number(stream)].recorded};
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return event->position <= device.queues[event->stream].completed ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  ++device.ledger.synchronisations;
  Queue& queue = device.queues[event->stream];
  queue.completed = std::max(queue.completed, event->position);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  ++device.ledger.synchronisations;
  gpu::finish(number(stream));
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  ++device.ledger.synchronisations;
  gpu::finish_all();
  return cudaSuccess;
}

}  // extern "C"
