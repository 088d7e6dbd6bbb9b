/* Controls of the strict test driver. README.md lists the settings and figures.
 *
 * Those returning int give a CUresult. They are not counted as calls and never fail on purpose. A stream is a
 * CUstream; the null, legacy and per-thread ones need a current context. */
#ifndef STRICT_CUDA_H
#define STRICT_CUDA_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Forgets everything, the environment's settings included. The next call must be cuInit. */
int strict_cuda_reset(void);
int strict_cuda_set(const char *setting, const char *value);
int strict_cuda_get(const char *figure, uint64_t *out);
/* How many of the calls that a filter selects have been made. */
int strict_cuda_calls(const char *filter, uint64_t *out);
/* Removes the oldest violation, so that it no longer fails the process. Gives "" if there is none. */
int strict_cuda_take_violation(char *out, size_t capacity);
/* What has not been cleaned up, as "name=count ...", or "". */
int strict_cuda_leaks(char *out, size_t capacity);
/* While set, this thread's calls are not counted, failed or held to capture modes. Returns the old value. */
int strict_cuda_quiet(int quiet);
/* In a forked child: how many calls it has made. */
uint64_t strict_cuda_calls_after_fork(void);

/* What the stream queues from now on cannot finish until it is resumed, and a host wait for it blocks. */
int strict_cuda_stall(void *stream);
int strict_cuda_resume(void *stream);
int strict_cuda_resume_all(void);
/* The device finishes the work queued so far, unless it is stalled. The host knows only once it asks. */
int strict_cuda_finish(void *stream);
int strict_cuda_finish_all(void);

/* Kernels that need no module. They can be captured. The contents are the words first, first + step, ... */
int strict_cuda_launch_noop(void *stream);
int strict_cuda_access(void *stream, uint64_t address, uint64_t bytes, int writes);
int strict_cuda_fill(void *stream, uint64_t address, uint64_t bytes, uint32_t first, uint32_t step);
/* Other contents are a violation. */
int strict_cuda_expect(void *stream, uint64_t address, uint64_t bytes, uint32_t first, uint32_t step);

/* Reads memory as it will be once all queued work is done, outside any stream and without waiting. */
int strict_cuda_peek(void *out, uint64_t address, uint64_t bytes);
/* Makes a range safe to read and write through a host pointer, until a fill or copy of over 64 KiB. */
int strict_cuda_materialize(uint64_t address, uint64_t bytes);
/* A number that identifies the physical byte behind an accessible address, else 0. */
int strict_cuda_physical(uint64_t address, uint64_t *out);

#ifdef __cplusplus
}
#endif
#endif
