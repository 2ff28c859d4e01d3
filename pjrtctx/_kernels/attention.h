/* softmax(epilogue(q k^T)) v, for each head of each item, without writing the scores out.

   The operands are read through their strides, so nothing is transposed beforehand. The result is
   [items][m][heads][size], which is the order that the next matmul wants. The items, the queries and
   the keys may each have padding.

   With `has_limits` there is no epilogue. Each query then has a run of keys that it sees, and the
   others are not read. Each head also has a sink, which is one more score that has no value. */
#pragma once

#include <float.h>

#define SCORE_ROWS (4 * ROWS) /* that are worked on together, and share each panel of k and v */
#define FEW_QUERIES 5 /* packing would cost these more than the arithmetic; attention.py has it too */
#define AT_ONCE 3     /* of those few, which share each row of k and v */
#define MOST_PARTS 16
#define LEAST_KEYS 32 /* in a part, when those few split the keys between threads */

PARAMETERS(Attention, items, heads, m, columns /* the number of keys */, depth, size,
           group /* the heads that share a head of k and v */, type /* of k and v */, k_scale, clears_nan,
           has_limits,
           q_start, q_item, q_head, q_row,
           k_start, k_item, k_head, k_row, k_column,
           v_start, v_item, v_head, v_row, v_column);

typedef struct {
  Attention p;
  Epilogue epilogue;
  const float *q;
  const char *k, *v;
  const int32_t *limits; /* [items][m][2] */
  const float *sinks;
  float *partial;               /* [parts][results], and then the logarithm of each one's weight */
  int64_t blocks, parts, m, n; /* the last two are the real numbers of queries and keys */
  atomic_bool is_out_of_memory;
} AttentionCall;

/* Writes a matrix of `depth` by `n` as panels. A narrow one has a stride of 1 on one axis. */
INLINE void pack(float *panels, const char *b, int64_t depth, int64_t n, int64_t row, int64_t column,
                 float scale, const int type) {
  for (int64_t first = 0; first < n; first += WIDTH, panels += depth * WIDTH)
    if (column == 1) {
      for (int64_t d = 0; d < depth; d++)
        UNROLLED for (int c = 0; c < WIDTH; c += LANES)
          store(panels + d * WIDTH + c, scale * load_some_as(type, b, d * row + first + c, n - first - c));
    } else if (type == FLOAT32) {
      for (int c = 0; c < WIDTH; c++) {
        const float *source = (const float *)b + MIN(first + c, n - 1) * column;
        _Pragma("GCC unroll 4") for (int64_t d = 0; d < depth; d++) panels[d * WIDTH + c] = scale * source[d * row];
      }
    } else {
      for (int c = 0; c < WIDTH; c++)
        for (int64_t d = 0; d < depth; d += LANES) {
          Vector part = scale * load_some_as(type, b, MIN(first + c, n - 1) * column + d, depth - d);
          for (int lane = 0; lane < MIN(LANES, depth - d); lane++) panels[(d + lane) * WIDTH + c] = part[lane];
        }
    }
}

typedef struct { int64_t first, end; } Keys;

static Keys clipped_keys(Keys keys, Keys room) {
  const int64_t first = MIN(MAX(keys.first, room.first), room.end);
  return (Keys){first, MIN(MAX(keys.end, first), room.end)};
}

/* Returns a run of keys that has all those which some queries see. */
static Keys seen_by(const AttentionCall *call, int64_t item, int64_t first, int64_t end) {
  if (!call->limits) return (Keys){0, call->n};
  Keys keys = {call->n, 0};
  for (const int32_t *at = call->limits + 2 * (item * call->p.m + first); first < end; first++, at += 2)
    keys = (Keys){MIN(keys.first, at[0]), MAX(keys.end, at[1])};
  return clipped_keys(keys, (Keys){0, call->n});
}

typedef struct { float factor, log_total; } Shares; /* the factor makes their sum 1 */

