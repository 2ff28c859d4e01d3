/* Vectors of LANES floats, and functions on them.

   Nearly everything is written with the compiler's vector extensions. X86(name) names an intrinsic
   of the vector's width where one is needed; the other branch serves every other processor. */
#pragma once

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define WIDTH (2 * LANES) /* the columns of a tile, and of a panel of packed weights */

#define VECTOR(Name, Element, count) \
  typedef Element Name __attribute__((vector_size(sizeof(Element) * (count))))
VECTOR(Vector, float, LANES);
VECTOR(Integers, int32_t, LANES);
VECTOR(Words, uint32_t, LANES);
VECTOR(Pairs, int16_t, 2 * LANES);

typedef Vector Unaligned __attribute__((aligned(1)));

INLINE Vector splat(float number) { return number - (Vector){0}; }
INLINE Vector load(const float *address) { return *(const Unaligned *)address; }
INLINE void store(float *address, Vector value) { *(Unaligned *)address = value; }

/* These touch only the first `count` floats. `count` may be negative, or above LANES. */
INLINE Vector load_some(const float *address, int64_t count) {
  if (count >= LANES) return load(address);
#ifdef LOAD_MASKED
  return LOAD_MASKED(address, MAX(count, 0));
#else
  Vector value = {0};
  for (int lane = 0; lane < count; lane++) value[lane] = address[lane];
  return value;
#endif
}

INLINE void store_some(float *address, Vector value, int64_t count) {
  if (count >= LANES) return store(address, value);
#ifdef STORE_MASKED
  STORE_MASKED(address, value, MAX(count, 0));
#else
  float lanes[LANES];
  store(lanes, value);
  if (count <= 0) return;
  UNROLLED for (int size = LANES / 2, at = 0; size; size /= 2)
    if (count & size) memcpy(address + at, lanes + at, size * sizeof(float)), at += size;
#endif
}

INLINE Vector choose(Integers mask, Vector chosen, Vector other) {
  return (Vector)((mask & (Integers)chosen) | (~mask & (Integers)other));
}

/* at_least and at_most give `x` when either operand is NaN. multiply_pairs adds the products of
   each lane's two 16-bit integers to its sum. The widen functions read LANES narrow numbers.

   multiply_quads does the same for four bytes, which are unsigned in `a` and signed in `b`. It saturates
   unless each two of `b` add up to 128 at most. excess_of returns what to take from `b` so that they do. */
#ifdef X86
#define HAS_QUADS true
INLINE Vector at_least(Vector x, Vector bound) { return X86(max_ps)(bound, x); }
INLINE Vector at_most(Vector x, Vector bound) { return X86(min_ps)(bound, x); }
INLINE Vector square_root(Vector x) { return X86(sqrt_ps)(x); }
INLINE Integers multiply_pairs(Integers sum, Integers a, Integers b) {
  return sum + (Integers)X86(madd_epi16)((Whole)a, (Whole)b);
}
INLINE Integers multiply_quads(Integers sum, Integers a, Integers b) {
  return multiply_pairs(sum, (Integers)X86(maddubs_epi16)((Whole)a, (Whole)b), (Integers)X86(set1_epi16)(1));
}
INLINE Integers excess_of(Integers b) {
  const Pairs sizes = (Pairs)X86(abs_epi16)(X86(maddubs_epi16)(X86(set1_epi8)(1), (Whole)b));
  const Whole small = X86(min_epi8)(X86(max_epi8)((Whole)b, X86(set1_epi8)(-64)), X86(set1_epi8)(64));
  return (Integers)(sizes > 128) & (Integers)X86(sub_epi8)((Whole)b, small);
}
INLINE Integers widen_int8(const void *p) { return (Integers)X86(cvtepi8_epi32)(LOAD_QUARTER(p)); }
INLINE Integers widen_uint8(const void *p) { return (Integers)X86(cvtepu8_epi32)(LOAD_QUARTER(p)); }
INLINE Words widen_uint16(const void *p) { return (Words)X86(cvtepu16_epi32)(LOAD_HALF(p)); }
INLINE Vector widen_float16(const void *p) { return X86(cvtph_ps)(LOAD_HALF(p)); }
INLINE Pairs widen_pairs(const void *p) { return (Pairs)X86(cvtepi8_epi16)(LOAD_HALF(p)); }
INLINE void narrow_to_bytes(void *p, Integers x) { memcpy(p, (__typeof__(LOW_BYTES((Whole)x))[]){LOW_BYTES((Whole)x)}, LANES); }
INLINE void narrow_to_float16(void *p, Vector x) {
  const __typeof__(LOAD_HALF(p)) halves = X86(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT);
  memcpy(p, &halves, sizeof halves);
}
INLINE Vector round_to_even(Vector x) { return ROUNDED(x); }
#else
#define HAS_QUADS false
#define multiply_quads(sum, a, b) (abort(), sum)
#define WIDEN(Wide, Element, count, p)    \
  ({                                      \
    VECTOR(Narrow, Element, count);       \
    Narrow narrow;                        \
    memcpy(&narrow, p, sizeof narrow);    \
    __builtin_convertvector(narrow, Wide); \
  })
