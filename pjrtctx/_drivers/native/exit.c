/* Ending the process while other threads are still inside XLA or jaxlib. Only glibc needs these:
   other C libraries do not unwind a thread that exits, and do not tell a handler the status. */
#include "native.h"

#ifdef __GLIBC__
#include <pthread.h>
#include <unistd.h>

/* Unlike the macro, it takes a record that may outlive the caller. glibc does not declare it. */
void _pthread_cleanup_push(struct _pthread_cleanup_buffer *, void (*)(void *), void *);

static void hang_if_python_has_ended(void *unused) {
  while (!Py_IsInitialized()) pause();
}

static pthread_key_t record_key;
static void make_record_key(void) { pthread_key_create(&record_key, free); }

static void exit_now(int status, void *unused) {
  fflush(NULL);
  _exit(status);
}
#endif

/* As the interpreter ends, it exits any thread that wants the GIL, and the destructors in that
   thread's C++ frames then crash. From now on this thread hangs instead, as in Python 3.14. */
void hang_at_exit(void) {
#ifdef __GLIBC__
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, make_record_key);
  if (pthread_getspecific(record_key)) return;
  /* Each thread needs its own record, because glibc links it to that thread's earlier ones. A
     record that is off the stack runs before any unwinding. */
  struct _pthread_cleanup_buffer *record = malloc(sizeof *record);
  if (!record || pthread_setspecific(record_key, record)) return free(record);
  _pthread_cleanup_push(record, hang_if_python_has_ended, NULL);
#endif
}

/* XLA's static destructors would free what its threads are still using. Handlers run newest
   first, so this one comes before them. */
PyObject *skip_static_destructors(PyObject *module, PyObject *unused) {
#ifdef __GLIBC__
  on_exit(exit_now, NULL);
#endif
  Py_RETURN_NONE;
}
