/* XLA FFI handlers that call Python or another handler, and copies for the Python ones. */
#include "native.h"

#include <fenv.h>

typedef void *Handler(FFI_CallFrame *frame);

typedef struct {
  Handler *forward;
  PyObject *function;
  bool on_stream;
} Entry;

THREAD_LOCAL bool in_callback;

void *ffi_fail(FFI_CallFrame *frame, const char *message) {
  FFI_Error_Create_Args args = {.struct_size = offsetof(FFI_Error_Create_Args, errc) + sizeof(int),
                                .message = message,
                                .errc = FFI_Error_Code_ABORTED};
  return frame->api->XLA_FFI_Error_Create(&args);
}

static PyObject *addresses(FFI_Buffer **buffers, int64_t count) {
  PyObject *tuple = PyTuple_New(count);
  for (int64_t i = 0; tuple && i < count; i++) {
    PyObject *address = PyLong_FromVoidPtr(buffers[i]->data);
    if (address) PyTuple_SET_ITEM(tuple, i, address);
    else Py_CLEAR(tuple);
  }
  return tuple;
}

static bool call_python(PyObject *function, FFI_CallFrame *frame, void *stream) {
  /* A thread keeps its Python state for good: making one costs more than the rest of the call. */
  if (!PyGILState_GetThisThreadState()) {
    PyGILState_Ensure();
    PyEval_SaveThread();
  }
  PyGILState_STATE gil = PyGILState_Ensure();
  fenv_t xlas; /* which flushes subnormal numbers to zero */
  fegetenv(&xlas);
  fesetenv(FE_DFL_ENV);
  bool outer = in_callback;
  in_callback = true;
  PyObject *outcome = PyObject_CallFunction(
      function, "NLNN", PyLong_FromVoidPtr(stream), *(long long *)frame->attrs.attrs[0]->value,
      addresses(frame->args.args, frame->args.size), addresses(frame->rets.rets, frame->rets.size));
  in_callback = outer;
  fesetenv(&xlas);
  if (!outcome) PyErr_WriteUnraisable(function);
  bool succeeded = outcome == Py_True;
  Py_XDECREF(outcome);
  PyGILState_Release(gil);
  return succeeded;
}

static void *handle(Entry *entry, FFI_CallFrame *frame) {
  if (frame->extension_start && frame->extension_start->type == FFI_Extension_Metadata) {
    FFI_Metadata *metadata = ((FFI_Metadata_Extension *)frame->extension_start)->metadata;
    /* The one version that every plugin accepts. No traits: it stays outside CUDA graphs. */
    metadata->api_version = (FFI_Api_Version){sizeof(FFI_Api_Version), NULL, 0, 1};
    metadata->traits = 0;
    return NULL;
  }
  if (entry->forward) return entry->forward(frame);
  if (frame->stage != FFI_ExecutionStage_EXECUTE) return NULL;
  if (!Py_IsInitialized()) return ffi_fail(frame, "the interpreter has ended");

  FFI_Stream_Get_Args stream = {.struct_size = sizeof stream, .ctx = frame->ctx};
  void *error = entry->on_stream ? frame->api->XLA_FFI_Stream_Get(&stream) : NULL;
  if (error) return error;
  hang_at_exit();
  bool succeeded = call_python(entry->function, frame, stream.stream);
  return succeeded ? NULL : ffi_fail(frame, "a Python callback failed");
}

