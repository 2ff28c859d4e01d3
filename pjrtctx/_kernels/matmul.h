/* Matmuls, and convolutions as matmuls whose rows are windows of an image.

   XLA's kernels rearrange the weights on every call, which for a few rows costs more than the
   arithmetic. These read weights that were packed once, or read them where they lie. */
#pragma once

#define BLOCK_ROWS (24 * ROWS)
#define BLOCK_BYTES 262144 /* of `a`, which is read again for each panel and so must stay cached */
#define CHUNK 384          /* the rows of `b` that are expanded to floats at a time */
#define SHORT_STREAM 1048576 /* weights, which are not worth sharing out further for one row */
#define MAX_TAPS 256       /* parameters.py has the same number */

CHOICES(Layout, PANELS /* [n / WIDTH][depth][WIDTH] */, BY_ROW /* [depth][n] */,
        BY_COLUMN /* [n][depth] */);

PARAMETERS(Matmul, layout, weight_type, m, n, k, columns,
           /* The items of a batch, or the groups of a convolution, and how far apart they are. */
           items, a_item_stride, b_item_bytes, item_rows, item_columns,
           /* If `b` is a stack, an operand says which of its layers to use. */
           layers, layer_bytes,
           /* A quantised weight is (q - zero) * scale, with each for a column and a group of rows. */
           group_size, zero_stride, scale_type, rounds /* whether blocks.h may take it */,
           /* Row (image, y, x) of `a` starts at these strides. It is taps_y * taps_x runs of k. */
           height, width, image_stride, y_stride, x_stride,
           step_y, step_x /* in pixels */, taps_y, taps_x, tap_y_stride, tap_x_stride,
           /* If there is padding, the image's lines are first copied into it. */
           lines, padded_lines, top, line_size, padded_line_size, left,
           /* The image then may also lie with each channel in a plane of its own. */
           planes, is_for_winograd, is_for_toom_cook);

typedef struct {
  Matmul p;
  Epilogue epilogue;
  const float *a, *zeros;
  const char *b, *scales;
  int8_t *bytes, *blocks; /* the rows of `a`, if they have been rounded */
  float *padded;
  uint32_t a_zero; /* of quads, and so the byte that pads an image */
  int64_t images, height, width; /* the real ones, whose product is then `p.m` */
  int64_t depth, row_blocks, column_blocks, tap_offsets[MAX_TAPS];
} MatmulCall;

/* The part of one item that a task computes. Its first column is a multiple of WIDTH. */
typedef struct {
  const float *a;
  const char *b;
  int64_t m0, m1, n0, n1, first_row, first_column;
} Block;

/* Half `h` of row `d` of a panel, less its zero points. */
INLINE Vector load_from_panel(const int type, const char *panel, int64_t d, int h, Vector zero) {
  if (type == UINT4) {
    Integers both = widen_uint8(panel + d * LANES);
    return to_floats(h ? both >> 4 : both & 15) - zero;
  }
  if (type == NIBBLES || type == BYTES) {
    const int bits = type == NIBBLES ? 4 : 8;
    const Words words = (Words)load((const float *)panel + (uint64_t)d * bits / 32 * WIDTH + h * LANES);
    return to_floats((Integers)(words >> (uint32_t)((uint64_t)d * bits % 32) & ((1 << bits) - 1))) - zero;
  }
  Vector value = load_as(type, panel, d * WIDTH + h * LANES);
  return type == UINT8 ? value - zero : type == PAIRS ? (Vector)((Pairs)value - (Pairs)zero) : value;
}

typedef struct {
  Vector scales[2], zeros[2];
  int64_t end;
} Group;

INLINE Group group_of(const MatmulCall *call, int64_t index) {
  const float *zeros = call->zeros + index * call->p.zero_stride;
  Group group = {.zeros = {load(zeros), load(zeros + LANES)}};
  UNROLLED for (int h = 0; h < 2; h++) {
    const int64_t at = index * WIDTH + h * LANES, type = call->p.scale_type;
    group.scales[h] = type == FLOAT32 ? load_as(FLOAT32, call->scales, at)
                    : type == BFLOAT16 ? load_as(BFLOAT16, call->scales, at) : load_as(FLOAT16, call->scales, at);
  }
  __builtin_prefetch(call->scales + bytes_of(call->p.scale_type ? FLOAT16 : FLOAT32, (index + 16) * WIDTH));
  return group;
}

