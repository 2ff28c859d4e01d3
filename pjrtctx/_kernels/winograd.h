/* 3x3 convolutions by Winograd's method F(4x4, 3x3), which needs a quarter of the multiplications.

   The weights are transformed in each call, from the panels that the direct method reads, so they
   take no more memory. The method spreads each pixel's rounding error, infinity or NaN over a whole
   patch. The direct one is therefore used if a window is far fainter than its patch, if the image
   holds only whole numbers, whose sums should be exact, or if any result is not finite. */
#pragma once

/* The points are 0, +-A, +-B and infinity. These round several times less than 1 and 2 do. */
#define A 0.625f
#define B 1.5f
#define PATCH_BLOCK (8 * ROWS) /* the patches whose products are kept at a time */
#define CHANNEL_CHUNK (1024 / WIDTH)
#define MOST_CONTRAST 256 /* between a patch's largest number and a window's */

typedef struct {
  const MatmulCall *call;
  int64_t channels, across, down, count, blocks;
  int64_t lines, height, width; /* an image's room, and its real size */
  float *magnitudes;            /* [images][height][width], the largest of each pixel */
  float *patches; /* [36][patches][channels], from the patch `origin` on, with `plane` between */
  int64_t origin, plane;
  atomic_bool *has_failed, *has_fraction;
} Winograd;

/* Each of these transforms one line of a patch. The second argument is a stride. */
INLINE void transform_input(const Vector *d, int in, Vector *t, int out) {
  Vector even_a = d[4 * in] - B * B * d[2 * in], odd_a = d[3 * in] - B * B * d[in];
  Vector even_b = d[4 * in] - A * A * d[2 * in], odd_b = d[3 * in] - A * A * d[in];
  t[0] = even_a - A * A * (d[2 * in] - B * B * d[0]);
  t[5 * out] = d[5 * in] - B * B * d[3 * in] - A * A * odd_a;
  t[out] = even_a + A * odd_a, t[2 * out] = even_a - A * odd_a;
  t[3 * out] = even_b + B * odd_b, t[4 * out] = even_b - B * odd_b;
}

INLINE void transform_weights(const Vector *g, int in, Vector *t, int out) {
  const float for_a = 1 / (2 * A * A * (A * A - B * B)), for_b = 1 / (2 * B * B * (B * B - A * A));
  Vector even_a = for_a * g[0] + for_a * A * A * g[2 * in], even_b = for_b * g[0] + for_b * B * B * g[2 * in];
  t[0] = g[0] * (1 / (A * A * B * B)), t[5 * out] = g[2 * in];
  t[out] = even_a + for_a * A * g[in], t[2 * out] = even_a - for_a * A * g[in];
  t[3 * out] = even_b + for_b * B * g[in], t[4 * out] = even_b - for_b * B * g[in];
}

INLINE void transform_output(const Vector *m, int in, Vector *y, int out) {
  Vector sum_a = m[in] + m[2 * in], difference_a = m[in] - m[2 * in];
  Vector sum_b = m[3 * in] + m[4 * in], difference_b = m[3 * in] - m[4 * in];
  y[0] = m[0] + sum_a + sum_b;
  y[out] = A * difference_a + B * difference_b;
  y[2 * out] = A * A * sum_a + B * B * sum_b;
  y[3 * out] = m[5 * in] + A * A * A * difference_a + B * B * B * difference_b;
}

#undef A
#undef B

static void measure_line(const void *context, int64_t line) {
  const Winograd *w = context;
  const float *pixel = w->call->a + (line / w->height * w->lines + line % w->height) * w->call->p.line_size;
  for (int64_t at = 0; !*w->has_fraction && at < w->width * w->channels; at += LANES)
    if (sum_of(magnitude(load(pixel + at) - round_to_even(load(pixel + at)))) != 0) *w->has_fraction = true;
  for (int64_t x = 0; x < w->width; x++, pixel += w->channels) {
    Vector largest = {0};
    for (int64_t c = 0; c < w->channels; c += LANES) largest = at_least(largest, magnitude(load(pixel + c)));
    w->magnitudes[line * w->width + x] = sum_of(largest); /* which is near enough to the largest */
  }
}

