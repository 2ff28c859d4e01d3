/* Depthwise convolutions and pools, over channels-last images. A tile is a few pixels of a line. */
#pragma once

CHOICES(Combination, WEIGHTED_SUM, SUM, LARGEST, SMALLEST);

/* The image's `type` is FLOAT32 or UINT8. Bytes have `zero` taken from them. Their padding is that, or 0 for a maximum. */
PARAMETERS(Window, combination, start /* the bits of a float, which is also the padding of floats */,
           type, zero, images, columns, image_height, image_width, height, width,
           taps_y, taps_x, stride_y, stride_x, dilation_y, dilation_x, top, left);

typedef struct {
  Window p;
  Epilogue epilogue;
  const char *image;
  const float *weights; /* [taps_y][taps_x][columns] */
  int64_t image_height, image_width, height, width; /* the real ones */
  int64_t across, tiles, tiles_per_task;            /* which count runs of ROWS pixels */
  float padding[LANES];
} WindowCall;

INLINE Vector combine(const int combination, Vector total, Vector x, Vector weight) {
  return combination == WEIGHTED_SUM ? total + x * weight : combination == SUM ? total + x
       : combination == LARGEST ? maximum(total, x) : minimum(total, x);
}

#define MOST_SHARED_TAPS 5

/* Sums LANES channels of a tile. If `taps` and `stride` are not 0, they are those along the line, and
   each pixel is read once for all the taps that see it. `is_inside` says that none lies to its side. */
INLINE void window_half(const WindowCall *call, const char *image, int64_t y, int64_t x, int64_t column,
                        int64_t count, float *sums, const int combination, const int type, const int taps,
                        const int stride, const bool is_inside) {
  const Window *p = &call->p;
  const char *padding = (const char *)call->padding;
  const int64_t pixel_bytes = bytes_of(type, p->columns), step = taps ? 1 : p->stride_x;
  const Vector zero = splat(p->zero);
  Vector tile[ROWS], weights[MOST_SHARED_TAPS] = {0};
  UNROLLED for (int r = 0; r < ROWS; r++) tile[r] = splat(as_float(p->start));
  for (int64_t tap_y = 0; tap_y < p->taps_y; tap_y++) {
    const int64_t line = y * p->stride_y + tap_y * p->dilation_y - p->top;
    const bool is_outside = line < 0 || line >= call->image_height;
    for (int64_t tap_x = 0; tap_x < (taps ? 1 : p->taps_x); tap_x++) {
      if (combination == WEIGHTED_SUM)
        UNROLLED for (int t = 0; t < MAX(taps, 1); t++)
          weights[t] = load_some(call->weights + (tap_y * p->taps_x + tap_x + t) * p->columns + column, count);
      const int64_t pixel = x * p->stride_x + tap_x * p->dilation_x - p->left, jump = is_outside ? 0 : step * pixel_bytes;
      const char *source = is_outside ? padding : image + (line * p->image_width + pixel) * pixel_bytes + bytes_of(type, column);
      const int pixels = taps ? (ROWS - 1) * stride + taps : ROWS;
      _Pragma("GCC unroll 20") for (int at = 0; at < pixels; at++, source += jump) {
        const bool is_real = is_inside || (uint64_t)(pixel + at * step) < (uint64_t)call->image_width;
        Vector value = load_some_as(type, is_real ? source : padding, 0, count);
        if (type != FLOAT32) value -= zero;
        if (!taps) tile[at] = combine(combination, tile[at], value, weights[0]);
        UNROLLED for (int t = 0; t < taps; t++)
          if (at >= t && (at - t) % stride == 0 && (at - t) / stride < ROWS)
            tile[(at - t) / stride] = combine(combination, tile[(at - t) / stride], value, weights[t]);
      }
    }
  }
  UNROLLED for (int r = 0; r < ROWS; r++) store(sums + r * WIDTH, tile[r]);
}

