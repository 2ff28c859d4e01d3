/* All the steps of a recurrent layer that has the usual activations. Each sequence is independent. */
#pragma once

/* The gates are in ONNX's order. RESET_LATE is a GRU with `linear_before_reset`. */
CHOICES(Cell, PLAIN, RESET_EARLY, RESET_LATE, LONG_TERM);

/* The operands are the input's share of the gates, as [steps][items][ways][gates * size]; the recurrent weights,
   as [ways][size][gates * size], and their bias; the first states, as [2][ways][items][size]; and the int32 lengths.
   The results are [steps][ways][items][size], and the last states. Only LONG_TERM uses the second state. */
PARAMETERS(Recurrent, cell, gates, steps, ways, items, size, is_reverse);

#define TOGETHER 4 /* sequences, which share each reading of the weights */

INLINE void multiply_strip(const float *const *a, const float *b, int64_t depth, int64_t stride, const float *bias,
                           float *out, int64_t count, const int rows, const int vectors) {
  Vector sums[TOGETHER][8];
  UNROLLED for (int r = 0; r < rows; r++)
    UNROLLED for (int i = 0; i < vectors; i++) sums[r][i] = load_some(bias + i * LANES, count - i * LANES);
  for (int64_t d = 0; d < depth; d++, b += stride)
    UNROLLED for (int i = 0; i < vectors; i++) {
      const Vector weights = load_some(b + i * LANES, count - i * LANES);
      UNROLLED for (int r = 0; r < rows; r++) sums[r][i] += a[r][d] * weights;
    }
  UNROLLED for (int r = 0; r < rows; r++)
    UNROLLED for (int i = 0; i < vectors; i++) store_some(out + r * stride + i * LANES, sums[r][i], count - i * LANES);
}

/* Writes some columns of `a` times the weights, plus the bias. */
static void multiply_states(const Recurrent *p, const float *const *a, int64_t rows, const float *b, const float *bias,
                            float *out, int64_t first, int64_t end) {
#define STRIPS(rows, vectors, count, condition) \
  for (; condition; first += vectors * LANES)   \
    multiply_strip(a, b + first, p->size, p->gates * p->size, bias + first, out + first, count, rows, vectors)
#define WHOLE_STRIPS(rows, vectors) STRIPS(rows, vectors, vectors * LANES, first + vectors * LANES <= end)
  if (rows == 1) {
    WHOLE_STRIPS(1, 8);
    WHOLE_STRIPS(1, 4);
    STRIPS(1, 2, end - first, first < end);
  } else {
    WHOLE_STRIPS(TOGETHER, (LANES == 16 ? 4 : 2));
    STRIPS(TOGETHER, 1, end - first, first < end);
  }
#undef STRIPS
#undef WHOLE_STRIPS
}

static void advance(const Recurrent *p, const float *given, const float *own, float *h, float *c) {
  const int64_t size = p->size;
#define PART(array, n) load_some(array + n * size + at, size - at)
#define GATE(n) (PART(given, n) + PART(own, n))
  for (int64_t at = 0; at < size; at += LANES) {
    Vector next;
    if (p->cell == PLAIN) {
      next = hyperbolic_tangent(GATE(0));
    } else if (p->cell == LONG_TERM) {
      const Vector memory = logistic(GATE(2)) * PART(c, 0) + logistic(GATE(0)) * hyperbolic_tangent(GATE(3));
      store_some(c + at, memory, size - at);
      next = logistic(GATE(1)) * hyperbolic_tangent(memory);
    } else {
      const Vector update = logistic(GATE(0)), past = p->cell == RESET_LATE ? logistic(GATE(1)) * PART(own, 2) : PART(own, 2);
      next = (1 - update) * hyperbolic_tangent(PART(given, 2) + past) + update * PART(h, 0);
    }
    store_some(h + at, next, size - at);
  }
}

static void reset_early(int64_t size, const float *given, const float *own, const float *h, float *out) {
  for (int64_t at = 0; at < size; at += LANES) store_some(out + at, logistic(GATE(1)) * PART(h, 0), size - at);
}
#undef PART
#undef GATE

static void run_sequences(Call *call, int64_t first, int64_t end) {
  const Recurrent *p = call->p;
  const int64_t size = p->size, width = p->gates * size, groups = CEILING(p->items, TOGETHER), plane = p->ways * p->items * size;
  float *own = malloc(TOGETHER * (width + size) * sizeof(float)), *out = call->results[0]->data;
  if (!own) return (void)(call->is_out_of_memory = true);
  for (int64_t task = first; task < end; task++) {
    const int64_t way = task / groups, item = task % groups * TOGETHER, rows = MIN(TOGETHER, p->items - item);
    const int64_t start = (way * p->items + item) * size;
    const float *weights = (const float *)call->operands[1]->data + way * size * width;
    const float *bias = (const float *)call->operands[2]->data + way * width, *states[TOGETHER], *reset[TOGETHER];
    const int32_t *lengths = (const int32_t *)call->operands[4]->data + item;
    float *h = (float *)call->results[1]->data + start;
    for (int n = 0; n < 2; n++) memcpy(h + n * plane, (float *)call->operands[3]->data + n * plane + start, rows * size * 4);
    int64_t longest = 0;
    for (int r = 0; r < TOGETHER; r++) { /* those past `rows` repeat the last */
      states[r] = h + MIN(r, rows - 1) * size, reset[r] = own + TOGETHER * width + MIN(r, rows - 1) * size;
      longest = MAX(longest, lengths[MIN(r, rows - 1)]);
    }
    for (int64_t count = 0; count < p->steps; count++) {
      const int64_t step = way || p->is_reverse ? p->steps - 1 - count : count, apart = p->ways * width;
      const float *given = (const float *)call->operands[0]->data + (step * p->items + item) * apart + way * width;
      if (step < longest) multiply_states(p, states, rows, weights, bias, own, 0, p->cell == RESET_EARLY ? 2 * size : width);
      if (step < longest && p->cell == RESET_EARLY) {
        for (int r = 0; r < rows; r++) reset_early(size, given + r * apart, own + r * width, states[r], (float *)reset[r]);
        multiply_states(p, reset, rows, weights, bias, own, 2 * size, width);
      }
      for (int r = 0; r < rows; r++) {
        float *y = out + step * plane + start + r * size;
        if (step < lengths[r]) advance(p, given + r * apart, own + r * width, h + r * size, h + plane + r * size);
        step < lengths[r] ? memcpy(y, states[r], size * 4) : memset(y, 0, size * 4);
      }
    }
  }
  free(own);
}

static void *recurrent(FFI_CallFrame *frame) {
  const Recurrent *p = frame->args.args[0]->data;
  const int64_t work = p->steps * p->ways * (p->items + 2) * p->gates * p->size * (p->size + 32);
  return in_runs(frame, p->ways * CEILING(p->items, TOGETHER), work, run_sequences);
}