INLINE Vector at_least(Vector x, Vector bound) { return choose(bound > x, bound, x); }
INLINE Vector at_most(Vector x, Vector bound) { return choose(bound < x, bound, x); }
INLINE Vector square_root(Vector x) {
  for (int lane = 0; lane < LANES; lane++) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}
INLINE Integers multiply_pairs(Integers sum, Integers a, Integers b) {
  Integers low_a = (Integers)((Words)a << 16) >> 16, low_b = (Integers)((Words)b << 16) >> 16;
  return sum + low_a * low_b + (a >> 16) * (b >> 16);
}
INLINE Integers widen_int8(const void *p) { return WIDEN(Integers, int8_t, LANES, p); }
INLINE Integers widen_uint8(const void *p) { return WIDEN(Integers, uint8_t, LANES, p); }
INLINE Words widen_uint16(const void *p) { return WIDEN(Words, uint16_t, LANES, p); }
INLINE Vector widen_float16(const void *p) { return WIDEN(Vector, _Float16, LANES, p); }
INLINE Pairs widen_pairs(const void *p) { return WIDEN(Pairs, int8_t, 2 * LANES, p); }
INLINE void narrow_to_bytes(void *p, Integers x) {
  for (int lane = 0; lane < LANES; lane++) ((uint8_t *)p)[lane] = x[lane];
}
INLINE void narrow_to_float16(void *p, Vector x) {
  for (int lane = 0; lane < LANES; lane++) memcpy((char *)p + 2 * lane, &(_Float16){x[lane]}, 2);
}
INLINE Vector round_to_even(Vector x) {
  Integers sign = (Integers)x & INT32_MIN;
  Vector size = (Vector)((Integers)x ^ sign); /* from 2^23 on, every float is an integer */
  return choose(size < 0x1p23f, (Vector)((Integers)(size + 0x1p23f - 0x1p23f) | sign), x);
}
#endif

INLINE Vector to_floats(Integers x) { return __builtin_convertvector(x, Vector); }

/* Takes the lanes of the lower or upper halves of `a` and `b` in turn. */
INLINE Vector interleaved(Vector a, Vector b, const bool upper) {
#ifdef __clang__
  Vector mixed;
  UNROLLED for (int lane = 0; lane < LANES; lane++) mixed[lane] = (lane % 2 ? b : a)[lane / 2 + upper * LANES / 2];
  return mixed;
#else
  Integers order;
  UNROLLED for (int lane = 0; lane < LANES; lane++) order[lane] = lane % 2 * LANES + lane / 2 + upper * LANES / 2;
  return __builtin_shuffle(a, b, order);
#endif
}

INLINE Vector magnitude(Vector x) { return (Vector)((Integers)x & INT32_MAX); }