/* XLA passes a handler no context of its own, so each needs its own address: 512 of them. */
#define EIGHT(X, n) X(n##0) X(n##1) X(n##2) X(n##3) X(n##4) X(n##5) X(n##6) X(n##7)
#define EIGHT_ROWS(X, n) \
  EIGHT(X, n##0) EIGHT(X, n##1) EIGHT(X, n##2) EIGHT(X, n##3) \
  EIGHT(X, n##4) EIGHT(X, n##5) EIGHT(X, n##6) EIGHT(X, n##7)
#define EVERY_OCTAL(X) \
  EIGHT_ROWS(X, 00) EIGHT_ROWS(X, 01) EIGHT_ROWS(X, 02) EIGHT_ROWS(X, 03) \
  EIGHT_ROWS(X, 04) EIGHT_ROWS(X, 05) EIGHT_ROWS(X, 06) EIGHT_ROWS(X, 07)

static Entry entries[512];
static size_t entry_count;

#define DEFINE(n) static void *handler##n(FFI_CallFrame *f) { return handle(&entries[n], f); }
#define LIST(n) handler##n,
EVERY_OCTAL(DEFINE)
static Handler *const handlers[] = {EVERY_OCTAL(LIST)};

static PyObject *new_handler(Entry entry) {
  if (entry_count == Py_ARRAY_LENGTH(entries))
    return PyErr_Format(PlatformUnavailable, "this process has too many FFI handlers");
  entries[entry_count] = entry;
  return PyLong_FromVoidPtr((void *)handlers[entry_count++]);
}

/* (function, on_stream) -> address */
PyObject *python_handler(PyObject *module, PyObject *args) {
  PyObject *function;
  int on_stream;
  if (!PyArg_ParseTuple(args, "Op", &function, &on_stream)) return NULL;
  return new_handler((Entry){.function = Py_NewRef(function), .on_stream = on_stream});
}

/* address -> address */
PyObject *forwarding_handler(PyObject *module, PyObject *address) {
  void *forward = PyLong_AsVoidPtr(address);
  return PyErr_Occurred() ? NULL : new_handler((Entry){.forward = (Handler *)forward});
}

static int check_count(PyObject *addresses, Py_ssize_t count) {
  if (PyTuple_GET_SIZE(addresses) == count) return 0;
  PyErr_SetString(ExecutionError, "a callback's arrays do not match its custom call");
  return -1;
}

static PyObject *read_array(PyObject *address, PyObject *spec) {
  PyObject *name, *shape, *dtype;
  if (!PyArg_ParseTuple(spec, "OO!O!", &name, &PyTuple_Type, &shape, &PyArrayDescr_Type, &dtype))
    return NULL;
  PyArrayObject *array = empty_array(shape, dtype);
  if (array) copy_bytes(PyArray_DATA(array), PyLong_AsVoidPtr(address), PyArray_NBYTES(array));
  return (PyObject *)array;
}

/* (addresses, specs) -> new arrays */
PyObject *read_memory(PyObject *module, PyObject *args) {
  PyObject *sources, *specs;
  if (!PyArg_ParseTuple(args, "O!O!", &PyTuple_Type, &sources, &PyTuple_Type, &specs)) return NULL;
  Py_ssize_t count = PyTuple_GET_SIZE(specs);
  PyObject *arrays = check_count(sources, count) < 0 ? NULL : PyList_New(count);
  for (Py_ssize_t i = 0; arrays && i < count; i++) {
    PyObject *array = read_array(PyTuple_GET_ITEM(sources, i), PyTuple_GET_ITEM(specs, i));
    if (array) PyList_SET_ITEM(arrays, i, array);
    else Py_CLEAR(arrays);
  }
  return arrays;
}

/* (addresses, C-contiguous arrays) */
PyObject *write_memory(PyObject *module, PyObject *args) {
  PyObject *destinations, *arrays;
  if (!PyArg_ParseTuple(args, "O!O!", &PyTuple_Type, &destinations, &PyList_Type, &arrays) ||
      check_count(destinations, PyList_GET_SIZE(arrays)) < 0)
    return NULL;
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(arrays); i++) {
    PyArrayObject *array;
    if (!PyArg_Parse(PyList_GET_ITEM(arrays, i), "O!", &PyArray_Type, &array)) return NULL;
    void *destination = PyLong_AsVoidPtr(PyTuple_GET_ITEM(destinations, i));
    copy_bytes(destination, PyArray_DATA(array), PyArray_NBYTES(array));
  }
  Py_RETURN_NONE;
}
