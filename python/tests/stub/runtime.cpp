// The part of the CUDA runtime that PyTorch needs, on the strict test driver. It is preloaded in front of the real one.
//
// Streams, events, copies and captures go to the driver, which judges them. A kernel takes its place in its stream
// and computes nothing, so the values in "device" tensors are junk.

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstring>
#include <mutex>
#include <utility>

#include "strict_cuda.h"

namespace {

thread_local int current_device = 0;
thread_local cudaError_t last_error = cudaSuccess;
thread_local cudaStream_t launch_stream = nullptr;

// The codes that occur here have the same numbers in the driver and the runtime.
cudaError_t outcome(int result) {
    auto error = static_cast<cudaError_t>(result);
    if (error != cudaSuccess && error != cudaErrorNotReady) last_error = error;
    return error;
}

CUresult start() {
    static const CUresult started = cuInit(0);
    return started;
}

CUcontext context_of(int device) {
    static std::mutex mutex;
    static CUcontext contexts[64];
    std::lock_guard lock(mutex);
    if (contexts[device] == nullptr && start() == CUDA_SUCCESS) cuDevicePrimaryCtxRetain(&contexts[device], device);
    return contexts[device];
}

void enter_context() { cuCtxSetCurrent(context_of(current_device)); }

int attribute(int name, int device) {
    int value = 0;
    if (start() == CUDA_SUCCESS) cuDeviceGetAttribute(&value, static_cast<CUdevice_attribute>(name), device);
    return value;
}

CUdeviceptr address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

// PyTorch's expandable segments grow on threads that have no context, and during captures. The test driver allows neither.
template <auto call, typename... Arguments>
CUresult leniently(Arguments... arguments) {
    enter_context();
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    cuThreadExchangeStreamCaptureMode(&mode);
    CUresult result = call(arguments...);
    cuThreadExchangeStreamCaptureMode(&mode);
    return result;
}

template <auto call>
void* lenient() {
    return reinterpret_cast<void*>(static_cast<decltype(call)>(leniently<call>));
}

// PyTorch's own allocator asks this for its out-of-memory message, also during a capture. The test driver forbids that,
// because the documentation does not allow it.
CUresult memory_even_in_capture(size_t* free, size_t* total) {
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    cuThreadExchangeStreamCaptureMode(&mode);
    CUresult result = cuMemGetInfo(free, total);
    cuThreadExchangeStreamCaptureMode(&mode);
    return result;
}

// PyTorch looks up more functions than it needs, and wants each to exist.
CUresult not_in_the_driver() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

// A runtime call that is one driver call, in the current device's context.
#define FORWARD(name, parameters, call) \
    cudaError_t name parameters {       \
        enter_context();                \
        return outcome(call);           \
    }

extern "C" {

// Devices.

cudaError_t cudaGetDeviceCount(int* count) {
    *count = 0;
    return outcome(start() != CUDA_SUCCESS ? start() : cuDeviceGetCount(count));
}

cudaError_t cudaGetDevice(int* device) { return *device = current_device, cudaSuccess; }

cudaError_t cudaSetDevice(int device) {
    CUdevice found;
    if (start() != CUDA_SUCCESS || cuDeviceGet(&found, device) != CUDA_SUCCESS) return outcome(cudaErrorInvalidDevice);
    current_device = device;
    enter_context();
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int device) {
    return *value = attribute(name, device), cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
    cudaDeviceProp& it = *properties = {};
    it.major = attribute(cudaDevAttrComputeCapabilityMajor, device);
    it.multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount, device);
    it.warpSize = attribute(cudaDevAttrWarpSize, device);
    it.maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock, device);
    it.maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor, device);
    for (int axis = 0; axis < 3; axis++) {
        it.maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis, device);
        it.maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis, device);
    }
    it.sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock, device);
    it.sharedMemPerBlockOptin = it.sharedMemPerMultiprocessor = 160 << 10;
    it.regsPerBlock = it.regsPerMultiprocessor = 64 << 10;
    it.maxBlocksPerMultiProcessor = 32;
    cuDeviceGetName(it.name, sizeof it.name, device);
    cuDeviceGetUuid(reinterpret_cast<CUuuid*>(&it.uuid), device);
    return outcome(cuDeviceTotalMem(&it.totalGlobalMem, device));
}

cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version, unsigned long long,
                                             cudaDriverEntryPointQueryResult* found) {
    cuGetProcAddress(name, function, version, 0, nullptr);
    if (strcmp(name, "cuMemAddressReserve") == 0) *function = lenient<cuMemAddressReserve>();
    if (strcmp(name, "cuMemCreate") == 0) *function = lenient<cuMemCreate>();
    if (strcmp(name, "cuMemMap") == 0) *function = lenient<cuMemMap>();
    if (strcmp(name, "cuMemSetAccess") == 0) *function = lenient<cuMemSetAccess>();
    if (*function == nullptr) *function = reinterpret_cast<void*>(not_in_the_driver);
    if (found != nullptr) *found = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

FORWARD(cudaDeviceSynchronize, (), cuCtxSynchronize())
FORWARD(cudaDeviceCanAccessPeer, (int* can, int device, int peer), cuDeviceCanAccessPeer(can, device, peer))
FORWARD(cudaDeviceEnablePeerAccess, (int peer, unsigned flags), cuCtxEnablePeerAccess(context_of(peer), flags))

// Memory.

FORWARD(cudaMemGetInfo, (size_t* free, size_t* total), memory_even_in_capture(free, total))
FORWARD(cudaMalloc, (void** pointer, size_t size), cuMemAlloc(reinterpret_cast<CUdeviceptr*>(pointer), size))
FORWARD(cudaFree, (void* pointer), pointer ? (cuCtxSynchronize(), cuMemFree(address(pointer))) : CUDA_SUCCESS)
FORWARD(cudaHostAlloc, (void** pointer, size_t size, unsigned flags), cuMemHostAlloc(pointer, size, flags))
FORWARD(cudaMallocHost, (void** pointer, size_t size), cuMemHostAlloc(pointer, size, 0))
FORWARD(cudaFreeHost, (void* pointer), cuMemFreeHost(pointer))
FORWARD(cudaMemcpy, (void* to, const void* from, size_t size, cudaMemcpyKind), cuMemcpy(address(to), address(from), size))
FORWARD(cudaMemcpyAsync, (void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t stream),
        cuMemcpyAsync(address(to), address(from), size, stream))
FORWARD(cudaMemcpyPeerAsync,
        (void* to, int to_device, const void* from, int from_device, size_t size, cudaStream_t stream),
        cuMemcpyPeerAsync(address(to), context_of(to_device), address(from), context_of(from_device), size, stream))
FORWARD(cudaMemset, (void* to, int value, size_t size), cuMemsetD8Async(address(to), value, size, nullptr))
FORWARD(cudaMemsetAsync, (void* to, int value, size_t size, cudaStream_t stream),
        cuMemsetD8Async(address(to), value, size, stream))

// All that is not on a device counts as unregistered, pinned or not.
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* pointer) {
    *found = {};
    CUmemorytype type{};
    cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address(pointer));
    if (type != CU_MEMORYTYPE_DEVICE) return cudaSuccess;
    found->type = cudaMemoryTypeDevice;
    found->devicePointer = const_cast<void*>(pointer);
    return outcome(cuPointerGetAttribute(&found->device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address(pointer)));
}

// Streams and events.

FORWARD(cudaDeviceGetStreamPriorityRange, (int* least, int* greatest), cuCtxGetStreamPriorityRange(least, greatest))
FORWARD(cudaStreamCreateWithPriority, (cudaStream_t* stream, unsigned flags, int priority),
        cuStreamCreateWithPriority(stream, flags, priority))
FORWARD(cudaStreamCreate, (cudaStream_t* stream), cuStreamCreate(stream, 0))
FORWARD(cudaStreamDestroy, (cudaStream_t stream), cuStreamDestroy(stream))
FORWARD(cudaStreamGetPriority, (cudaStream_t stream, int* priority), cuStreamGetPriority(stream, priority))
FORWARD(cudaStreamQuery, (cudaStream_t stream), cuStreamQuery(stream))
FORWARD(cudaStreamSynchronize, (cudaStream_t stream), cuStreamSynchronize(stream))
FORWARD(cudaStreamWaitEvent, (cudaStream_t stream, cudaEvent_t event, unsigned flags),
        cuStreamWaitEvent(stream, event, flags))
