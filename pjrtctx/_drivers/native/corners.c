/* Plans the copies between arrays and their padded forms. A decoder has a hundred for each token. */
#include "native.h"

typedef struct {
  char *data;
  int64_t strides[NPY_MAXDIMS], item_bytes;
} Side;

typedef struct { int64_t target, source, count, bytes, target_stride, source_stride; } Move; /* as in copies.h */

#define MOVE_BYTES 262144 /* beyond which a copy is cut up, so that threads can share it */

typedef struct {
  Move *moves;
  Py_ssize_t count, room;
  int64_t total_bytes;
  PyObject *pinned;
} Plan;

/* Returns 1, 0 for what only NumPy can copy, or -1. */
static int describe(PyObject *value, int rank, const int64_t *sizes, Side *side, Plan *plan) {
  int64_t extents[NPY_MAXDIMS];
  if (PyArray_Check(value)) {
    PyArrayObject *array = (PyArrayObject *)value;
    if (!PyArray_IS_C_CONTIGUOUS(array) || PyArray_NDIM(array) != rank) return 0;
    side->data = PyArray_DATA(array), side->item_bytes = PyArray_ITEMSIZE(array);
    for (int axis = 0; axis < rank; axis++) extents[axis] = PyArray_DIM(array, axis);
  } else {
    Buffer *buffer = (Buffer *)value;
    if (!PyObject_TypeCheck(value, &BufferType) || !buffer_is_plain_memory(buffer) ||
        PyTuple_GET_SIZE(buffer->shape) != rank)
      return 0;
    if (buffer_pin(buffer, (void **)&side->data) < 0) return -1;
    if (PyList_Append(plan->pinned, value) < 0) return buffer_unpin(buffer), -1;
    side->item_bytes = PyDataType_ELSIZE((PyArray_Descr *)buffer->dtype);
    for (int axis = 0; axis < rank; axis++) extents[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(buffer->shape, axis));
  }
  for (int64_t axis = rank - 1, stride = side->item_bytes; axis >= 0; stride *= extents[axis--]) {
    if (sizes[axis] > extents[axis]) return 0;
    side->strides[axis] = stride;
  }
  return 1;
}

static int add(Plan *plan, Move move) {
  if (plan->count == plan->room) {
    Move *more = PyMem_Realloc(plan->moves, (plan->room = 2 * plan->room + 128) * sizeof(Move));
    if (!more) return PyErr_NoMemory(), -1;
    plan->moves = more;
  }
  plan->moves[plan->count++] = move;
  plan->total_bytes += move.count * move.bytes;
  return 0;
}

/* `runs` has the axes from the innermost on, as a count and two strides. The first is in bytes. */
static int add_runs(Plan *plan, const Move *runs, int last, int64_t target, int64_t source) {
  const Move *outer = runs + last;
  const int64_t bytes = runs->count;
  int failed = 0;
  if (last > 1 || (last == 1 && bytes > MOVE_BYTES)) {
    for (int64_t at = 0; at < outer->count && !failed; at++)
      failed = add_runs(plan, runs, last - 1, target + at * outer->target_stride, source + at * outer->source_stride);
  } else if (last == 1) {
    for (int64_t at = 0, step = MOVE_BYTES / bytes; at < outer->count && !failed; at += step)
      failed = add(plan, (Move){target + at * outer->target_stride, source + at * outer->source_stride,
                                Py_MIN(step, outer->count - at), bytes, outer->target_stride, outer->source_stride});
  } else {
    for (int64_t at = 0; at < bytes && !failed; at += MOVE_BYTES)
      failed = add(plan, (Move){target + at, source + at, 1, Py_MIN(MOVE_BYTES, bytes - at)});
  }
  return failed;
}

static int plan_one(PyObject *triple, Plan *plan) {
  PyObject *target, *source, *shape;
  if (!PyArg_ParseTuple(triple, "OOO!", &target, &source, &PyTuple_Type, &shape)) return -1;
  const int rank = (int)PyTuple_GET_SIZE(shape);
  int64_t sizes[NPY_MAXDIMS];
  for (int axis = 0; axis < rank; axis++)
    if (rank > NPY_MAXDIMS || (sizes[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(shape, axis))) <= 0)
      return PyErr_Occurred() ? -1 : 0;
  Side to, from;
  int outcome = describe(target, rank, sizes, &to, plan);
  if (outcome <= 0 || (outcome = describe(source, rank, sizes, &from, plan)) <= 0) return outcome;
  if (to.item_bytes != from.item_bytes) return 0;
  Move runs[NPY_MAXDIMS + 1] = {{.count = to.item_bytes, .target_stride = 1, .source_stride = 1}}, *run = runs;
  for (int axis = rank - 1; axis >= 0; axis--) {
    const bool follows = to.strides[axis] == run->count * run->target_stride && from.strides[axis] == run->count * run->source_stride;
    if (follows || sizes[axis] == 1) run->count *= sizes[axis];
    else *++run = (Move){.count = sizes[axis], .target_stride = to.strides[axis], .source_stride = from.strides[axis]};
  }
  return add_runs(plan, runs, (int)(run - runs), (intptr_t)to.data, (intptr_t)from.data) < 0 ? -1 : 1;
}

PyObject *copy_corners(PyObject *module, PyObject *args) {
  PyObject *triples, *carry_out, *done = NULL;
  if (!PyArg_ParseTuple(args, "O!O", &PyList_Type, &triples, &carry_out)) return NULL;
  Plan plan = {.pinned = PyList_New(0)};
  PyObject *left = PyList_New(0);
  int outcome = plan.pinned && left ? 1 : -1;
  for (Py_ssize_t at = 0; outcome >= 0 && at < PyList_GET_SIZE(triples); at++)
    if (!(outcome = plan_one(PyList_GET_ITEM(triples, at), &plan))) outcome = PyList_Append(left, PyList_GET_ITEM(triples, at));
  if (outcome >= 0)
    done = PyObject_CallFunction(carry_out, "y#L", plan.count ? (char *)plan.moves : "", plan.count * sizeof(Move), plan.total_bytes);
  for (Py_ssize_t at = 0; plan.pinned && at < PyList_GET_SIZE(plan.pinned); at++)
    buffer_unpin((Buffer *)PyList_GET_ITEM(plan.pinned, at));
  if (!done) Py_CLEAR(left);
  Py_XDECREF(done);
  Py_XDECREF(plan.pinned);
  PyMem_Free(plan.moves);
  return left;
}
