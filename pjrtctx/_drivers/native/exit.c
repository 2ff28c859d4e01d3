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

static void exit_now(int status, void *unused) {
  fflush(NULL);
  _exit(status);
}
#endif

/* As the interpreter ends, it exits any thread that wants the GIL, and the destructors in that
   thread's C++ frames then crash. From now on this thread hangs instead, as in Python 3.14. */
void hang_at_exit(void) {
#ifdef __GLIBC__
  static struct _pthread_cleanup_buffer record; /* off the stack, it runs before any unwinding */
  static THREAD_LOCAL bool is_pushed;
  if (!is_pushed) _pthread_cleanup_push(&record, hang_if_python_has_ended, NULL);
  is_pushed = true;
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
