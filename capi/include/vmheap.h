// vmheap: a GPU memory allocator that defragments. Link with -lvmheap_c.
//
// A call returns VMHEAP_OK, or another status and leaves a message for vmheap_last_error. Results are
// written only on success. Any thread may make any call. Handles are numbers that are never used twice,
// so a null, stale or made-up one is an error. Given with a heap or a pool, a null stream is the heap's
// default stream.
//
// A program compiled against this header works with every later library. For that, pass `sizeof` wherever a
// call takes the size of a struct, zero the options that you do not set, and expect new values in every enum.

#ifndef VMHEAP_H
#define VMHEAP_H

// Generated from capi/src. To update it: UPDATE_HEADER=1 cargo test -p vmheap-capi

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// For a limit of a budget: there is none.
#define VMHEAP_UNLIMITED 18446744073709551615ull

// A GPU.
#define VMHEAP_BACKEND_CUDA 0

// Real host memory, with modelled streams.
#define VMHEAP_BACKEND_HOST 1

// No memory behind the addresses. It decides as the host backend does.
#define VMHEAP_BACKEND_SIM 2

// The program may use a block on the default stream without saying so, as PyTorch's FSDP2 does.
#define VMHEAP_UNDECLARED_USES 1

// Whatever is right under PyTorch's allocator is right on this heap. Freed memory changes stream, or is
// unmapped, only after all work that could have used it, declared or not.
#define VMHEAP_PYTORCH_SEMANTICS 4

// A compaction, or a request that ran out of memory. The levels have the numbers of Python's `logging`.
#define VMHEAP_LOG_INFO 20

// Something that the user should know of, such as a misspelt flag or a recording that has stopped.
#define VMHEAP_LOG_WARNING 30

// A failure that no call could return.
#define VMHEAP_LOG_ERROR 40

// Compaction is off, a guard is held, a capture is open, or there is no request.
#define VMHEAP_RULE_OFF 0

// Peak reserved is under its threshold.
#define VMHEAP_RULE_LITTLE_RESERVED 1

// Allocated is under its threshold.
#define VMHEAP_RULE_LITTLE_ALLOCATED 2

// The largest free span exceeds the total requested.
#define VMHEAP_RULE_ONE_SPAN_SUFFICES 3

// The N largest free spans, for N requests, fall short of the total.
#define VMHEAP_RULE_LARGEST_SPANS_FALL_SHORT 4

// The batch was simulated.
#define VMHEAP_RULE_SIMULATED 5

// Nothing says that the batch will not fit.
#define VMHEAP_RULE_UNDECIDED 6

// How many bytes a `vmheap_share_handle` has.
#define VMHEAP_SHARE_HANDLE_SIZE 128

// Rises by one with each release that adds to this interface.
#define VMHEAP_API_VERSION 2

// How a call ended. Any value but `VMHEAP_OK`, known or not, is a failure.
enum vmheap_status
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  // It succeeded.
  VMHEAP_OK = 0,
  // No route makes room for the request. The message says what would help.
  VMHEAP_OUT_OF_MEMORY = 1,
  // An argument is out of range, or belongs to another heap or device.
  VMHEAP_INVALID_ARGUMENT = 2,
  // A pointer or handle is null.
  VMHEAP_NULL_POINTER = 3,
  // A pointer or handle is not a live one: it never came from here, or it was freed already.
  VMHEAP_UNKNOWN_POINTER = 4,
  // A `FLAGS_*` variable or an option has a value that is not allowed.
  VMHEAP_BAD_SETTING = 5,
  // There is no CUDA driver, or no GPU that vmheap can use.
  VMHEAP_UNAVAILABLE = 6,
  // The driver failed a call. The heap is whole.
  VMHEAP_DRIVER_ERROR = 7,
  // The CUDA context is lost, and the heap with it.
  VMHEAP_CONTEXT_LOST = 8,
  // Not now: a capture is open, the pool is asleep, or this process is a forked child.
  VMHEAP_WRONG_STATE = 9,
  // A trace could not be written.
  VMHEAP_IO_ERROR = 10,
  // A bug in vmheap. A heap that met it in the middle of a change refuses all later calls.
  VMHEAP_INTERNAL_ERROR = 11,
  // A block could not be exported or imported, as when the other process is gone. The message says why.
  VMHEAP_SHARING_ERROR = 12,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum vmheap_status vmheap_status;
#else
typedef uint32_t vmheap_status;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// What happened. Ignore a kind that you do not know.
enum vmheap_event_kind
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  // A block was allocated.
  VMHEAP_EVENT_ALLOCATE = 0,
  // A block was freed.
  VMHEAP_EVENT_FREE = 1,
  // A freed block's memory can be used again: at once, or when its streams and graphs are done.
  VMHEAP_EVENT_REUSABLE = 2,
  // A chunk of physical memory was taken from the driver.
  VMHEAP_EVENT_RESERVE = 3,
  // A chunk was given back.
  VMHEAP_EVENT_RELEASE = 4,
  // A chunk was mapped at an address. For a time it may have several.
  VMHEAP_EVENT_MAP = 5,
  // A chunk was unmapped from an address.
  VMHEAP_EVENT_UNMAP = 6,
  // A movable block was given another address.
  VMHEAP_EVENT_MOVE = 7,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum vmheap_event_kind vmheap_event_kind;
#else
typedef uint32_t vmheap_event_kind;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// What a span's bytes are. Take a state that you do not know as neither live nor free.
enum vmheap_span_state
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  // A block.
  VMHEAP_SPAN_LIVE = 0,
  // Freed, but perhaps still in use by another stream or a graph.
  VMHEAP_SPAN_AWAITING = 1,
  // Ready for its stream.
  VMHEAP_SPAN_FREE = 2,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum vmheap_span_state vmheap_span_state;
#else
typedef uint32_t vmheap_span_state;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// Memory owned through a handle, which keeps the heap's memory alive even past `vmheap_heap_destroy`.
// Unlike an address, a handle is never used again, so a second free is always caught.
typedef struct vmheap_block vmheap_block;

// An announced capture. While one is open, the heap only grows.
typedef struct vmheap_capture vmheap_capture;

// A pool's live pointers at one moment.
typedef struct vmheap_checkpoint vmheap_checkpoint;

// The heap's side of a captured graph. Keep it for as long as the graph can be launched.
typedef struct vmheap_graph vmheap_graph;

// Holds off compaction.
typedef struct vmheap_guard vmheap_guard;

// The memory of one device.
typedef struct vmheap_heap vmheap_heap;

// Another process's block, mapped into this one. It stays valid whatever becomes of the block or the exporter.
typedef struct vmheap_imported vmheap_imported;

