/* An epilogue by itself, with which the interpreter does a chain of elementwise operations at once. */
#pragma once

/* The rows are [images][height][width], and may have padding. */
PARAMETERS(Elementwise, images, height, width, columns, tail /* the columns of one more row */);

typedef struct {
  Elementwise p;
  Epilogue epilogue;
  int64_t height, width; /* the real ones */
  int64_t across, down, tiles, tasks;
} ElementwiseCall;

static const Tile no_sums;

static void elementwise_task(const void *context, int64_t task) {
  const ElementwiseCall *call = context;
  const Elementwise *p = &call->p;
  for (int64_t tile = call->tiles * task / call->tasks, end = call->tiles * (task + 1) / call->tasks; tile < end;) {
    const int64_t line = tile / call->across / call->down;
    const int64_t start = (line / call->height * p->height + line % call->height) * p->width;
    int64_t x = tile / call->across % call->down * ROWS, column = tile % call->across * WIDTH;
    for (; tile < end && x < call->width; tile++) {
      finish_tile(&call->epilogue, no_sums, &(Place){start + x, column, MIN(ROWS, call->width - x), p->columns - column});
      if ((column += WIDTH) >= p->columns) column = 0, x += ROWS;
    }
  }
}

/* Operands: the parameters, the epilogue's. */
static void *elementwise(FFI_CallFrame *frame) {
  ElementwiseCall call;
  const Elementwise *p = memcpy(&call.p, frame->args.args[0]->data, sizeof(Elementwise));
  call.epilogue = read_epilogue(frame, sizeof(Elementwise), p->columns);
  const int64_t *dead = call.epilogue.dead;
  call.height = p->height - dead[1], call.width = p->width - dead[2];
  const int64_t lines = (p->images - dead[0]) * call.height;
  const int64_t threads = useful_threads(frame, lines * call.width * p->columns * (4 + call.epilogue.step_count));
  call.across = CEILING(p->columns, WIDTH), call.down = CEILING(call.width, ROWS), call.tiles = lines * call.down * call.across;
  call.tasks = MIN(threads * TASKS_PER_THREAD, call.tiles);
  parallel_for(frame, threads, call.tasks, elementwise_task, &call);
  if (p->tail) finish_tile(&call.epilogue, no_sums, &(Place){p->width, 0, 1, p->tail});
  return NULL;
}
