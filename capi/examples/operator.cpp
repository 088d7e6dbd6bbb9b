// An operator that keeps a movable cache for each session, and needs a large workspace for each call.
//
//   cargo build --release -p vmheap-capi
//   c++ -std=c++17 capi/examples/operator.cpp -Icapi/include -Ltarget/release -lvmheap_c -o operator
//   LD_LIBRARY_PATH=target/release ./operator [host|cuda]

#include <iostream>
#include <map>
#include <string_view>

#include "vmheap.hpp"

constexpr std::uint64_t kMiB = 1 << 20;
constexpr std::uint64_t kCacheBytes = 3 * kMiB / 2;
const vmheap::Sizes kWorkspace = {64 * kMiB, 4096};

// It is given its caller's `cudaStream_t`, as operators are.
void attend(const vmheap::Heap& heap, void* cuda_stream, const vmheap::Movable& cache) {
    vmheap::On on = heap.on(cuda_stream);

    // Allocation would make room by itself. Asking first lets that happen before anything is pinned.
    if (on.needs_compact(kWorkspace)) {
        vmheap_compaction report = on.compact_for(kWorkspace);
        std::cout << "the operator moved " << report.moved_blocks << " caches to make room\n";
    }
    std::vector<vmheap::Block> workspace = on.alloc_batch(kWorkspace);
    vmheap::Pinned pinned = cache.pin(on.stream());

    // attention<<<grid, block, 0, cuda_stream>>>(pinned.data<float>(), workspace[0].data<float>(), ...);

    // Both go out of scope with the kernel still running. The heap orders any reuse or move after it.
}

int main(int argc, char** argv) try {
    bool on_gpu = argc > 1 && std::string_view(argv[1]) == "cuda";
    vmheap::Heap heap = on_gpu ? vmheap::Heap::cuda(0, 384 * kMiB) : vmheap::Heap::host(384 * kMiB);
    vmheap::Stream framework_stream = heap.new_stream();  // stands for one that a framework made
    void* cuda_stream = framework_stream.cuda_stream();
    vmheap::On on = heap.on(cuda_stream);

    // The sessions fill the device, and then one in four ends. That leaves holes too small for the workspace.
    std::map<int, vmheap::Movable> caches;
    for (int session = 0; session < 256; session++) {
        caches[session] = on.alloc_movable(kCacheBytes);
        caches[session].write(0, &session, sizeof session);
    }
    for (int session = 1; session < 256; session += 4) caches.erase(session);
    std::cout << "the workspace would take copying " << on.plan(kWorkspace).copied_bytes / kMiB << " MiB\n";

    // An idle moment pays for a part of that, and the operator for the rest.
    vmheap_compaction idle = on.compact({16 * kMiB, std::chrono::milliseconds(5)});
    std::cout << "an idle moment copied " << idle.copied_bytes / kMiB << " MiB\n";
    attend(heap, cuda_stream, caches.at(0));

    for (const auto& [session, cache] : caches) {
        int stored = -1;
        cache.read(0, &stored, sizeof stored);
        if (stored != session) throw std::logic_error("a cache has lost its contents");
    }
    std::cout << "all " << caches.size() << " caches are intact\n";
    return 0;
} catch (const std::exception& error) {
    std::cerr << "vmheap: " << error.what() << '\n';
    return 1;
}
