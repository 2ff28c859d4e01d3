/* The kernels for x86-64 processors with AVX-512. */
#if defined(__x86_64__) && !defined(_WIN32)
#include <immintrin.h>

#include "kernel.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c")
#endif

#define NAME avx512
#define LANES 16
#define ROWS 8
#define X86(name) _mm512_##name
#define LOAD_HALF(address) _mm256_loadu_si256(address)
#define LOAD_QUARTER(address) _mm_loadu_si128(address)
#define LOAD_MASKED(address, count) _mm512_maskz_loadu_ps((1u << (count)) - 1, address)
#define STORE_MASKED(address, value, count) _mm512_mask_storeu_ps(address, (1u << (count)) - 1, value)
#define SCALED _mm512_scalef_ps
#define ROUNDED(x) _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC)
#define LOW_BYTES(x) _mm512_cvtepi32_epi8(x)
#define IS_ZERO(x) !_mm512_test_epi32_mask((Whole)(x), (Whole)(x))
#define HAS_VNNI __builtin_cpu_supports("avx512vnni")
#define VNNI(instruction, sum, a, b) __asm__(instruction " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
typedef __m512i Whole;
#include "table.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