// Keeps a function listening.
typedef struct vmheap_listener vmheap_listener;

// Memory that compaction may move whenever it is not pinned, so only a pin tells its address. It keeps the
// heap's memory alive even past `vmheap_heap_destroy`.
typedef struct vmheap_movable vmheap_movable;

// A block held still for work on one stream. Queue that work before `vmheap_unpin`. The memory stays valid
// until then, even if the block is freed, or the stream's or the heap's handle is destroyed.
typedef struct vmheap_pinned vmheap_pinned;

// Addresses of their own, sharing a heap's capacity.
typedef struct vmheap_pool vmheap_pool;

// Writes a heap's calls to a file that `vmheap replay` can run.
typedef struct vmheap_recorder vmheap_recorder;

// Keeps the same physical memory behind some bytes of a block.
typedef struct vmheap_registration vmheap_registration;

// A queue of device work. Make one for each CUDA stream; any heap may be given it.
typedef struct vmheap_stream vmheap_stream;

// What the predictor says of a batch, and why. The figures are 0 where rule 0, 1 or 2 decided.
typedef struct vmheap_prediction {
  // The answer.
  bool needs_compact;
  // The number of the rule that gave it, as in the operator guide.
  uint32_t rule;
  // The rounded total requested.
  uint64_t requested_bytes;
  // The stream's largest free span.
  uint64_t largest_free_bytes;
} vmheap_prediction;

// Driver work. It is part of another struct, so it never grows.
typedef struct vmheap_work {
  // Chunks created.
  uint64_t created;
  // Chunks mapped.
  uint64_t mapped;
  // Chunks unmapped.
  uint64_t unmapped;
  // Chunks released.
  uint64_t released;
  // Bytes mapped beyond the growth of peak reserved.
  uint64_t remapped_bytes;
  // Times that the heap made the host wait for the device.
  uint64_t host_waits;
  // Times that it made a stream wait for another.
  uint64_t stream_waits;
  // Events that it recorded.
  uint64_t events_recorded;
  // The time that all this takes by the cost model. Not measured.
  double modelled_ms;
} vmheap_work;

// What making room did or, from `vmheap_plan`, would do.
typedef struct vmheap_compaction {
  // The request now fits.
  bool fits;
  // Bytes in the free chunks that changed address.
  uint64_t relocated_bytes;
  // The stream's largest free span before.
  uint64_t largest_free_before;
  // The same afterwards.
  uint64_t largest_free_after;
  // Reserved bytes before.
  uint64_t reserved_before;
  // The same afterwards.
  uint64_t reserved_after;
  // What it cost.
  struct vmheap_work work;
  // The rounded total that room was wanted for, or 0 if no sizes were given.
  uint64_t requested_bytes;
  // Bytes of movable blocks that were copied.
  uint64_t copied_bytes;
  // Movable blocks that changed address.
  uint64_t moved_blocks;
} vmheap_compaction;

// A `CUstream` or `cudaStream_t` of a GPU's primary context. Null is the legacy default stream.
//
// A stream that is not `permanent` must be valid during the call that it is passed to, until the pointers
// that were recorded on it are freed, while a checkpoint holds a pointer of its, and until the first call
// after a capture on it. It costs a few driver calls each time, since a new stream may have the handle of one
// that was destroyed.
typedef struct vmheap_cuda_stream {
  // The stream.
  void *handle;
  // The number of its GPU.
  uint32_t device;
  // It is never destroyed.
  bool permanent;
} vmheap_cuda_stream;

// What a heap knows of a live pointer.
typedef struct vmheap_block_info {
  // The pointer.
  void *pointer;
  // Its size after rounding.
  uint64_t size;
  // The size that was asked for.
  uint64_t requested;
  // The `vmheap_stream_id` of the stream that it belongs to.
  uint64_t stream;
  // The `vmheap_pool_id` of its pool.
  uint64_t pool;
  // The number of its GPU.
  uint64_t device;
} vmheap_block_info;

// How a tensor lies in a block: in row-major order, with no gaps.
typedef struct vmheap_tensor_layout {
  // The length of each dimension.
  const int64_t *shape;
  // How many dimensions there are, at most 64.
  uint64_t dimensions;
  // The first element's distance from the start of the block, in bytes. It is a multiple of an element's size.
  uint64_t offset;
  // A `DLDataTypeCode`, such as 0 for a signed integer, 1 for an unsigned one and 2 for a float.
  uint32_t type_code;
  // The bits in an element: 8, 16, 32, 64 or 128.
  uint32_t type_bits;
} vmheap_tensor_layout;

// Something that happened in a heap. It is valid only during the call that it is passed to.
typedef struct vmheap_event {
  // What.
  vmheap_event_kind kind;
  // Where, or 0.
  uint64_t address;
  // The rounded size.
  uint64_t size;
  // For an allocation or a free, the size before rounding.
  uint64_t requested;
  // The `vmheap_stream_id` of the stream concerned, or 0.
  uint64_t stream;
  // The `vmheap_pool_id` of the pool concerned.
  uint64_t pool;
  // For a move, the block's address before.
  uint64_t from;
} vmheap_event;

// What to make a heap on. All zeros is GPU 0, with its legacy stream as the default.
typedef struct vmheap_options {
  // One of `VMHEAP_BACKEND_*`.
  uint32_t backend;
  // The GPU's number. It is ignored if there is a `default_stream`, and by the other backends.
  uint32_t device;
  // On a GPU, the heap's default stream. Null is the legacy stream, and the other backends' only choice.
  const struct vmheap_stream *default_stream;
  // Bytes that the heap may reserve. 0 is the whole GPU, or 80 GiB on the other backends.
  uint64_t capacity;
  // Bits that turn features on: `VMHEAP_UNDECLARED_USES` and `VMHEAP_PYTORCH_SEMANTICS`.
  uint64_t features;
} vmheap_options;

// A message of the log.
typedef struct vmheap_log_message {
  // One line of text, with no line ending. From `vmheap_log_take`, null means that the queue is empty.
  const char *text;
  // When it arose, in seconds since 1970.
  double time;
  // One of `VMHEAP_LOG_*`.
  uint64_t level;
} vmheap_log_message;

// The chunks under a registration. They lie side by side, and each is one physical allocation of the driver's.
typedef struct vmheap_chunks {
  // Where the first begins, which is at or below the registered bytes.
  uint64_t address;
  // The size of each.
  uint64_t chunk_size;
  // How many there are.
  uint64_t count;
} vmheap_chunks;

// What a framework calls a pool. All zeros is the default pool.
typedef struct vmheap_pool_name {
  // The first half.
  uint64_t first;
  // The second half.
  uint64_t second;
} vmheap_pool_name;

