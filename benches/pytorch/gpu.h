// The imaginary GPU behind the stubbed CUDA calls, as the benchmark controls and observes it.
#pragma once

#include <cstdint>

struct CUstream_st;

namespace gpu {

// Streams are numbered densely. Number 0 is the default stream.
using Stream = uint32_t;

// What the allocator has asked of the device.
struct Ledger {
  uint64_t held_bytes = 0;
  uint64_t synchronisations = 0;  // Of a stream, an event or the device.
  uint64_t cuda_frees = 0;        // Each would wait for the device too.
};

// Must come before any CUDA call.
void power_on(uint64_t capacity_bytes, Stream streams);

const Ledger& ledger();

CUstream_st* handle(Stream stream);

// Completes queued work as the application would, so the ledger does not count it.
void finish(Stream stream);
void finish_all();

}  // namespace gpu