/* Whether one of the windows of the patch at this line and column of the result is too faint. */
static bool is_uneven(const Winograd *w, int64_t image, int64_t y, int64_t x) {
  const int64_t top = y - w->call->p.top, left = x - w->call->p.left / w->channels;
  float sizes[6][6], largest = 0, faintest = INFINITY;
  for (int i = 0; i < 6; i++)
    for (int j = 0; j < 6; j++) {
      const bool is_real = (uint64_t)(top + i) < (uint64_t)w->height && (uint64_t)(left + j) < (uint64_t)w->width;
      sizes[i][j] = is_real ? w->magnitudes[(image * w->height + top + i) * w->width + left + j] : 0;
      largest = MAX(largest, sizes[i][j]);
    }
  for (int i = 0; i < MIN(4, w->call->height - y); i++) {
    float columns[6];
    for (int j = 0; j < 6; j++) columns[j] = sizes[i][j] + sizes[i + 1][j] + sizes[i + 2][j];
    for (int j = 0; j < MIN(4, w->call->width - x); j++)
      faintest = MIN(faintest, columns[j] + columns[j + 1] + columns[j + 2]);
  }
  return faintest * MOST_CONTRAST < largest;
}

static void transform_patches(const Winograd *w, int64_t first, int64_t end) {
  const Matmul *p = &w->call->p;
  const int64_t channels = w->channels, height = w->height, width = w->width;
  for (int64_t patch = first; patch < end; patch++) {
    const int64_t line = patch / w->across;
    const int64_t top = line % w->down * 4 - p->top, left = patch % w->across * 4 - p->left / channels;
    const bool is_inside = top >= 0 && top + 6 <= height && left >= 0 && left + 6 <= width;
    const float *image = w->call->a + line / w->down * w->lines * p->line_size;
    if (is_uneven(w, line / w->down, line % w->down * 4, patch % w->across * 4)) *w->has_failed = true;
    float *out = w->patches + (patch - w->origin) * channels;
    for (int64_t c = 0; c < channels; c += LANES) {
      Vector d[6], half[36];
      for (int j = 0; j < 6; j++) {
        bool has_column = (uint64_t)(left + j) < (uint64_t)width;
        int64_t at = top * p->line_size + (left + j) * channels + c;
        if (is_inside) UNROLLED for (int i = 0; i < 6; i++) d[i] = load(image + at + i * p->line_size);
        else UNROLLED for (int i = 0; i < 6; i++)
          d[i] = has_column && (uint64_t)(top + i) < (uint64_t)height ? load(image + (at + i * p->line_size)) : (Vector){0};
        transform_input(d, 1, half + j, 6);
      }
      for (int i = 0; i < 6; i++) {
        transform_input(half + 6 * i, 1, d, 1);
        UNROLLED for (int j = 0; j < 6; j++) store(out + (6 * i + j) * w->plane + c, d[j]);
      }
    }
  }
}

typedef Vector Products[PATCH_BLOCK + 1][2]; /* the odd size keeps these off one cache set */

static void multiply_patches(const Winograd *w, int64_t n, int64_t first, int64_t count, Products *products) {
  const float *panel = (const float *)w->call->b + n * w->call->depth, *starts[PATCH_BLOCK];
  for (int t = 0; t < count; t++) starts[t] = w->patches + (first - w->origin + t) * w->channels;
  for (int64_t c0 = 0; c0 < w->channels; c0 += CHANNEL_CHUNK) {
    const int64_t depth = MIN(CHANNEL_CHUNK, w->channels - c0);
    /* One sixth of the transformed weights is made at a time, so that it stays in the first cache. */
    UNROLLED for (int i = 0; i < 6; i++) {
      Vector weights[6][CHANNEL_CHUNK + 1][2];
      for (int64_t c = 0; c < depth; c++)
        UNROLLED for (int h = 0; h < 2; h++) {
          Vector g[9], half[18];
          UNROLLED for (int tap = 0; tap < 9; tap++) g[tap] = load(panel + (tap * w->channels + c0 + c) * WIDTH + h * LANES);
          UNROLLED for (int j = 0; j < 3; j++) transform_weights(g + j, 3, half + j, 3);
          transform_weights(half + 3 * i, 1, &weights[0][0][0] + 2 * c + h, 2 * (CHANNEL_CHUNK + 1));
        }
      for (int j = 0; j < 6; j++) {
        const int64_t offset = (6 * i + j) * w->plane + c0, tiles = CEILING(count, ROWS);
        const char *ahead = (const char *)(starts[0] + offset + (j < 5 || i < 5 ? w->plane : 0));
        for (int64_t tile = 0, t = 0, rows; tile < tiles; tile++, t += rows) {
          rows = count / tiles + (tile < count % tiles);
          Pass pass = {starts + t, &offset, depth, 0, depth, (const float *)weights[j],
                       ahead + 4 * t * w->channels, 4 * ROWS, c0 > 0, w->call->p.n - n <= LANES};
          sum_floats(&pass, (float (*)[WIDTH])products[6 * i + j][t], rows);
        }
      }
    }
  }
}

static int64_t block_start(const Winograd *w, int64_t block) { return w->count * block / w->blocks; }