// Decides which allocations a route takes. Its functions may run on any thread, on several at once, and
// must not call the library.
typedef struct vmheap_filter {
  // Whether to take an allocation on this stream. It runs on the allocating thread.
  bool (*takes)(void *context, void *cuda_stream);
  // Called once when the filter is no longer needed, also if the call that was given it fails. May be null.
  void (*destroy)(void *context);
  // Passed to both.
  void *context;
} vmheap_filter;

// What another process needs to import a block. Send it the bytes by any means. They are a secret: any process
// of the same user that has them can read and write the block.
typedef struct vmheap_share_handle {
  // Equal exactly for the same export of the same block.
  uint8_t bytes[VMHEAP_SHARE_HANDLE_SIZE];
} vmheap_share_handle;

// The imports of one export. Each call of `vmheap_import` counts once.
typedef struct vmheap_import_counts {
  // Those that other processes hold now.
  uint64_t open;
  // Those, in all, whose process ended without closing them.
  uint64_t abandoned;
} vmheap_import_counts;

// A run of bytes in one state. It is valid only during the call that it is passed to.
typedef struct vmheap_span {
  // Its first address.
  uint64_t address;
  // How many bytes.
  uint64_t size;
  // For a block, its size before rounding.
  uint64_t requested;
  // The `vmheap_stream_id` of the stream that it belongs to.
  uint64_t stream;
  // The `vmheap_pool_id` of its pool.
  uint64_t pool;
  // The first address of its arena, where the chunks begin.
  uint64_t arena;
  // The size of those chunks.
  uint64_t chunk_size;
  // What it is.
  vmheap_span_state state;
  // Its arena serves small requests.
  bool small;
  // Its pool is asleep, so it has no physical memory.
  bool asleep;
} vmheap_span;

// A number of bytes. It is part of other structs, so it never grows.
typedef struct vmheap_usage {
  // Now.
  uint64_t current;
  // The most since the last reset.
  uint64_t peak;
} vmheap_usage;

// A heap's memory.
typedef struct vmheap_stats {
  // What live blocks asked for.
  struct vmheap_usage requested;
  // What they got, after rounding.
  struct vmheap_usage allocated;
  // Allocated, plus freed blocks that await a stream or a graph.
  struct vmheap_usage active;
  // Physical memory held.
  struct vmheap_usage reserved;
  // Non-empty blocks ever allocated.
  uint64_t allocations;
  // Those freed.
  uint64_t frees;
  // Requests that ran out of memory.
  uint64_t failures;
} vmheap_stats;

// A figure that rises and falls. It is part of other structs, so it never grows.
typedef struct vmheap_tally {
  // Now.
  uint64_t current;
  // The most since the last reset.
  uint64_t peak;
  // The sum of all its rises.
  uint64_t added;
  // The sum of all its falls.
  uint64_t removed;
} vmheap_tally;

// The figures for a range of sizes. It is part of another struct, so it never grows.
typedef struct vmheap_size_class {
  // Live pointers.
  struct vmheap_tally blocks;
  // Their bytes, after rounding.
  struct vmheap_tally allocated_bytes;
  // Their bytes, before rounding.
  struct vmheap_tally requested_bytes;
  // Live pointers, and freed ones that await a stream or a graph.
  struct vmheap_tally active_blocks;
  // The bytes of those.
  struct vmheap_tally active_bytes;
  // Physical memory held.
  struct vmheap_tally reserved_bytes;
  // Runs of mapped addresses.
  struct vmheap_tally segments;
  // Runs of free bytes.
  struct vmheap_tally free_spans;
  // Free bytes that share a chunk with a block, and so cannot be given back.
  struct vmheap_tally stranded_bytes;
} vmheap_size_class;

// A heap's pointers and memory by size, as PyTorch's `memory_stats` has them. Sleeping pools are left out.
typedef struct vmheap_breakdown {
  // All sizes.
  struct vmheap_size_class all;
  // Up to 1 MiB.
  struct vmheap_size_class small;
  // The rest.
  struct vmheap_size_class large;
} vmheap_breakdown;

// The figures that say whether vmheap helped a job, and what it cost. Those described as totals never fall.
typedef struct vmheap_metrics {
  // The most that the heap may reserve.
  uint64_t capacity_bytes;
  // Physical memory held.
  uint64_t reserved_bytes;
  // The most of that since the peaks were reset.
  uint64_t peak_reserved_bytes;
  // Bytes in live blocks, after rounding.
  uint64_t allocated_bytes;
  // The most of those since the peaks were reset.
  uint64_t peak_allocated_bytes;
  // Bytes in freed blocks that a stream or a graph may still be using.
  uint64_t awaiting_bytes;
  // Free bytes that share a chunk with something else, and so cannot be remapped or given back.
  uint64_t stranded_bytes;
  // The total of non-empty blocks allocated.
  uint64_t allocations;
  // The total of requests that ran out of memory.
  uint64_t failures;
  // The total of requests that only defragmenting could serve: no free span held them, and the heap could not have
  // grown by enough. A batch counts once.
  uint64_t rescued_requests;
  // The total of calls that moved free chunks or blocks to make room, whether asked to or for an allocation.
  uint64_t compactions;
  // The total of bytes in free chunks that the driver mapped at a new address. Unlike `remapped_bytes`, it
  // leaves out memory that was given back, by a trim or a sleep, and later taken again.
  uint64_t defrag_remapped_bytes;
  // The total of bytes copied to move blocks.
  uint64_t copied_bytes;
  // The total of movable blocks that were given another address.
  uint64_t moved_blocks;
  // The total of times that the heap made the host wait for the device.
  uint64_t host_waits;
  // The total of times that it made a stream wait for another.
  uint64_t stream_waits;
  // The total of stalls: calls to the heap that spent time in the driver, or waited for the device.
  uint64_t stalls;
  // The total measured time in the driver's calls that create, map, unmap, release, copy or count memory.
  double driver_seconds;
  // The total measured time for which the host waited for the device.
  double wait_seconds;
  // The most of both that one call has taken since the peaks were reset.
  double longest_stall_seconds;
} vmheap_metrics;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Allocates a block. Size 0 gives a handle too, whose pointer is null.
vmheap_status vmheap_block_alloc(struct vmheap_heap *heap,
                                 struct vmheap_stream *stream,
                                 uint64_t size,
                                 struct vmheap_block **block);

// Its first byte, which never moves.
vmheap_status vmheap_block_pointer(struct vmheap_block *block, void **pointer);

// The size that was asked for.
vmheap_status vmheap_block_size(struct vmheap_block *block, uint64_t *size);

