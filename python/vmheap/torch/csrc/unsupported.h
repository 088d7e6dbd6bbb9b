// How vmheap says that it cannot do something for PyTorch.
#pragma once

#include "library.h"

namespace vmheap {

[[noreturn]] inline void unsupported(const char* feature, const char* advice) {
    C10_THROW_ERROR(NotImplementedError, c10::str("vmheap does not support ", feature, ". ", advice));
}

}  // namespace vmheap
