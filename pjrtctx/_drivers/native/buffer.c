/* A PJRT buffer's handle: its lifetime, and copies to and from NumPy. */
#include "native.h"

/* Takes over `handle`, even on failure. */
Buffer *buffer_adopt(Client *client, void *handle, PyObject *shape, PyObject *dtype,
                     PyObject *device) {
  Buffer *buffer = (Buffer *)client->buffer_type->tp_alloc(client->buffer_type, 0);
  if (!buffer) {
    Buffer_Destroy_Args args = {.buffer = handle};
    client_discard(client, CALL(client, Buffer_Destroy, &args));
    return NULL;
  }
  buffer->client = (Client *)Py_NewRef(client);
  buffer->handle = handle;
  buffer->shape = Py_NewRef(shape);
  buffer->dtype = Py_NewRef(dtype);
  buffer->device = Py_NewRef(device);
  buffer->next = client->buffers;
  if (buffer->next) buffer->next->previous = buffer;
  client->buffers = buffer;
  return buffer;
}

/* The memory goes now, or with the last pin. */
void buffer_delete(Buffer *buffer) {
  buffer->deleted = true;
  if (buffer->pins || !buffer->handle) return;
  Client *client = buffer->client;
  Buffer_Destroy_Args args = {.buffer = buffer->handle};
  buffer->handle = NULL;
  *(buffer->previous ? &buffer->previous->next : &client->buffers) = buffer->next;
  if (buffer->next) buffer->next->previous = buffer->previous;
  if (!client->leaked) client_discard(client, CALL(client, Buffer_Destroy, &args));
  client_destroy_if_done(client);
}

void buffer_unpin(Buffer *buffer) {
  if (--buffer->pins == 0 && buffer->deleted) buffer_delete(buffer);
}

static int element_type(Client *client, PyObject *dtype) {
  return (int)PyLong_AsLong(PyDict_GetItem(client->element_types, dtype));
}

/* XLA packs the types that NumPy pads to a byte. */
static bool is_packed(Buffer *buffer) {
  int type = element_type(buffer->client, buffer->dtype);
  return type == Buffer_Type_S4 || type == Buffer_Type_U4 || type == Buffer_Type_S2 ||
         type == Buffer_Type_U2 || type == Buffer_Type_F4E2M1FN;
}

/* Whether its memory is a NumPy array's. */
bool buffer_is_plain_memory(Buffer *buffer) { return buffer->client->on_host && !is_packed(buffer); }

/* `array` is C-contiguous and has a dtype of element_types. It is copied before this returns,
   unless the buffer `borrows` its memory. */
Buffer *buffer_upload(Client *client, PyArrayObject *array, PyObject *shape, PyObject *device,
                      void *device_handle, bool borrows) {
  PyObject *dtype = (PyObject *)PyArray_DESCR(array);
  int64_t dims[NPY_MAXDIMS];
  for (int axis = 0; axis < PyArray_NDIM(array); axis++) dims[axis] = PyArray_DIM(array, axis);
  Client_BufferFromHostBuffer_Args args = {
      .client = client->handle,
      .data = PyArray_DATA(array),
      .type = element_type(client, dtype),
      .dims = dims,
      .num_dims = PyArray_NDIM(array),
      .host_buffer_semantics = borrows ? HostBufferSemantics_kImmutableZeroCopy
                                       : HostBufferSemantics_kImmutableOnlyDuringCall,
      .device = device_handle,
  };
  bool quick = client->on_host && PyArray_NBYTES(array) < SMALL_COPY_BYTES;
  PyThreadState *thread = quick ? NULL : PyEval_SaveThread();
  void *error = CALL(client, Client_BufferFromHostBuffer, &args);
  if (thread) PyEval_RestoreThread(thread);
  if (client_check(client, error) < 0) return NULL;
  if (args.done_with_host_buffer) event_destroy(client, args.done_with_host_buffer);
  return buffer_adopt(client, args.buffer, shape, dtype, device);
}

/* Every operation on a buffer's contents is between these two. */
static int begin_use(Buffer *buffer) {
  if (client_enter(buffer->client) < 0) return -1;
  if (buffer->deleted) {
    client_leave(buffer->client);
    PyErr_Format(ArgumentError, "%R was deleted or donated", buffer);
    return -1;
  }
  buffer->pins++;
  return 0;
}

static void end_use(Buffer *buffer) {
  buffer_unpin(buffer);
  client_leave(buffer->client);
}

static int await_contents(Buffer *buffer) {
  if (!buffer->completion) return 0;
  if (completion_wait(buffer->client, buffer->completion) < 0) return -1;
  Py_CLEAR(buffer->completion);
  return 0;
}

