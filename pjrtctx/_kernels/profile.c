/* Times each call of a kernel, for `pjrtctx bench`. */
#ifndef _WIN32
#include <time.h>

#include "kernel.h"

#define MAX_TIMINGS (1 << 18)

atomic_bool is_profiling;
atomic_int simulated_threads;
static Timing noted[MAX_TIMINGS]; /* which take no memory until they are written */
static atomic_llong count;

int64_t nanoseconds(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000LL + time.tv_nsec;
}

void note_timing(int64_t site, int64_t start) {
  const int64_t end = nanoseconds(), index = count++;
  if (index < MAX_TIMINGS) noted[index] = (Timing){site, start, end};
}

void *profile(void *(*handler)(FFI_CallFrame *), FFI_CallFrame *frame) {
  int64_t start = nanoseconds();
  void *error = handler(frame);
  note_timing(*(int64_t *)frame->attrs.attrs[0]->value, start);
  return error;
}

int64_t take_timings(const Timing **timings) {
  int64_t taken = atomic_exchange(&count, 0);
  *timings = noted;
  return MIN(taken, MAX_TIMINGS);
}
#endif
