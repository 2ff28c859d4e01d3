/* The kernels for x86-64 processors with AVX2. */
#if defined(__x86_64__) && !defined(_WIN32)
#include <immintrin.h>

#include "kernel.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define NAME avx2
#define LANES 8
#define ROWS 6
#define X86(name) _mm256_##name
#define LOAD_HALF(address) _mm_loadu_si128(address)
#define LOAD_QUARTER(address) _mm_loadu_si64(address)
#define LOAD_MASKED(address, count) \
  _mm256_maskload_ps(address, (Whole)((Integers){0, 1, 2, 3, 4, 5, 6, 7} < (int32_t)(count)))
typedef __m256i Whole;
#include "table.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
