/* The kernels for 64-bit Arm processors, which all have NEON. */
#if defined(__aarch64__) && !defined(_WIN32)
#include "kernel.h"

#define NAME neon
#define LANES 4
#define ROWS 8
#include "table.h"
#endif
