/* The innermost loop of a matmul: up to ROWS rows by WIDTH columns, summed in registers. */
#pragma once

typedef struct {
  const float *const *a;      /* where each row starts */
  const int64_t *tap_offsets; /* a row is a run of `k` numbers at each of these offsets */
  int64_t k, start, depth;    /* this pass takes `depth` numbers, from `start` in the first run */
  const float *b;             /* [depth][WIDTH] */
  const char *ahead;          /* memory to fetch meanwhile, `ahead_stride` bytes for each step */
  int64_t ahead_stride;
  bool continues; /* whether the tile holds the sums of an earlier pass */
  bool is_half;   /* whether the second half of the columns is only padding */
} Pass;

/* With pairs, each number is two 16-bit integers, and with quads it is four bytes, which are unsigned
   in `a` and signed in `b`. Each sum is then a 32-bit integer. */
enum { OF_FLOATS, OF_HALF_THE_FLOATS, OF_PAIRS, OF_PAIRS_BY_VNNI, OF_QUADS, OF_QUADS_BY_VNNI };

/* VNNI is written in assembly, so that the rest need not be built a second time for it. */
#ifndef VNNI
#define HAS_VNNI false
#define VNNI(instruction, sum, a, b) abort()
#endif

INLINE void sum_tile(const Pass *pass, float (*tile)[WIDTH], const int rows, const int kind) {
  Vector sums[ROWS][2] = {0};
  if (pass->continues) EACH_VECTOR if (r < rows) sums[r][h] = load(tile[r] + h * LANES);
  const float *a[ROWS], *b = pass->b;
  UNROLLED for (int r = 0; r < rows; r++) a[r] = pass->a[r];
  const char *ahead = pass->ahead;
  const int64_t *offset = pass->tap_offsets, ahead_stride = pass->ahead_stride;

  for (int64_t left = pass->depth, start = pass->start; left; start = 0, offset++) {
    int64_t count = MIN(pass->k - start, left), i = *offset + start;
    left -= count;
    _Pragma("GCC unroll 2")
    for (int64_t end = i + count; i < end; i++, b += WIDTH, ahead += ahead_stride) {
      Vector columns[2] = {load(b), load(b + LANES)};
      __builtin_prefetch(ahead, 0, 2);
      if (WIDTH > 16) __builtin_prefetch(ahead + 64, 0, 2);
      EACH_VECTOR if (r < rows) {
        if (kind == OF_FLOATS || kind == OF_HALF_THE_FLOATS) {
          if (kind == OF_FLOATS || !h) sums[r][h] += a[r][i] * columns[h];
          continue;
        }
        Integers word = (Integers){0} + ((const int32_t *)a[r])[i];
        if (kind == OF_QUADS_BY_VNNI) VNNI("vpdpbusd", sums[r][h], word, columns[h]);
        else if (kind == OF_QUADS) sums[r][h] = (Vector)multiply_quads((Integers)sums[r][h], word, (Integers)columns[h]);
        else if (kind == OF_PAIRS_BY_VNNI) VNNI("vpdpwssd", sums[r][h], word, columns[h]);
        else sums[r][h] = (Vector)multiply_pairs((Integers)sums[r][h], word, (Integers)columns[h]);
      }
    }
  }
  EACH_VECTOR if (r < rows) store(tile[r] + h * LANES, sums[r][h]);
}

#define CASE(count, kind) \
  case count: if (count <= ROWS) sum_tile(pass, tile, MIN(count, ROWS), kind); break;
#define FOR_ANY_ROWS(x) \
  switch (rows) { CASE(1, x) CASE(2, x) CASE(3, x) CASE(4, x) CASE(5, x) CASE(6, x) CASE(7, x) CASE(8, x) }

static void sum_floats(const Pass *pass, float (*tile)[WIDTH], int64_t rows) {
  if (pass->is_half) FOR_ANY_ROWS(OF_HALF_THE_FLOATS)
  else FOR_ANY_ROWS(OF_FLOATS)
}

static void sum_pairs(const Pass *pass, float (*tile)[WIDTH], int64_t rows) {
  if (HAS_VNNI) FOR_ANY_ROWS(OF_PAIRS_BY_VNNI)
  else FOR_ANY_ROWS(OF_PAIRS)
}

static void sum_quads(const Pass *pass, float (*tile)[WIDTH], int64_t rows) {
  if (HAS_VNNI) FOR_ANY_ROWS(OF_QUADS_BY_VNNI)
  else if (HAS_QUADS) FOR_ANY_ROWS(OF_QUADS)
}

#undef CASE
#undef FOR_ANY_ROWS