/* As in StableHLO, these two give NaN if either operand is NaN, and put -0 below +0. */
INLINE Vector minimum(Vector a, Vector b) {
  return (Vector)((Integers)at_most(a, b) | (Integers)at_most(b, a));
}

INLINE Vector maximum(Vector a, Vector b) { return -minimum(-a, -b); }

INLINE Integers is_before(int64_t count) {
  static const int32_t lanes[16] __attribute__((aligned(64))) = {0, 1, 2,  3,  4,  5,  6,  7,
                                                                 8, 9, 10, 11, 12, 13, 14, 15};
  return (Integers)load((const float *)lanes) < (int32_t)MIN(count, LANES);
}

INLINE float sum_of(Vector x) {
  VECTOR(Four, float, 4);
  union { Vector whole; Four parts[LANES / 4]; } split = {x};
  Four four = split.parts[0];
  UNROLLED for (int part = 1; part < LANES / 4; part++) four += split.parts[part];
  return (four[0] + four[2]) + (four[1] + four[3]);
}

/* The coefficients below are least-squares fits, weighted towards the smallest relative error.
   Each function is within a few units in the last place. The highest power comes first. */
#define POLYNOMIAL(x, ...) \
  polynomial(x, (const float[]){__VA_ARGS__}, sizeof((float[]){__VA_ARGS__}) / sizeof(float))

INLINE Vector polynomial(Vector x, const float *coefficients, const int count) {
  Vector sum = splat(coefficients[0]);
  UNROLLED for (int i = 1; i < count; i++) sum = sum * x + coefficients[i];
  return sum;
}

INLINE Vector within(Vector x, float low, float high) {
  return at_most(at_least(x, splat(low)), splat(high));
}

INLINE Vector exponential(Vector x) {
  const float rounder = 0x1.8p23f; /* adding this leaves the nearest integer in the lowest bits */
  x = within(x, -104, 89);
  Vector shifted = x * 1.442695041f + rounder, n = shifted - rounder;
  Vector r = x - n * 0.693359375f + n * 2.121944401e-4f; /* x - n ln 2, in two exact steps */
  Vector y = POLYNOMIAL(r, 1.394399957e-3f, 8.368075754e-3f, 4.166630528e-2f, 1.666652743e-1f,
                        0.5f, 1, 1);
#ifdef SCALED
  return SCALED(y, n);
#else
  /* 2^n is applied in halves, since it may be out of range when the result is not. */
  Integers power = (Integers)((Words)shifted - (Words)splat(rounder)), half = power >> 1;
  return y * (Vector)(((Words)half + 127) << 23) * (Vector)(((Words)(power - half) + 127) << 23);
#endif
}

INLINE Vector logistic(Vector x) { return 1 / (1 + exponential(-x)); }

INLINE Vector hyperbolic_tangent(Vector x) {
  Vector y = within(x, -9, 9), square = y * y;
  y *= POLYNOMIAL(square, 1.335471540e-8f, 2.060912572e-5f, 3.495590961e-3f, 1.338102809e-1f, 1);
  y /= POLYNOMIAL(square, 7.776581690e-7f, 3.285639315e-4f, 2.587699318e-2f, 4.671434369e-1f, 1);
  return within(choose(square >= 81, x, y), -1, 1); /* exactly 1 in the tails */
}

INLINE Vector error_function(Vector x) {
  Vector y = within(x, -3.9f, 3.9f), square = y * y;
  y *= POLYNOMIAL(square, 2.066470820e-6f, 2.850627684e-4f, 3.738367370e-3f, 5.266814910e-2f,
                  1.896673084e-1f, 1.128379148f);
  y /= POLYNOMIAL(square, 3.827002512e-5f, 1.157381493e-3f, 1.491431977e-2f, 1.138191602e-1f,
                  5.014210573e-1f, 1);
  return within(choose(square >= 15.2f, x, y), -1, 1);
}
