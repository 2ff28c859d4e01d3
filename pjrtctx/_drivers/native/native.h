/* What the files of the extension share. The GIL guards every field unless it says otherwise. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL pjrtctx_numpy
#ifndef DEFINES_MODULE
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include <stdbool.h>
#include <stdint.h>

#include "pjrt_abi.h"
#include "ffi_abi.h"

/* Zeroed room behind a struct that upstream keeps extending. Matches HEADROOM in api.py. */
#define HEADROOM 128

/* Below this size a copy is quicker than giving up the GIL and taking it back. */
#define SMALL_COPY_BYTES 16384

/* From this size on, a run that returns arrays shares memory with NumPy where it can. */
#define SHARED_BYTES 262144
#define ALIGNMENT 64 /* which the kernels like, and XLA needs to read an array where it lies */

/* A Python class, which adds the parts that are not hot, derives from each public type. */
#define BASE_TYPE_FLAGS (Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE)

#ifdef _MSC_VER
#define THREAD_LOCAL __declspec(thread)
#else
#define THREAD_LOCAL _Thread_local
#endif

typedef struct Buffer Buffer;

typedef struct {
  PyObject_HEAD
  void *handle;
  void *(*functions[SLOT_COUNT])(void *args);
  size_t sizes[SLOT_COUNT]; /* of each function's arguments, in this plugin's version */
  size_t options_size;      /* likewise, of ExecuteOptions */
  PyObject *element_types;  /* dtype -> Buffer_Type */
  PyTypeObject *buffer_type;
  PyObject *pending;        /* Completions not yet seen to be done */
  PyObject *refusal;        /* why the client cannot be used, or None */
  Buffer *buffers;          /* all that still hold a handle */
  int calls;                /* threads that are inside a launch or a transfer */
  int generation;           /* how often a forked child has replaced `handle` */
  unsigned long launcher; /* the thread that launched last */
  int brief_microseconds;   /* after a wait of about this length, the next polls for as long */
  char has_reader;          /* its method `_read` downloads buffers */
  char on_host;             /* its buffers are in this process's memory */
  char abandoned;           /* Ctrl-C ended a wait */
  char waits_briefly;       /* its last wait was short */
  char leaked;              /* nothing of it may be destroyed */
  char is_paused;           /* a fork is near or just past, so each use calls `check_open` */
  char doomed;              /* it goes with its last buffer */
} Client;

/* The end of one piece of asynchronous work. */
typedef struct {
  PyObject_HEAD
  void *event;
  PyThread_type_lock running; /* held until the plugin reports */
  void *error;                /* written by the plugin's thread before it releases `running` */
  PyObject *status;           /* NULL until done; then None, or ExecutionError's arguments */
} Completion;

struct Buffer {
  PyObject_HEAD
  Client *client;
  void *handle;
  PyObject *shape, *dtype, *device;
  Completion *completion; /* NULL once the contents are known to be good */
  Buffer *previous, *next;
  int pins;               /* uses that need the memory: it is neither freed nor donated */
  int bindings;           /* launchers that hold it as a weight */
  char deleted;
};

extern PyTypeObject ClientType, CompletionType, BufferType, LauncherType;
extern PyObject *ArgumentError, *ExecutionError, *PlatformUnavailable;

/* Calls the plugin, with or without the GIL. Returns the plugin's error, or NULL. */
#define CALL(client, name, args)                              \
  ((args)->struct_size = (client)->sizes[Slot_##name],        \
   (client)->functions[Slot_##name](args))

/* Functions that return int give 0, or -1 with an exception set. */

/* client.c */
int client_enter(Client *client);
static inline void client_leave(Client *client) { client->calls--; }
PyObject *client_take_status(Client *client, void *error);
int client_check(Client *client, void *error);
void client_discard(Client *client, void *error);
void client_destroy_if_done(Client *client);

/* completion.c */
int completion_watch(Client *client, void *event, Completion **unfinished);
bool completion_is_done(Client *client, Completion *completion);
int completion_wait(Client *client, Completion *completion);
void completion_forget_done(Client *client);
int completion_make_room(Client *client);
void event_destroy(Client *client, void *event);

/* buffer.c */
Buffer *buffer_adopt(Client *client, void *handle, PyObject *shape, PyObject *dtype,
                     PyObject *device);
Buffer *buffer_upload(Client *client, PyArrayObject *array, PyObject *shape, PyObject *device,
                      void *device_handle, bool borrows);
PyObject *buffer_download(Buffer *buffer);
/* The same in two halves. Each download that has started must be finished, wanted or not. */
typedef struct { Buffer *buffer; PyArrayObject *array; Completion *copy; } Download;
int download_start(Download *download, Buffer *buffer);
PyObject *download_finish(Download *download, bool is_wanted);
/* Returns an array that takes a large buffer's memory for good, or None for any other buffer. */
PyObject *buffer_as_array(Buffer *buffer);
PyArrayObject *empty_array(PyObject *shape, PyObject *dtype);
void copy_bytes(void *destination, const void *source, size_t size);
bool buffer_is_plain_memory(Buffer *buffer);
int buffer_address(Buffer *buffer, void **address);
void buffer_delete(Buffer *buffer);
int buffer_pin(Buffer *buffer, void **address);
void buffer_unpin(Buffer *buffer);

/* corners.c */
PyObject *copy_corners(PyObject *module, PyObject *args);

/* dlpack.c */
PyObject *dlpack_export(PyObject *module, PyObject *args);
PyObject *dlpack_import(PyObject *module, PyObject *args);

/* exit.c */
void hang_at_exit(void);
PyObject *skip_static_destructors(PyObject *module, PyObject *unused);

/* ffi.c */
extern THREAD_LOCAL bool in_callback;
void *ffi_fail(FFI_CallFrame *frame, const char *message);
PyObject *python_handler(PyObject *module, PyObject *args);
PyObject *forwarding_handler(PyObject *module, PyObject *address);
PyObject *read_memory(PyObject *module, PyObject *args);
PyObject *write_memory(PyObject *module, PyObject *args);

/* tree.c */
PyObject *flatten(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *unflatten(PyObject *module, PyObject *const *args, Py_ssize_t count);

/* arena.c */
PyObject *copy_in_arena(PyArrayObject *array);
void empty_arena(void);
PyObject *swap_allocator(PyObject *module, PyObject *earlier);