/* The group that holds row `d` of the panel at column `n`. */
INLINE Group group_at(const MatmulCall *call, int64_t n, int64_t d) {
  int64_t size = call->p.group_size;
  if (!size) return (Group){.scales = {splat(1), splat(1)}, .end = call->depth};
  Group group = group_of(call, n / WIDTH * (call->depth / size) + d / size);
  group.end = (d / size + 1) * size;
  return group;
}

/* Writes `count` rows of the panel at column `n` as float32, from row `d0` on. */
INLINE void expand(const MatmulCall *call, const char *b, int64_t n, int64_t d0, int64_t count,
                   float (*rows)[WIDTH], const int type) {
  const Matmul *p = &call->p;
  if (p->layout == PANELS) {
    const char *panel = b + bytes_of(type, n * call->depth);
    for (int64_t d = d0; d < d0 + count;) {
      Group group = group_at(call, n, d);
      for (; d < MIN(group.end, d0 + count); d++)
        UNROLLED for (int h = 0; h < 2; h++) {
          Vector value = load_from_panel(type, panel, d, h, group.zeros[h]);
          bool is_scaled = type != FLOAT32 && type != BFLOAT16 && type != FLOAT16 && type != PAIRS;
          store(rows[d - d0] + h * LANES, is_scaled ? value * group.scales[h] : value);
        }
    }
  } else if (p->layout == BY_ROW) {
    for (int64_t d = 0, at = d0 * p->n + n; d < count; d++, at += p->n) {
      __builtin_prefetch(b + bytes_of(type, at + 2 * WIDTH), 0, 2);
      for (int c = 0; c < WIDTH; c += LANES)
        store(rows[d] + c, load_some_as(type, b, at + c, p->n - n - c));
    }
  } else {
    for (int c = 0; c < WIDTH; c++)
      for (int64_t d = 0, at = MIN(n + c, p->n - 1) * call->depth + d0; d < count; d += LANES) {
        Vector column = load_some_as(type, b, at + d, count - d);
        UNROLLED for (int lane = 0; lane < LANES; lane++) rows[d + lane][c] = column[lane];
      }
  }
}

#include "matmul_few_rows.h"
#include "winograd.h"
#include "toom_cook.h"

/* Makes a copy of an inlined function for each type of weight. */
#define FOR_THE_TYPE(function, ...)                            \
  switch (call->p.weight_type) {                               \
    case FLOAT32: function(__VA_ARGS__, FLOAT32); break;       \
    case BFLOAT16: function(__VA_ARGS__, BFLOAT16); break;     \
    case FLOAT16: function(__VA_ARGS__, FLOAT16); break;       \
    case INT8: function(__VA_ARGS__, INT8); break;             \
    case UINT8: function(__VA_ARGS__, UINT8); break;           \
    case UINT4: function(__VA_ARGS__, UINT4); break;           \
    case NIBBLES: function(__VA_ARGS__, NIBBLES); break;       \
    case BYTES: function(__VA_ARGS__, BYTES); break;           \
    case PAIRS: function(__VA_ARGS__, PAIRS); break;           \
  }

/* Finds where each real row starts in `a`, and which row of the result it is. */
static void find_rows(const MatmulCall *call, const Block *block, const float **starts, int64_t *places) {
  const Matmul *p = &call->p;
  int64_t line = block->m0 / call->width, x = block->m0 % call->width;
  int64_t image = line / call->height, y = line % call->height;
  for (int64_t left = block->m1 - block->m0, count; left; left -= count, x = 0) {
    const float *start = block->a + image * p->image_stride + y * p->y_stride + x * p->x_stride;
    const int64_t place = block->first_row + (image * p->height + y) * p->width + x, stride = p->x_stride;
    count = MIN(left, call->width - x);
    for (int64_t i = 0; i < count; i++) *starts++ = start + i * stride, *places++ = place + i;
    if (++y == call->height) y = 0, image++;
  }
}

