/* The state of a PJRT client that the call path needs. */
#include "native.h"

int client_enter(Client *client) {
  if (client->refusal != Py_None || in_callback || client->is_paused) {
    PyObject *passed = PyObject_CallMethod((PyObject *)client, "check_open", NULL);
    if (!passed) return -1;
    Py_DECREF(passed);
  }
  client->calls++;
  return 0;
}

/* Destroys a plugin's error and returns its (text, code). */
PyObject *client_take_status(Client *client, void *error) {
  return PyObject_CallMethod((PyObject *)client, "_take_status", "N", PyLong_FromVoidPtr(error));
}

int client_check(Client *client, void *error) {
  if (!error) return 0;
  PyObject *status = client_take_status(client, error);
  if (status) PyErr_SetObject(ExecutionError, status);
  Py_XDECREF(status);
  return -1;
}

/* For destructors, which have nobody to tell. */
void client_discard(Client *client, void *error) {
  if (!error) return;
  Error_Destroy_Args args = {.struct_size = client->sizes[Slot_Error_Destroy], .error = error};
  client->functions[Slot_Error_Destroy](&args);
}

/* Arrays exported through DLPack can outlive close(), and their memory needs the client. */
void client_destroy_if_done(Client *client) {
  if (!client->doomed || client->buffers || !client->handle || client->leaked) return;
  Client_Destroy_Args args = {.client = client->handle};
  client->handle = NULL;
  Py_BEGIN_ALLOW_THREADS
  client_discard(client, CALL(client, Client_Destroy, &args));
  Py_END_ALLOW_THREADS
}

static int Client_init(Client *self, PyObject *args, PyObject *kwargs) {
  unsigned long long handle;
  PyObject *functions, *element_types, *buffer_type;
  Py_ssize_t options_size;
  int on_host;
  if (!PyArg_ParseTuple(args, "KO!nO!O!p", &handle, &PyDict_Type, &functions, &options_size,
                        &PyDict_Type, &element_types, &PyType_Type, &buffer_type, &on_host))
    return -1;

  PyObject *slot, *entry;
  for (Py_ssize_t position = 0; PyDict_Next(functions, &position, &slot, &entry);) {
    unsigned long long address;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(entry, "Kn", &address, &size)) return -1;
    self->functions[PyLong_AsLong(slot)] = (void *(*)(void *))(uintptr_t)address;
    self->sizes[PyLong_AsLong(slot)] = size;
  }
  self->handle = (void *)(uintptr_t)handle;
  self->options_size = options_size;
  self->element_types = Py_NewRef(element_types);
  self->buffer_type = (PyTypeObject *)Py_NewRef(buffer_type);
  Py_XSETREF(self->refusal, Py_NewRef(Py_None));
  self->on_host = (char)on_host;
  self->brief_microseconds = 200; /* waking a thread can take longer than a small model does */
  self->pending = PyList_New(0);
  return self->pending ? 0 : -1;
}

static void Client_dealloc(Client *self) {
  Py_XDECREF(self->pending);
  Py_XDECREF(self->element_types);
  Py_XDECREF(self->buffer_type);
  Py_XDECREF(self->refusal);
  Py_TYPE(self)->tp_free(self);
}

/* Gives a new buffer the completion of the copy that fills it. Passes NULL on. */
static Buffer *watched(Client *client, Buffer *buffer) {
  if (!buffer) return NULL;
  Buffer_ReadyEvent_Args ready = {.buffer = buffer->handle};
  if (client_check(client, CALL(client, Buffer_ReadyEvent, &ready)) < 0 ||
      completion_watch(client, ready.event, &buffer->completion) < 0)
    Py_CLEAR(buffer);
  return buffer;
}

static PyObject *Client_upload(Client *self, PyObject *args) {
  PyObject *array, *shape, *device;
  unsigned long long device_handle;
  int borrows = 0;
  if (!PyArg_ParseTuple(args, "O!O!OK|p", &PyArray_Type, &array, &PyTuple_Type, &shape, &device,
                        &device_handle, &borrows) ||
      client_enter(self) < 0)
    return NULL;
  Buffer *buffer = buffer_upload(self, (PyArrayObject *)array, shape, device,
                                 (void *)(uintptr_t)device_handle, borrows);
  buffer = watched(self, buffer);
  client_leave(self);
  return (PyObject *)buffer;
}