int buffer_address(Buffer *buffer, void **address) {
  Buffer_OpaqueDeviceMemoryDataPointer_Args args = {.buffer = buffer->handle};
  void *error = CALL(buffer->client, Buffer_OpaqueDeviceMemoryDataPointer, &args);
  *address = args.device_memory_ptr;
  return client_check(buffer->client, error);
}

void copy_bytes(void *destination, const void *source, size_t size) {
  PyThreadState *thread = size < SMALL_COPY_BYTES ? NULL : PyEval_SaveThread();
  if (size) memcpy(destination, source, size);
  if (thread) PyEval_RestoreThread(thread);
}

/* Saves the plugin's trip through its thread pool. Programs are compiled to row-major results. */
static int read_memory_of(Buffer *buffer, PyArrayObject *array) {
  void *address;
  if (buffer_address(buffer, &address) < 0) return -1;
  if (buffer->client->on_host) {
    copy_bytes(PyArray_DATA(array), address, PyArray_NBYTES(array));
    return 0;
  }
  PyObject *done = PyObject_CallMethod((PyObject *)buffer->client, "_read", "ONO", buffer->device,
                                       PyLong_FromVoidPtr(address), array);
  Py_XDECREF(done);
  return done ? 0 : -1;
}

static bool can_be_read(Buffer *buffer) {
  return (buffer->client->on_host || buffer->client->has_reader) && !is_packed(buffer);
}

/* Starts the transfer. `copy` stays NULL if there is nothing to wait for. */
static int transfer_to_host(Buffer *buffer, PyArrayObject *array, Completion **copy) {
  Client *client = buffer->client;
  int rank = PyArray_NDIM(array);
  int64_t minor_to_major[NPY_MAXDIMS];
  for (int axis = 0; axis < rank; axis++) minor_to_major[axis] = rank - 1 - axis;
  Buffer_MemoryLayout row_major = {
      .struct_size = offsetof(Buffer_MemoryLayout, type) + sizeof(int),
      .tiled = {.struct_size = sizeof(Buffer_MemoryLayout_Tiled),
                .minor_to_major = minor_to_major,
                .minor_to_major_size = rank},
      .type = Buffer_MemoryLayout_Type_Tiled,
  };
  Buffer_ToHostBuffer_Args args = {.src = buffer->handle,
                                   .host_layout = &row_major,
                                   .dst = PyArray_DATA(array),
                                   .dst_size = PyArray_NBYTES(array)};
  void *error;
  Py_BEGIN_ALLOW_THREADS
  error = CALL(client, Buffer_ToHostBuffer, &args);
  Py_END_ALLOW_THREADS
  return client_check(client, error) < 0 ? -1 : completion_watch(client, args.event, copy);
}

static PyArrayObject *array_at(void *address, PyObject *shape, PyObject *dtype) {
  npy_intp dims[NPY_MAXDIMS];
  int rank = (int)PyTuple_GET_SIZE(shape);
  for (int axis = 0; axis < rank; axis++)
    dims[axis] = PyLong_AsSsize_t(PyTuple_GET_ITEM(shape, axis));
  return (PyArrayObject *)PyArray_NewFromDescr(&PyArray_Type, (PyArray_Descr *)Py_NewRef(dtype), rank, dims,
                                               NULL, address, address ? NPY_ARRAY_CARRAY : 0, NULL);
}

PyArrayObject *empty_array(PyObject *shape, PyObject *dtype) { return array_at(NULL, shape, dtype); }

static void let_go(PyObject *capsule) {
  Buffer *buffer = PyCapsule_GetPointer(capsule, NULL);
  buffer_unpin(buffer);
  Py_DECREF(buffer);
}

PyObject *buffer_as_array(Buffer *buffer) {
  Py_ssize_t bytes = PyDataType_ELSIZE((PyArray_Descr *)buffer->dtype);
  for (Py_ssize_t axis = 0; axis < PyTuple_GET_SIZE(buffer->shape); axis++)
    bytes *= PyLong_AsSsize_t(PyTuple_GET_ITEM(buffer->shape, axis));
  if (bytes < SHARED_BYTES || !buffer_is_plain_memory(buffer)) Py_RETURN_NONE;
  void *address;
  if (buffer_pin(buffer, &address) < 0) return NULL;
  PyObject *owner = PyCapsule_New(buffer, NULL, let_go);
  if (!owner) return buffer_unpin(buffer), NULL;
  buffer_delete((Buffer *)Py_NewRef(buffer));
  PyArrayObject *array = array_at(address, buffer->shape, buffer->dtype);
  if (!array) Py_DECREF(owner);
  else if (PyArray_SetBaseObject(array, owner) < 0) Py_CLEAR(array);
  return (PyObject *)array;
}