/* A tile's rows may have padding between them in the result. */
INLINE void finish_rows(const Epilogue *epilogue, float (*tile)[WIDTH], const int64_t *places, Place at) {
  for (int64_t first = 0, end = at.rows; first < end; first += at.rows) {
    at.row = places[first], at.rows = end - first;
    while (places[first + at.rows - 1] != at.row + at.rows - 1) at.rows--;
    finish_tile(epilogue, tile + first, &at);
  }
}

#include "blocks.h"

static uint32_t sum_bytes(const MatmulCall *call, const float *row) {
  uint32_t sum = 0;
  for (int64_t tap = 0; tap < call->p.taps_y * call->p.taps_x; tap++)
    for (int64_t i = 0; i < 4 * call->p.k; i++) sum += ((const uint8_t *)(row + call->tap_offsets[tap]))[i];
  return sum;
}

/* Quads are multiplied as they are stored, so a tile starts with what the zero points take away. */
INLINE void start_quads(const MatmulCall *call, int64_t n, const uint32_t *row_sums, int64_t rows, Tile tile) {
  const Group group = group_of(call, n / WIDTH);
  const Words common[2] = {-call->a_zero * (Words)group.scales[0], -call->a_zero * (Words)group.scales[1]};
  EACH_VECTOR if (r < rows) {
    Words sum = call->p.zero_stride ? common[h] - row_sums[r] * (Words)group.zeros[h] : common[h];
    store(tile[r] + h * LANES, (Vector)sum);
  }
}

/* Copies rows of quads without their excess, which goes into rows of its own. Trained weights need
   few of those. Returns how many there are, and puts each one's place along the depth in `places`. */
static int64_t split_quads(const float *b, int64_t d0, int64_t count, float (*rows)[WIDTH],
                           float (*excess)[WIDTH], int64_t *places) {
  int64_t found = 0;
#ifdef X86
  for (int64_t d = 0; d < count; d++, b += WIDTH) {
    Integers any = {0};
    __builtin_prefetch((const char *)b + FETCH_AHEAD);
    UNROLLED for (int h = 0; h < 2; h++) {
      const Integers quads = (Integers)load(b + h * LANES), over = excess_of(quads);
      store(rows[d] + h * LANES, (Vector)X86(sub_epi8)((Whole)quads, (Whole)over));
      store(excess[found] + h * LANES, (Vector)over);
      any |= over;
    }
    places[found] = d0 + d;
    found += !IS_ZERO(any);
  }
#endif
  return found;
}

