/* What every kernel uses, whichever instruction set it is built for. */
#pragma once
#include <math.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "../_drivers/native/pjrt_abi.h"
#include "../_drivers/native/ffi_abi.h"

#undef MIN
#undef MAX
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEILING(a, b) (((a) + (b) - 1) / (b))

/* These declare a struct of integers and an enum. native.py reads the names from the extension,
   so Python and C cannot disagree about their order. */
#define PARAMETERS(Name, ...)                   \
  typedef struct { int64_t __VA_ARGS__; } Name; \
  static const char Name##_names[] = #__VA_ARGS__
#define CHOICES(Name, ...) \
  enum { __VA_ARGS__ };    \
  static const char Name##_names[] = #__VA_ARGS__

typedef struct {
  const char *name, *members;
  void *(*handler)(FFI_CallFrame *frame); /* NULL for a declaration that is not a kernel's own */
} Export;

typedef struct {
  const char *name;
  int panel_width;
  const Export *exports; /* ends with an empty one */
  bool has_quads; /* whether it multiplies bytes four at a time */
} InstructionSet;

/* A float travels among the parameters as its bits. */
static inline float as_float(int64_t bits) {
  return (union { uint32_t bits; float number; }){(uint32_t)bits}.number;
}

static inline void *out_of_memory(FFI_CallFrame *frame) {
  FFI_Error_Create_Args args = {sizeof args, NULL, "a kernel ran out of memory", FFI_Error_Code_ABORTED};
  return frame->api->XLA_FFI_Error_Create(&args);
}

/* profile.c. While `is_profiling` is set, each call notes when it began and ended. */
extern atomic_bool is_profiling;
void *profile(void *(*handler)(FFI_CallFrame *), FFI_CallFrame *frame);
/* While this is set, kernels split their work for that many threads, but one thread runs the tasks
   and notes each. Its site is minus the number of threads that would share it, and the first's has FIRST_TASK too. */
extern atomic_int simulated_threads;
#define FIRST_TASK 1024
void note_timing(int64_t site, int64_t start);
typedef struct { int64_t site, start, end; } Timing;
int64_t take_timings(const Timing **timings);
int64_t nanoseconds(void);

/* Asks for huge pages under a call's large results. */
void prefer_huge_pages(FFI_CallFrame *frame);

#define TASKS_PER_THREAD 4

extern atomic_int interpreted_runs; /* those that are under way */

/* XLA's threads take subnormal numbers for zero, so ours do too. This returns the earlier mode. */
#ifdef __x86_64__
static inline void restore_subnormals(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
static inline uint64_t flush_subnormals(void) {
  const uint64_t mode = __builtin_ia32_stmxcsr();
  return restore_subnormals(mode | 0x8040), mode;
}
#elif defined(__aarch64__)
static inline void restore_subnormals(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
static inline uint64_t flush_subnormals(void) {
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return restore_subnormals(mode | 1 << 24), mode;
}
#else /* where there are no kernels */
static inline void restore_subnormals(uint64_t mode) {}
static inline uint64_t flush_subnormals(void) { return 0; }
#endif

/* How many threads are worth waking for about this many multiplications. */
int64_t useful_threads(FFI_CallFrame *frame, int64_t work);

/* Calls `body` once for each index below `count`, on up to `threads` threads, and waits. */
void parallel_for(FFI_CallFrame *frame, int64_t threads, int64_t count,
                  void (*body)(const void *context, int64_t index), const void *context);

/* A call of a kernel that has no epilogue. Its first operand holds its parameters. */
typedef struct {
  const void *p;
  FFI_Buffer **operands, **results;
  atomic_bool is_out_of_memory;
} Call;

/* Shares the indices below `count` out in runs, which together take about `work` multiplications. */
void *in_runs(FFI_CallFrame *frame, int64_t count, int64_t work, void (*body)(Call *call, int64_t first, int64_t end));