/* Turns the scores of `all` some keys, of which the query sees its `own`, into shares. */
static Shares to_shares(const AttentionCall *call, float *scores, Keys all, Keys own, float sink) {
  own = clipped_keys(own, all);
  float *seen = scores + own.first - all.first, top = sink;
  const int64_t count = own.end - own.first;
  memset(scores, 0, (own.first - all.first) * sizeof(float));
  memset(seen + count, 0, (all.end - own.end) * sizeof(float));
  if (!count) return (Shares){0, sink};
  if (call->parts > 1) top = MAX(top, -FLT_MAX); /* another part may have a finite score */
  float total = exponentiate(seen, seen, count, &top);
  if (sink != -INFINITY) total += expf(sink - top);
  if (total == total || !call->p.clears_nan) return (Shares){total ? 1 / total : 0, top + logf(total)};
  memset(seen, 0, count * sizeof(float));
  return (Shares){0, top};
}

INLINE void attend_by_tiles(AttentionCall *call, int64_t task, const int type) {
  const Attention *p = &call->p;
  const int64_t block = task % call->blocks, head = task / call->blocks % p->heads, own = head / p->group;
  const int64_t item = task / call->blocks / p->heads, none = 0;
  const int64_t start = call->m * block / call->blocks, end = call->m * (block + 1) / call->blocks;
  const Keys packed = seen_by(call, item, start, end);
  const int64_t n = packed.end - packed.first;
  const float sink = call->sinks ? call->sinks[head] : -INFINITY;
  const int64_t stride = CEILING(n, WIDTH) * WIDTH, padded_size = CEILING(p->size, WIDTH) * WIDTH;
  float *keys = aligned_alloc(64, CEILING(stride * (p->depth + SCORE_ROWS) + n * padded_size + 1, 16) * 64);
  if (!keys) return (void)(call->is_out_of_memory = true);
  float *scores = keys + stride * p->depth, *values = scores + stride * SCORE_ROWS;
  const char *k = call->k + bytes_of(type, item * p->k_item + own * p->k_head + packed.first * p->k_column);
  const char *v = call->v + bytes_of(type, item * p->v_item + own * p->v_head + packed.first * p->v_row);
  pack(keys, k, p->depth, n, p->k_row, p->k_column, as_float(p->k_scale), type);
  pack(values, v, n, p->size, p->v_row, p->v_column, 1, type);

  for (int64_t first = start; first < end; first += SCORE_ROWS) {
    const int64_t rows = MIN(SCORE_ROWS, end - first);
    Keys all = clipped_keys(seen_by(call, item, first, first + rows), packed);
    const int64_t skipped = (all.first - packed.first) / WIDTH * WIDTH; /* whole panels */
    all.first = packed.first + skipped;
    const int64_t count = all.end - all.first;
    const float *queries[SCORE_ROWS], *shares[SCORE_ROWS];
    float factors[SCORE_ROWS];
    Tile tile = {0};
    for (int r = 0; r < rows; r++) {
      queries[r] = call->q + item * p->q_item + head * p->q_head + (first + r) * p->q_row;
      shares[r] = scores + r * stride;
    }
    for (int64_t column = 0; column < count; column += WIDTH)
      for (int64_t r = 0; r < rows; r += ROWS) {
        const float *panel = keys + (skipped + column) * p->depth;
        Place at = {(item * p->heads + head) * p->m + first + r, column, MIN(ROWS, rows - r), count - column};
        sum_floats(&(Pass){queries + r, &none, p->depth, 0, p->depth, panel, (const char *)panel}, tile, at.rows);
        finish_tile_into(&call->epilogue, tile, &at, scores + r * stride + column, stride);
      }
    for (int r = 0; r < rows; r++)
      factors[r] = to_shares(call, scores + r * stride, all, seen_by(call, item, first + r, first + r + 1), sink).factor;
    for (int64_t column = 0; column < p->size; column += WIDTH)
      for (int64_t r = 0; r < rows; r += ROWS) {
        const float *panel = values + column * n + skipped * WIDTH;
        if (count) sum_floats(&(Pass){shares + r, &none, count, 0, count, panel, (const char *)panel}, tile, MIN(ROWS, rows - r));
        for (int i = 0; i < MIN(ROWS, rows - r); i++) {
          float *out = call->epilogue.out + ((item * p->m + first + r + i) * p->heads + head) * p->size;
          UNROLLED for (int c = 0; c < WIDTH; c += LANES)
            store_some(out + column + c, load(tile[i] + c) * factors[r + i], p->size - column - c);
        }
      }
  }
  free(keys);
}

