// Makes one measurement of PyTorch's allocator and prints it as JSON. The allocator is a global
// that reads its mode from the environment, so each measurement is a process of its own.
#include <c10/cuda/CUDACachingAllocator.h>

#include <algorithm>
#include <cmath>
#include <ctime>
#include <fstream>
#include <iostream>
#include <random>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "gpu.h"

// A hook that libtorch_cuda.so would set, and that no header declares.
namespace c10::cuda::_internal {
void setHasPrimaryContext(bool (*has_context)(DeviceIndex));
}

namespace {

using c10::cuda::CUDACachingAllocator::CUDAAllocator;

constexpr int kTimedPasses = 5;

// `Op` and `ROW` in rows.py write these, and have checked them.
enum class Op : uint32_t { kAlloc, kFree, kUse, kSync, kSyncAll, kEmptyCache };
struct Row {
  Op op;
  gpu::Stream stream;
  uint64_t slot;
  uint64_t bytes;
};
static_assert(sizeof(Row) == 24);

double nanos(clockid_t clock) {
  timespec now;
  clock_gettime(clock, &now);
  return now.tv_sec * 1e9 + now.tv_nsec;
}

CUDAAllocator& start_allocator(uint64_t capacity_bytes, gpu::Stream streams) {
  gpu::power_on(capacity_bytes, streams);
  c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex) { return true; });
  CUDAAllocator& allocator = *c10::cuda::CUDACachingAllocator::get();
  allocator.init(1);
  return allocator;
}

std::vector<Row> read_rows(const std::string& path) {
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  if (!file) throw std::runtime_error("cannot open " + path);
  std::vector<Row> rows(file.tellg() / sizeof(Row));
  if (!file.seekg(0).read(reinterpret_cast<char*>(rows.data()), rows.size() * sizeof(Row))) {
    throw std::runtime_error("cannot read " + path);
  }
  return rows;
}

template <typename Field>
Field count_of(const std::vector<Row>& rows, Field Row::*field) {
  return rows.empty() ? 1 : std::ranges::max(rows, {}, field).*field + 1;
}

class Player {
 public:
  Player(const std::string& path, uint64_t capacity_bytes)
      : rows_(read_rows(path)),
        blocks_(count_of(rows_, &Row::slot)),
        allocator_(start_allocator(capacity_bytes, count_of(rows_, &Row::stream))) {}

  // Returns false if memory ran out.
  bool play() {
    try {
      for (const Row& row : rows_) play(row);
      return true;
    } catch (const c10::OutOfMemoryError&) {
      return false;
    }
  }

  // Frees what the trace left live, and keeps the cache warm.
  void rewind() {
    for (void*& block : blocks_) allocator_.raw_delete(std::exchange(block, nullptr));
    gpu::finish_all();
  }

  size_t ops() const {
    return std::ranges::count_if(rows_, [](const Row& row) { return row.op <= Op::kUse; });
  }

  // A call that the stub missed or miscounted shows as a difference from PyTorch's statistics.
  void check_ledger() const {
    const auto reserved = allocator_.getDeviceStats(0).reserved_bytes[0];
    if (static_cast<uint64_t>(reserved.current) != gpu::ledger().held_bytes) {
      throw std::runtime_error("PyTorch has reserved " + std::to_string(reserved.current) +
                               " bytes, but the stub counts " + std::to_string(gpu::ledger().held_bytes));
    }
  }

  // From PyTorch, since the stub also sees pages that a failed attempt to grow gives straight back.
  c10::CachingAllocator::Stat reserved_bytes() const { return allocator_.getDeviceStats(0).reserved_bytes[0]; }

 private:
  void play(const Row& row) {
    void*& block = blocks_[row.slot];
    switch (row.op) {
      case Op::kAlloc: block = allocator_.raw_alloc_with_stream(row.bytes, gpu::handle(row.stream)); break;
      case Op::kFree: allocator_.raw_delete(std::exchange(block, nullptr)); break;
      case Op::kUse: record_stream(block, row.stream); break;
      case Op::kSync: gpu::finish(row.stream); break;
      case Op::kSyncAll: gpu::finish_all(); break;
      case Op::kEmptyCache: allocator_.emptyCache(); break;
    }
  }

  void record_stream(void* block, gpu::Stream stream) {
    // PyTorch ignores a pointer that lacks its deleter, so lend it one that has it.
    c10::DataPtr lent(block, block, allocator_.raw_deleter(), c10::Device(c10::kCUDA, 0));
    allocator_.recordStream(lent, c10::cuda::getStreamFromExternal(gpu::handle(stream), 0));
    static_cast<void>(lent.release_context());
  }

