/* The interpreter's way into the kernels. It gives them the same kind of frame as XLA does. */
#ifndef _WIN32
#include "direct.h"

#include "kernel.h"

#define MAX_BUFFERS 64
enum { BYTES = 1, FLOATS = 11 }; /* XLA's numbers for types of that size */

static _Thread_local int64_t own_threads = 1, busy_nanoseconds;

static void *count_threads(FFI_ThreadPool_NumThreads_Args *args) {
  *args->num_threads = own_threads;
  return NULL;
}

static void *make_error(FFI_Error_Create_Args *args) { return (void *)args->message; }

static FFI_Api api = {.XLA_FFI_Error_Create = make_error, .XLA_FFI_ThreadPool_NumThreads = count_threads};

PyObject *begin_run(PyObject *module, PyObject *threads) {
  if ((own_threads = PyLong_AsLongLong(threads)) < 0 && PyErr_Occurred()) return NULL;
  busy_nanoseconds = 0, interpreted_runs++;
  Py_RETURN_NONE;
}

PyObject *end_run(PyObject *module, PyObject *unused) {
  own_threads = 1, interpreted_runs--;
  return PyFloat_FromDouble(busy_nanoseconds / 1e9);
}

static int64_t bytes_spanned(const Py_buffer *view) {
  int64_t bytes = view->len ? view->itemsize : 0;
  for (int axis = 0; bytes && view->strides && axis < view->ndim; axis++)
    bytes += (view->shape[axis] - 1) * MAX(view->strides[axis], 0);
  return bytes;
}

/* Takes a handler's address, the number of its results, those results, and then its operands. */
PyObject *call_kernel(PyObject *module, PyObject *const *given, Py_ssize_t count) {
  if (count < 4 || count - 2 > MAX_BUFFERS) return PyErr_Format(PyExc_ValueError, "a kernel cannot take %zd arguments", count);
  void *(*handler)(FFI_CallFrame *) = (void *(*)(FFI_CallFrame *))PyLong_AsVoidPtr(given[0]);
  const int64_t results = PyLong_AsLongLong(given[1]);
  Py_buffer views[MAX_BUFFERS];
  FFI_Buffer buffers[MAX_BUFFERS], *list[MAX_BUFFERS];
  int64_t sizes[MAX_BUFFERS], held = 0;
  for (; held < count - 2 && !PyErr_Occurred(); held++) {
    const bool is_result = held < results;
    if (PyObject_GetBuffer(given[held + 2], &views[held], PyBUF_STRIDES | (is_result ? PyBUF_WRITABLE : 0))) break;
    const bool is_of_words = is_result && views[held].itemsize == sizeof(float);
    sizes[held] = bytes_spanned(&views[held]) / (is_of_words ? sizeof(float) : 1);
    buffers[held] = (FFI_Buffer){.dtype = is_of_words ? FLOATS : BYTES, .data = views[held].buf, .rank = 1, .dims = &sizes[held]};
    list[held] = &buffers[held];
  }
  if (!PyErr_Occurred()) {
    FFI_CallFrame frame = {.api = &api, .rets = {.size = results, .rets = list},
                           .args = {.size = held - results, .args = list + results}};
    const int64_t start = nanoseconds();
    const char *error;
    Py_BEGIN_ALLOW_THREADS
    const uint64_t mode = flush_subnormals();
    error = handler(&frame);
    restore_subnormals(mode);
    busy_nanoseconds += nanoseconds() - start;
    Py_END_ALLOW_THREADS
    if (error) PyErr_SetString(PyExc_MemoryError, error);
  }
  while (held--) PyBuffer_Release(&views[held]);
  if (PyErr_Occurred()) return NULL;
  Py_RETURN_NONE;
}
#endif
