// The runtime's interprocess calls, on the strict test driver.

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstring>

namespace {

// Makes the current device's context current, as every runtime call does.
void enter_context() {
    int device = 0;
    cudaGetDevice(&device);
    cudaSetDevice(device);
}

// The codes that occur here have the same numbers in the driver and the runtime.
cudaError_t outcome(CUresult result) { return static_cast<cudaError_t>(result); }

template <typename To, typename From>
To same_bytes(const From& from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

}  // namespace

extern "C" {

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* pointer) {
    enter_context();
    return outcome(cuIpcGetMemHandle(reinterpret_cast<CUipcMemHandle*>(handle), same_bytes<CUdeviceptr>(pointer)));
}

cudaError_t cudaIpcOpenMemHandle(void** pointer, cudaIpcMemHandle_t handle, unsigned flags) {
    enter_context();
    auto* address = reinterpret_cast<CUdeviceptr*>(pointer);
    return outcome(cuIpcOpenMemHandle(address, same_bytes<CUipcMemHandle>(handle), flags));
}

cudaError_t cudaIpcCloseMemHandle(void* pointer) {
    enter_context();
    return outcome(cuIpcCloseMemHandle(same_bytes<CUdeviceptr>(pointer)));
}

cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t* handle, cudaEvent_t event) {
    enter_context();
    return outcome(cuIpcGetEventHandle(reinterpret_cast<CUipcEventHandle*>(handle), event));
}

cudaError_t cudaIpcOpenEventHandle(cudaEvent_t* event, cudaIpcEventHandle_t handle) {
    enter_context();
    return outcome(cuIpcOpenEventHandle(event, same_bytes<CUipcEventHandle>(handle)));
}

}  // extern "C"
