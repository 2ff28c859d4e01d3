/* Kernels that pick the best of many: TopK and NonMaxSuppression. Among equals, the earlier wins. */
#pragma once

typedef struct { int64_t key, place; } Ranked;

INLINE bool is_worse(Ranked a, Ranked b) { return (a.key < b.key) | ((a.key == b.key) & (a.place > b.place)); }

/* Puts `new` at or below `at`, in a heap that has the worst on top, or else the best. */
INLINE void sift(Ranked *heap, int64_t count, int64_t at, Ranked new, const bool worst) {
  for (int64_t child; (child = 2 * at + 1) < count; heap[at] = heap[child], at = child) {
    child += child + 1 < count && is_worse(heap[child + 1], heap[child]) == worst;
    if (is_worse(new, heap[child]) == worst) break;
  }
  heap[at] = new;
}

/* These return whole numbers in the order of the values. The zeros are equal, and NaN is the largest. */
INLINE int32_t narrow_key(int32_t bits, const bool is_float) {
  const int32_t size = bits & INT32_MAX;
  return !is_float ? bits : size > 0x7F800000 ? INT32_MAX : bits < 0 ? -size : size;
}

INLINE int64_t wide_key(int64_t bits, const bool is_float) {
  const int64_t size = bits & INT64_MAX;
  return !is_float ? bits : size > 0x7FF0000000000000 ? INT64_MAX : bits < 0 ? -size : size;
}

/* The result has the int64 places of each row's best `k`, the best first. */
PARAMETERS(Top, rows, length, k, largest, type);

#define GLANCE 64 /* elements, which are passed over together unless one of them is good enough */

INLINE void top_of_row(const Top *p, const void *x, Ranked *heap, const int type) {
  const bool is_narrow = type == FLOAT32 || type == INT32, is_float = type == FLOAT32 || type == FLOAT64;
  const int32_t flip = p->largest ? 0 : -1, *narrow = x;
  const int64_t k = p->k, *wide = x;
#define KEY(at) (is_narrow ? narrow_key(narrow[at], is_float) ^ flip : wide_key(wide[at], is_float) ^ flip)
  for (int64_t at = k - 1; at >= 0; at--) sift(heap, k, at, (Ranked){KEY(at), at}, true);
  for (int64_t start = k; start < p->length; start += GLANCE) {
    const int count = MIN(GLANCE, p->length - start);
    const int64_t bar = heap->key;
    _Alignas(8) uint8_t passes[GLANCE] = {0};
    if (count < GLANCE) memset(passes, 1, count);
    else if (is_narrow) for (int i = 0; i < GLANCE; i++) passes[i] = (int32_t)KEY(start + i) > (int32_t)bar;
    else for (int i = 0; i < GLANCE; i++) passes[i] = KEY(start + i) > bar;
    uint64_t words[GLANCE / 8], any = 0;
    memcpy(words, passes, GLANCE);
    for (int word = 0; word < GLANCE / 8; word++) any |= words[word];
    for (int word = 0; any && word < GLANCE / 8; word++)
      for (uint64_t bits = words[word]; bits; bits &= bits - 1) {
        const int64_t at = start + 8 * word + __builtin_ctzll(bits) / 8;
        if (KEY(at) > heap->key) sift(heap, k, 0, (Ranked){KEY(at), at}, true);
      }
  }
#undef KEY
}

static void top_of_rows(Call *call, int64_t first, int64_t end) {
  const Top *p = call->p;
  Ranked *heap = malloc(p->k * sizeof(Ranked));
  if (!heap) return (void)(call->is_out_of_memory = true);
  for (int64_t row = first; row < end; row++) {
    const int32_t *x = call->operands[0]->data;
    if (p->type == FLOAT32) top_of_row(p, x + row * p->length, heap, FLOAT32);
    else if (p->type == INT32) top_of_row(p, x + row * p->length, heap, INT32);
    else if (p->type == FLOAT64) top_of_row(p, x + 2 * row * p->length, heap, FLOAT64);
    else top_of_row(p, x + 2 * row * p->length, heap, INT64);
    for (int64_t left = p->k - 1; left >= 0; left--) {
      ((int64_t *)call->results[0]->data)[row * p->k + left] = heap->place;
      sift(heap, left, 0, heap[left], true);
    }
  }
  free(heap);
}

