/* softmax(epilogue(q k^T)) v, for each head of each item, without writing the scores out.

   The operands are read through their strides, so nothing is transposed beforehand. The result is
   [items][m][heads][size], which is the order that the next matmul wants. */
#pragma once

#define SCORE_ROWS (4 * ROWS) /* that are worked on together, and share each panel of k and v */

PARAMETERS(Attention, items, heads, m, columns /* the number of keys */, depth, size,
           q_start, q_item, q_head, q_row,
           k_start, k_item, k_head, k_row, k_column,
           v_start, v_item, v_head, v_row, v_column);

typedef struct {
  Attention p;
  Epilogue epilogue;
  const float *q, *k, *v;
  int64_t blocks;
  atomic_bool is_out_of_memory;
} AttentionCall;

/* Writes a matrix of `depth` by `n` as panels. */
static void pack(float *panels, const float *b, int64_t depth, int64_t n, int64_t row, int64_t column) {
  for (int64_t first = 0; first < n; first += WIDTH, panels += depth * WIDTH)
    if (column == 1) {
      for (int64_t d = 0; d < depth; d++)
        UNROLLED for (int c = 0; c < WIDTH; c += LANES)
          store(panels + d * WIDTH + c, load_some(b + d * row + first + c, n - first - c));
    } else {
      for (int c = 0; c < WIDTH; c++) {
        const float *source = b + MIN(first + c, n - 1) * column;
        _Pragma("GCC unroll 4") for (int64_t d = 0; d < depth; d++) panels[d * WIDTH + c] = source[d * row];
      }
    }
}

static void attention_task(const void *context, int64_t task) {
  AttentionCall *call = (AttentionCall *)context;
  const Attention *p = &call->p;
  const int64_t block = task % call->blocks, head = task / call->blocks % p->heads;
  const int64_t item = task / call->blocks / p->heads, n = p->columns, none = 0;
  const int64_t stride = CEILING(n, WIDTH) * WIDTH, padded_size = CEILING(p->size, WIDTH) * WIDTH;
  float *keys = aligned_alloc(64, CEILING(stride * (p->depth + SCORE_ROWS) + n * padded_size, 16) * 64);
  if (!keys) return (void)(call->is_out_of_memory = true);
  float *scores = keys + stride * p->depth, *values = scores + stride * SCORE_ROWS;
  pack(keys, call->k + item * p->k_item + head * p->k_head, p->depth, n, p->k_row, p->k_column);
  pack(values, call->v + item * p->v_item + head * p->v_head, n, p->size, p->v_row, p->v_column);

  const int64_t end = p->m * (block + 1) / call->blocks;
  for (int64_t first = p->m * block / call->blocks; first < end; first += SCORE_ROWS) {
    const int64_t rows = MIN(SCORE_ROWS, end - first);
    const float *queries[SCORE_ROWS], *shares[SCORE_ROWS];
    float factors[SCORE_ROWS];
    Tile tile;
    for (int r = 0; r < rows; r++) {
      queries[r] = call->q + item * p->q_item + head * p->q_head + (first + r) * p->q_row;
      shares[r] = scores + r * stride;
    }
    for (int64_t column = 0; column < n; column += WIDTH)
      for (int64_t r = 0; r < rows; r += ROWS) {
        const float *panel = keys + column * p->depth;
        Place at = {(item * p->heads + head) * p->m + first + r, column, MIN(ROWS, rows - r), n - column};
        sum_floats(&(Pass){queries + r, &none, p->depth, 0, p->depth, panel, (const char *)panel}, tile, at.rows);
        finish_tile_into(&call->epilogue, tile, &at, scores + r * stride + column, stride);
      }
    for (int r = 0; r < rows; r++) factors[r] = exponentiate(shares[r], scores + r * stride, n);
    for (int64_t column = 0; column < p->size; column += WIDTH)
      for (int64_t r = 0; r < rows; r += ROWS) {
        const float *panel = values + column * n;
        sum_floats(&(Pass){shares + r, &none, n, 0, n, panel, (const char *)panel}, tile, MIN(ROWS, rows - r));
        for (int i = 0; i < MIN(ROWS, rows - r); i++) {
          float *out = call->epilogue.out + ((item * p->m + first + r + i) * p->heads + head) * p->size;
          UNROLLED for (int c = 0; c < WIDTH; c += LANES)
            store_some(out + column + c, load(tile[i] + c) * factors[r + i], p->size - column - c);
        }
      }
  }
  free(keys);
}

/* Operands: the parameters, q, k, v, the epilogue's. */
static void *attention(FFI_CallFrame *frame) {
  FFI_Buffer **operands = frame->args.args;
  AttentionCall call = {.is_out_of_memory = false};
  const Attention *p = memcpy(&call.p, operands[0]->data, sizeof(Attention));
  call.epilogue = read_epilogue(frame, sizeof(Attention), p->columns);
  call.q = (const float *)operands[1]->data + p->q_start;
  call.k = (const float *)operands[2]->data + p->k_start;
  call.v = (const float *)operands[3]->data + p->v_start;
  int64_t heads = p->items * p->heads;
  int64_t threads = useful_threads(frame, heads * (p->m + 16) * p->columns * (p->depth + p->size + 32));
  /* Each block packs k and v again, so it should be long. */
  call.blocks = threads == 1 ? 1 : MIN(CEILING(threads * TASKS_PER_THREAD, heads), CEILING(p->m, 128));
  parallel_for(frame, threads, heads * call.blocks, attention_task, &call);
  return call.is_out_of_memory ? out_of_memory(frame) : NULL;
}
