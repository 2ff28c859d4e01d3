/* Runs the kernels in another process, which may be an emulated processor's.

   Built with -DSERVER, this is that process. Otherwise it is the instruction set that
   -DEMULATED asks for, and it sends each call to the command in KERNEL_SERVER. */
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#include "kernel.h"

#define MAX_BUFFERS 64

typedef struct { int64_t kernel, inputs, outputs, sizes[MAX_BUFFERS]; } Request;

static void receive(FILE *file, void *data, size_t size) {
  if (fread(data, 1, size, file) != size) _exit(file != stdin); /* a server ends with its client */
}

#ifdef SERVER
extern const InstructionSet neon;

static void *one_thread(FFI_ThreadPool_NumThreads_Args *args) { return NULL; }

int main(void) {
  for (;;) {
    Request request;
    receive(stdin, &request, sizeof request);
    FFI_Buffer buffers[MAX_BUFFERS], *list[MAX_BUFFERS];
    for (int i = 0; i < request.inputs + request.outputs; i++) {
      (list[i] = &buffers[i])->data = malloc(request.sizes[i]);
      if (i < request.inputs) receive(stdin, buffers[i].data, request.sizes[i]);
    }
    FFI_Api api = {.XLA_FFI_ThreadPool_NumThreads = one_thread};
    FFI_CallFrame frame = {.api = &api};
    frame.args.size = request.inputs, frame.args.args = list, frame.rets.rets = list + request.inputs;
    neon.exports[request.kernel].handler(&frame);
    for (int i = request.inputs; i < request.inputs + request.outputs; i++)
      fwrite(buffers[i].data, 1, request.sizes[i], stdout);
    fflush(stdout);
    for (int i = 0; i < request.inputs + request.outputs; i++) free(buffers[i].data);
  }
}
#else
static int64_t size_of(FFI_Buffer *buffer) {
  int64_t size = (int[]){0, 1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8, [16] = 2}[buffer->dtype];
  for (int axis = 0; axis < buffer->rank; axis++) size *= buffer->dims[axis];
  return size;
}

static void *send_call(int64_t kernel, FFI_CallFrame *frame) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static FILE *to, *from;
  pthread_mutex_lock(&lock);
  if (!to) {
    int ends[2];
    char command[4096];
    if (pipe(ends)) abort();
    snprintf(command, sizeof command, "exec %s >/dev/fd/%d", getenv("KERNEL_SERVER"), ends[1]);
    to = popen(command, "w"), from = fdopen(ends[0], "r");
    close(ends[1]);
  }
  Request request = {kernel, frame->args.size, frame->rets.size};
  for (int i = 0; i < request.inputs + request.outputs; i++)
    request.sizes[i] = size_of(i < request.inputs ? frame->args.args[i] : frame->rets.rets[i - request.inputs]);
  fwrite(&request, sizeof request, 1, to);
  for (int i = 0; i < request.inputs; i++) fwrite(frame->args.args[i]->data, 1, request.sizes[i], to);
  fflush(to);
  for (int i = 0; i < request.outputs; i++) receive(from, frame->rets.rets[i]->data, request.sizes[request.inputs + i]);
  pthread_mutex_unlock(&lock);
  return NULL;
}

/* These are places in table.h. The copies in between are given addresses, so they stay here. */
#define EACH_SENT(X) X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(11) X(12) X(13) X(14) X(15) X(16) X(17) X(18) X(19)
#define SENDER(n) static void *send_##n(FFI_CallFrame *frame) { return send_call(n, frame); }
#define REPLACE(n) exports[n].handler = send_##n;
EACH_SENT(SENDER)

extern const InstructionSet local; /* the same kernels for this processor */
static Export exports[32];
const InstructionSet emulated = {"remote", 8, exports};

__attribute__((constructor)) static void list_exports(void) {
  for (int n = 0; local.exports[n].name; n++) exports[n] = local.exports[n];
  EACH_SENT(REPLACE)
}
#endif
