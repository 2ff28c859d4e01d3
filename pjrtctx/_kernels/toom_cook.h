/* Convolutions along one axis by the Toom-Cook method F(4, 4), which needs 7 multiplications for 16.

   A kernel is cut into chunks of four taps. A patch is four results that are one dilation apart, and
   its next chunk reads what the next patch's first does, so each pixel is transformed once. The direct
   method takes over in the same cases as in winograd.h. */
#pragma once

#define POINTS 7

/* The last point is infinity. Of those that were tried, these round least: twice as much as a plain sum. */
static const float points[POINTS - 1] = {0, 0.5f, -0.5f, 1, -1, 3};
/* Each row has the coefficients of the product of (x - p) over the other points, and then its value at its own. */
static const float basis[POINTS][POINTS + 1] = {
    {-0.75f, 0.25f, 3.75f, -1.25f, -3, 1, 0, -0.75f}, {0, 1.5f, 2.5f, -2.5f, -2.5f, 1, 0, 0.9375f},
    {0, -1.5f, 3.5f, 0.5f, -3.5f, 1, 0, 1.3125f},     {0, 0.75f, 0.5f, -3.25f, -2, 1, 0, -3},
    {0, -0.75f, 1, 2.75f, -4, 1, 0, -6},              {0, 0.25f, 0, -1.25f, 0, 1, 0, 210},
    {0, -0.75f, 0.25f, 3.75f, -1.25f, -3, 1, 1}};

INLINE float power_of(const int point, const int exponent) {
  if (point == POINTS - 1) return exponent == 3;
  return (exponent > 0 ? points[point] : 1) * (exponent > 1 ? points[point] : 1) * (exponent > 2 ? points[point] : 1);
}

typedef struct {
  const MatmulCall *call;
  int64_t channels, taps, chunks, dilation, width; /* the last is the image's real one */
  int64_t groups, blocks; /* of a line. A group has a patch for each phase of the dilation */
  float *weights;         /* [panels][POINTS][chunks][channels][WIDTH] */
  atomic_bool has_failed;
} ToomCook;

static void transform_chunk(const void *context, int64_t task) {
  const ToomCook *t = context;
  const int64_t panel = task / t->chunks, chunk = task % t->chunks, size = t->channels * WIDTH;
  const float *taps = (const float *)t->call->b + (panel * t->taps + 4 * chunk) * size;
  float *out = t->weights + (panel * POINTS * t->chunks + chunk) * size;
  for (int64_t at = 0; at < size; at += LANES) {
    Vector g[4];
    UNROLLED for (int i = 0; i < 4; i++) g[i] = 4 * chunk + i < t->taps ? load(taps + i * size + at) : (Vector){0};
    UNROLLED for (int j = 0; j < POINTS; j++) {
      Vector sum = {0};
      UNROLLED for (int i = 0; i < 4; i++) if (power_of(j, i)) sum += power_of(j, i) / basis[j][POINTS] * g[i];
      store(out + j * t->chunks * size + at, sum);
    }
  }
}

/* `sizes` has one for each pixel, from the one that the first of `count` results starts at. */
static bool has_faint_window(const ToomCook *t, const float *sizes, int64_t count) {
  const int64_t d = t->dilation;
  for (int64_t group = 0; group < count; group += 4 * d)
    for (int64_t x = group; x < MIN(group + d, count); x++) {
      float largest = 0;
      for (int64_t j = 0; j < 4 * t->chunks + 3; j++) largest = MAX(largest, sizes[x + j * d]);
      for (int64_t at = x; at < MIN(x + 4 * d, count); at += d) {
        float window = 0;
        for (int64_t tap = 0; tap < t->taps && window * MOST_CONTRAST < largest; tap++) window += sizes[at + tap * d];
        if (window * MOST_CONTRAST < largest) return true;
      }
    }
  return false;
}

/* Transforms the patches of some groups, whose first pixel is `start`, and measures each pixel. */
static void transform_groups(const ToomCook *t, const float *line, int64_t start, int64_t groups, float *patches,
                             int64_t plane, float *sizes) {
  const int64_t d = t->dilation, channels = t->channels;
  for (int64_t patch = 0; patch < groups * d; patch++) {
    const int64_t first = patch / d * 4 * d + patch % d;
    Vector largest[POINTS] = {0};
    for (int64_t c = 0; c < channels; c += LANES) {
      Vector pixels[POINTS];
      UNROLLED for (int i = 0; i < POINTS; i++) {
        const int64_t x = start + first + i * d;
        pixels[i] = (uint64_t)x < (uint64_t)t->width ? load(line + x * channels + c) : (Vector){0};
        largest[i] += magnitude(pixels[i]);
      }
      UNROLLED for (int j = 0; j < POINTS; j++) {
        Vector sum = {0};
        UNROLLED for (int i = 0; i < POINTS; i++) if (basis[j][i]) sum += basis[j][i] * pixels[i];
        store(patches + j * plane + patch * channels + c, sum);
      }
    }
    UNROLLED for (int i = 0; i < POINTS; i++) if (i < 4 || patch >= (groups - 1) * d) sizes[first + i * d] = sum_of(largest[i]);
  }
}

