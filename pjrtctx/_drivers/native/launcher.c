/* The call path: check the arguments, upload those from NumPy, execute, wrap the results.

   Arguments that are not exactly what the program takes make a launch return None, with nothing
   started or consumed. Python then converts them, or explains what is wrong.

   With several devices, the inputs are the first device's, then the second's; so are the outputs. */
#include "native.h"

typedef struct {
  PyObject *shape, *dtype, *device; /* borrowed from the launcher's `specs` */
  void *device_handle;
  Buffer *bound;
  bool donated;
  Buffer *staging; /* for small NumPy arguments; its completion is that of its last reader */
  void *staging_address;
} Operand;

typedef struct {
  PyObject_HEAD
  Client *client;
  PyObject *owner; /* keeps `executable` alive */
  PyObject *specs;
  PyObject *overflow; /* takes a run that would have to wait for another thread's; see lanes.py */
  void *executable;
  int generation; /* of the client, when it made `executable` */
  Py_ssize_t device_count, input_count, output_count, argument_count;
  Operand *inputs, *outputs;
} Launcher;

/* The arrays that one launch needs, each with an entry per input or output. */
typedef struct {
  Buffer **buffers;
  void **input_handles, **output_handles;
  int64_t *kept; /* inputs that the program would take over, but must not */
  void ***input_lists, ***output_lists, **events; /* these have an entry per device */
  Py_ssize_t held;
  bool may_borrow; /* whether the caller waits for the run, and so keeps its arrays as they are */
} Launch;

static bool array_fits(PyObject *value, Operand *input) {
  PyArrayObject *array = (PyArrayObject *)value;
  if (!PyArray_CheckExact(value) || (PyObject *)PyArray_DESCR(array) != input->dtype ||
      !PyArray_ISCARRAY_RO(array) || PyArray_NDIM(array) != PyTuple_GET_SIZE(input->shape))
    return false;
  for (int axis = 0; axis < PyArray_NDIM(array); axis++)
    if (PyArray_DIM(array, axis) != PyLong_AsSsize_t(PyTuple_GET_ITEM(input->shape, axis)))
      return false;
  return true;
}

static bool buffer_fits(Launcher *self, PyObject *value, Operand *input) {
  Buffer *buffer = (Buffer *)value;
  return Py_IS_TYPE(value, self->client->buffer_type) && buffer->device == input->device &&
         buffer->dtype == input->dtype &&
         PyObject_RichCompareBool(buffer->shape, input->shape, Py_EQ) == 1;
}

static bool is_idle(Buffer *staging) {
  return staging && !staging->pins && (!staging->completion || staging->completion->status);
}

/* Making a buffer costs a quarter of a tiny call, so on the host an idle one is filled again. */
static Buffer *upload(Launcher *self, Operand *input, PyArrayObject *array, bool may_borrow) {
  if (is_idle(input->staging)) {
    memcpy(input->staging_address, PyArray_DATA(array), PyArray_NBYTES(array));
    return (Buffer *)Py_NewRef(input->staging);
  }
  const bool borrows = may_borrow && self->client->on_host && !input->donated &&
                       PyArray_NBYTES(array) >= SHARED_BYTES && (uintptr_t)PyArray_DATA(array) % ALIGNMENT == 0;
  Buffer *buffer = buffer_upload(self->client, array, input->shape, input->device,
                                 input->device_handle, borrows);
  if (buffer && !input->staging && !input->donated && PyArray_NBYTES(array) > 0 &&
      PyArray_NBYTES(array) < SMALL_COPY_BYTES && buffer_is_plain_memory(buffer)) {
    if (buffer_address(buffer, &input->staging_address) < 0) Py_CLEAR(buffer);
    input->staging = (Buffer *)Py_XNewRef(buffer);
  }
  return buffer;
}

/* Pins a buffer for each input. Returns 1, 0 if an argument does not fit, or -1. */
static int hold_inputs(Launcher *self, PyObject *const *arguments, Launch *launch) {
  for (Py_ssize_t i = 0; i < self->input_count; i++) {
    Operand *input = &self->inputs[i];
    PyObject *value = input->bound ? (PyObject *)input->bound : *arguments++;
    Buffer *buffer;
    if (input->bound || buffer_fits(self, value, input)) {
      if (((Buffer *)value)->deleted) return 0;
      buffer = (Buffer *)Py_NewRef(value);
    } else if (array_fits(value, input)) {
      buffer = upload(self, input, (PyArrayObject *)value, launch->may_borrow);
      if (!buffer) return -1;
    } else {
      return 0;
    }
    buffer->pins++;
    launch->buffers[launch->held++] = buffer;
    launch->input_handles[i] = buffer->handle;
  }
  return 1;
}

