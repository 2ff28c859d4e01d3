/* What every kernel uses, whichever instruction set it is built for. */
#pragma once
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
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
} InstructionSet;

/* A float travels among the parameters as its bits. */
static inline float as_float(int64_t bits) {
  return (union { uint32_t bits; float number; }){(uint32_t)bits}.number;
}

/* How many threads are worth waking for about this many multiplications. */
int64_t useful_threads(FFI_CallFrame *frame, int64_t work);

/* Calls `body` once for each index below `count`, on up to `threads` threads, and waits. */
void parallel_for(FFI_CallFrame *frame, int64_t threads, int64_t count,
                  void (*body)(const void *context, int64_t index), const void *context);
