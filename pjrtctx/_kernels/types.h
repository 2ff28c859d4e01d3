/* The types that arrays have in memory, and how a vector of floats is read and written as each. */
#pragma once

/* A UINT4 byte holds one column, and in its high half the column LANES further on. PAIRS are two
   int8 numbers that follow each other along the depth; `a` then holds pairs of int16. QUADS are
   four, and `a` holds uint8; each column's "scale" is then its sum, and both it and its zero are int32.
   With NIBBLES and BYTES, a column has a word for each eight or four rows, with the first in its lowest bits.
   The functions here know nothing of the last three. */
CHOICES(Type, FLOAT32, BFLOAT16, FLOAT16, INT8, UINT8, UINT4, PAIRS, QUADS, NIBBLES, BYTES, FLOAT64, INT32, INT64);

INLINE int64_t bytes_of(int type, int64_t count) {
  return type == FLOAT32 || type == QUADS ? 4 * count : type == UINT4 || type == NIBBLES ? count / 2
       : type == INT8 || type == UINT8 || type == BYTES ? count : 2 * count;
}

INLINE Vector load_as(const int type, const char *b, int64_t at) {
  b += bytes_of(type, at);
  return type == FLOAT32 ? load((const float *)b)
       : type == BFLOAT16 ? (Vector)(widen_uint16(b) << 16)
       : type == FLOAT16 ? widen_float16(b)
       : type == PAIRS ? (Vector)widen_pairs(b)
       : to_floats(type == INT8 ? widen_int8(b) : widen_uint8(b));
}

INLINE Vector load_some_as(const int type, const char *b, int64_t at, int64_t count) {
  if (type == FLOAT32) return load_some((const float *)b + at, count);
  if (count >= LANES) return load_as(type, b, at);
  char copy[4 * LANES] = {0};
  if (count > 0) memcpy(copy, b + bytes_of(type, at), bytes_of(type, count));
  return load_as(type, copy, 0);
}

/* Writes FLOAT16, or whole numbers that fit in a byte. */
INLINE void store_some_as(const int type, char *out, int64_t at, Vector x, int64_t count) {
  char narrow[2 * LANES];
  if (type == FLOAT16) narrow_to_float16(narrow, x);
  else narrow_to_bytes(narrow, __builtin_convertvector(x, Integers));
  if (count >= LANES) memcpy(out + bytes_of(type, at), narrow, bytes_of(type, LANES));
  else if (count > 0) memcpy(out + bytes_of(type, at), narrow, bytes_of(type, count));
}

/* As in XLA, a fraction is cut off, what is out of range becomes the nearest limit, and NaN becomes 0. */
INLINE Vector saturated(Vector x, float low, float high) {
  return to_floats(__builtin_convertvector(within(x, low, high), Integers) & (x == x));
}

/* Rounds, adds a whole zero point, and saturates to an unsigned byte. */
INLINE Vector quantized(Vector x, float zero) {
  return round_to_even(at_most(at_least(splat(-zero), x), splat(255 - zero))) + zero;
}