static bool is_consumed(Launcher *self, Launch *launch, Py_ssize_t i) {
  return self->inputs[i].donated && !launch->buffers[i]->bindings;
}

static bool donates_a_repeated_buffer(Launcher *self, Launch *launch) {
  for (Py_ssize_t i = 0; i < self->input_count; i++) {
    if (!is_consumed(self, launch, i) || launch->buffers[i]->pins == 1) continue;
    for (Py_ssize_t other = 0; other < self->input_count; other++)
      if (other != i && launch->buffers[other] == launch->buffers[i]) return true;
  }
  return false;
}

/* A donated buffer whose memory something else still needs is copied by the plugin. */
static size_t donate(Launcher *self, Launch *launch) {
  size_t kept_count = 0;
  for (Py_ssize_t i = 0; i < self->input_count; i++) {
    if (!self->inputs[i].donated) continue;
    bool consumed = is_consumed(self, launch, i);
    if (consumed) launch->buffers[i]->deleted = true;
    if (!consumed || launch->buffers[i]->pins > 1)
      launch->kept[kept_count++] = i % (self->input_count / self->device_count);
  }
  return kept_count;
}

static int execute(Launcher *self, Launch *launch) {
  Py_ssize_t inputs = self->input_count / self->device_count;
  for (Py_ssize_t d = 0; d < self->device_count; d++) {
    launch->input_lists[d] = launch->input_handles + d * inputs;
    launch->output_lists[d] = launch->output_handles + d * self->output_count / self->device_count;
  }
  struct { ExecuteOptions known; char headroom[HEADROOM]; } options = {{
      .struct_size = self->client->options_size,
      .non_donatable_input_indices = launch->kept,
      .num_non_donatable_input_indices = donate(self, launch),
  }};
  LoadedExecutable_Execute_Args args = {
      .executable = self->executable,
      .options = &options.known,
      .argument_lists = launch->input_lists,
      .num_devices = self->device_count,
      .num_args = inputs,
      .output_lists = launch->output_lists,
      .device_complete_events = launch->events,
  };
  void *error;
  Py_BEGIN_ALLOW_THREADS
  error = CALL(self->client, LoadedExecutable_Execute, &args);
  Py_END_ALLOW_THREADS
  return client_check(self->client, error);
}

/* Takes over one device's event and outputs, even if `results` is NULL or it fails. */
static int collect(Launcher *self, Launch *launch, Py_ssize_t device, PyObject *results) {
  Py_ssize_t inputs = self->input_count / self->device_count;
  Py_ssize_t outputs = self->output_count / self->device_count;
  Completion *completion = NULL;
  int outcome = completion_watch(self->client, launch->events[device], &completion);
  for (Py_ssize_t i = device * inputs; completion && i < (device + 1) * inputs; i++)
    if (launch->buffers[i] == self->inputs[i].staging)
      Py_XSETREF(launch->buffers[i]->completion, (Completion *)Py_NewRef(completion));
  for (Py_ssize_t i = device * outputs; i < (device + 1) * outputs; i++) {
    Operand *output = &self->outputs[i];
    Buffer *buffer = buffer_adopt(self->client, launch->output_handles[i], output->shape,
                                  output->dtype, output->device);
    if (buffer && results) {
      buffer->completion = (Completion *)Py_XNewRef(completion);
      PyTuple_SET_ITEM(results, i, (PyObject *)buffer);
    } else {
      Py_XDECREF(buffer);
      outcome = -1;
    }
  }
  /* Without results there is nothing to wait on later, and an error would be lost. */
  if (completion && !outputs && results) outcome = completion_wait(self->client, completion);
  Py_XDECREF(completion);
  return outcome;
}

static PyObject *launch_with(Launcher *self, PyObject *const *arguments, Launch *launch) {
  if (completion_make_room(self->client) < 0) return NULL;
  int fits = hold_inputs(self, arguments, launch);
  if (fits < 0) return NULL;
  if (!fits || donates_a_repeated_buffer(self, launch)) Py_RETURN_NONE;
  if (execute(self, launch) < 0) return NULL;

  PyObject *results = PyTuple_New(self->output_count), *type = NULL, *value = NULL, *trace = NULL;
  for (Py_ssize_t device = 0; device < self->device_count; device++) {
    if (collect(self, launch, device, results) == 0) continue;
    Py_CLEAR(results);
    if (type) PyErr_Clear(); /* the first failure is the one to raise */
    else PyErr_Fetch(&type, &value, &trace);
  }
  if (type) PyErr_Restore(type, value, trace);
  return results;
}