static void multiply_by_tiles(const MatmulCall *call, const Block *block) {
  const Matmul *p = &call->p;
  const float *starts[BLOCK_ROWS];
  int64_t places[BLOCK_ROWS];
  find_rows(call, block, starts, places);
  const int64_t rows = block->m1 - block->m0, tiles = CEILING(rows, ROWS), depth = call->depth;
  const int64_t least_rows = rows / tiles, taller_tiles = rows % tiles;
  const bool is_quads = p->weight_type == QUADS;
  const bool is_ready = is_quads ? HAS_VNNI : p->layout == PANELS && p->weight_type == FLOAT32;
  const int64_t row_bytes = p->layout == PANELS ? bytes_of(p->weight_type, WIDTH) : 0;
  _Alignas(64) float expanded[CHUNK][WIDTH], excess[CHUNK][WIDTH];
  int64_t excess_places[CHUNK], excess_count = 0;
  Tile sums[BLOCK_ROWS / ROWS + 1];
  uint32_t row_sums[BLOCK_ROWS];
  for (int64_t r = 0; is_quads && p->zero_stride && r < rows; r++) row_sums[r] = sum_bytes(call, starts[r]);

  for (int64_t n = block->n0; n < block->n1; n += WIDTH)
    for (int64_t d = 0, count; d < depth; d += count) {
      count = is_ready ? depth : MIN(CHUNK, depth - d);
      const char *b = block->b + (n / WIDTH * depth + d) * row_bytes;
      if (!is_ready && is_quads) excess_count = split_quads((const float *)b, d, count, expanded, excess, excess_places);
      else if (!is_ready) FOR_THE_TYPE(expand, call, block->b, n, d, count, expanded);
      for (int64_t *at = excess_places; at < excess_places + excess_count; at++) *at = call->tap_offsets[*at / p->k] + *at % p->k;
      /* The tiles share the fetching of the weights that come next. */
      Pass pass = {starts, call->tap_offsets + d / p->k, p->k, d % p->k, count,
                   is_ready ? (const float *)b : expanded[0], b + count * row_bytes,
                   CEILING(row_bytes, tiles), d > 0 || is_quads, p->n - n <= LANES};
      Place at = {0, block->first_column + n, 0, p->n - n};
      for (int64_t t = 0; t < tiles; t++, pass.a += at.rows) {
        at.rows = least_rows + (t < taller_tiles);
        float (*tile)[WIDTH] = sums[count == depth ? 0 : t];
        if (is_quads && !d) start_quads(call, n, row_sums + (pass.a - starts), at.rows, tile);
        (is_quads ? sum_quads : p->weight_type == PAIRS ? sum_pairs : sum_floats)(&pass, tile, at.rows);
        if (excess_count) sum_quads(&(Pass){pass.a, excess_places, 1, 0, excess_count, excess[0], b, 0, true}, tile, at.rows);
        if (d + count == depth) finish_rows(&call->epilogue, tile, places + (pass.a - starts), at);
        pass.ahead += pass.ahead_stride * count;
      }
    }
}

static bool has_few_rows(const MatmulCall *call) {
  const Matmul *p = &call->p;
  const bool is_in_order = p->height * p->width == 1 || p->m == 1; /* in both `a` and the result */
  const bool is_plain = p->taps_y * p->taps_x == 1 && is_in_order && p->weight_type != QUADS;
  return is_plain && call->epilogue.out_type == FLOAT32 && p->m <= (p->layout == PANELS ? 1 : p->layout == BY_ROW ? 4 : 24);
}

static void matmul_task(const void *context, int64_t task) {
  const MatmulCall *call = context;
  const Matmul *p = &call->p;
  int64_t column = task % call->column_blocks, row = task / call->column_blocks % call->row_blocks;
  int64_t item = task / call->column_blocks / call->row_blocks;
  int64_t panels = CEILING(p->n, WIDTH), tiles = CEILING(p->m, ROWS);
  Block block = {
      .a = call->a + item * p->a_item_stride,
      .b = call->b + item * p->b_item_bytes,
      .m0 = tiles * row / call->row_blocks * ROWS,
      .m1 = MIN(tiles * (row + 1) / call->row_blocks * ROWS, p->m),
      .n0 = panels * column / call->column_blocks * WIDTH,
      .n1 = MIN(panels * (column + 1) / call->column_blocks * WIDTH, p->n),
      .first_row = item * p->item_rows,
      .first_column = item * p->item_columns,
  };
  if (call->bytes) return multiply_rounded(call, &block);
  if (!has_few_rows(call)) return multiply_by_tiles(call, &block);
  FOR_THE_TYPE(multiply_few_rows, call, &block);
}

static void pad_line(const void *context, int64_t index) {
  const MatmulCall *call = context;
  const Matmul *p = &call->p;
  const int64_t *dead = call->epilogue.dead, needed_lines = p->padded_lines - (p->height - call->height) * p->step_y;
  const int64_t image = index / needed_lines, line = index % needed_lines - p->top;
  const int64_t channels = p->x_stride / p->step_x, size = p->line_size - dead[2] * channels;
  const int64_t needed = p->padded_line_size - (p->width - call->width) * p->x_stride;
  float *padded = call->padded + (image * p->padded_lines + line + p->top) * p->padded_line_size;
  if (line < 0 || line >= p->lines - dead[1]) return (void)memset(padded, call->a_zero, 4 * needed);
  memset(padded, call->a_zero, 4 * p->left);
  if (!p->planes) memcpy(padded + p->left, call->a + (image * p->lines + line) * p->line_size, 4 * size);
  for (int64_t plane = 0, planes = p->planes; plane < planes; plane++) {
    const float *source = call->a + ((image * planes + plane) * p->lines + line) * (p->line_size / planes);
    float *target = padded + p->left + plane;
    _Pragma("GCC unroll 4") for (int64_t x = 0, width = size / planes; x < width; x++) target[x * planes] = source[x];
  }
  memset(padded + p->left + size, call->a_zero, 4 * (needed - p->left - size));
}