// Declares that `stream`, which may not be null, uses the block until it is freed.
vmheap_status vmheap_block_record_stream(struct vmheap_block *block, struct vmheap_stream *stream);

// `vmheap_pin` for a block. `stream` may not be null.
vmheap_status vmheap_block_pin(struct vmheap_block *block,
                               struct vmheap_stream *stream,
                               struct vmheap_pinned **pinned);

// Frees the block.
vmheap_status vmheap_block_free(struct vmheap_block *block);

// Whether to call `vmheap_compact_for` before allocating `sizes`. Allocation makes room by itself, so this
// only chooses when to pay.
//
// # Safety
// `sizes` has `count` elements, and `prediction` has `prediction_size` bytes.
vmheap_status vmheap_predict(struct vmheap_heap *heap,
                             struct vmheap_stream *stream,
                             const uint64_t *sizes,
                             size_t count,
                             struct vmheap_prediction *prediction,
                             size_t prediction_size);

// Whether allocating `sizes` in order would find a free span every time. It changes nothing.
//
// # Safety
// `sizes` has `count` elements.
vmheap_status vmheap_try_alloc_batch(struct vmheap_heap *heap,
                                     struct vmheap_stream *stream,
                                     const uint64_t *sizes,
                                     size_t count,
                                     bool *fits);

// What `vmheap_compact_for` would cost and gain. It changes nothing, and takes time in proportion to the number
// of blocks.
//
// # Safety
// `sizes` has `count` elements, and `report` has `report_size` bytes.
vmheap_status vmheap_plan(struct vmheap_heap *heap,
                          struct vmheap_stream *stream,
                          const uint64_t *sizes,
                          size_t count,
                          struct vmheap_compaction *report,
                          size_t report_size);

// Makes room for `sizes` now. If there is none to be made, the call succeeds and `fits` is false.
//
// # Safety
// `sizes` has `count` elements, and `report` has `report_size` bytes.
vmheap_status vmheap_compact_for(struct vmheap_heap *heap,
                                 struct vmheap_stream *stream,
                                 const uint64_t *sizes,
                                 size_t count,
                                 struct vmheap_compaction *report,
                                 size_t report_size);

// `vmheap_compact_for`, unless it would copy more bytes, or take more microseconds by the cost model, than these
// limits. Then it does nothing, and `fits` is false. Either limit may be `VMHEAP_UNLIMITED`.
//
// # Safety
// `sizes` has `count` elements, and `report` has `report_size` bytes.
vmheap_status vmheap_compact_for_within(struct vmheap_heap *heap,
                                        struct vmheap_stream *stream,
                                        const uint64_t *sizes,
                                        size_t count,
                                        uint64_t max_copied_bytes,
                                        uint64_t max_modelled_us,
                                        struct vmheap_compaction *report,
                                        size_t report_size);

// Gathers as much free memory as it can into one span, without growing.
//
// # Safety
// `report` has `report_size` bytes.
vmheap_status vmheap_compact(struct vmheap_heap *heap,
                             struct vmheap_stream *stream,
                             struct vmheap_compaction *report,
                             size_t report_size);

// Gathers as much free memory as it can while copying at most `max_copied_bytes`, and taking at most
// `max_modelled_us` microseconds by the cost model. Either may be `VMHEAP_UNLIMITED`. The next call goes on from there.
//
// # Safety
// `report` has `report_size` bytes.
vmheap_status vmheap_compact_within(struct vmheap_heap *heap,
                                    struct vmheap_stream *stream,
                                    uint64_t max_copied_bytes,
                                    uint64_t max_modelled_us,
                                    struct vmheap_compaction *report,
                                    size_t report_size);

// Another handle to the pool's heap, with which the calls that allocate, predict or make room act in the pool.
// The other calls act on the whole heap. Give it up with `vmheap_heap_destroy`, which then frees no pointer.
vmheap_status vmheap_pool_as_heap(struct vmheap_pool *pool,
                                  struct vmheap_heap **heap);

// The largest request that would succeed now, by any route.
vmheap_status vmheap_available(struct vmheap_heap *heap, struct vmheap_stream *stream, uint64_t *bytes);

// While any guard lives, the predictor says no and no block moves. Growing and remapping go on.
vmheap_status vmheap_no_compact(struct vmheap_heap *heap, struct vmheap_guard **guard);

// Ends a guard.
vmheap_status vmheap_guard_destroy(struct vmheap_guard *guard);

// The process's shared heap on GPU number `device`, for the calls that take a heap. It is made at its first
// use, with `VMHEAP_PYTORCH_SEMANTICS`, and cannot be destroyed.
vmheap_status vmheap_device_heap(uint32_t device, struct vmheap_heap **heap);

// `vmheap_alloc` on the shared heap of the stream's GPU, in the pool that a route chooses.
//
// # Safety
// The stream lives as `vmheap_cuda_stream` says.
vmheap_status vmheap_device_alloc(struct vmheap_cuda_stream stream, uint64_t size, void **pointer);

// `vmheap_free` on whichever shared heap has the pointer.
vmheap_status vmheap_device_free(void *pointer);

// `vmheap_record_stream` on whichever shared heap has the pointer. The stream may be of another GPU.
//
// # Safety
// The stream lives as `vmheap_cuda_stream` says.
vmheap_status vmheap_device_record_stream(void *pointer, struct vmheap_cuda_stream stream);

// `vmheap_describe` on whichever shared heap has the pointer.
//
// # Safety
// `info` has `info_size` bytes.
vmheap_status vmheap_device_describe(void *pointer, struct vmheap_block_info *info, size_t info_size);

// A new handle to the stream as its GPU's shared heap knows it, for the calls that take one. Give it up
// with `vmheap_stream_destroy`, and do not retire it.
//
// # Safety
// The stream lives as `vmheap_cuda_stream` says, and during the calls that the handle is passed to.
vmheap_status vmheap_device_stream(struct vmheap_cuda_stream stream, struct vmheap_stream **handle);

// The CUDA stream that the shared heap's spans and events know by `id`. It is `VMHEAP_INVALID_ARGUMENT` if
// the stream has been forgotten, as those that are not permanent eventually are. A listener may call this.
vmheap_status vmheap_device_stream_of_id(uint32_t device, uint64_t id, void **cuda_stream);

