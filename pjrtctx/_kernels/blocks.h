/* Matmuls by weights that are quantised in blocks, for models that let the rows be rounded too.

   Each block of a row becomes bytes with a scale, as in ONNX Runtime. The products within a block
   are then exact. A word of the weights holds eight depths of a column, or four of 8 bits. */
#pragma once

typedef struct { float scale, sum; } Rounded; /* a block of a row is its bytes times `scale` */

#ifdef X86
/* With nibbles, the even depths of each eight come first, as they do in a word's low halves. */
static void round_row(const MatmulCall *call, const float *a, int8_t *bytes, Rounded *blocks) {
  VECTOR(Bytes, int8_t, LANES);
  for (int64_t first = 0, size = call->p.group_size; first < call->depth; first += size) {
    Whole tops = {0}; /* as whole numbers, among which a NaN is the largest */
    for (int64_t d = first; d < first + size; d += LANES) tops = X86(max_epi32)(tops, (Whole)magnitude(load(a + d)));
    int32_t top = 0;
    UNROLLED for (int lane = 0; lane < LANES; lane++) top = MAX(top, ((Integers)tops)[lane]);
    const float largest = as_float(top), factor = largest ? 127 / largest : 0;
    Integers total = {0};
    for (int64_t d = first; d < first + size; d += LANES) {
      const Integers whole = (Integers)X86(cvtps_epi32)(load(a + d) * factor);
      const Bytes narrow = __builtin_convertvector(whole, Bytes);
      memcpy(bytes + d, &narrow, LANES);
      total += whole;
    }
    *blocks++ = (Rounded){largest / 127, sum_of(to_floats(total))};
  }
  const __m128i order = _mm_setr_epi8(0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
  for (int64_t d = 0; call->p.weight_type == NIBBLES && d < call->depth; d += 16)
    _mm_storeu_si128((__m128i *)(bytes + d), _mm_shuffle_epi8(_mm_loadu_si128((__m128i *)(bytes + d)), order));
}

/* Adds the products of four unsigned bytes of `b` and four signed ones of `a`. */
INLINE Integers add_quads(Integers sum, Integers b, const int8_t *a, const int type, const bool by_vnni) {
  int32_t quad;
  memcpy(&quad, a, 4);
  const Integers word = (Integers){0} + quad;
  if (by_vnni) VNNI("vpdpbusd", sum, b, word);
  if (by_vnni) return sum;
  if (type == NIBBLES) return multiply_quads(sum, b, word);
  /* Whole bytes would saturate. */
  return multiply_quads(sum, b & 0x0F0F0F0F, word) + 16 * multiply_quads((Integers){0}, b >> 4 & 0x0F0F0F0F, word);
}

INLINE void sum_blocks(const MatmulCall *call, int64_t m, int64_t n, Tile tile, const int rows,
                       const int type, const bool by_vnni) {
  const int64_t depth = call->depth, size = call->p.group_size, count = depth / size, step = type == NIBBLES ? 8 : 4;
  const int8_t *a = call->bytes + m * depth;
  const Rounded *blocks = (const Rounded *)call->blocks + m * count;
  const char *b = call->b + bytes_of(type, n * depth);
  Vector totals[ROWS][2] = {0};
  for (int64_t block = 0, index = n / WIDTH * count; block < count; block++) {
    Integers sums[ROWS][2] = {0};
    for (const int8_t *end = a + size; a < end; a += step, b += 4 * WIDTH) {
      UNROLLED for (int line = 0; line < 4 * WIDTH; line += 64) __builtin_prefetch(b + FETCH_AHEAD + line);
      const Integers words[2] = {(Integers)load((const float *)b), (Integers)load((const float *)b + LANES)};
      UNROLLED for (int half = 0; half < step; half += 4)
        EACH_VECTOR if (r < rows) {
          const Integers quads = type == NIBBLES ? words[h] >> half & 0x0F0F0F0F : words[h];
          sums[r][h] = add_quads(sums[r][h], quads, a + r * depth + half, type, by_vnni);
        }
    }
    const Group group = group_of(call, index + block);
    EACH_VECTOR if (r < rows) {
      const Rounded own = blocks[r * count + block];
      totals[r][h] += (to_floats(sums[r][h]) - group.zeros[h] * own.sum) * (group.scales[h] * own.scale);
    }
  }
  EACH_VECTOR if (r < rows) store(tile[r] + h * LANES, totals[r][h]);
}

#define BLOCK_TILE (LANES == 16 ? 6 : 3) /* rows, whose sums and totals fit in the registers */
#define CASE(count, ...) \
  case count: if (count <= BLOCK_TILE) sum_blocks(call, m, n, tile, MIN(count, BLOCK_TILE), __VA_ARGS__); break;
#define FOR_ANY_ROWS(...) switch (rows) { \
  CASE(1, __VA_ARGS__) CASE(2, __VA_ARGS__) CASE(3, __VA_ARGS__) CASE(4, __VA_ARGS__) CASE(5, __VA_ARGS__) CASE(6, __VA_ARGS__) }

static void sum_rounded(const MatmulCall *call, int64_t m, int64_t n, Tile tile, int64_t rows) {
  if (call->p.weight_type == NIBBLES && HAS_VNNI) FOR_ANY_ROWS(NIBBLES, true)
  else if (call->p.weight_type == NIBBLES) FOR_ANY_ROWS(NIBBLES, false)
  else if (HAS_VNNI) FOR_ANY_ROWS(BYTES, true)
  else FOR_ANY_ROWS(BYTES, false)
}

#undef CASE
#undef FOR_ANY_ROWS

static void multiply_rounded(const MatmulCall *call, const Block *block) {
  const float *starts[BLOCK_ROWS];
  int64_t places[BLOCK_ROWS];
  find_rows(call, block, starts, places);
  Tile tile = {0};
  for (int64_t n = block->n0; n < block->n1; n += WIDTH)
    for (int64_t m = block->m0; m < block->m1; m += BLOCK_TILE) {
      const Place at = {0, n, MIN(BLOCK_TILE, block->m1 - m), call->p.n - n};
      sum_rounded(call, m, n, tile, at.rows);
      if (call->p.m > 1) finish_rows(&call->epilogue, tile, places + (m - block->m0), at);
      else for (int c = 0; c < WIDTH; c += LANES) store_some(call->epilogue.out + n + c, load(tile[0] + c), at.columns - c);
    }
  if (call->p.m == 1) finish_in_place(&call->epilogue, (Place){0, block->n0, 1, block->n1 - block->n0});
}

static void round_task(const void *context, int64_t m) {
  const MatmulCall *call = context;
  const float *start;
  int64_t place;
  find_rows(call, &(Block){.a = call->a, .m0 = m, .m1 = m + 1}, &start, &place);
  round_row(call, start, call->bytes + m * call->depth, (Rounded *)call->blocks + m * (call->depth / call->p.group_size));
}

/* Leaves the rows as they are, which is always allowed, if there is no memory for their bytes. */
static void round_rows(FFI_CallFrame *frame, MatmulCall *call, int64_t threads) {
  const int64_t size = call->p.m * call->depth;
  if (!(call->bytes = malloc(size + size / call->p.group_size * sizeof(Rounded)))) return;
  call->blocks = call->bytes + size;
  parallel_for(frame, size < 16384 ? 1 : threads, call->p.m, round_task, call);
}
#else /* Other processors multiply the rows as they are. */
#define round_rows(...) (void)0
#define multiply_rounded(...) abort()
#endif
