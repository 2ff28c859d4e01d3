/* Kernels that go along the middle axis of [rows][length][columns], and have no epilogue. */
#pragma once

PARAMETERS(Scan, rows, length, columns, type);

/* The largest terms are counted apart, so that they cannot round the others away. */
static void log_softmax_rows(Call *call, int64_t first, int64_t end) {
  const int64_t length = ((const Scan *)call->p)->length;
  for (int64_t row = first; row < end; row++) {
    const float *x = (const float *)call->operands[0]->data + row * length;
    float *out = (float *)call->results[0]->data + row * length;
    const float top = reduce_row(x, length, LARGEST);
    Vector rest = {0}, tops = {0};
    for (int64_t at = 0; at < length;) {
      Vector part = {0};
      for (const int64_t stop = MIN(at + RUN * LANES, length); at < stop; at += LANES) {
        const Vector shifted = load_some(x + at, length - at) - top;
        const Integers is_real = is_before(length - at), is_top = shifted == 0;
        part += choose(is_real & ~is_top, exponential(shifted), (Vector){0});
        tops += choose(is_real & is_top, splat(1), (Vector){0});
      }
      rest += part;
    }
    const float total = log1pf(sum_of(rest) + (sum_of(tops) - 1));
    for (int64_t at = 0; at < length; at += LANES) store_some(out + at, load_some(x + at, length - at) - top - total, length - at);
  }
}

static void *log_softmax(FFI_CallFrame *frame) {
  const Scan *p = frame->args.args[0]->data;
  return in_runs(frame, p->rows, 24 * p->rows * p->length, log_softmax_rows);
}

#define STRIP 256 /* columns */

#define RUNNING_SUM(Element)                                                        \
  do {                                                                              \
    const Element *x = (const Element *)call->operands[0]->data + start;            \
    Element *out = (Element *)call->results[0]->data + start, sum = *x;             \
    memcpy(out, x, count * sizeof sum);                                             \
    if (columns == 1) for (int64_t at = 1; at < length; at++) out[at] = sum += x[at]; \
    else for (int64_t at = columns; at < length * columns; at += columns)           \
      for (int64_t c = 0; c < count; c++) out[at + c] = out[at + c - columns] + x[at + c]; \
  } while (0)

static void sum_strips(Call *call, int64_t first, int64_t end) {
  const Scan *p = call->p;
  const int64_t length = p->length, columns = p->columns, strips = CEILING(columns, STRIP);
  for (int64_t strip = first; strip < end; strip++) {
    const int64_t column = strip % strips * STRIP, count = MIN(STRIP, columns - column);
    const int64_t start = strip / strips * length * columns + column;
    if (p->type == FLOAT32) RUNNING_SUM(float);
    else if (p->type == FLOAT64) RUNNING_SUM(double);
    else if (p->type == INT32) RUNNING_SUM(uint32_t);
    else RUNNING_SUM(uint64_t);
  }
}

#undef RUNNING_SUM

static void *running_sum(FFI_CallFrame *frame) {
  const Scan *p = frame->args.args[0]->data;
  return in_runs(frame, p->rows * CEILING(p->columns, STRIP), 8 * p->rows * p->length * p->columns, sum_strips);
}

/* Writes the least and the greatest of each row and 0. One of them is NaN if the row has one. */
static void extremes_of_rows(Call *call, int64_t first, int64_t end) {
  const Scan *p = call->p;
  for (int64_t row = first; row < end; row++) {
    const int64_t start = p->length * row / p->rows, count = p->length * (row + 1) / p->rows - start;
    const float *x = (const float *)call->operands[0]->data + start;
    /* As whole numbers, the bits of floats are in order of size, with NaNs above the rest. */
    int32_t positive = 0;
    uint32_t negative = 1u << 31;
    for (int64_t at = 0; at < count; at++) {
      int32_t bits;
      memcpy(&bits, x + at, 4);
      positive = MAX(positive, bits), negative = MAX(negative, (uint32_t)bits);
    }
    float *out = (float *)call->results[0]->data + 2 * row;
    out[0] = as_float(negative), out[1] = as_float(positive);
  }
}

/* Here `length` is that of the whole array, which is cut into `rows` for the threads' sake. */
static void *extremes(FFI_CallFrame *frame) {
  const Scan *p = frame->args.args[0]->data;
  return in_runs(frame, p->rows, 2 * p->length, extremes_of_rows);
}