// Makes a DLPack tensor of pinned memory: a `DLManagedTensorVersioned` if `versioned`, and otherwise a
// `DLManagedTensor`. The pin is shared, as by `vmheap_pinned_share`, and lasts at least until the tensor's deleter
// is called. Any thread may call that, at any time.
//
// # Safety
// `layout` has `layout_size` bytes, and its shape has as many elements as it says.
vmheap_status vmheap_pinned_to_dlpack(struct vmheap_pinned *pinned,
                                      struct vmheap_stream *consumer,
                                      const struct vmheap_tensor_layout *layout,
                                      size_t layout_size,
                                      bool versioned,
                                      void **tensor);

// The destructor for a Python capsule that holds such a tensor. It deletes the tensor unless an importer has
// taken it, which an importer says by renaming the capsule.
//
// # Safety
// `capsule` is a `PyObject` whose pointer came from `vmheap_pinned_to_dlpack`, under DLPack's name for that kind
// of tensor. The thread holds the interpreter's lock.
void vmheap_dlpack_capsule_destructor(void *capsule);

// Calls `hear` with each later event, in order and one at a time, on whichever thread finds events waiting.
// It may call the library. Allocation is slower while anything listens.
vmheap_status vmheap_listen(struct vmheap_heap *heap,
                            void (*hear)(const struct vmheap_event *event, void *context),
                            void *context,
                            struct vmheap_listener **listener);

// Ends the listening. Another thread that is in a call to the heap may still deliver earlier events, so
// keep the `context` until such calls have returned.
vmheap_status vmheap_listener_destroy(struct vmheap_listener *listener);

// Announces a capture, before the driver's begins. Until it ends, `stream` and the streams that join it
// allocate from `pool`.
vmheap_status vmheap_capture_begin(struct vmheap_pool *pool,
                                   struct vmheap_stream *stream,
                                   struct vmheap_capture **capture);

// Says that the driver's capture has ended, well or badly, and exchanges the handle for a graph's.
vmheap_status vmheap_capture_end(struct vmheap_capture *capture, struct vmheap_graph **graph);

// Holds the memory of a live pointer from outside the capture for the graph's life, even once it is freed.
vmheap_status vmheap_graph_keep(struct vmheap_graph *graph, struct vmheap_heap *heap, void *pointer);

// Waits for the device, since a launch may be running, and lets go of the graph's memory.
vmheap_status vmheap_graph_destroy(struct vmheap_graph *graph);

// Makes a heap, tuned by the `FLAGS_*` variables.
//
// # Safety
// `options` has `options_size` bytes.
vmheap_status vmheap_heap_create(const struct vmheap_options *options,
                                 size_t options_size,
                                 struct vmheap_heap **heap);

// Frees every pointer of the heap. Its memory goes back once its blocks, pools and graphs are gone too.
vmheap_status vmheap_heap_destroy(struct vmheap_heap *heap);

// What the heap runs on: one of `VMHEAP_BACKEND_*`, and the number of its GPU or else 0.
vmheap_status vmheap_heap_device(struct vmheap_heap *heap, uint32_t *backend, uint32_t *device);

// Makes a stream on the heap's device: a non-blocking CUDA stream, or a modelled one.
vmheap_status vmheap_stream_create(struct vmheap_heap *heap, struct vmheap_stream **stream);

// Waits for the wholly free chunks and gives them back to the driver. `released` is in bytes.
vmheap_status vmheap_trim(struct vmheap_heap *heap, uint64_t *released);

// Caps the capacity at a fraction of the device, from 0 to 1. Memory that is already reserved stays so
// until `vmheap_trim`.
vmheap_status vmheap_set_memory_fraction(struct vmheap_heap *heap, double fraction);

// The most bytes that the heap may reserve.
vmheap_status vmheap_capacity(struct vmheap_heap *heap, uint64_t *bytes);

// Lets GPU number `peer` read and write all the heap's memory. The runtime's peer access does not cover it.
vmheap_status vmheap_allow_peer(struct vmheap_heap *heap, uint32_t peer);

// Says that a training step or a request has ended. Recorders note it. The heap itself finds the ends of
// steps without it.
vmheap_status vmheap_mark_step(struct vmheap_heap *heap);

// Recounts the heap's books. If they are wrong, that is `VMHEAP_INTERNAL_ERROR`.
vmheap_status vmheap_validate(struct vmheap_heap *heap);

// A new handle to the heap's stream for a `CUstream` or `cudaStream_t` of its GPU. The heap adopts each CUDA stream
// once, however often it is named. Give the handle up with `vmheap_stream_destroy`, and do not retire it.
//
// Unless it is `permanent`, the CUDA stream may be destroyed without notice, even before the blocks that were
// allocated, moved or pinned on it. On a heap with no GPU, null is the default stream and anything else an error.
//
// # Safety
// The CUDA stream lives as `vmheap_cuda_stream` says, and during the calls that the handle is passed to.
vmheap_status vmheap_stream_of(struct vmheap_heap *heap,
                               void *cuda_stream,
                               bool permanent,
                               struct vmheap_stream **stream);

// `vmheap_device_alloc` for a library that does not announce its captures. If the stream is being captured and
// nobody has called `vmheap_device_route_capture`, it is `VMHEAP_WRONG_STATE`: the heap could not keep the
// memory for the graph.
//
// Outside a capture it ignores routes. A route's pool is another framework's, which may free or discard all that is in it.
//
// # Safety
// The stream lives as `vmheap_cuda_stream` says.
vmheap_status vmheap_device_alloc_checked(struct vmheap_cuda_stream stream,
                                          uint64_t size,
                                          void **pointer);

// `vmheap_device_free` after the work so far on `stream`, as in `cudaFreeAsync`. That may be another stream than
// the one that allocated the pointer, which may have been destroyed.
//
// # Safety
// The stream lives as `vmheap_cuda_stream` says.
vmheap_status vmheap_device_free_on(void *pointer,
                                    struct vmheap_cuda_stream stream);

// From now on, calls `hear` with each message of at least `level`, from all heaps. If `hear` is null they go to standard
// error, as warnings do until this is called.
//
// `hear` runs on the thread whose call caused the message, perhaps on several at once, and must not call the library.
// The message is valid only until it returns. Keep an earlier `context` until the calls that other threads are making
// to the library have returned.
vmheap_status vmheap_log_to(uint32_t level,
                            void (*hear)(const struct vmheap_log_message *message, void *context),
                            void *context);

// From now on, keeps each message of at least `level` in a new queue for `vmheap_log_take`. Use this if hearing of one
// would need a lock, such as Python's. The queue holds 4,096 messages, and says so if it has dropped any. A forked child
// prints its warnings, until it asks for a queue of its own.
vmheap_status vmheap_log_to_queue(uint32_t level);

// Whether `vmheap_log_take` may find a message. It takes no lock, so it can be asked after every call.
bool vmheap_log_has_messages(void);

