/* Reductions, softmax and normalisation, which each go through an array row by row. */
#pragma once

/* An array is [rows][length][columns] for a reduction, and [rows][columns] for the others. The length
   of the one, and the rows of the others, are [images][height][width], and may have padding. */
PARAMETERS(Rows, rows, length, columns, height, width, combination, is_centred, epsilon);

#define RUN 64 /* terms are summed in runs of this many, which keeps the rounding small */

typedef struct {
  Rows p;
  Epilogue epilogue;
  const float *x;
  int64_t rows_per_task, lines, height, width; /* the last three are the real ones */
  int64_t first, end; /* the part of the real length that is reduced */
  int64_t pieces;     /* into which threads cut the length of a single row */
} RowsCall;

INLINE int64_t line_start(const RowsCall *call, int64_t line) {
  return (line / call->height * call->p.height + line % call->height) * call->p.width;
}

/* Finds the places that lie side by side after the first `done` real ones, and counts them as done. */
INLINE void next_run(const RowsCall *call, int64_t *done, int64_t *at, int64_t *last) {
  const int64_t x = *done % call->width, count = MIN(call->width - x, call->end - *done);
  *at = line_start(call, *done / call->width) + x, *last = *at + count, *done += count;
}

INLINE Vector neutral(const int combination) {
  return splat(combination == SUM ? 0 : combination == LARGEST ? -INFINITY : INFINITY);
}

INLINE float reduce_row(const float *x, int64_t length, const int combination) {
  Vector total = neutral(combination), none = total;
  int64_t at = 0;
  while (at + 4 * LANES <= length) {
    Vector parts[4] = {none, none, none, none};
    for (int n = 0; n < RUN && at + 4 * LANES <= length; n++, at += 4 * LANES)
      UNROLLED for (int i = 0; i < 4; i++) parts[i] = combine(combination, parts[i], load(x + at + i * LANES), none);
    UNROLLED for (int i = 0; i < 4; i++) total = combine(combination, total, parts[i], none);
  }
  for (; at < length; at += LANES)
    total = combine(combination, total, choose(is_before(length - at), load_some(x + at, length - at), none), none);
  if (combination == SUM) return sum_of(total);
  Vector all = total;
  UNROLLED for (int lane = 1; lane < LANES; lane++) all = combine(combination, all, splat(total[lane]), none);
  return all[0];
}

INLINE void reduce_columns(const RowsCall *call, const float *x, float *out, int64_t count, const int combination) {
  Vector none = neutral(combination), totals[4] = {none, none, none, none};
  for (int64_t done = call->first, columns = call->p.columns, at, last; done < call->end;)
    for (next_run(call, &done, &at, &last); at < last;) {
      Vector parts[4] = {none, none, none, none};
      for (int64_t end = MIN(at + RUN, last); at < end; at++)
        UNROLLED for (int i = 0; i < 4; i++)
          parts[i] = combine(combination, parts[i], load_some(x + at * columns + i * LANES, count - i * LANES), none);
      UNROLLED for (int i = 0; i < 4; i++) totals[i] = combine(combination, totals[i], parts[i], none);
    }
  UNROLLED for (int i = 0; i < 4; i++) store_some(out + i * LANES, totals[i], count - i * LANES);
}

INLINE void reduce_part(const RowsCall *call, int64_t task, const int combination) {
  const Rows *p = &call->p;
  int64_t parts = CEILING(p->columns, 4 * LANES), column = task % parts * 4 * LANES;
  int64_t first = task / parts * call->rows_per_task, end = MIN(first + call->rows_per_task, p->rows);
  int64_t count = MIN(p->columns - column, 4 * LANES);
  for (int64_t row = first; row < end; row++) {
    const float *x = call->x + row * p->length * p->columns + column;
    float *out = call->epilogue.out + row * p->columns + column;
    if (p->columns == 1) {
      Vector total = neutral(combination);
      for (int64_t done = call->first, at, last; done < call->end;) {
        next_run(call, &done, &at, &last);
        total = combine(combination, total, splat(reduce_row(x + at, last - at, combination)), total);
      }
      *out = total[0];
    } else if (count == 4 * LANES) reduce_columns(call, x, out, 4 * LANES, combination);
    else reduce_columns(call, x, out, count, combination);
  }
  finish_in_place(&call->epilogue, (Place){first, column, end - first, count});
}

static void reduce_task(const void *context, int64_t task) {
  switch (((const RowsCall *)context)->p.combination) {
    case SUM: reduce_part(context, task, SUM); break;
    case LARGEST: reduce_part(context, task, LARGEST); break;
    case SMALLEST: reduce_part(context, task, SMALLEST); break;
  }
}

static void reduce_piece(const void *context, int64_t piece) {
  RowsCall own = *(const RowsCall *)context;
  own.first = own.end * piece / own.pieces, own.end = own.end * (piece + 1) / own.pieces;
  own.epilogue.out += piece * own.p.columns;
  for (int64_t part = 0; part < CEILING(own.p.columns, 4 * LANES); part++) reduce_task(&own, part);
}

/* Makes the call one that reduces the results of its pieces. Returns the memory that they take. */
static float *reduce_pieces(FFI_CallFrame *frame, RowsCall *call, int64_t threads) {
  RowsCall each = *call;
  each.pieces = threads * TASKS_PER_THREAD, each.epilogue.step_count = 0;
  if (!(each.epilogue.out = malloc(each.pieces * call->p.columns * sizeof(float)))) return NULL;
  parallel_for(frame, threads, each.pieces, reduce_piece, &each);
  call->x = each.epilogue.out, call->height = 1, call->width = call->end = each.pieces;
  return each.epilogue.out;
}

/* Raises `largest` to max(x), writes exp(x - largest), and returns its sum. A NaN need not win the
   maximum, since it spoils the sum anyway. */