/* The queries of all the heads of a group read k and v together, row by row, where those lie. */
INLINE void attend_by_rows(AttentionCall *call, int64_t task, const int type) {
  const Attention *p = &call->p;
  const int64_t shared = p->heads / p->group, part = task % call->parts;
  task /= call->parts;
  const int64_t first = task % call->blocks * AT_ONCE, rows = MIN(AT_ONCE, p->group * p->m - first);
  const int64_t own = task / call->blocks % shared, item = task / call->blocks / shared;
  Keys all = seen_by(call, item, 0, call->m);
  const int64_t length = all.end - all.first, results = p->items * p->m * p->heads;
  all = (Keys){all.first + length * part / call->parts, all.first + length * (part + 1) / call->parts};
  const int64_t n = all.end - all.first, stride = CEILING(n, WIDTH) * WIDTH;
  const char *k = call->k + bytes_of(type, item * p->k_item + own * p->k_head + all.first * p->k_column);
  const char *v = call->v + bytes_of(type, item * p->v_item + own * p->v_head + all.first * p->v_row);
  float *scores = malloc((AT_ONCE * stride + 1) * sizeof(float)), factors[AT_ONCE];
  float *out = call->partial ? call->partial : call->epilogue.out;
  int64_t places[AT_ONCE];
  if (!scores) return (void)(call->is_out_of_memory = true);
  const float *queries[AT_ONCE], *shares[AT_ONCE], scale = as_float(p->k_scale);
  for (int r = 0; r < AT_ONCE; r++) { /* those past `rows` repeat the last */
    const int64_t at = first + MIN(r, rows - 1), head = own * p->group + at / p->m;
    queries[r] = call->q + item * p->q_item + head * p->q_head + at % p->m * p->q_row;
    places[r] = part * results + (item * p->m + at % p->m) * p->heads + head;
    shares[r] = scores + (at - first) * stride;
  }
  for (int64_t column = 0; column < n; column += WIDTH) {
    Tile tile = {0};
    for (int64_t c = 0; c < MIN(WIDTH, n - column); c++) {
      Vector sums[AT_ONCE] = {0};
      for (int64_t d = 0, key = (column + c) * p->k_column; d < p->depth; d += LANES) {
        __builtin_prefetch(k + bytes_of(type, key + d + 16 * p->k_column));
        __builtin_prefetch(v + bytes_of(type, (column + c) * p->v_row + d), 0, 2);
        const Vector piece = load_some_as(type, k, key + d, p->depth - d);
        UNROLLED for (int r = 0; r < AT_ONCE; r++) sums[r] += piece * load_some(queries[r] + d, p->depth - d);
      }
      UNROLLED for (int r = 0; r < AT_ONCE; r++) tile[r][c] = sum_of(sums[r]) * scale;
    }
    Place at = {(item * p->heads + own * p->group) * p->m + first, column, rows, n - column};
    finish_tile_into(&call->epilogue, tile, &at, scores + column, stride);
  }
  for (int r = 0; r < rows; r++) {
    const int64_t row = (first + r) % p->m;
    const float sink = call->sinks && !part ? call->sinks[places[r] % p->heads] : -INFINITY;
    const Shares found = to_shares(call, scores + r * stride, all, seen_by(call, item, row, row + 1), sink);
    factors[r] = found.factor;
    if (call->partial) out[call->parts * results * p->size + places[r]] = found.log_total;
  }
  for (int64_t column = 0; column < p->size; column += 4 * LANES) {
    Vector sums[AT_ONCE][4] = {0};
    for (int64_t row = 0; row < n; row++)
      UNROLLED for (int i = 0; i < 4; i++) {
        const Vector piece = load_some_as(type, v, row * p->v_row + column + i * LANES, p->size - column - i * LANES);
        UNROLLED for (int r = 0; r < AT_ONCE; r++) sums[r][i] += piece * shares[r][row];
      }
    UNROLLED for (int r = 0; r < AT_ONCE; r++)
      UNROLLED for (int i = 0; i < 4; i++)
        if (r < rows) store_some(out + places[r] * p->size + column + i * LANES, sums[r][i] * factors[r], p->size - column - i * LANES);
  }
  free(scores);
}