// Takes the oldest message of at least `level` from the queue, and drops those before it. It does not wait. The text is
// valid until this thread takes another.
//
// # Safety
// `message` has `message_size` bytes.
vmheap_status vmheap_log_take(uint32_t level,
                              struct vmheap_log_message *message,
                              size_t message_size);

// Allocates `size` bytes for work on `stream`, making room if need be. The pointer is a multiple of 512.
// Size 0 gives null, which is not to be freed.
vmheap_status vmheap_alloc(struct vmheap_heap *heap,
                           struct vmheap_stream *stream,
                           uint64_t size,
                           void **pointer);

// Allocates all the sizes in order, or none.
//
// # Safety
// `sizes` and `pointers` each have `count` elements.
vmheap_status vmheap_alloc_batch(struct vmheap_heap *heap,
                                 struct vmheap_stream *stream,
                                 const uint64_t *sizes,
                                 size_t count,
                                 void **pointers);

// Frees a pointer. The stream that allocated it can reuse it at once, unless another was recorded on it.
vmheap_status vmheap_free(struct vmheap_heap *heap, void *pointer);

// Frees a pointer that `current` may have used without saying so. Its own stream can reuse it at once, but
// it changes stream, or is unmapped, only after the work now queued on `current`.
vmheap_status vmheap_free_from(struct vmheap_heap *heap, void *pointer, struct vmheap_stream *current);

// Declares that `stream` uses the memory until it is freed, as in PyTorch.
vmheap_status vmheap_record_stream(struct vmheap_heap *heap, void *pointer, struct vmheap_stream *stream);

// Declares that the work queued on `stream` so far uses the memory, as in Paddle.
vmheap_status vmheap_finish_on(struct vmheap_heap *heap, void *pointer, struct vmheap_stream *stream);

// Looks a pointer up, in constant time.
//
// # Safety
// `info` has `info_size` bytes.
vmheap_status vmheap_describe(struct vmheap_heap *heap,
                              void *pointer,
                              struct vmheap_block_info *info,
                              size_t info_size);

// Allocates a movable block, making room if need be. Size 0 gives a handle too.
vmheap_status vmheap_movable_alloc(struct vmheap_heap *heap,
                                   struct vmheap_stream *stream,
                                   uint64_t size,
                                   struct vmheap_movable **movable);

// Allocates a movable block for each size, in order, or none.
//
// # Safety
// `sizes` and `movables` each have `count` elements.
vmheap_status vmheap_movable_alloc_batch(struct vmheap_heap *heap,
                                         struct vmheap_stream *stream,
                                         const uint64_t *sizes,
                                         size_t count,
                                         struct vmheap_movable **movables);

// The size that was asked for.
vmheap_status vmheap_movable_size(struct vmheap_movable *movable, uint64_t *size);

// Holds the block still for work on `stream`, until `vmheap_unpin`. That work comes after every earlier move.
// A null stream is the heap's default stream.
vmheap_status vmheap_movable_pin(struct vmheap_movable *movable,
                                 struct vmheap_stream *stream,
                                 struct vmheap_pinned **pinned);

// Copies `count` bytes at `offset` to the host, after the work of the block's own stream, and waits for them.
//
// # Safety
// `into` has `count` bytes.
vmheap_status vmheap_movable_read(struct vmheap_movable *movable, uint64_t offset, void *into, size_t count);

// Copies `count` bytes from the host to `offset`, after the work of the block's own stream, and waits for them.
//
// # Safety
// `from` has `count` bytes.
vmheap_status vmheap_movable_write(struct vmheap_movable *movable,
                                   uint64_t offset,
                                   const void *from,
                                   size_t count);

// Frees the block. If it is pinned, its memory stays where it is, and goes to nobody, until the last unpin.
vmheap_status vmheap_movable_free(struct vmheap_movable *movable);

// Lends a pointer's memory to `stream`, until `vmheap_unpin`. The first pin on a stream other than the one that
// allocated it makes `stream` wait for that one.
vmheap_status vmheap_pin(struct vmheap_heap *heap,
                         void *pointer,
                         struct vmheap_stream *stream,
                         struct vmheap_pinned **pinned);

// The block's first byte while the pin lasts, or null if the block is empty.
vmheap_status vmheap_pinned_pointer(struct vmheap_pinned *pinned, void **pointer);

// The size that was asked for.
vmheap_status vmheap_pinned_size(struct vmheap_pinned *pinned, uint64_t *size);

// Readies the pin for code that will not say which streams it uses: its end then waits for the work of every
// stream of the GPU. Unless `consumer` is null, that stream waits for the work so far on the pin's stream.
vmheap_status vmheap_pinned_share(struct vmheap_pinned *pinned, struct vmheap_stream *consumer);

// Ends the pin, and does not wait. The block moves, or its memory is reused, only after the work that has been
// queued on the pin's stream so far. If there are DLPack tensors of the pin, it ends with the last of them.
vmheap_status vmheap_unpin(struct vmheap_pinned *pinned);

// Makes a pool.
vmheap_status vmheap_pool_create(struct vmheap_heap *heap, struct vmheap_pool **pool);

// Gives up the handle, and the pool's free memory unless a graph needs it. Its pointers stay valid.
vmheap_status vmheap_pool_destroy(struct vmheap_pool *pool);

// The number by which spans and events name it. The heap's default pool is 0.
vmheap_status vmheap_pool_id(struct vmheap_pool *pool, uint64_t *id);

// `vmheap_alloc` in a pool. Free the pointer with `vmheap_free`.
vmheap_status vmheap_pool_alloc(struct vmheap_pool *pool,
                                struct vmheap_stream *stream,
                                uint64_t size,
                                void **pointer);

// Calls `visit` with each of the pool's live pointers at one moment, in address order. The struct is valid
// only during that call, which may call the library.
vmheap_status vmheap_pool_visit_blocks(struct vmheap_pool *pool,
                                       void (*visit)(const struct vmheap_block_info *block, void *context),
                                       void *context);

// `vmheap_trim` for one pool.
vmheap_status vmheap_pool_trim(struct vmheap_pool *pool, uint64_t *released);

// Waits for the device and gives back the pool's physical memory. Its addresses stay, but nothing may touch
// them until it wakes. With `save_contents`, the bytes wait in host memory.
vmheap_status vmheap_pool_sleep(struct vmheap_pool *pool, bool save_contents);

// Backs the same addresses with memory again. If it fails, the pool is still asleep and nothing is lost.
vmheap_status vmheap_pool_wake(struct vmheap_pool *pool);

// Whether it is asleep.
vmheap_status vmheap_pool_is_asleep(struct vmheap_pool *pool, bool *asleep);

