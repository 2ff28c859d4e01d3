/* An epilogue by itself, with which the interpreter does a chain of elementwise operations at once. */
#pragma once

PARAMETERS(Elementwise, rows, columns, tail /* the columns of one more row */);

typedef struct {
  Elementwise p;
  Epilogue epilogue;
  int64_t across, tiles, tasks;
} ElementwiseCall;

static const Tile no_sums;

static void elementwise_task(const void *context, int64_t task) {
  const ElementwiseCall *call = context;
  const int64_t first = call->tiles * task / call->tasks, rows = call->p.rows, columns = call->p.columns;
  int64_t row = first / call->across * ROWS, column = first % call->across * WIDTH;
  for (int64_t left = call->tiles * (task + 1) / call->tasks - first; left; left--) {
    finish_tile(&call->epilogue, no_sums, &(Place){row, column, MIN(ROWS, rows - row), columns - column});
    if ((column += WIDTH) >= columns) column = 0, row += ROWS;
  }
}

/* Operands: the parameters, the epilogue's. */
static void *elementwise(FFI_CallFrame *frame) {
  ElementwiseCall call;
  const Elementwise *p = memcpy(&call.p, frame->args.args[0]->data, sizeof(Elementwise));
  call.epilogue = read_epilogue(frame, sizeof(Elementwise), p->columns);
  const int64_t threads = useful_threads(frame, p->rows * p->columns * (4 + call.epilogue.step_count));
  call.across = CEILING(p->columns, WIDTH), call.tiles = CEILING(p->rows, ROWS) * call.across;
  call.tasks = MIN(threads * TASKS_PER_THREAD, call.tiles);
  parallel_for(frame, threads, call.tasks, elementwise_task, &call);
  if (p->tail) finish_tile(&call.epilogue, no_sums, &(Place){p->rows, 0, 1, p->tail});
  return NULL;
}
