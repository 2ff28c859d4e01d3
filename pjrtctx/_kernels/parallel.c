/* Spreads a kernel's work over XLA's own thread pool.

   The calling thread always works too, and waits only for tasks that have begun, so a busy pool
   slows a kernel but never blocks it. */
#ifndef _WIN32
#include <pthread.h>
#include <sched.h>

#include <sys/mman.h>

#include "kernel.h"

#define WORK_PER_THREAD 100000 /* multiplications, below which sharing costs more than it saves */
#define MAX_THREADS 64
/* A helper waits this long for the next kernel of the run, because waking it takes longer. */
#define LINGER_NANOSECONDS 20000

/* Each thread starts on its own share of the tasks. It then meets the same part of an image in
   one layer after another, and finds it in its cache. */
typedef struct {
  _Alignas(64) atomic_llong next;
  int64_t end;
} Share;

typedef struct Job {
  struct Job *next;
  void (*body)(const void *, int64_t);
  const void *context;
  int64_t threads, joined;
  atomic_int working; /* helpers that may still touch this struct, which is on a stack */
  Share shares[MAX_THREADS];
} Job;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* for `jobs`, `next` and `joined` */
static Job *jobs;
static atomic_int open_places, callers, helpers;

static void acquire(void) {
  while (pthread_mutex_trylock(&lock)) sched_yield(); /* it is held for nanoseconds */
}

static void relax(void) {
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

static void work(Job *job, int64_t place) {
  for (int64_t turn = 0; turn < job->threads; turn++) {
    Share *share = &job->shares[(place + turn) % job->threads];
    for (int64_t task; (task = share->next++) < share->end;) job->body(job->context, task);
  }
}

static bool help_once(void) {
  acquire();
  Job *job = jobs;
  while (job && job->joined == job->threads) job = job->next;
  int64_t place = job ? job->joined++ : 0;
  if (job) {
    job->working++;
    open_places--;
  }
  pthread_mutex_unlock(&lock);
  if (!job) return false;
  work(job, place);
  job->working--;
  return true;
}

static void help(void *unused) {
  for (int64_t idle_since = nanoseconds(); nanoseconds() - idle_since < LINGER_NANOSECONDS; relax())
    if (open_places && help_once()) idle_since = nanoseconds();
  helpers--;
}

static bool failed(FFI_CallFrame *frame, void *error) {
  FFI_Error_Destroy_Args args = {.struct_size = sizeof args, .error = error};
  if (error) frame->api->XLA_FFI_Error_Destroy(&args);
  return error;
}

int64_t useful_threads(FFI_CallFrame *frame, int64_t work) {
  int64_t threads = 1, worth = MIN(work / WORK_PER_THREAD, MAX_THREADS);
  if (worth < 2) return 1;
  FFI_ThreadPool_NumThreads_Args args = {sizeof args, NULL, frame->ctx, &threads};
  failed(frame, frame->api->XLA_FFI_ThreadPool_NumThreads(&args));
  return MAX(1, MIN(threads, worth));
}

void parallel_for(FFI_CallFrame *frame, int64_t threads, int64_t count,
                  void (*body)(const void *, int64_t), const void *context) {
  threads = MIN(threads, count);
  if (threads < 2) {
    for (int64_t task = 0; task < count; task++) body(context, task);
    return;
  }
  Job job;
  job.body = body, job.context = context, job.threads = threads, job.joined = 1;
  atomic_init(&job.working, 0);
  for (int64_t place = 0; place < threads; place++) {
    atomic_init(&job.shares[place].next, count * place / threads);
    job.shares[place].end = count * (place + 1) / threads;
  }
  acquire();
  job.next = jobs, jobs = &job;
  pthread_mutex_unlock(&lock);
  open_places += threads - 1;

  /* Runs that go side by side already keep that many cores busy. */
  for (int missing = threads - ++callers - helpers; missing > 0; missing--) {
    FFI_ThreadPool_Schedule_Args args = {sizeof args, NULL, frame->ctx, help, NULL};
    helpers++;
    if (failed(frame, frame->api->XLA_FFI_ThreadPool_Schedule(&args))) helpers--;
  }
  work(&job, 0);

  acquire();
  Job **link = &jobs;
  while (*link != &job) link = &(*link)->next;
  *link = job.next;
  open_places -= threads - job.joined;
  pthread_mutex_unlock(&lock);
  for (int spins = 0; job.working; spins++) spins < 200 ? relax() : (void)sched_yield();
  callers--;
}

#define HUGE_PAGE ((uintptr_t)2 << 20)

/* The plugin maps its large buffers afresh for each run, so each of their pages faults once. */
void prefer_huge_pages(FFI_CallFrame *frame) {
#ifdef MADV_HUGEPAGE
  for (int64_t at = 0; at < frame->rets.size; at++) {
    const FFI_Buffer *result = frame->rets.rets[at];
    uintptr_t bytes = sizeof(float), start = (uintptr_t)result->data;
    for (int64_t axis = 0; axis < result->rank; axis++) bytes *= result->dims[axis];
    const uintptr_t first = CEILING(start, HUGE_PAGE) * HUGE_PAGE, end = (start + bytes) / HUGE_PAGE * HUGE_PAGE;
    if (first < end) madvise((void *)first, end - first, MADV_HUGEPAGE);
  }
#endif
}
#endif