// Saves which of the pool's pointers are live. While it lives, every address of the pool keeps its memory.
vmheap_status vmheap_checkpoint_create(struct vmheap_pool *pool, struct vmheap_checkpoint **checkpoint);

// Makes the saved pointers live again, without their contents. Free the newer ones first: if one is in the
// way, nothing is restored.
vmheap_status vmheap_checkpoint_restore(struct vmheap_checkpoint *checkpoint);

// Forgets a checkpoint.
vmheap_status vmheap_checkpoint_destroy(struct vmheap_checkpoint *checkpoint);

// Starts a new file in `folder`, with the blocks that are live now. `FLAGS_vmm_record_dir` does the same for
// a heap's whole life.
//
// # Safety
// `folder` is a C string.
vmheap_status vmheap_recorder_start(struct vmheap_heap *heap,
                                    const char *folder,
                                    struct vmheap_recorder **recorder);

// Like `vmheap_recorder_start`, but keeps only the newest `events`, in memory, so that it can stay on for weeks. It writes
// them whenever a request runs out of memory, and when it is saved or finished.
//
// # Safety
// `folder` is a C string.
vmheap_status vmheap_recorder_keep_last(struct vmheap_heap *heap,
                                        const char *folder,
                                        size_t events,
                                        struct vmheap_recorder **recorder);

// The file's path, valid until the recorder is finished.
vmheap_status vmheap_recorder_path(struct vmheap_recorder *recorder, const char **path);

// Brings the file up to date, and waits until it is on disk. The recording goes on.
vmheap_status vmheap_recorder_save(struct vmheap_recorder *recorder);

// Saves the recording and ends it, and fails if something cut it short. Either way the handle is gone.
vmheap_status vmheap_recorder_finish(struct vmheap_recorder *recorder);

// `vmheap_recorder_save` for the recording that `FLAGS_vmm_record_dir` started. The path is valid as long as the heap.
vmheap_status vmheap_save_recording(struct vmheap_heap *heap,
                                    const char **path);

// Registers `size` bytes from `pointer`, anywhere within one live pointer or block. Call it before NCCL or a
// network card registers them.
//
// Until the registration is destroyed the block is not moved, its pool refuses to sleep, and its chunks are neither
// remapped nor given back. If the block is freed meanwhile, its memory goes to nobody.
//
// In a `vmheap_pool` the range may also span pointers and free memory, which go on being allocated and freed.
// Every address of that pool then keeps its memory.
vmheap_status vmheap_register(struct vmheap_heap *heap,
                              void *pointer,
                              uint64_t size,
                              struct vmheap_registration **registration);

// `vmheap_register` on whichever shared heap has the bytes.
vmheap_status vmheap_device_register(void *pointer, uint64_t size, struct vmheap_registration **registration);

// The chunks that the registered bytes touch.
//
// # Safety
// `chunks` has `chunks_size` bytes.
vmheap_status vmheap_registration_chunks(struct vmheap_registration *registration,
                                         struct vmheap_chunks *chunks,
                                         size_t chunks_size);

// A new file descriptor for one of those chunks, as `cuMemImportFromShareableHandle` takes it, which the caller
// closes. It is for a program that does not use vmheap. Keep the registration until that program has finished.
vmheap_status vmheap_registration_export_chunk(struct vmheap_registration *registration,
                                               uint64_t index,
                                               int *descriptor);

// Withdraws the registration. Call it after NCCL or the network card has deregistered the bytes.
vmheap_status vmheap_registration_destroy(struct vmheap_registration *registration);

// Adds a user to a named pool, which is made if it has none.
vmheap_status vmheap_device_pool_acquire(uint32_t device, struct vmheap_pool_name name);

// Removes a user, and never waits. After the last, the pool's free memory comes back at a trim or when it is
// needed. Its pointers stay valid.
vmheap_status vmheap_device_pool_release(uint32_t device, struct vmheap_pool_name name);

// How many users the pool has, which is 0 if there is no such pool.
vmheap_status vmheap_device_pool_users(uint32_t device, struct vmheap_pool_name name, uint32_t *users);

// Sets whether an allocation that no route takes may use this pool once all else has failed.
vmheap_status vmheap_device_pool_set_fallback(uint32_t device,
                                              struct vmheap_pool_name name,
                                              bool is_fallback);

// A new handle to a named pool, for the calls that take one. Give it up with `vmheap_pool_destroy`.
vmheap_status vmheap_device_pool(uint32_t device, struct vmheap_pool_name name, struct vmheap_pool **pool);

// The name of the pool that the shared heap's spans and events know by `id`, or all zeros if it has none.
// A listener may call this.
vmheap_status vmheap_device_pool_of_id(uint32_t device, uint64_t id, struct vmheap_pool_name *name);

// Calls `visit` with each pool that has users, and the physical bytes that it holds. It may call the library.
vmheap_status vmheap_device_visit_pools(uint32_t device, void (*visit)(struct vmheap_pool_name name,
                                                                       uint64_t reserved_bytes,
                                                                       void *context), void *context);

// Adds a user to the pool, and sends it what `filter` takes until `vmheap_device_route_end`. The newest
// route that takes an allocation wins. `current` is the caller's stream, and gives the GPU.
//
// # Safety
// The stream lives as `vmheap_cuda_stream` says.
vmheap_status vmheap_device_route_begin(struct vmheap_cuda_stream current,
                                        struct vmheap_pool_name name,
                                        struct vmheap_filter filter);

// `vmheap_device_route_begin` for a capture that is about to begin on `origin`, whose allocations it always
// takes. If the capture fails, the route need not be ended nor the pool released: its memory comes back at
// a trim, or when it is needed.
//
// # Safety
// The stream lives as `vmheap_cuda_stream` says.
vmheap_status vmheap_device_route_capture(struct vmheap_cuda_stream origin,
                                          struct vmheap_pool_name name,
                                          struct vmheap_filter filter);

// Ends the calling thread's newest route to the pool or, if it has none, anybody's. The pool keeps the user.
vmheap_status vmheap_device_route_end(uint32_t device, struct vmheap_pool_name name);

// The pool that `vmheap_device_alloc` would choose for this stream now. A framework that serves some pools by
// itself asks this first, so that all its routes keep one order.
//
// # Safety
// The stream lives as `vmheap_cuda_stream` says.
vmheap_status vmheap_device_routed_pool(struct vmheap_cuda_stream stream, struct vmheap_pool_name *name);

// Whether a route's capture is running on the GPU, or is about to begin on another thread.
vmheap_status vmheap_device_is_capturing(uint32_t device, bool *is_capturing);