static void finish_groups(ToomCook *t, const float *patches, int64_t plane, int64_t count, Place place) {
  const int64_t d = t->dilation, depth = t->chunks * t->channels, tiles = CEILING(count, ROWS);
  const float *starts[PATCH_BLOCK];
  int64_t offsets[MAX_TAPS / 4];
  Products products[POINTS];
  for (int j = 0; j < POINTS; j++) {
    const float *weights = t->weights + (place.column / WIDTH * POINTS + j) * depth * WIDTH;
    for (int64_t at = 0; at < count; at++) starts[at] = patches + j * plane + at * t->channels;
    for (int64_t chunk = 0; chunk < t->chunks; chunk++) offsets[chunk] = chunk * d * t->channels;
    Pass pass = {starts, offsets, t->channels, 0, depth, weights, (const char *)(weights + depth * WIDTH),
                 CEILING(4 * WIDTH, tiles), false, place.columns <= LANES};
    for (int64_t tile = 0, rows; tile < tiles; tile++, pass.a += rows, pass.ahead += pass.ahead_stride * depth) {
      rows = count / tiles + (tile < count % tiles);
      sum_floats(&pass, (float (*)[WIDTH])products[j][pass.a - starts], rows);
    }
  }
  Vector results[4 * PATCH_BLOCK + ROWS][2], spoiled = {0};
  for (int64_t patch = 0, first = 0, phase = 0; patch < count; patch++, first += ++phase == d ? (phase = 0, 3 * d + 1) : 1)
    UNROLLED for (int h = 0; h < 2; h++)
      UNROLLED for (int i = 0; i < 4; i++) {
        Vector sum = {0};
        UNROLLED for (int j = 0; j < POINTS; j++) if (power_of(j, i)) sum += power_of(j, i) * products[j][patch][h];
        results[first + i * d][h] = sum, spoiled += 0 * sum;
      }
  if (sum_of(spoiled) != 0) t->has_failed = true;
  memset(results[4 * count], 0, sizeof(Tile));
  for (int64_t at = 0; at < place.rows; at += ROWS)
    finish_tile(&t->call->epilogue, (const float (*)[WIDTH])results[at],
                &(Place){place.row + at, place.column, MIN(ROWS, place.rows - at), place.columns});
}

static void convolve_groups(const void *context, int64_t task) {
  ToomCook *t = (ToomCook *)context;
  const Matmul *p = &t->call->p;
  const int64_t image = task / t->blocks, block = task % t->blocks, d = t->dilation;
  const int64_t first = t->groups * block / t->blocks, groups = t->groups * (block + 1) / t->blocks - first;
  const int64_t x = 4 * d * first, count = MIN(4 * d * groups, t->call->width - x), read = groups + t->chunks - 1;
  const int64_t plane = (CEILING(read * d * t->channels, 16) | 1) * 16; /* an odd number of cache lines */
  float *patches = t->has_failed ? NULL : aligned_alloc(64, CEILING(POINTS * plane + (4 * read + 3) * d, 16) * 64);
  if (!patches) return (void)(t->has_failed = true);
  float *sizes = patches + POINTS * plane;
  transform_groups(t, t->call->a + image * p->line_size, x - p->left / t->channels, read, patches, plane, sizes);
  if (has_faint_window(t, sizes, count)) t->has_failed = true;
  for (int64_t n = 0; n < p->n && !t->has_failed; n += WIDTH)
    finish_groups(t, patches, plane, groups * d, (Place){image * p->width + x, n, count, p->n - n});
  free(patches);
}

static bool has_fraction(const float *x, int64_t count) {
  for (int64_t at = 0; at < count; at += LANES)
    if (sum_of(magnitude(load(x + at) - round_to_even(load(x + at)))) != 0) return true;
  return false;
}

/* Returns whether the result has been written. */
static bool convolve_by_toom_cook(FFI_CallFrame *frame, const MatmulCall *call, int64_t threads) {
  const Matmul *p = &call->p;
  ToomCook t = {call, p->x_stride, call->depth / p->x_stride, .dilation = p->tap_x_stride / p->x_stride};
  t.chunks = CEILING(t.taps, 4), t.width = p->line_size / t.channels - call->epilogue.dead[2];
  t.groups = CEILING(call->width, 4 * t.dilation);
  t.blocks = MIN(CEILING(CEILING(t.groups, PATCH_BLOCK / t.dilation), threads) * threads, t.groups);
  const int64_t panels = CEILING(p->n, WIDTH);
  if (call->width < 128 || !has_fraction(call->a, t.width * t.channels)) return false;
  if (!(t.weights = aligned_alloc(64, panels * POINTS * t.chunks * t.channels * WIDTH * sizeof(float)))) return false;
  parallel_for(frame, threads, panels * t.chunks, transform_chunk, &t);
  parallel_for(frame, threads, call->images * t.blocks, convolve_groups, &t);
  free(t.weights);
  return !t.has_failed;
}
