/* Spreads a kernel's work over threads. The interpreter's kernels have a pool of their own. Those of
   a program borrow XLA's threads, which also run what lies between them, and would compete otherwise.

   The calling thread always works too, and waits only for tasks that have begun, so a busy machine
   slows a kernel but never blocks it. No lock is taken unless a worker sleeps. */
#ifndef _WIN32
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>

#include <sys/mman.h>

#include "kernel.h"

#define WORK_PER_THREAD 100000 /* multiplications, below which sharing costs more than it saves */
#define MAX_THREADS 64
/* A worker waits this long for the next kernel, because waking it takes longer. Between two kernels
   of a program, XLA's own threads may want the core. Between the interpreter's, only Python runs. */
#define LINGER_NANOSECONDS 20000
#define INTERPRETER_NANOSECONDS 500000
#define CALLER_NANOSECONDS 100000 /* after an interpreted run, which a loop of calls needs to start the next */
#define MOVE_NANOSECONDS 500000 /* between two moves of a worker, in case every core is taken */

/* Each thread starts on its own share of the tasks. It then meets the same part of an image in
   one layer after another, and finds it in its cache. */
typedef struct {
  _Alignas(64) atomic_llong next;
  int64_t end, place;
  struct Job *job;
  atomic_bool is_done; /* after which the worker leaves the job, which is on a stack, alone */
} Share;

typedef struct Job {
  void (*body)(const void *, int64_t);
  const void *context;
  int64_t threads;
  Share shares[MAX_THREADS];
} Job;

typedef struct {
  _Alignas(64) _Atomic(Share *) offer; /* NULL while it is free, and TAKEN while it works */
  atomic_bool is_asleep, is_started;
  atomic_int callers_core;
  pthread_mutex_t lock;
  pthread_cond_t wake;
} Worker;

#define TAKEN ((Share *)1)

static Worker own[MAX_THREADS], borrowed[MAX_THREADS];
static atomic_int callers;
atomic_int interpreted_runs;