FORWARD(cudaEventCreateWithFlags, (cudaEvent_t* event, unsigned flags), cuEventCreate(event, flags))
FORWARD(cudaEventDestroy, (cudaEvent_t event), cuEventDestroy(event))
FORWARD(cudaEventRecord, (cudaEvent_t event, cudaStream_t stream), cuEventRecord(event, stream))
FORWARD(cudaEventRecordWithFlags, (cudaEvent_t event, cudaStream_t stream, unsigned flags),
        cuEventRecordWithFlags(event, stream, flags))
FORWARD(cudaEventQuery, (cudaEvent_t event), cuEventQuery(event))
FORWARD(cudaEventElapsedTime, (float* ms, cudaEvent_t start, cudaEvent_t end), cuEventElapsedTime(ms, start, end))
FORWARD(cudaEventSynchronize, (cudaEvent_t event), cuEventSynchronize(event))

// Graphs.

FORWARD(cudaStreamBeginCapture, (cudaStream_t stream, cudaStreamCaptureMode mode),
        cuStreamBeginCapture(stream, static_cast<CUstreamCaptureMode>(mode)))
FORWARD(cudaStreamEndCapture, (cudaStream_t stream, cudaGraph_t* graph), cuStreamEndCapture(stream, graph))
FORWARD(cudaStreamIsCapturing, (cudaStream_t stream, cudaStreamCaptureStatus* status),
        cuStreamIsCapturing(stream, reinterpret_cast<CUstreamCaptureStatus*>(status)))
FORWARD(cudaStreamGetCaptureInfo,
        (cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id, cudaGraph_t* graph,
         const cudaGraphNode_t** nodes, const cudaGraphEdgeData**, size_t* count),
        cuStreamGetCaptureInfo(stream, reinterpret_cast<CUstreamCaptureStatus*>(status),
                               reinterpret_cast<cuuint64_t*>(id), graph, nodes, nullptr, count))
FORWARD(cudaThreadExchangeStreamCaptureMode, (cudaStreamCaptureMode* mode),
        cuThreadExchangeStreamCaptureMode(reinterpret_cast<CUstreamCaptureMode*>(mode)))
FORWARD(cudaGraphGetNodes, (cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count),
        cuGraphGetNodes(graph, nodes, count))
FORWARD(cudaGraphInstantiateWithFlags, (cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long flags),
        cuGraphInstantiateWithFlags(executable, graph, flags))
FORWARD(cudaGraphLaunch, (cudaGraphExec_t executable, cudaStream_t stream), cuGraphLaunch(executable, stream))
FORWARD(cudaGraphDestroy, (cudaGraph_t graph), cuGraphDestroy(graph))
FORWARD(cudaGraphExecDestroy, (cudaGraphExec_t executable), cuGraphExecDestroy(executable))

// Kernels.

unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) { return launch_stream = stream, 0; }

cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, cudaStream_t* stream) {
    return *stream = launch_stream, cudaSuccess;
}

cudaError_t __cudaGetKernel(void**, const void*) { return cudaSuccess; }

FORWARD(__cudaLaunchKernel, (void*, dim3, dim3, void**, size_t, cudaStream_t stream), strict_cuda_launch_noop(stream))
FORWARD(cudaLaunchKernel, (const void*, dim3, dim3, void**, size_t, cudaStream_t stream), strict_cuda_launch_noop(stream))
FORWARD(cudaLaunchKernelExC, (const cudaLaunchConfig_t* launch, const void*, void**),
        strict_cuda_launch_noop(launch->stream))

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* found, const void*) {
    *found = {};
    found->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock, current_device);
    found->binaryVersion = found->ptxVersion = 10 * attribute(cudaDevAttrComputeCapabilityMajor, current_device);
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
    return *blocks = 1, cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
    return *blocks = 1, cudaSuccess;
}

}  // extern "C"
