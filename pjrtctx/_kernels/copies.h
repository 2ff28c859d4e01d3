/* Copies that NumPy is too slow for: it has one thread, and moves most elements one at a time. */
#pragma once

/* The operand is a table of these. Each copies `count` runs of `bytes` between two addresses. */
typedef struct { int64_t target, source, count, bytes, target_stride, source_stride; } Move;

PARAMETERS(Copy, moves, total_bytes);

static void copy_task(const void *context, int64_t index) {
  const Move *move = (const Move *)context + index;
  for (int64_t run = 0; run < move->count; run++)
    memcpy((char *)move->target + run * move->target_stride, (char *)move->source + run * move->source_stride, move->bytes);
}

static void *copy(FFI_CallFrame *frame) {
  const Copy *p = frame->args.args[0]->data;
  parallel_for(frame, useful_threads(frame, p->total_bytes / 2), p->moves, copy_task, frame->args.args[1]->data);
  return NULL;
}

PARAMETERS(Narrow, size, weight_type);

INLINE Words to_float16(Vector x) {
  const Words size = (Words)magnitude(x);
  const Words subnormal = (Words)__builtin_convertvector(at_most(magnitude(x), splat(1)) * 0x1p24f, Integers);
  const Vector bits = choose((Integers)size < 113 << 23, (Vector)subnormal, (Vector)((size >> 13) - (112 << 10)));
  return ((Words)x >> 16 & 0x8000) | ((Words)bits & 0x7FFF);
}

INLINE bool narrow_all(const float *x, uint16_t *out, int64_t size, const int type) {
  VECTOR(Halves, uint16_t, LANES);
  Integers differences = {0};
  for (int64_t at = 0; at < size; at += LANES) {
    const Vector wide = load_some(x + at, size - at);
    const Halves halves = __builtin_convertvector(type == BFLOAT16 ? (Words)wide >> 16 : to_float16(wide), Halves);
    differences |= (Integers)load_as(type, (const char *)&halves, 0) ^ (Integers)wide;
    if (size - at >= LANES) memcpy(out + at, &halves, sizeof halves);
    else memcpy(out + at, &halves, 2 * (size - at));
  }
  return !memcmp(&differences, &(Integers){0}, sizeof differences);
}

/* Writes floats in 16 bits. The second result says whether each of them kept all of its bits. */
static void *narrow(FFI_CallFrame *frame) {
  const Narrow *p = frame->args.args[0]->data;
  const float *x = frame->args.args[1]->data;
  uint16_t *out = frame->rets.rets[0]->data;
  *(bool *)frame->rets.rets[1]->data =
      p->weight_type == BFLOAT16 ? narrow_all(x, out, p->size, BFLOAT16) : narrow_all(x, out, p->size, FLOAT16);
  return NULL;
}

/* Copies matrices of `rows` by `columns` items, one for each place on up to four outer axes. Strides are
   in bytes. The operands are the source and the target, which start at their first items. */
PARAMETERS(Rearrange, item, rows, columns, from_row, from_column, to_row, to_column,
           size_0, from_0, to_0, size_1, from_1, to_1, size_2, from_2, to_2, size_3, from_3, to_3);

#define PART_ROWS 64
#define PART_COLUMNS 256

/* Each round interleaves the first half of the vectors with the second. */
INLINE void transpose(Vector *lines) {
  UNROLLED for (int round = 1; round < LANES; round *= 2) {
    Vector mixed[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) mixed[i] = interleaved(lines[i / 2], lines[i / 2 + LANES / 2], i % 2);
    UNROLLED for (int i = 0; i < LANES; i++) lines[i] = mixed[i];
  }
}

INLINE void transpose_square(const Rearrange *p, char *to, const char *from, int64_t rows, int64_t columns) {
  Vector lines[LANES];
  const int64_t from_column = p->from_column, to_row = p->to_row;
  UNROLLED for (int c = 0; c < LANES; c++) lines[c] = c < columns ? load_some((const float *)(from + c * from_column), rows) : (Vector){0};
  transpose(lines);
  UNROLLED for (int r = 0; r < LANES; r++) if (r < rows) store_some((float *)(to + r * to_row), lines[r], columns);
}

INLINE void copy_items(const Rearrange *p, char *to, const char *from, int64_t rows, int64_t columns, const int64_t item) {
  const int64_t from_column = p->from_column, to_column = p->to_column;
  for (int64_t r = 0; r < rows; r++, to += p->to_row, from += p->from_row)
    if (to_column == item && from_column == 0) {
      char value[16];
      memcpy(value, from, item);
      for (int64_t c = 0; c < columns; c++) memcpy(to + c * item, value, item);
    } else {
      _Pragma("GCC unroll 4") for (int64_t c = 0; c < columns; c++) memcpy(to + c * to_column, from + c * from_column, item);
    }
}

static void copy_part(const Rearrange *p, char *to, const char *from, int64_t rows, int64_t columns) {
  if (p->from_column == p->item && p->to_column == p->item) {
    for (int64_t r = 0; r < rows; r++) memcpy(to + r * p->to_row, from + r * p->from_row, columns * p->item);
  } else if (p->item == 4 && p->from_row == 4 && p->to_column == 4 && p->from_column) {
    for (int64_t r = 0; r < rows; r += LANES)
      for (int64_t c = 0; c < columns; c += LANES) {
        char *target = to + r * p->to_row + 4 * c;
        const char *source = from + 4 * r + c * p->from_column;
        if (rows - r >= LANES && columns - c >= LANES) transpose_square(p, target, source, LANES, LANES);
        else transpose_square(p, target, source, rows - r, columns - c);
      }
  } else if (p->item == 1) copy_items(p, to, from, rows, columns, 1);
  else if (p->item == 2) copy_items(p, to, from, rows, columns, 2);
  else if (p->item == 4) copy_items(p, to, from, rows, columns, 4);
  else copy_items(p, to, from, rows, columns, 8);
}

