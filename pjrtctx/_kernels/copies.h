/* Copies that NumPy is too slow for, because they are many or need a check of each element. */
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
    differences |= (Integers)load_weights(type, (const char *)&halves, 0) ^ (Integers)wide;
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
