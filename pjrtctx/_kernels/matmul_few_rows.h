/* Matmuls with so few rows that reading the weights is what takes the time. Each layout has a loop
   that reads them once, in the order in which they lie, and expands them in registers. */
#pragma once

#define STREAMS 4
#define FETCH_AHEAD 4096 /* bytes, which keeps as many reads in flight as several panels at a time would */

INLINE void row_by_panels(const MatmulCall *call, const Block *block, const int type) {
  for (int64_t n = block->n0; n < block->n1; n += WIDTH) {
    const char *panel = block->b + bytes_of(type, n * call->depth);
    Vector totals[2] = {0};
    for (int64_t d = 0; d < call->depth;) {
      Group group = group_at(call, n, d);
      Vector sums[STREAMS][2] = {0}; /* several, so that one addition need not wait for another */
      for (; d + STREAMS <= group.end; d += STREAMS) {
        UNROLLED for (int line = 0; line < bytes_of(type, STREAMS * WIDTH); line += 64)
          __builtin_prefetch(panel + bytes_of(type, d * WIDTH) + FETCH_AHEAD + line);
        UNROLLED for (int i = 0; i < STREAMS; i++)
          UNROLLED for (int h = 0; h < 2; h++)
            sums[i][h] += block->a[d + i] * load_from_panel(type, panel, d + i, h, group.zeros[h]);
      }
      for (; d < group.end; d++)
        UNROLLED for (int h = 0; h < 2; h++)
          sums[0][h] += block->a[d] * load_from_panel(type, panel, d, h, group.zeros[h]);
      UNROLLED for (int h = 0; h < 2; h++)
        totals[h] += (sums[0][h] + sums[1][h] + sums[2][h] + sums[3][h]) * group.scales[h];
    }
    float *out = call->epilogue.out + block->first_row * call->p.columns + block->first_column + n;
    for (int h = 0; h < 2; h++) store_some(out + h * LANES, totals[h], block->n1 - n - h * LANES);
  }
}

/* The same for int8 weights and whole numbers. */
static void row_by_pairs(const MatmulCall *call, const Block *block) {
  for (int64_t n = block->n0; n < block->n1; n += WIDTH) {
    const char *panel = block->b + bytes_of(PAIRS, n * call->depth);
    Integers sums[2] = {0};
    for (int64_t d = 0; d < call->depth;)
      for (Group group = group_at(call, n, d); d < group.end; d++) {
        __builtin_prefetch(panel + bytes_of(PAIRS, d * WIDTH) + FETCH_AHEAD);
        UNROLLED for (int h = 0; h < 2; h++)
          sums[h] = multiply_pairs(sums[h], (Integers){0} + ((const int32_t *)block->a)[d],
                                   (Integers)load_from_panel(PAIRS, panel, d, h, group.zeros[h]));
      }
    float *out = call->epilogue.out + block->first_row * call->p.columns + block->first_column + n;
    for (int h = 0; h < 2; h++) store_some(out + h * LANES, (Vector)sums[h], block->n1 - n - h * LANES);
  }
}

/* Adds `count` rows of `b`, from row `d` on, to each row of the result. */
INLINE void add_rows(const MatmulCall *call, const Block *block, int64_t d, const int count,
                     const int type) {
  const int64_t stride = call->p.n, end = block->n1;
  for (int64_t m = block->m0; m < block->m1; m++) {
    float *out = call->epilogue.out + (block->first_row + m) * call->p.columns + block->first_column;
    const char *b = block->b + bytes_of(type, d * stride);
    Vector a[STREAMS];
    UNROLLED for (int i = 0; i < count; i++) a[i] = splat(block->a[m * call->p.image_stride + d + i]);
    int64_t n = block->n0;
    for (; n + LANES <= end; n += LANES) {
      Vector sum = d ? load(out + n) : (Vector){0};
      UNROLLED for (int i = 0; i < count; i++) {
        __builtin_prefetch(b + bytes_of(type, (i + STREAMS) * stride + n));
        sum += a[i] * load_as(type, b, i * stride + n);
      }
      store(out + n, sum);
    }
    if (n == end) continue;
    Vector sum = load_some(out + n, d ? end - n : 0);
    for (int i = 0; i < count; i++) sum += a[i] * load_some_as(type, b, i * stride + n, end - n);
    store_some(out + n, sum, end - n);
  }
}

/* `rows` rows by four columns of inner products. */
INLINE void inner_products(const MatmulCall *call, const Block *block, int64_t m, int64_t n,
                           const int rows, const int type) {
  const int64_t depth = call->depth, stride = call->p.image_stride;
  const float *a = block->a + m * stride;
  const char *b[4];
  UNROLLED for (int c = 0; c < 4; c++)
    b[c] = block->b + bytes_of(type, MIN(n + c, call->p.n - 1) * depth);
  const char *ahead = b[0] + (m == block->m0 ? bytes_of(type, 4 * depth) : 0);
  Vector sums[3][4] = {0};
  int64_t d = 0;
  for (; d + LANES <= depth; d += LANES) {
    UNROLLED for (int line = 0; line < bytes_of(type, 4 * LANES); line += 64)
      __builtin_prefetch(ahead + bytes_of(type, 4 * d) + line, 0, 2);
    UNROLLED for (int c = 0; c < 4; c++) {
      Vector column = load_as(type, b[c], d);
      UNROLLED for (int r = 0; r < rows; r++) sums[r][c] += load(a + r * stride + d) * column;
    }
  }
  float *out = call->epilogue.out + (block->first_row + m) * call->p.columns + block->first_column + n;
  UNROLLED for (int r = 0; r < rows; r++)
    UNROLLED for (int c = 0; c < 4; c++)
      if (n + c < block->n1) out[r * call->p.columns + c] = sum_of(sums[r][c]);
  for (int r = 0; d < depth && r < rows; r++)
    for (int c = 0; c < 4 && n + c < block->n1; c++)
      out[r * call->p.columns + c] += sum_of(load_some(a + r * stride + d, depth - d) *
                                             load_some_as(type, b[c], d, depth - d));
}

INLINE void multiply_few_rows(const MatmulCall *call, const Block *block, const int type) {
  if (type == PAIRS) {
    row_by_pairs(call, block);
  } else if (call->p.layout == PANELS || type == UINT4 || type == NIBBLES || type == BYTES) {
    row_by_panels(call, block, type);
  } else if (call->p.layout == BY_ROW) {
    int64_t d = 0;
    for (; d + STREAMS <= call->depth; d += STREAMS) add_rows(call, block, d, STREAMS, type);
    for (; d < call->depth; d++) add_rows(call, block, d, 1, type);
  } else {
    for (int64_t n = block->n0; n < block->n1; n += 4) {
      int64_t m = block->m0;
      for (; m + 3 <= block->m1; m += 3) inner_products(call, block, m, n, 3, type);
      for (; m < block->m1; m++) inner_products(call, block, m, n, 1, type);
    }
  }
  finish_in_place(&call->epilogue, (Place){block->first_row + block->m0, block->first_column + block->n0,
                                           block->m1 - block->m0, block->n1 - block->n0});
}