static int64_t part_columns(const Rearrange *p) { return p->rows == 1 || p->from_column == p->item ? 64 * PART_COLUMNS : PART_COLUMNS; }
static int64_t part_rows(const Rearrange *p) { return p->from_row == p->item ? PART_ROWS : CEILING(4096, p->columns); }

static void rearrange_parts(Call *call, int64_t first, int64_t end) {
  const Rearrange *p = call->p;
  const int64_t width = part_columns(p), height = part_rows(p), across = CEILING(p->columns, width), down = CEILING(p->rows, height);
  for (int64_t part = first; part < end; part++) {
    const int64_t column = part % across * width, row = part / across % down * height;
    const char *from = (char *)call->operands[0]->data + row * p->from_row + column * p->from_column;
    char *to = (char *)call->results[0]->data + row * p->to_row + column * p->to_column;
    int64_t place = part / across / down;
    for (const int64_t *axis = &p->size_0; place; place /= axis[0], axis += 3)
      from += place % axis[0] * axis[1], to += place % axis[0] * axis[2];
    copy_part(p, to, from, MIN(height, p->rows - row), MIN(width, p->columns - column));
  }
}

static void *rearrange(FFI_CallFrame *frame) {
  const Rearrange *p = frame->args.args[0]->data;
  const int64_t matrices = p->size_0 * p->size_1 * p->size_2 * p->size_3;
  const int64_t parts = matrices * CEILING(p->rows, part_rows(p)) * CEILING(p->columns, part_columns(p));
  return in_runs(frame, parts, 4 * matrices * p->rows * p->columns, rearrange_parts);
}

/* Takes `count` runs of `bytes` from each of `items` arrays, which have the axes [length][lanes] of such
   runs. Run j comes from lane j % lanes, at an int64 index that is clamped. Each item may have its own. */
PARAMETERS(Gather, items, length, lanes, count, bytes, index_stride);

INLINE void gather_runs(Call *call, int64_t first, int64_t end, const int64_t bytes) {
  const Gather p = *(const Gather *)call->p;
  char *out = call->results[0]->data;
  for (int64_t item = first / p.count, at = first; at < end; item++) {
    const char *x = (const char *)call->operands[0]->data + item * p.length * p.lanes * bytes;
    const int64_t *indices = (const int64_t *)call->operands[1]->data + item * (p.index_stride - p.count);
    const int64_t stop = MIN(end, (item + 1) * p.count);
    if (p.lanes == 1) for (; at < stop; at++) memcpy(out + at * bytes, x + MIN((uint64_t)indices[at], (uint64_t)p.length - 1) * bytes, bytes);
    for (int64_t lane = at % p.lanes; at < stop; at++, lane = lane + 1 == p.lanes ? 0 : lane + 1)
      memcpy(out + at * bytes, x + (MIN((uint64_t)indices[at], (uint64_t)p.length - 1) * p.lanes + lane) * bytes, bytes);
  }
}

static void gather_some(Call *call, int64_t first, int64_t end) {
  const int64_t bytes = ((const Gather *)call->p)->bytes;
  if (bytes == 4) gather_runs(call, first, end, 4);
  else if (bytes == 8) gather_runs(call, first, end, 8);
  else gather_runs(call, first, end, bytes);
}

static void *gather(FFI_CallFrame *frame) {
  const Gather *p = frame->args.args[0]->data;
  return in_runs(frame, p->items * p->count, p->items * p->count * (p->bytes + 16), gather_some);
}

/* Each of `count` results is a weighted sum of `taps` rows of a matrix. The operands are that matrix, and
   each tap's int32 row and its weight, as [taps][count]. A row that is outside the matrix is left out. */
PARAMETERS(Blend, rows, columns, count, taps);

INLINE void blend_columns(Call *call, int64_t at, int64_t column, int64_t columns, const int vectors) {
  const Blend *p = call->p;
  const float *matrix = call->operands[0]->data, *shares = call->operands[2]->data;
  const int32_t *places = call->operands[1]->data;
  Vector sums[4] = {0};
  for (int64_t tap = at; tap < p->taps * p->count; tap += p->count)
    if ((uint64_t)places[tap] < (uint64_t)p->rows)
      UNROLLED for (int i = 0; i < vectors; i++)
        sums[i] += shares[tap] * load_some(matrix + places[tap] * p->columns + column + i * LANES, columns - i * LANES);
  UNROLLED for (int i = 0; i < vectors; i++)
    store_some((float *)call->results[0]->data + at * p->columns + column + i * LANES, sums[i], columns - i * LANES);
}

static void blend_some(Call *call, int64_t first, int64_t end) {
  const int64_t columns = ((const Blend *)call->p)->columns;
  for (int64_t at = first, column; at < end; at++) {
    for (column = 0; column + 4 * LANES <= columns; column += 4 * LANES) blend_columns(call, at, column, 4 * LANES, 4);
    for (; column < columns; column += LANES) blend_columns(call, at, column, columns - column, 1);
  }
}

static void *blend(FFI_CallFrame *frame) {
  const Blend *p = frame->args.args[0]->data;
  return in_runs(frame, p->count, 2 * p->count * p->taps * (p->columns + 32), blend_some);
}
