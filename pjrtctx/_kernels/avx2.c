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
#define ROUNDED(x) _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC)
#define LOW_BYTES(x) \
  _mm256_permutevar8x32_epi32(_mm256_shuffle_epi8(x, _mm256_set1_epi32(0x0C080400)), _mm256_set1_epi64x(4LL << 32))
#define IS_ZERO(x) _mm256_testz_si256((Whole)(x), (Whole)(x))
#if defined(EVEX) /* a test's way to run the same code on a processor with AVX-512 */
#define HAS_VNNI __builtin_cpu_supports("avx512vnni")
#define VNNI(instruction, sum, a, b) __asm__(instruction " %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#elif __GNUC__ >= 12 && !defined(NO_VNNI) /* older compilers and their assemblers do not know AVX-VNNI */
#define HAS_VNNI __builtin_cpu_supports("avxvnni")
#define VNNI(instruction, sum, a, b) __asm__("%{vex%} " instruction " %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#endif
typedef __m256i Whole;
#include "table.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