static int ask_for_handle(PyObject *owner, const char *method, PyObject *argument, void **handle) {
  PyObject *address = PyObject_CallMethod(owner, method, argument ? "O" : NULL, argument);
  if (!address) return -1;
  *handle = PyLong_AsVoidPtr(address);
  Py_DECREF(address);
  return 0;
}

/* A forked child has another client, so the program is loaded again when it is first needed. */
static int follow_client(Launcher *self) {
  for (Py_ssize_t i = 0; i < self->input_count; i++) {
    Operand *input = &self->inputs[i];
    Py_CLEAR(input->staging);
    if (ask_for_handle((PyObject *)self->client, "_address_of", input->device, &input->device_handle) < 0)
      return -1;
  }
  if (ask_for_handle(self->owner, "_address", NULL, &self->executable) < 0) return -1;
  self->generation = self->client->generation;
  return 0;
}

static PyObject *start(Launcher *self, PyObject *arguments, bool may_borrow) {
  if (client_enter(self->client) < 0) return NULL;
  if (self->generation != self->client->generation && follow_client(self) < 0) {
    client_leave(self->client);
    return NULL;
  }
  self->client->launcher = PyThread_get_thread_ident();
  PyObject *results = Py_NewRef(Py_None);
  if (PyTuple_Check(arguments) && PyTuple_GET_SIZE(arguments) == self->argument_count) {
    Py_ssize_t inputs = self->input_count, devices = self->device_count;
    int64_t *memory = PyMem_New(int64_t, 3 * inputs + 3 * devices + self->output_count);
    Launch launch = {.buffers = (Buffer **)memory,
                     .input_handles = (void **)(memory + inputs),
                     .kept = memory + 2 * inputs,
                     .input_lists = (void ***)(memory + 3 * inputs),
                     .output_lists = (void ***)(memory + 3 * inputs + devices),
                     .events = (void **)(memory + 3 * inputs + 2 * devices),
                     .output_handles = (void **)(memory + 3 * inputs + 3 * devices),
                     .may_borrow = may_borrow};
    Py_SETREF(results, memory ? launch_with(self, PySequence_Fast_ITEMS(arguments), &launch)
                              : PyErr_NoMemory());
    for (Py_ssize_t i = 0; i < launch.held; i++) {
      buffer_unpin(launch.buffers[i]);
      Py_DECREF(launch.buffers[i]);
    }
    PyMem_Free(memory);
  }
  client_leave(self->client);
  return results;
}

static PyObject *Launcher_start(Launcher *self, PyObject *arguments) { return start(self, arguments, false); }

static bool is_busy_for_another_thread(Client *client) {
  if (client->launcher == PyThread_get_thread_ident() || client->refusal != Py_None || client->leaked)
    return false;
  completion_forget_done(client);
  return client->calls || PyList_GET_SIZE(client->pending);
}

/* Returns the arguments with a copy of each large array that the plugin cannot read where it lies.
   The plugin's own copy would land on fresh pages, which takes several times as long. */
static PyObject *aligned(Launcher *self, PyObject *arguments) {
  PyObject *own = Py_NewRef(arguments);
  const Py_ssize_t count = self->client->on_host && PyTuple_Check(arguments) ? PyTuple_GET_SIZE(arguments) : 0;
  for (Py_ssize_t i = 0, at = 0; own && count == self->argument_count && i < self->input_count; i++) {
    if (self->inputs[i].bound) continue;
    PyArrayObject *array = (PyArrayObject *)PyTuple_GET_ITEM(arguments, at++);
    if (!PyArray_CheckExact(array) || PyArray_NBYTES(array) < SHARED_BYTES || self->inputs[i].donated ||
        (uintptr_t)PyArray_DATA(array) % ALIGNMENT == 0 || !array_fits((PyObject *)array, &self->inputs[i]))
      continue;
    PyObject *items = PySequence_List(own), *copy = items ? copy_in_arena(array) : NULL;
    Py_SETREF(own, copy && PyList_SetItem(items, at - 1, copy) == 0 ? PyList_AsTuple(items) : NULL);
    Py_XDECREF(items);
  }
  return own;
}

