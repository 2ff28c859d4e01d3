/* An epilogue by itself, with which the interpreter does a chain of elementwise operations at once. */
#pragma once

PARAMETERS(Elementwise, rows, columns, tail /* the columns of one more row */);

typedef struct {
  Elementwise p;
  Epilogue epilogue;
  int64_t rows_per_task;
} ElementwiseCall;

static const Tile no_sums;

static void elementwise_task(const void *context, int64_t task) {
  const ElementwiseCall *call = context;
  const int64_t columns = call->p.columns, end = MIN((task + 1) * call->rows_per_task, call->p.rows);
  for (int64_t row = task * call->rows_per_task; row < end; row += ROWS)
    for (int64_t column = 0; column < columns; column += WIDTH)
      finish_tile(&call->epilogue, no_sums, &(Place){row, column, MIN(ROWS, end - row), columns - column});
}

/* Operands: the parameters, the epilogue's. */
static void *elementwise(FFI_CallFrame *frame) {
  ElementwiseCall call;
  const Elementwise *p = memcpy(&call.p, frame->args.args[0]->data, sizeof(Elementwise));
  call.epilogue = read_epilogue(frame, sizeof(Elementwise), p->columns);
  const int64_t threads = useful_threads(frame, p->rows * p->columns * (4 + call.epilogue.step_count));
  call.rows_per_task = CEILING(p->rows + 1, threads * TASKS_PER_THREAD * ROWS) * ROWS;
  parallel_for(frame, threads, CEILING(p->rows, call.rows_per_task), elementwise_task, &call);
  if (p->tail) finish_tile(&call.epilogue, no_sums, &(Place){p->rows, 0, 1, p->tail});
  return NULL;
}
