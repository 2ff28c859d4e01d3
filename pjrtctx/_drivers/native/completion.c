/* Waiting for a plugin's events. Its own Event_Await cannot be interrupted; a lock can. */
#include "native.h"

/* A signal may be delivered to another thread, so a wait also looks for one this often. */
#define SIGNAL_CHECK_MICROSECONDS 100000

#ifdef _WIN32
#define sched_yield()
#else
#include <sched.h>
#endif

/* With 32 runs in flight, XLA blocks inside Execute, where Ctrl-C cannot reach. */
#define MAX_IN_FLIGHT 30

/* The plugin orders Event_OnReady before its callback, where ThreadSanitizer cannot see it. */
#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#else
#define __tsan_release(address)
#define __tsan_acquire(address)
#endif

void event_destroy(Client *client, void *event) {
  Event_Destroy_Args args = {.event = event};
  client_discard(client, CALL(client, Event_Destroy, &args));
}

/* Runs on any thread, without the GIL. */
static void on_ready(void *error, void *completion) {
  __tsan_acquire(completion);
  ((Completion *)completion)->error = error;
  PyThread_release_lock(((Completion *)completion)->running);
}

/* Takes over `event`. Leaves `unfinished` NULL if the work has already succeeded. */
int completion_watch(Client *client, void *event, Completion **unfinished) {
  Event_IsReady_Args poll = {.event = event};
  void *error = CALL(client, Event_IsReady, &poll);
  if (!error && poll.is_ready) {
    Event_Error_Args outcome = {.event = event};
    error = CALL(client, Event_Error, &outcome);
  }
  if (error || poll.is_ready) {
    event_destroy(client, event);
    return client_check(client, error);
  }

  Completion *completion = (Completion *)CompletionType.tp_alloc(&CompletionType, 0);
  if (!completion) return -1;
  completion->event = event;
  completion->running = PyThread_allocate_lock();
  /* The client's list keeps the completion alive for as long as the plugin may write to it. */
  if (!completion->running || PyList_Append(client->pending, (PyObject *)completion) < 0) {
    Py_DECREF(completion);
    PyErr_NoMemory();
    return -1;
  }
  PyThread_acquire_lock(completion->running, NOWAIT_LOCK);
  Event_OnReady_Args watch = {.event = event, .callback = on_ready, .user_arg = completion};
  __tsan_release(completion);
  error = CALL(client, Event_OnReady, &watch);
  if (error) on_ready(error, completion);
  *unfinished = completion;
  return 0;
}

static bool has_reported(Completion *completion, PY_TIMEOUT_T microseconds) {
  if (PyThread_acquire_lock_timed(completion->running, microseconds, 1) != PY_LOCK_ACQUIRED)
    return false;
  PyThread_release_lock(completion->running); /* for the next waiter */
  return true;
}

static void record_status(Client *client, Completion *completion) {
  if (!completion->event) return;
  void *event = completion->event;
  completion->event = NULL; /* first, because reading an error can let another thread in */
  event_destroy(client, event);
  PyObject *status = completion->error ? client_take_status(client, completion->error)
                                       : Py_NewRef(Py_None);
  if (!status) {
    PyErr_WriteUnraisable(NULL);
    status = PyUnicode_FromString("the plugin reported an error that could not be read");
  }
  completion->status = status;
}

bool completion_is_done(Client *client, Completion *completion) {
  if (!completion->status && has_reported(completion, 0)) record_status(client, completion);
  return completion->status != NULL;
}

static int64_t microseconds(void) {
  struct timespec now;
  timespec_get(&now, TIME_UTC);
  return now.tv_sec * INT64_C(1000000) + now.tv_nsec / 1000;
}

static int block_until_done(Client *client, Completion *completion) {
  while (!completion_is_done(client, completion)) {
    const uint64_t brief = client->brief_microseconds;
    const uint64_t start = microseconds(), spin = client->waits_briefly ? brief : 0;
    Py_BEGIN_ALLOW_THREADS
    while (microseconds() - start < spin && !has_reported(completion, 0)) sched_yield();
    has_reported(completion, SIGNAL_CHECK_MICROSECONDS);
    Py_END_ALLOW_THREADS
    client->waits_briefly = microseconds() - start < 2 * brief;
    if (PyErr_CheckSignals() < 0) {
      client->abandoned = true;
      return -1;
    }
  }
  return 0;
}

/* Raises the work's error, each time it is called. */
int completion_wait(Client *client, Completion *completion) {
  Py_INCREF(completion);
  int result = block_until_done(client, completion);
  if (result == 0 && completion->status != Py_None) {
    PyErr_SetObject(ExecutionError, completion->status);
    result = -1;
  }
  Py_DECREF(completion);
  return result;
}

void completion_forget_done(Client *client) {
  PyObject *pending = client->pending;
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(pending);) {
    PyObject *completion = Py_NewRef(PyList_GET_ITEM(pending, i));
    bool done = completion_is_done(client, (Completion *)completion);
    if (done && i < PyList_GET_SIZE(pending) && PyList_GET_ITEM(pending, i) == completion)
      PySequence_DelItem(pending, i);
    else
      i++;
    Py_DECREF(completion);
  }
}

int completion_make_room(Client *client) {
  completion_forget_done(client);
  while (PyList_GET_SIZE(client->pending) >= MAX_IN_FLIGHT) {
    PyObject *oldest = Py_NewRef(PyList_GET_ITEM(client->pending, 0));
    int result = block_until_done(client, (Completion *)oldest);
    Py_DECREF(oldest);
    if (result < 0) return -1;
    completion_forget_done(client);
  }
  return 0;
}

static void Completion_dealloc(Completion *self) {
  if (self->running) PyThread_free_lock(self->running);
  Py_XDECREF(self->status);
  Py_TYPE(self)->tp_free(self);
}

PyTypeObject CompletionType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "pjrtctx._drivers._native.Completion",
    .tp_basicsize = sizeof(Completion),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = (destructor)Completion_dealloc,
};