  std::vector<Row> rows_;
  std::vector<void*> blocks_;
  CUDAAllocator& allocator_;
};

void replay(Player player) {
  const bool fits = player.play();
  player.check_ledger();
  const auto reserved = player.reserved_bytes();
  std::cout << "{\"fits\": " << std::boolalpha << fits << ", \"peak_reserved_bytes\": " << reserved.peak
            << ", \"mapped_bytes\": " << reserved.allocated
            << ", \"synchronisations\": " << gpu::ledger().synchronisations
            << ", \"cuda_frees\": " << gpu::ledger().cuda_frees << "}\n";
}

void time_replay(Player player) {
  bool fits = player.play();
  double least = INFINITY;
  for (int pass = 0; fits && pass < kTimedPasses; ++pass) {
    player.rewind();
    const double start = nanos(CLOCK_THREAD_CPUTIME_ID);
    fits = player.play();
    least = std::min(least, nanos(CLOCK_THREAD_CPUTIME_ID) - start);
  }
  player.check_ledger();
  std::cout << "{\"ns_per_op\": " << (fits ? std::to_string(least / player.ops()) : "null") << "}\n";
}

// One thread's live blocks and its replacements, drawn beforehand to keep the generator off the clock.
class Churn {
 public:
  static constexpr size_t kLiveBlocks = 1024;
  static constexpr size_t kPairs = 200'000;

  Churn(CUDAAllocator& allocator, uint64_t seed, double least_bytes, double most_bytes)
      : allocator_(allocator) {
    std::mt19937_64 random(seed);
    std::uniform_real_distribution<double> exponent(std::log2(least_bytes), std::log2(most_bytes));
    const auto draw_bytes = [&] { return static_cast<uint32_t>(std::lround(std::exp2(exponent(random)))); };
    while (blocks_.size() < kLiveBlocks) blocks_.push_back(allocator_.raw_alloc_with_stream(draw_bytes(), nullptr));
    while (pairs_.size() < kPairs) pairs_.push_back({static_cast<uint32_t>(random() % kLiveBlocks), draw_bytes()});
  }

  void run() {
    for (const auto [victim, bytes] : pairs_) {
      allocator_.raw_delete(blocks_[victim]);
      blocks_[victim] = allocator_.raw_alloc_with_stream(bytes, nullptr);
    }
  }

 private:
  struct Pair {
    uint32_t victim;
    uint32_t bytes;
  };

  CUDAAllocator& allocator_;
  std::vector<void*> blocks_;
  std::vector<Pair> pairs_;
};

void time_pairs(uint64_t capacity_bytes, size_t threads, double least_bytes, double most_bytes) {
  CUDAAllocator& allocator = start_allocator(capacity_bytes, 1);
  std::vector<Churn> churns;
  while (churns.size() < threads) churns.emplace_back(allocator, churns.size(), least_bytes, most_bytes);
  for (Churn& churn : churns) churn.run();

  double least = INFINITY, busy_cores = 0;
  for (int pass = 0; pass < kTimedPasses; ++pass) {
    const double wall_start = nanos(CLOCK_MONOTONIC), cpu_start = nanos(CLOCK_PROCESS_CPUTIME_ID);
    std::vector<std::thread> workers;
    for (Churn& churn : churns) workers.emplace_back(&Churn::run, &churn);
    for (std::thread& worker : workers) worker.join();
    const double wall = nanos(CLOCK_MONOTONIC) - wall_start;
    if (wall < least) {
      least = wall;
      busy_cores = (nanos(CLOCK_PROCESS_CPUTIME_ID) - cpu_start) / wall;
    }
  }
  std::cout << "{\"ns_per_pair\": " << least / (threads * Churn::kPairs) << ", \"busy_cores\": " << busy_cores
            << "}\n";
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> args(argv + 1, argv + argc);
  if (args.size() == 3 && args[0] == "replay") {
    replay(Player(args[2], std::stoull(args[1])));
  } else if (args.size() == 3 && args[0] == "time") {
    time_replay(Player(args[2], std::stoull(args[1])));
  } else if (args.size() == 5 && args[0] == "pairs") {
    time_pairs(std::stoull(args[1]), std::stoull(args[2]), std::stod(args[3]), std::stod(args[4]));
  } else {
    throw std::runtime_error("expected replay|time CAPACITY ROWS, or pairs CAPACITY THREADS LEAST MOST");
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
