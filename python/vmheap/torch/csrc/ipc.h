// CUDA IPC: sending a tensor to another process, and receiving one.
#pragma once

#include "tensors.h"
#include "unsupported.h"

namespace vmheap {

class Ipc {
public:
    Ipc(Devices&, Tensors&) {}

    ShareableHandle share(void*) { refuse(); }

    std::shared_ptr<void> open(std::string) { refuse(); }

private:
    [[noreturn]] static void refuse() {
        unsupported("CUDA IPC, which sends a CUDA tensor to another process",
                    "Send a copy on the CPU, or run without vmheap.");
    }
};

}  // namespace vmheap