static float exponentiate(const float *x, float *out, int64_t length, float *largest) {
  Vector tops[2] = {neutral(LARGEST), neutral(LARGEST)}, total = {0};
  int64_t at = 0;
  for (; at + WIDTH <= length; at += WIDTH)
    UNROLLED for (int h = 0; h < 2; h++) tops[h] = at_least(tops[h], load(x + at + h * LANES));
  Vector both = at_least(tops[0], tops[1]);
  float top = *largest;
  UNROLLED for (int lane = 0; lane < LANES; lane++) top = both[lane] > top ? both[lane] : top;
  for (; at < length; at++) top = x[at] > top ? x[at] : top;
  _Pragma("GCC unroll 2")
  for (at = 0; at + LANES <= length; at += LANES) {
    Vector term = exponential(load(x + at) - top);
    store(out + at, term);
    total += term;
  }
  if (at < length) {
    Vector term = exponential(load_some(x + at, length - at) - top);
    store_some(out + at, term, length - at);
    total += choose(is_before(length - at), term, (Vector){0});
  }
  *largest = top;
  return sum_of(total);
}

static void softmax_task(const void *context, int64_t task) {
  const RowsCall *call = context;
  const int64_t columns = call->p.columns, first = task * call->rows_per_task;
  const int64_t end = MIN(first + call->rows_per_task, call->p.rows);
  for (int64_t row = first; row < end; row++) {
    float *out = call->epilogue.out + row * columns;
    float factor = 1 / exponentiate(call->x + row * columns, out, columns, &(float){-INFINITY});
    for (int64_t at = 0; at < columns; at += LANES)
      store_some(out + at, load_some(out + at, columns - at) * factor, columns - at);
  }
  finish_in_place(&call->epilogue, (Place){first, 0, end - first, columns});
}

static float sum_of_squares(const float *x, int64_t length, float mean) {
  Vector total = {0};
  int64_t at = 0;
  while (at + 4 * LANES <= length) {
    Vector parts[4] = {0};
    for (int n = 0; n < RUN && at + 4 * LANES <= length; n++, at += 4 * LANES)
      UNROLLED for (int i = 0; i < 4; i++) {
        Vector centred = load(x + at + i * LANES) - mean;
        parts[i] += centred * centred;
      }
    total += (parts[0] + parts[1]) + (parts[2] + parts[3]);
  }
  for (; at < length; at += LANES) {
    Vector centred = choose(is_before(length - at), load_some(x + at, length - at) - mean, (Vector){0});
    total += centred * centred;
  }
  return sum_of(total);
}

static void normalize_task(const void *context, int64_t task) {
  const RowsCall *call = context;
  const int64_t columns = call->p.columns, end = MIN((task + 1) * call->rows_per_task, call->p.rows);
  for (int64_t real = task * call->rows_per_task, rows; real < end; real += rows) {
    const int64_t row = line_start(call, real / call->width) + real % call->width;
    const float *x = call->x + row * columns;
    rows = MIN(MIN(ROWS, end - real), call->width - real % call->width);
    float means[ROWS], factors[ROWS];
    for (int r = 0; r < rows; r++) {
      means[r] = call->p.is_centred ? reduce_row(x + r * columns, columns, SUM) / columns : 0;
      float variance = sum_of_squares(x + r * columns, columns, means[r]) / columns;
      factors[r] = 1 / __builtin_sqrtf(variance + as_float(call->p.epsilon));
    }
    Tile tile = {0};
    for (int64_t column = 0; column < columns; column += WIDTH) {
      for (int r = 0; r < rows; r++)
        UNROLLED for (int c = 0; c < WIDTH; c += LANES)
          store(tile[r] + c, (load_some(x + r * columns + column + c, columns - column - c) - means[r]) * factors[r]);
      finish_tile(&call->epilogue, tile, &(Place){row, column, rows, columns - column});
    }
  }
}

/* Operands: the parameters, the array, the epilogue's. `cost` is in multiplications per element. */
static void *by_rows(FFI_CallFrame *frame, void (*body)(const void *, int64_t), int64_t cost) {
  RowsCall call;
  const Rows *p = memcpy(&call.p, frame->args.args[0]->data, sizeof(Rows));
  call.epilogue = read_epilogue(frame, sizeof(Rows), p->columns);
  call.x = frame->args.args[1]->data;
  const int64_t *dead = call.epilogue.dead;
  call.height = p->height - dead[1], call.width = p->width - dead[2];
  call.lines = ((p->length ? p->length : p->rows) / (p->height * p->width) - dead[0]) * call.height;
  if (!p->length && !(call.p.rows = call.lines * call.width)) return NULL;
  int64_t threads = useful_threads(frame, p->rows * MAX(p->length, 1) * p->columns * cost);
  int64_t rows = CEILING(p->rows, threads * TASKS_PER_THREAD);
  call.rows_per_task = p->rows > threads * ROWS ? CEILING(rows, ROWS) * ROWS : rows;
  int64_t parts = p->length ? CEILING(p->columns, 4 * LANES) : 1;
  call.first = 0, call.end = call.lines * call.width;
  float *pieces = p->length && p->rows == 1 && parts < 2 * threads && threads > 1 ? reduce_pieces(frame, &call, threads) : NULL;
  parallel_for(frame, pieces ? 1 : threads, CEILING(p->rows, call.rows_per_task) * parts, body, &call);
  free(pieces);
  return NULL;
}

static void *reduce(FFI_CallFrame *frame) { return by_rows(frame, reduce_task, 4); }
static void *softmax(FFI_CallFrame *frame) { return by_rows(frame, softmax_task, 24); }
static void *normalize(FFI_CallFrame *frame) { return by_rows(frame, normalize_task, 16); }
