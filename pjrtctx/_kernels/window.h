/* Depthwise convolutions and pools, over channels-last images. A tile is a few pixels of a line. */
#pragma once

CHOICES(Combination, WEIGHTED_SUM, SUM, LARGEST, SMALLEST);

PARAMETERS(Window, combination, start /* the bits of a float, which is also the padding */,
           images, columns, image_height, image_width, height, width,
           taps_y, taps_x, stride_y, stride_x, dilation_y, dilation_x, top, left);

typedef struct {
  Window p;
  Epilogue epilogue;
  const float *image, *weights; /* [taps_y][taps_x][columns] */
  int64_t lines, lines_per_task, image_height, image_width, height, width; /* the real ones */
  float padding[WIDTH];
} WindowCall;

INLINE Vector combine(const int combination, Vector total, Vector x, Vector weight) {
  return combination == WEIGHTED_SUM ? total + x * weight : combination == SUM ? total + x
       : combination == LARGEST ? maximum(total, x) : minimum(total, x);
}

/* `is_plain` says that the tile is whole, and that no tap lies left or right of the image. */
INLINE void window_tile(const WindowCall *call, const float *image, int64_t y, int64_t x,
                        const Place *at, Tile sums, const int combination, const bool is_plain) {
  const Window *p = &call->p;
  const int64_t step = p->stride_x * p->columns, count = is_plain ? WIDTH : at->columns;
  Vector tile[ROWS][2], weights[2] = {0};
  EACH_VECTOR tile[r][h] = load(call->padding);
  for (int64_t tap_y = 0; tap_y < p->taps_y; tap_y++) {
    int64_t line = y * p->stride_y + tap_y * p->dilation_y - p->top;
    bool is_outside = line < 0 || line >= call->image_height;
    for (int64_t tap_x = 0; tap_x < p->taps_x; tap_x++) {
      if (combination == WEIGHTED_SUM) {
        const float *tap = call->weights + (tap_y * p->taps_x + tap_x) * p->columns + at->column;
        UNROLLED for (int h = 0; h < 2; h++) weights[h] = load_some(tap + h * LANES, count - h * LANES);
      }
      int64_t pixel = x * p->stride_x + tap_x * p->dilation_x - p->left;
      int64_t offset = (line * p->image_width + pixel) * p->columns + at->column;
      const float *first = is_outside || !is_plain ? call->padding : image + offset;
      const int64_t stride = is_outside ? 0 : step;
      UNROLLED for (int r = 0; r < ROWS; r++) {
        const float *source = is_plain ? first + r * stride : first;
        if (!is_plain && !is_outside && (uint64_t)(pixel + r * p->stride_x) < (uint64_t)call->image_width)
          source = image + (offset + r * step);
        UNROLLED for (int h = 0; h < 2; h++)
          tile[r][h] = combine(combination, tile[r][h],
                               load_some(source + h * LANES, count - h * LANES), weights[h]);
      }
    }
  }
  EACH_VECTOR store(sums[r] + h * LANES, tile[r][h]);
}

INLINE void window_line(const WindowCall *call, int64_t line, const int combination) {
  const Window *p = &call->p;
  const float *image = call->image + line / call->height * p->image_height * p->image_width * p->columns;
  const int64_t y = line % call->height, span = (ROWS - 1) * p->stride_x + (p->taps_x - 1) * p->dilation_x;
  for (int64_t x = 0; x < call->width; x += ROWS) {
    int64_t first = x * p->stride_x - p->left;
    bool is_inside = first >= 0 && first + span < call->image_width;
    for (int64_t column = 0; column < p->columns; column += WIDTH) {
      Place at = {(line / call->height * p->height + y) * p->width + x, column, MIN(ROWS, call->width - x), p->columns - column};
      Tile sums;
      if (is_inside && at.columns >= WIDTH) window_tile(call, image, y, x, &at, sums, combination, true);
      else if (at.columns >= WIDTH) window_tile(call, image, y, x, &(Place){.column = column, .columns = WIDTH}, sums, combination, false);
      else window_tile(call, image, y, x, &at, sums, combination, false);
      finish_tile(&call->epilogue, sums, &at);
    }
  }
}

static void window_task(const void *context, int64_t task) {
  const WindowCall *call = context;
  int64_t end = MIN((task + 1) * call->lines_per_task, call->lines);
  for (int64_t line = task * call->lines_per_task; line < end; line++)
    switch (call->p.combination) {
      case WEIGHTED_SUM: window_line(call, line, WEIGHTED_SUM); break;
      case SUM: window_line(call, line, SUM); break;
      case LARGEST: window_line(call, line, LARGEST); break;
    }
}

/* Operands: the parameters, the image, the weights if any, the epilogue's. */
static void *window(FFI_CallFrame *frame) {
  FFI_Buffer **operands = frame->args.args;
  WindowCall call;
  const Window *p = memcpy(&call.p, operands[0]->data, sizeof(Window));
  call.epilogue = read_epilogue(frame, sizeof(Window), p->columns);
  call.image = operands[1]->data;
  call.weights = p->combination == WEIGHTED_SUM ? operands[2]->data : NULL;
  for (int c = 0; c < WIDTH; c++) call.padding[c] = as_float(p->start);
  const int64_t *dead = call.epilogue.dead;
  call.image_height = p->image_height - dead[1], call.height = p->height - dead[1] / p->stride_y;
  call.image_width = p->image_width - dead[2], call.width = p->width - dead[2] / p->stride_x;
  const int64_t lines = call.lines = (p->images - dead[0]) * call.height;
  if (lines <= 0 || call.width <= 0) return NULL;
  int64_t threads = useful_threads(frame, lines * call.width * p->columns * (2 * p->taps_y * p->taps_x + 16));
  call.lines_per_task = CEILING(lines, threads * TASKS_PER_THREAD);
  parallel_for(frame, threads, CEILING(lines, call.lines_per_task), window_task, &call);
  return NULL;
}