static void join_parts(const AttentionCall *call, int64_t count) {
  const int64_t size = call->p.size, results = call->p.items * call->p.m * call->p.heads;
  for (int64_t at = 0; at < count; at++) {
    float weights[MOST_PARTS];
    for (int part = 0; part < call->parts; part++) weights[part] = call->partial[(call->parts * size + part) * results + at];
    const float factor = 1 / exponentiate(weights, weights, call->parts, &(float){-INFINITY});
    for (int64_t column = 0; column < size; column += LANES) {
      Vector sum = {0};
      for (int part = 0; part < call->parts; part++)
        sum += weights[part] * load_some(call->partial + (part * results + at) * size + column, size - column);
      store_some(call->epilogue.out + at * size + column, sum * factor, size - column);
    }
  }
}

#define ATTENTION_TASK(name, function)                 \
  static void name(const void *context, int64_t task) { \
    AttentionCall *call = (AttentionCall *)context;    \
    if (call->p.type == FLOAT32) function(call, task, FLOAT32);       \
    else if (call->p.type == FLOAT16) function(call, task, FLOAT16);  \
    else function(call, task, BFLOAT16);               \
  }
ATTENTION_TASK(tiles_task, attend_by_tiles)
ATTENTION_TASK(rows_task, attend_by_rows)

/* Operands: the parameters, q, k, v, any limits and sinks, the epilogue's. */
static void *attention(FFI_CallFrame *frame) {
  FFI_Buffer **operands = frame->args.args;
  AttentionCall call = {.parts = 1};
  const Attention *p = memcpy(&call.p, operands[0]->data, sizeof(Attention));
  call.epilogue = read_epilogue(frame, sizeof(Attention), p->columns);
  call.q = (const float *)operands[1]->data + p->q_start;
  call.k = (const char *)operands[2]->data + bytes_of(p->type, p->k_start);
  call.v = (const char *)operands[3]->data + bytes_of(p->type, p->v_start);
  call.m = p->m - call.epilogue.dead[1], call.n = p->columns - call.epilogue.dead[2];
  if (p->has_limits) call.limits = operands[4]->data, call.sinks = operands[5]->data;
  int64_t heads = (p->items - call.epilogue.dead[0]) * p->heads;
  if (!heads || !call.m) return NULL;
  const Keys latest = seen_by(&call, 0, call.m - 1, call.m);
  const int64_t keys = latest.end - latest.first;
  int64_t threads = useful_threads(frame, heads * (call.m + 16) * keys * (p->depth + p->size + 32));
  if (p->m <= FEW_QUERIES) {
    call.blocks = CEILING(p->group * p->m, AT_ONCE);
    const int64_t tasks = heads / p->group * call.blocks;
    if (p->has_limits && call.m == p->m && tasks % threads && tasks < 4 * threads)
      call.parts = MAX(MIN(MIN(threads, MOST_PARTS), keys / LEAST_KEYS), 1);
    const size_t floats = call.parts * p->items * p->m * p->heads * (p->size + 1);
    if (call.parts > 1 && !(call.partial = malloc(floats * sizeof(float)))) return out_of_memory(frame);
    parallel_for(frame, threads, tasks * call.parts, rows_task, &call);
    if (call.partial && !call.is_out_of_memory) join_parts(&call, heads * p->m);
    free(call.partial);
  } else { /* each block packs k and v again, so it should be long */
    const int64_t least_rows = heads < 2 * threads && heads % threads ? SCORE_ROWS : 128;
    call.blocks = threads == 1 ? 1 : MIN(CEILING(threads * TASKS_PER_THREAD, heads), CEILING(call.m, least_rows));
    parallel_for(frame, threads, heads * call.blocks, tiles_task, &call);
  }
  return call.is_out_of_memory ? out_of_memory(frame) : NULL;
}