static PyObject *Client_adopt(Client *self, PyObject *args) {
  PyObject *shape, *dtype, *device;
  unsigned long long handle;
  if (!PyArg_ParseTuple(args, "KO!OO", &handle, &PyTuple_Type, &shape, &dtype, &device)) return NULL;
  return (PyObject *)watched(self, buffer_adopt(self, (void *)(uintptr_t)handle, shape, dtype, device));
}

static PyObject *Client_has_work(Client *self, PyObject *unused) {
  completion_forget_done(self);
  return PyBool_FromLong(self->calls || PyList_GET_SIZE(self->pending));
}

static PyObject *Client_destroy_handles(Client *self, PyObject *unused) {
  for (Buffer *buffer = self->buffers, *next; buffer; buffer = next) {
    next = buffer->next;
    buffer_delete(buffer);
  }
  self->doomed = true;
  client_destroy_if_done(self);
  Py_RETURN_NONE;
}

/* Takes a new client's handle in a forked child, where the old handles are leaked. Returns each
   buffer with the address of its contents. One that had no contents at the fork is deleted. */
static PyObject *Client_restart(Client *self, PyObject *handle) {
  PyObject *every = PyList_New(0), *complete = PyList_New(0);
  bool failed = !every || !complete;
  for (Buffer *buffer = self->buffers; buffer && !failed; buffer = buffer->next)
    failed = Py_REFCNT(buffer) && PyList_Append(every, (PyObject *)buffer) < 0;
  for (Py_ssize_t at = 0; !failed && at < PyList_GET_SIZE(every); at++) {
    Buffer *buffer = (Buffer *)PyList_GET_ITEM(every, at);
    Completion *completion = buffer->completion;
    void *address;
    if (buffer->deleted ||
        (completion && !(completion_is_done(self, completion) && completion->status == Py_None))) {
      const int pins = buffer->pins;
      buffer->pins = 0;
      buffer_delete(buffer);
      buffer->pins = pins;
    } else if (!(failed = buffer_address(buffer, &address) < 0)) {
      PyObject *pair = Py_BuildValue("ON", buffer, PyLong_FromVoidPtr(address));
      failed = !pair || PyList_Append(complete, pair) < 0;
      Py_XDECREF(pair);
    }
  }
  Py_XDECREF(every);
  if (failed || PyList_SetSlice(self->pending, 0, PY_SSIZE_T_MAX, NULL) < 0) Py_CLEAR(complete);
  self->handle = PyLong_AsVoidPtr(handle);
  self->calls = self->abandoned = 0;
  self->generation++;
  return complete;
}

static PyMethodDef methods[] = {
    {"_upload", (PyCFunction)Client_upload, METH_VARARGS, NULL},
    {"_adopt", (PyCFunction)Client_adopt, METH_VARARGS, NULL},
    {"_has_work", (PyCFunction)Client_has_work, METH_NOARGS, NULL},
    {"_destroy_handles", (PyCFunction)Client_destroy_handles, METH_NOARGS, NULL},
    {"_restart", (PyCFunction)Client_restart, METH_O, NULL},
    {NULL},
};

static PyMemberDef members[] = {
    {"refusal", T_OBJECT, offsetof(Client, refusal), 0, NULL},
    {"abandoned", T_BOOL, offsetof(Client, abandoned), 0, NULL},
    {"has_reader", T_BOOL, offsetof(Client, has_reader), 0, NULL},
    {"brief_microseconds", T_INT, offsetof(Client, brief_microseconds), 0, NULL},
    {"is_paused", T_BOOL, offsetof(Client, is_paused), 0, NULL},
    {"leaked", T_BOOL, offsetof(Client, leaked), 0, NULL},
    {NULL},
};

PyTypeObject ClientType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "pjrtctx._drivers._native.Client",
    .tp_basicsize = sizeof(Client),
    .tp_flags = BASE_TYPE_FLAGS,
    .tp_new = PyType_GenericNew,
    .tp_init = (initproc)Client_init,
    .tp_dealloc = (destructor)Client_dealloc,
    .tp_methods = methods,
    .tp_members = members,
};