/* Operands: the parameters, a, b, the layer if any, scales and zeros if any, the zero of `a` with quads,
   and the epilogue's. */
static void *matmul(FFI_CallFrame *frame) {
  FFI_Buffer **operand = frame->args.args;
  MatmulCall call;
  const Matmul *p = memcpy(&call.p, (*operand++)->data, sizeof(Matmul));
  call.epilogue = read_epilogue(frame, sizeof(Matmul), p->columns);
  call.images = p->m / (p->height * p->width) - call.epilogue.dead[0];
  call.height = MAX(p->height - call.epilogue.dead[1] / p->step_y, 0);
  call.width = MAX(p->width - call.epilogue.dead[2] / p->step_x, 0);
  if (!(call.p.m = call.images * call.height * call.width)) return NULL;
  call.a = (*operand++)->data;
  call.b = (*operand++)->data;
  if (p->layers) {
    int64_t layer = *(int64_t *)(*operand++)->data;
    call.b += MAX(0, MIN(layer, p->layers - 1)) * p->layer_bytes;
  }
  if (p->group_size) call.scales = operand[0]->data, call.zeros = operand[1]->data;
  call.a_zero = p->weight_type == QUADS ? *(uint32_t *)operand[2]->data : 0;
  call.depth = p->taps_y * p->taps_x * p->k;
  for (int64_t y = 0, tap = 0; y < p->taps_y; y++)
    for (int64_t x = 0; x < p->taps_x; x++)
      call.tap_offsets[tap++] = y * p->tap_y_stride + x * p->tap_x_stride;

  /* Reading a weight costs about as much as 8 multiplications, and writing a result 16. */
  int64_t threads = useful_threads(frame, p->items * (p->m + 8) * p->n * (call.depth + 16));
  if (p->is_for_winograd && convolve_by_winograd(frame, &call, threads)) return NULL;
  if (p->is_for_toom_cook && convolve_by_toom_cook(frame, &call, threads)) return NULL;
  if (p->lines) {
    int64_t lines = call.images * (p->padded_lines - (p->height - call.height) * p->step_y);
    call.padded = frame->rets.rets[1]->data;
    parallel_for(frame, lines * p->padded_line_size < 16384 ? 1 : threads, lines, pad_line, &call);
    call.a = call.padded;
  }

  call.bytes = NULL;
  if (p->rounds) round_rows(frame, &call, threads);

  /* Rows of `b` are best read in long pieces. */
  bool streams = has_few_rows(&call) && (p->layout == BY_ROW || p->n * call.depth < SHORT_STREAM * threads);
  int64_t wanted = CEILING(threads * (threads == 1 || streams ? 1 : TASKS_PER_THREAD), p->items);
  int64_t row_bytes = 4 * (p->taps_y * p->taps_x == 1 ? p->k : MIN(call.depth, 2 * p->x_stride + 1));
  int64_t tiles = CEILING(p->m, ROWS), panels = CEILING(p->n, WIDTH);
  int64_t block_tiles = MAX(8, MIN(BLOCK_BYTES / row_bytes, BLOCK_ROWS) / ROWS);
  call.row_blocks = CEILING(tiles, block_tiles);
  /* Threads divide the larger of the two operands between them, and each reads all of the other. */
  if (p->m > p->n || panels < threads) call.row_blocks = MAX(call.row_blocks, MIN(wanted, tiles));
  call.column_blocks = MIN(CEILING(wanted, call.row_blocks), panels);
  parallel_for(frame, threads, p->items * call.row_blocks * call.column_blocks, matmul_task, &call);
  free(call.bytes);
  return NULL;
}