static void *top(FFI_CallFrame *frame) {
  const Top *p = frame->args.args[0]->data;
  return in_runs(frame, p->rows, 8 * p->rows * p->length, top_of_rows);
}

/* The operands are the boxes and the scores. The result has the int64 places of up to `limit` boxes for
   each image and class, and then -1. `overlap` and `least` are the bits of floats. */
PARAMETERS(Suppress, images, classes, count, limit, is_centred, overlap, has_least, least);

typedef struct { float low[2], high[2], area; } Box;

INLINE Box box_at(const float *numbers, bool is_centred) {
  Box box;
  for (int axis = 0; axis < 2; axis++) {
    const float a = numbers[axis], b = numbers[axis + 2];
    box.low[axis] = is_centred ? a - b / 2 : MIN(a, b), box.high[axis] = is_centred ? a + b / 2 : MAX(a, b);
  }
  box.area = (box.high[0] - box.low[0]) * (box.high[1] - box.low[1]);
  return box;
}

/* `kept` has a line of `room` floats for each number of a Box. */
INLINE bool is_covered(Box box, const float *kept, int64_t count, int64_t room, float overlap) {
  for (int64_t at = 0; at < count; at += LANES) {
    Vector shared = splat(1);
    UNROLLED for (int axis = 0; axis < 2; axis++) {
      const Vector high = at_most(load(kept + (2 + axis) * room + at), splat(box.high[axis]));
      shared *= at_least(high - at_least(load(kept + axis * room + at), splat(box.low[axis])), (Vector){0});
    }
    const Integers covers = (shared / (box.area + load(kept + 4 * room + at) - shared) > overlap) & is_before(count - at);
    if (memcmp(&covers, &(Integers){0}, sizeof covers)) return true;
  }
  return false;
}

static void suppress_classes(Call *call, int64_t first, int64_t end) {
  const Suppress *p = call->p;
  const int64_t room = p->limit + LANES;
  Ranked *heap = malloc(p->count * sizeof(Ranked));
  float *kept = calloc(5 * room, sizeof(float));
  if (!heap || !kept) call->is_out_of_memory = true;
  const int32_t least = p->has_least ? narrow_key((int32_t)p->least, true) : INT32_MIN;
  for (int64_t row = first; heap && kept && row < end; row++) {
    const float *boxes = (const float *)call->operands[0]->data + row / p->classes * p->count * 4;
    const int32_t *scores = (const int32_t *)call->operands[1]->data + row * p->count;
    int64_t *out = (int64_t *)call->results[0]->data + row * p->limit, left = 0, found = 0;
    for (int64_t start = 0; start < p->count; start += 16) {
      const int count = MIN(16, p->count - start);
      int any = count < 16;
      if (!any) for (int i = 0; i < 16; i++) any |= narrow_key(scores[start + i], true) > least;
      for (int64_t at = start; any && at < start + count; at++) {
        heap[left] = (Ranked){narrow_key(scores[at], true), at};
        left += heap[left].key > least && heap[left].key != INT32_MAX;
      }
    }
    for (int64_t at = left / 2 - 1; at >= 0; at--) sift(heap, left, at, heap[at], false);
    for (; left && found < p->limit; left--, sift(heap, left, 0, heap[left], false)) {
      const Box box = box_at(boxes + 4 * heap->place, p->is_centred);
      if (is_covered(box, kept, found, room, as_float(p->overlap))) continue;
      const float numbers[5] = {box.low[0], box.low[1], box.high[0], box.high[1], box.area};
      for (int line = 0; line < 5; line++) kept[line * room + found] = numbers[line];
      out[found++] = heap->place;
    }
    while (found < p->limit) out[found++] = -1;
  }
  free(heap), free(kept);
}

static void *suppress(FFI_CallFrame *frame) {
  const Suppress *p = frame->args.args[0]->data;
  return in_runs(frame, p->images * p->classes, 32 * p->images * p->classes * p->count, suppress_classes);
}