/* Replaces each Buffer. Many copies are started before any is waited for, because each wait is a trip to the device. */
static int to_arrays(PyObject *results) {
  Download downloads[256];
  Py_ssize_t places[256];
  bool is_whole = true;
  for (Py_ssize_t at = 0; is_whole && at < PyTuple_GET_SIZE(results);) {
    int count = 0;
    for (; is_whole && at < PyTuple_GET_SIZE(results) && count < (int)Py_ARRAY_LENGTH(downloads); at++) {
      Buffer *buffer = (Buffer *)PyTuple_GET_ITEM(results, at);
      PyObject *shared = buffer_as_array(buffer);
      if (shared == Py_None) {
        Py_DECREF(shared);
        if ((is_whole = download_start(downloads + count, buffer) == 0)) places[count++] = at;
      } else if ((is_whole = shared != NULL)) {
        PyTuple_SET_ITEM(results, at, shared);
        Py_DECREF(buffer);
      }
    }
    for (int i = 0; i < count; i++) {
      PyObject *array = download_finish(downloads + i, is_whole);
      if (!(is_whole = array != NULL)) continue;
      PyTuple_SET_ITEM(results, places[i], array);
      Py_DECREF(downloads[i].buffer);
    }
  }
  return is_whole ? 0 : -1;
}

static PyObject *Launcher_run(Launcher *self, PyObject *arguments) {
  if (self->overflow && is_busy_for_another_thread(self->client)) {
    PyObject *results = PyObject_CallOneArg(self->overflow, arguments);
    if (results != Py_NotImplemented) return results;
    Py_DECREF(results);
  }
  if (!(arguments = aligned(self, arguments))) return NULL;
  PyObject *results = start(self, arguments, true);
  if (results && results != Py_None && to_arrays(results) < 0) Py_CLEAR(results);
  if (results || !self->client->abandoned) Py_DECREF(arguments); /* or else the run may still be reading them */
  return results;
}

/* `specs` has a (shape, dtype, device, its handle, bound buffer or None, donated) per input, then
   per output. */
static PyObject *Launcher_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
  PyObject *client, *owner, *specs;
  unsigned long long executable, device_handle;
  Py_ssize_t device_count, input_count;
  if (!PyArg_ParseTuple(args, "O!OKnO!n", &ClientType, &client, &owner, &executable,
                        &device_count, &PyTuple_Type, &specs, &input_count))
    return NULL;
  Launcher *self = (Launcher *)type->tp_alloc(type, 0);
  if (!self) return NULL;
  self->client = (Client *)Py_NewRef(client);
  self->owner = Py_NewRef(owner);
  self->specs = Py_NewRef(specs);
  self->executable = (void *)(uintptr_t)executable;
  self->generation = self->client->generation;
  self->device_count = device_count;
  self->inputs = PyMem_Calloc(PyTuple_GET_SIZE(specs), sizeof(Operand));
  if (!self->inputs) {
    Py_DECREF(self);
    return PyErr_NoMemory();
  }
  self->outputs = self->inputs + input_count;
  self->argument_count = self->input_count = input_count;
  self->output_count = PyTuple_GET_SIZE(specs) - input_count;

  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(specs); i++) {
    Operand *operand = &self->inputs[i];
    PyObject *bound;
    int donated;
    if (!PyArg_ParseTuple(PyTuple_GET_ITEM(specs, i), "O!O!OKOp", &PyTuple_Type, &operand->shape,
                          &PyArrayDescr_Type, &operand->dtype, &operand->device, &device_handle,
                          &bound, &donated)) {
      Py_DECREF(self);
      return NULL;
    }
    operand->device_handle = (void *)(uintptr_t)device_handle;
    operand->donated = donated;
    if (bound == Py_None) continue;
    if (!buffer_fits(self, bound, operand)) {
      Py_DECREF(self);
      return PyErr_Format(ArgumentError, "%R cannot be bound to input %zd", bound, i);
    }
    operand->bound = (Buffer *)bound;
    operand->bound->bindings++;
    self->argument_count--;
  }
  return (PyObject *)self;
}

static void Launcher_dealloc(Launcher *self) {
  for (Py_ssize_t i = 0; i < self->input_count; i++) {
    if (self->inputs[i].bound) self->inputs[i].bound->bindings--;
    Py_XDECREF(self->inputs[i].staging);
  }
  PyMem_Free(self->inputs);
  Py_XDECREF(self->overflow);
  Py_DECREF(self->specs);
  Py_DECREF(self->owner);
  Py_DECREF(self->client);
  Py_TYPE(self)->tp_free(self);
}

static PyMethodDef methods[] = {
    {"start", (PyCFunction)Launcher_start, METH_O, NULL},
    {"run", (PyCFunction)Launcher_run, METH_O, NULL},
    {NULL},
};

static PyMemberDef members[] = {
    {"overflow", T_OBJECT, offsetof(Launcher, overflow), 0, NULL},
    {NULL},
};

PyTypeObject LauncherType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "pjrtctx._drivers._native.Launcher",
    .tp_basicsize = sizeof(Launcher),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = Launcher_new,
    .tp_dealloc = (destructor)Launcher_dealloc,
    .tp_methods = methods,
    .tp_members = members,
};