int download_start(Download *download, Buffer *buffer) {
  if (begin_use(buffer) < 0) return -1;
  PyArrayObject *array = await_contents(buffer) < 0 ? NULL : empty_array(buffer->shape, buffer->dtype);
  *download = (Download){buffer, array, NULL};
  if (array && PyArray_NBYTES(array) == 0) return 0;
  if (array && (can_be_read(buffer) ? read_memory_of(buffer, array)
                                    : transfer_to_host(buffer, array, &download->copy)) == 0)
    return 0;
  Py_XDECREF(array);
  end_use(buffer);
  return -1;
}

PyObject *download_finish(Download *download, bool is_wanted) {
  Completion *copy = download->copy;
  if (copy && is_wanted) is_wanted = completion_wait(download->buffer->client, copy) == 0;
  if (copy && !copy->status) Py_INCREF(download->array); /* abandoned: the plugin still writes to it */
  Py_XDECREF(copy);
  end_use(download->buffer);
  if (!is_wanted) Py_CLEAR(download->array);
  return (PyObject *)download->array;
}

PyObject *buffer_download(Buffer *buffer) {
  Download download;
  return download_start(&download, buffer) < 0 ? NULL : download_finish(&download, true);
}

static PyObject *Buffer_download(Buffer *self, PyObject *unused) { return buffer_download(self); }

static PyObject *Buffer_wait(Buffer *self, PyObject *unused) {
  if (begin_use(self) < 0) return NULL;
  int result = await_contents(self);
  end_use(self);
  return result < 0 ? NULL : Py_NewRef(self);
}

static PyObject *Buffer_is_ready(Buffer *self, PyObject *unused) {
  if (begin_use(self) < 0) return NULL;
  PyObject *completion = Py_XNewRef(self->completion);
  bool ready = !completion || completion_is_done(self->client, (Completion *)completion);
  Py_XDECREF(completion);
  end_use(self);
  return PyBool_FromLong(ready);
}

static PyObject *Buffer_delete(Buffer *self, PyObject *unused) {
  buffer_delete(self);
  Py_RETURN_NONE;
}

int buffer_pin(Buffer *buffer, void **address) {
  if (begin_use(buffer) < 0) return -1;
  bool failed = await_contents(buffer) < 0 || buffer_address(buffer, address) < 0;
  if (!failed) buffer->pins++;
  end_use(buffer);
  return -failed;
}

static PyObject *Buffer_pin(Buffer *self, PyObject *unused) {
  void *address;
  return buffer_pin(self, &address) < 0 ? NULL : PyLong_FromVoidPtr(address);
}

static PyObject *Buffer_unpin(Buffer *self, PyObject *unused) {
  buffer_unpin(self);
  Py_RETURN_NONE;
}

static PyObject *Buffer_swap_handles(Buffer *self, PyObject *other) {
  if (!PyObject_TypeCheck(other, &BufferType)) return PyErr_Format(PyExc_TypeError, "%R is no Buffer", other);
  void *own = self->handle;
  if (own) self->handle = ((Buffer *)other)->handle, ((Buffer *)other)->handle = own;
  Py_RETURN_NONE;
}

static void Buffer_dealloc(Buffer *self) {
  buffer_delete(self);
  Py_XDECREF(self->completion);
  Py_DECREF(self->shape);
  Py_DECREF(self->dtype);
  Py_DECREF(self->device);
  Py_DECREF(self->client);
  Py_TYPE(self)->tp_free(self);
}

static PyMethodDef methods[] = {
    {"wait", (PyCFunction)Buffer_wait, METH_NOARGS, NULL},
    {"is_ready", (PyCFunction)Buffer_is_ready, METH_NOARGS, NULL},
    {"delete", (PyCFunction)Buffer_delete, METH_NOARGS, NULL},
    {"_download", (PyCFunction)Buffer_download, METH_NOARGS, NULL},
    {"_pin", (PyCFunction)Buffer_pin, METH_NOARGS, NULL},
    {"_unpin", (PyCFunction)Buffer_unpin, METH_NOARGS, NULL},
    {"_swap_handles", (PyCFunction)Buffer_swap_handles, METH_O, NULL},
    {NULL},
};

static PyMemberDef members[] = {
    {"shape", T_OBJECT, offsetof(Buffer, shape), READONLY, NULL},
    {"dtype", T_OBJECT, offsetof(Buffer, dtype), READONLY, NULL},
    {"device", T_OBJECT, offsetof(Buffer, device), READONLY, NULL},
    {"_deleted", T_BOOL, offsetof(Buffer, deleted), READONLY, NULL},
    {NULL},
};

/* Without tp_new, neither Python code nor copy and pickle can make one that has no handle. */
PyTypeObject BufferType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "pjrtctx._drivers._native.Buffer",
    .tp_basicsize = sizeof(Buffer),
    .tp_flags = BASE_TYPE_FLAGS | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .tp_dealloc = (destructor)Buffer_dealloc,
    .tp_methods = methods,
    .tp_members = members,
};