static void relax(int spins) {
  if (spins % 256 == 255) sched_yield();
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

#ifdef __linux__
/* Linux often wakes a worker on its caller's core, and then leaves it there for milliseconds. */
static void leave_core(int core) {
  static _Thread_local int64_t last;
  cpu_set_t all, others;
  if (core < 0 || sched_getcpu() != core || nanoseconds() - last < MOVE_NANOSECONDS) return;
  last = nanoseconds();
  if (sched_getaffinity(0, sizeof all, &all)) return;
  others = all;
  CPU_CLR(core, &others);
  if (!sched_setaffinity(0, sizeof others, &others)) sched_setaffinity(0, sizeof all, &all);
}
#else
#define sched_getcpu() 0
#define leave_core(core)
#endif

/* A worker that never came may be waiting for this core. So may another program, for much longer. */
static void give_way(void) {
  static _Thread_local int64_t next;
  const int64_t start = nanoseconds();
  if (start < next) return;
  sched_yield();
  next = start + 50 * (nanoseconds() - start);
}

static void work(Job *job, int64_t place) {
  for (int64_t turn = 0; turn < job->threads; turn++) {
    Share *share = &job->shares[(place + turn) % job->threads];
    for (int64_t task; (task = share->next++) < share->end;) job->body(job->context, task);
  }
}

static void wait_for_offer(Worker *worker) {
  for (int64_t since = nanoseconds(), spins = 0; !worker->offer; relax(spins++))
    if (nanoseconds() - since > (interpreted_runs ? INTERPRETER_NANOSECONDS : CALLER_NANOSECONDS)) {
      pthread_mutex_lock(&worker->lock);
      worker->is_asleep = true; /* before the last look, so that no offer can go unnoticed */
      if (!worker->offer) pthread_cond_wait(&worker->wake, &worker->lock);
      worker->is_asleep = false;
      pthread_mutex_unlock(&worker->lock);
      leave_core(worker->callers_core);
      since = nanoseconds();
    }
}

static bool take_offer(Worker *worker) {
  leave_core(worker->callers_core);
  Share *share = worker->offer;
  if (!share || !atomic_compare_exchange_strong(&worker->offer, &share, TAKEN)) return false;
  work(share->job, share->place);
  worker->offer = NULL;
  share->is_done = true;
  return true;
}

static void *serve(void *worker) {
  for (flush_subnormals();; take_offer(worker)) wait_for_offer(worker);
  return NULL;
}

static void serve_for_a_while(void *place) {
  Worker *worker = place;
  do {
    for (int64_t since = nanoseconds(); nanoseconds() - since < LINGER_NANOSECONDS; relax(0))
      if (take_offer(worker)) since = nanoseconds();
    worker->is_started = false; /* before the last look, so that no offer can go unnoticed */
  } while (worker->offer && !atomic_exchange(&worker->is_started, true));
}

static void forget_workers(void) {
  memset(own, 0, sizeof own);
  memset(borrowed, 0, sizeof borrowed);
  callers = interpreted_runs = 0;
}

__attribute__((constructor)) static void start_afresh_in_children(void) {
  pthread_atfork(NULL, NULL, forget_workers);
}

static bool failed(FFI_CallFrame *frame, void *error) {
  FFI_Error_Destroy_Args args = {.struct_size = sizeof args, .error = error};
  if (error) frame->api->XLA_FFI_Error_Destroy(&args);
  return error;
}

/* If no thread can be had, its offers are never taken, and the caller does their work. */
static void start(FFI_CallFrame *frame, Worker *worker) {
  if (frame->api->XLA_FFI_ThreadPool_Schedule) {
    FFI_ThreadPool_Schedule_Args args = {sizeof args, NULL, frame->ctx, serve_for_a_while, worker};
    if (failed(frame, frame->api->XLA_FFI_ThreadPool_Schedule(&args))) worker->is_started = false;
    return;
  }
  pthread_t thread;
  sigset_t all, old;
  pthread_mutex_init(&worker->lock, NULL);
  pthread_cond_init(&worker->wake, NULL);
  sigfillset(&all); /* signals are for Python's threads */
  pthread_sigmask(SIG_SETMASK, &all, &old);
  if (!pthread_create(&thread, NULL, serve, worker)) pthread_detach(thread);
  pthread_sigmask(SIG_SETMASK, &old, NULL);
}

static bool offer(FFI_CallFrame *frame, Worker *worker, Share *share) {
  if (!atomic_compare_exchange_strong(&worker->offer, &(Share *){NULL}, share)) return false;
  atomic_store_explicit(&worker->callers_core, sched_getcpu(), memory_order_relaxed);
  if (!worker->is_started && !atomic_exchange(&worker->is_started, true)) start(frame, worker);
  if (worker->is_asleep) {
    pthread_mutex_lock(&worker->lock);
    pthread_mutex_unlock(&worker->lock);
    pthread_cond_signal(&worker->wake);
  }
  return true;
}

/* The frame says how many threads its model may use. */
static int64_t allowed_threads(FFI_CallFrame *frame) {
  if (simulated_threads) return MIN(simulated_threads, MAX_THREADS);
  int64_t threads = 1;
  FFI_ThreadPool_NumThreads_Args args = {sizeof args, NULL, frame->ctx, &threads};
  failed(frame, frame->api->XLA_FFI_ThreadPool_NumThreads(&args));
  return MAX(1, MIN(threads, MAX_THREADS));
}

int64_t useful_threads(FFI_CallFrame *frame, int64_t work) {
  return work < 2 * WORK_PER_THREAD ? 1 : MIN(allowed_threads(frame), work / WORK_PER_THREAD);
}

void parallel_for(FFI_CallFrame *frame, int64_t threads, int64_t count,
                  void (*body)(const void *, int64_t), const void *context) {
  threads = MIN(threads, count);
  if (threads < 2) {
    for (int64_t task = 0; task < count; task++) body(context, task);
    return;
  }
  if (simulated_threads) {
    for (int64_t task = 0, start; task < count; task++)
      start = nanoseconds(), body(context, task), note_timing(-threads - FIRST_TASK * !task, start);
    return;
  }
  Job job;
  job.body = body, job.context = context, job.threads = threads;
  for (int64_t place = 0; place < threads; place++) {
    Share *share = &job.shares[place];
    atomic_init(&share->next, count * place / threads);
    atomic_init(&share->is_done, false);
    share->end = count * (place + 1) / threads, share->place = place, share->job = &job;
  }
  Worker *helpers[MAX_THREADS], *workers = frame->api->XLA_FFI_ThreadPool_Schedule ? borrowed : own;
  int64_t team = 1;
  /* Runs that go side by side already keep that many cores busy. */
  for (int64_t at = 0, spare = allowed_threads(frame) - ++callers; at < spare && team < threads; at++)
    team += offer(frame, helpers[team] = &workers[at], &job.shares[team]);
  work(&job, 0);
  for (int64_t place = 1; place < team; place++)
    if (!atomic_compare_exchange_strong(&helpers[place]->offer, &(Share *){&job.shares[place]}, NULL))
      for (int spins = 0; !job.shares[place].is_done; spins++) relax(spins);
    else give_way();
  callers--;
}

typedef struct {
  Call *call;
  void (*body)(Call *, int64_t, int64_t);
  int64_t count, tasks;
} Runs;

static void one_run(const void *context, int64_t task) {
  const Runs *runs = context;
  runs->body(runs->call, runs->count * task / runs->tasks, runs->count * (task + 1) / runs->tasks);
}

void *in_runs(FFI_CallFrame *frame, int64_t count, int64_t work, void (*body)(Call *, int64_t, int64_t)) {
  Call call = {frame->args.args[0]->data, frame->args.args + 1, frame->rets.rets};
  const int64_t threads = useful_threads(frame, work);
  const Runs runs = {&call, body, count, MIN(count, threads == 1 ? 1 : threads * TASKS_PER_THREAD)};
  parallel_for(frame, threads, runs.tasks, one_run, &runs);
  return call.is_out_of_memory ? out_of_memory(frame) : NULL;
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