INLINE void window_tiles(const WindowCall *call, int64_t task, const int combination, const int type,
                         const int taps, const int stride) {
  const Window *p = &call->p;
  const int64_t span = (ROWS - 1) * p->stride_x + (p->taps_x - 1) * p->dilation_x;
  Tile sums = {0};
  for (int64_t tile = task * call->tiles_per_task, end = MIN(tile + call->tiles_per_task, call->tiles); tile < end; tile++) {
    const int64_t line = tile / call->across, x = tile % call->across * ROWS, first = x * p->stride_x - p->left;
    const int64_t item = line / call->height, y = line % call->height;
    const char *image = call->image + bytes_of(type, item * p->image_height * p->image_width * p->columns);
    const bool is_inside = first >= 0 && first + span < call->image_width;
    for (int64_t column = 0; column < p->columns; column += WIDTH) {
      for (int64_t c = column; c < MIN(column + WIDTH, p->columns); c += LANES) {
        float *half = sums[0] + (c - column);
        if (p->columns - c < LANES) window_half(call, image, y, x, c, p->columns - c, half, combination, type, 0, 1, false);
        else if (is_inside) window_half(call, image, y, x, c, LANES, half, combination, type, taps, stride, true);
        else window_half(call, image, y, x, c, LANES, half, combination, type, taps, stride, false);
      }
      const Place at = {(item * p->height + y) * p->width + x, column, MIN(ROWS, call->width - x), p->columns - column};
      finish_tile(&call->epilogue, sums, &at);
    }
  }
}

INLINE void window_task(const WindowCall *call, int64_t task, const int type) {
  const Window *p = &call->p;
  if (p->combination == SUM) return window_tiles(call, task, SUM, type, 0, 1);
  if (p->combination == LARGEST) return window_tiles(call, task, LARGEST, type, 0, 1);
#define CASE(taps, stride) \
  if (p->taps_x == taps && p->stride_x == stride && p->dilation_x == 1) return window_tiles(call, task, WEIGHTED_SUM, type, taps, stride)
  CASE(3, 1); CASE(3, 2); CASE(5, 1); CASE(5, 2);
#undef CASE
  window_tiles(call, task, WEIGHTED_SUM, type, 0, 1);
}

static void window_of_floats(const void *call, int64_t task) { window_task(call, task, FLOAT32); }
static void window_of_bytes(const void *call, int64_t task) { window_task(call, task, UINT8); }

/* Operands: the parameters, the image, the weights if any, the epilogue's. */
static void *window(FFI_CallFrame *frame) {
  FFI_Buffer **operands = frame->args.args;
  WindowCall call;
  const Window *p = memcpy(&call.p, operands[0]->data, sizeof(Window));
  call.epilogue = read_epilogue(frame, sizeof(Window), p->columns);
  call.image = operands[1]->data;
  call.weights = p->combination == WEIGHTED_SUM ? operands[2]->data : NULL;
  if (p->type == FLOAT32) store(call.padding, splat(as_float(p->start)));
  else memset(call.padding, p->combination == LARGEST ? 0 : p->zero, sizeof call.padding);
  const int64_t *dead = call.epilogue.dead;
  call.image_height = p->image_height - dead[1], call.height = p->height - dead[1] / p->stride_y;
  call.image_width = p->image_width - dead[2], call.width = p->width - dead[2] / p->stride_x;
  const int64_t lines = (p->images - dead[0]) * call.height;
  if (lines <= 0 || call.width <= 0) return NULL;
  int64_t threads = useful_threads(frame, lines * call.width * p->columns * (2 * p->taps_y * p->taps_x + 16));
  call.across = CEILING(call.width, ROWS), call.tiles = lines * call.across;
  call.tiles_per_task = CEILING(call.tiles, threads * TASKS_PER_THREAD);
  parallel_for(frame, threads, CEILING(call.tiles, call.tiles_per_task), p->type == FLOAT32 ? window_of_floats : window_of_bytes, &call);
  return NULL;
}