// Trims one pool, also after its last user has left. For the default pool's name it trims the whole heap,
// and what failed captures have left. `released` is in bytes.
vmheap_status vmheap_device_trim(uint32_t device, struct vmheap_pool_name name, uint64_t *released);

// Lets processes of the same user that are given the handle import a live pointer, until that is freed or the
// export is withdrawn. Exporting it again meanwhile gives equal bytes.
//
// It first waits for the work on the pointer's own stream and on those recorded on it, unless the heap has
// `VMHEAP_PYTORCH_SEMANTICS`. The pointer may be freed while another process still uses it: its memory is reused
// once that process has closed the import, or has died.
vmheap_status vmheap_export(struct vmheap_heap *heap,
                            void *pointer,
                            struct vmheap_share_handle *handle);

// `vmheap_export` for a block.
vmheap_status vmheap_block_export(struct vmheap_block *block, struct vmheap_share_handle *handle);

// `vmheap_export` on whichever shared heap has the pointer.
vmheap_status vmheap_device_export(void *pointer, struct vmheap_share_handle *handle);

// Makes a pointer's handle useless for good, if it has one. Imports that have been made stay valid.
vmheap_status vmheap_withdraw_export(struct vmheap_heap *heap, void *pointer);

// `vmheap_withdraw_export` for a block.
vmheap_status vmheap_block_withdraw_export(struct vmheap_block *block);

// `vmheap_withdraw_export` on whichever shared heap has the pointer.
vmheap_status vmheap_device_withdraw_export(void *pointer);

// What has become of the imports of an exported pointer.
//
// # Safety
// `counts` has `counts_size` bytes.
vmheap_status vmheap_get_import_counts(struct vmheap_heap *heap,
                                       void *pointer,
                                       struct vmheap_import_counts *counts,
                                       size_t counts_size);

// `vmheap_get_import_counts` for a block.
//
// # Safety
// `counts` has `counts_size` bytes.
vmheap_status vmheap_block_import_counts(struct vmheap_block *block,
                                         struct vmheap_import_counts *counts,
                                         size_t counts_size);

// `vmheap_get_import_counts` on whichever shared heap has the pointer.
//
// # Safety
// `counts` has `counts_size` bytes.
vmheap_status vmheap_device_import_counts(void *pointer,
                                          struct vmheap_import_counts *counts,
                                          size_t counts_size);

// The number that this process has for the GPU that an exported block is on. The exporter may know it by another.
//
// # Safety
// `handle` has `handle_size` bytes.
vmheap_status vmheap_share_handle_device(const void *handle,
                                         size_t handle_size,
                                         uint32_t *device);

// Maps the block of a `vmheap_share_handle`'s bytes for the heap's device. The block is on that device, or on one
// to which it has peer access. It takes none of the heap's capacity. The exporter must be alive.
//
// # Safety
// `handle` has `handle_size` bytes.
vmheap_status vmheap_import(struct vmheap_heap *heap,
                            const void *handle,
                            size_t handle_size,
                            struct vmheap_imported **imported);

// The block's first byte in this process.
vmheap_status vmheap_imported_pointer(struct vmheap_imported *imported, void **pointer);

// The size that the block was allocated with.
vmheap_status vmheap_imported_size(struct vmheap_imported *imported, uint64_t *size);

// Waits for all work on the device, unmaps the block and tells the exporter. During a capture that is put off
// until the heap's next import, close or trim.
vmheap_status vmheap_imported_close(struct vmheap_imported *imported);

// Calls `visit` with the spans of one moment, each arena's in address order. It may call the library.
vmheap_status vmheap_visit_spans(struct vmheap_heap *heap, void (*visit)(const struct vmheap_span *span,
                                                                         void *context), void *context);

// Reads the statistics, without waiting for the heap's lock.
//
// # Safety
// `stats` has `stats_size` bytes.
vmheap_status vmheap_get_stats(struct vmheap_heap *heap, struct vmheap_stats *stats, size_t stats_size);

// Reads the statistics by size, in constant time.
//
// # Safety
// `breakdown` has `breakdown_size` bytes.
vmheap_status vmheap_get_breakdown(struct vmheap_heap *heap,
                                   struct vmheap_breakdown *breakdown,
                                   size_t breakdown_size);

// `vmheap_get_breakdown`, whose peaks then start again from the current values. Those of `vmheap_get_stats`
// go on.
//
// # Safety
// `breakdown` has `breakdown_size` bytes.
vmheap_status vmheap_take_breakdown(struct vmheap_heap *heap,
                                    struct vmheap_breakdown *breakdown,
                                    size_t breakdown_size);

// Reads the metrics, all of one moment, in constant time.
//
// # Safety
// `metrics` has `metrics_size` bytes.
vmheap_status vmheap_get_metrics(struct vmheap_heap *heap,
                                 struct vmheap_metrics *metrics,
                                 size_t metrics_size);

// The driver work done so far.
vmheap_status vmheap_get_work(struct vmheap_heap *heap, struct vmheap_work *work);

// Sets each peak to its current value, and the longest stall to zero.
vmheap_status vmheap_reset_peaks(struct vmheap_heap *heap);

// The message of this thread's last failed call, or "". It is valid until the thread's next failure.
const char *vmheap_last_error(void);

// Adopts a `CUstream` or `cudaStream_t` of GPU number `device`. If `eager`, each free records an event.
//
// # Safety
// `cuda_stream` belongs to the device's primary context, and lives until `vmheap_stream_retire`. If
// `eager`, it need only live while it is passed to calls, and while a block that has been on it is live or in
// a checkpoint.
vmheap_status vmheap_stream_adopt(uint32_t device,
                                  void *cuda_stream,
                                  bool eager,
                                  struct vmheap_stream **stream);

// Its `CUstream`, or null for a modelled stream.
vmheap_status vmheap_stream_raw(struct vmheap_stream *stream, void **cuda_stream);

// The number by which spans and events name it.
vmheap_status vmheap_stream_id(struct vmheap_stream *stream, uint64_t *id);

// Blocks until the work queued so far has completed.
vmheap_status vmheap_stream_synchronize(struct vmheap_stream *stream);

// Fences the stream for the last time, so that an adopted CUDA stream may be destroyed. Its blocks stay
// valid.
vmheap_status vmheap_stream_retire(struct vmheap_stream *stream);

// Gives up the handle. Heaps may go on fencing the stream unless it was retired.
vmheap_status vmheap_stream_destroy(struct vmheap_stream *stream);

// The library's `VMHEAP_API_VERSION`. If it is less than the program's, the library is too old.
uint32_t vmheap_api_version(void);

// The library's release, such as "0.1.0".
const char *vmheap_version(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* VMHEAP_H */
