// Times PyTorch's own allocator and the installed one in one process. allocation.py builds and runs it.

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include <ctime>
#include <random>
#include <vector>

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

c10::cuda::CUDACachingAllocator::CUDAAllocator* native;

double cpu_nanoseconds() {
    timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

}  // namespace

// Call it before vmheap is installed.
EXPORT void remember_native() { native = c10::cuda::CUDACachingAllocator::get(); }

// Replaces random ones of `live` tensors, of 512 bytes to 16 MiB. Returns nanoseconds for a free and an allocation.
EXPORT double time_pairs(bool use_native, int live, int pairs) {
    native->init(1);
    c10::Allocator* allocator = use_native ? native : c10::cuda::CUDACachingAllocator::get();
    std::mt19937 random(0);
    std::vector<std::pair<size_t, size_t>> steps(pairs);
    for (auto& [place, size] : steps) {
        place = random() % live;
        size = size_t{512} << random() % 15;
        size += random() % size;
    }
    std::vector<c10::DataPtr> tensors(live);
    auto pass = [&] {
        for (auto [place, size] : steps) {
            tensors[place].clear();
            tensors[place] = allocator->allocate(size);
        }
    };
    pass();
    double start = cpu_nanoseconds();
    pass();
    return (cpu_nanoseconds() - start) / pairs;
}
