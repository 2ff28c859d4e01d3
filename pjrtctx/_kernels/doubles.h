/* Products of float64 matrices, as [items][m][k] by [items][k][n]. */
#pragma once

PARAMETERS(Doubles, items, m, n, k);

typedef double DoubleVector __attribute__((vector_size(4 * LANES), aligned(8)));

#define DOUBLE_ROWS 96 /* that share a copy of LANES columns of the right side */

static void multiply_double_blocks(Call *call, int64_t first, int64_t end) {
  const Doubles p = *(const Doubles *)call->p;
  const int64_t across = CEILING(p.n, LANES), down = CEILING(p.m, DOUBLE_ROWS);
  DoubleVector (*panel)[2] = aligned_alloc(64, CEILING(p.k, 2) * 2 * sizeof *panel);
  if (!panel) return (void)(call->is_out_of_memory = true);
  for (int64_t block = first; block < end; block++) {
    const int64_t item = block / down / across, column = block / down % across * LANES, top = block % down * DOUBLE_ROWS;
    const int64_t bytes = 8 * MIN(LANES, p.n - column), bottom = MIN(top + DOUBLE_ROWS, p.m);
    const double *b = (const double *)call->operands[1]->data + item * p.k * p.n + column;
    for (int64_t d = 0; (block == first || !top) && d < p.k; d++)
      if (bytes == sizeof *panel) memcpy(panel + d, b + d * p.n, sizeof *panel);
      else memcpy(memset(panel + d, 0, sizeof *panel), b + d * p.n, bytes);
    for (int64_t row = top; row < bottom; row += ROWS) {
      const double *a[ROWS];
      UNROLLED for (int r = 0; r < ROWS; r++) a[r] = (double *)call->operands[0]->data + (item * p.m + MIN(row + r, p.m - 1)) * p.k;
      DoubleVector sums[ROWS][2] = {0}, results[ROWS][2];
      for (int64_t d = 0; d < p.k; d++) EACH_VECTOR sums[r][h] += a[r][d] * panel[d][h];
      EACH_VECTOR results[r][h] = sums[r][h];
      for (int r = 0; r < MIN(ROWS, bottom - row); r++)
        memcpy((double *)call->results[0]->data + (item * p.m + row + r) * p.n + column, results[r], bytes);
    }
  }
  free(panel);
}

static void *multiply_doubles(FFI_CallFrame *frame) {
  const Doubles *p = frame->args.args[0]->data;
  const int64_t blocks = p->items * CEILING(p->n, LANES) * CEILING(p->m, DOUBLE_ROWS);
  return in_runs(frame, blocks, 2 * p->items * (p->m + 8) * p->n * p->k, multiply_double_blocks);
}