static void finish_panel(const void *context, int64_t task) {
  const Winograd *w = context;
  const Matmul *p = &w->call->p;
  const int64_t panels = CEILING(p->n, WIDTH), n = task % panels * WIDTH, block = task / panels;
  const int64_t first = block_start(w, block), count = block_start(w, block + 1) - first;
  Products products[36];
  if (*w->has_failed) return;
  multiply_patches(w, n, first, count, products);

  Vector lines[4][4 * PATCH_BLOCK + ROWS][2], spoiled = {0};
  for (int t = 0; t < count; t++)
    for (int h = 0; h < (p->n - n > LANES ? 2 : 1); h++) {
      Vector half[24], y[4];
      for (int j = 0; j < 6; j++)
        transform_output(&products[0][0][0] + 2 * (j * (PATCH_BLOCK + 1) + t) + h, 12 * (PATCH_BLOCK + 1), half + j, 6);
      for (int i = 0; i < 4; i++) {
        transform_output(half + 6 * i, 1, y, 1);
        spoiled += 0 * (y[0] + y[3]);
        UNROLLED for (int j = 0; j < 4; j++) lines[i][4 * t + j][h] = y[j];
      }
    }
  if (sum_of(spoiled) != 0) *w->has_failed = true;

  for (int i = 0; i < 4; i++) memset(lines[i][4 * count], 0, sizeof(Tile));
  for (int64_t t = 0, run; t < count; t += run) {
    int64_t line = (first + t) / w->across, x = (first + t) % w->across * 4, y = line % w->down * 4;
    run = MIN(count - t, w->across - x / 4);
    for (int64_t i = 0, pixels = MIN(4 * run, w->call->width - x); i < MIN(4, w->call->height - y); i++)
      for (int64_t at = 0; at < pixels; at += ROWS) {
        Place place = {(line / w->down * p->height + y + i) * p->width + x + at, n, MIN(ROWS, pixels - at), p->n - n};
        finish_tile(&w->call->epilogue, (const float (*)[WIDTH])lines[i][4 * t + at], &place);
      }
  }
}

static bool allocate_patches(Winograd *w, int64_t count) {
  w->plane = (CEILING(count * w->channels, 16) | 1) * 16; /* an odd number of cache lines */
  w->patches = aligned_alloc(64, 36 * w->plane * sizeof(float));
  if (!w->patches) *w->has_failed = true;
  return w->patches;
}

static void transform_line(const void *context, int64_t line) {
  const Winograd *w = context;
  transform_patches(w, line * w->across, (line + 1) * w->across);
}

static void convolve_block(const void *context, int64_t block) {
  Winograd own = *(const Winograd *)context;
  const int64_t end = block_start(&own, block + 1), panels = CEILING(own.call->p.n, WIDTH);
  own.origin = block_start(&own, block);
  if (!allocate_patches(&own, end - own.origin)) return;
  transform_patches(&own, own.origin, end);
  for (int64_t panel = 0; panel < panels; panel++) finish_panel(&own, block * panels + panel);
  free(own.patches);
}

static void convolve_patches(FFI_CallFrame *frame, Winograd *w, int64_t threads) {
  int64_t lines = w->call->images * w->down, panels = CEILING(w->call->p.n, WIDTH);
  w->count = lines * w->across;
  w->blocks = CEILING(w->count, PATCH_BLOCK);
  if (w->blocks >= 2 * threads || w->count >= MAX(4, threads) * 4 * ROWS) { /* then each thread's patches stay in its own cache */
    w->blocks = CEILING(w->blocks, threads) * threads;
    parallel_for(frame, threads, w->blocks, convolve_block, w);
  } else if (allocate_patches(w, w->count)) {
    w->blocks = MAX(w->blocks, MIN(CEILING(threads, panels), w->count));
    parallel_for(frame, threads, lines, transform_line, w);
    parallel_for(frame, threads, w->blocks * panels, finish_panel, w);
    free(w->patches);
  }
}

/* Returns whether the result has been written. */
static bool convolve_by_winograd(FFI_CallFrame *frame, const MatmulCall *call, int64_t threads) {
  const Matmul *p = &call->p;
  atomic_bool has_failed = false, has_fraction = false;
  Winograd w = {call, p->x_stride, CEILING(call->width, 4), CEILING(call->height, 4),
                .lines = p->lines ? p->lines : p->padded_lines, .has_failed = &has_failed, .has_fraction = &has_fraction};
  w.height = w.lines - call->epilogue.dead[1], w.width = p->line_size / w.channels - call->epilogue.dead[2];
  if (!(w.magnitudes = malloc(call->images * w.height * w.width * sizeof(float)))) return false;
  parallel_for(frame, threads, call->images * w.height, measure_line, &w);
  if (has_fraction) convolve_patches(frame, &w, threads);
  free(w.magnitudes);
  return has_fraction && !has_failed;
}
