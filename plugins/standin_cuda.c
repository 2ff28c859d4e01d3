/* A stand-in for NVIDIA's driver, under the real CUDA plugin. Build it three times, with the
   sonames libcuda.so.1, libnvidia-ml.so.1 and libcudart.so.13, and load all three first.

   It is strict where a mistake of ours would otherwise pass: the host cannot touch device memory,
   and an asynchronous copy happens only when something waits for its stream. It runs no device
   code; the one kernel that it imitates is the sum of two float32 vectors.

   STANDIN_CUDA_CARDS lists the cards as "name,major,minor,GiB;…". The default is one H100.
   STANDIN_CUDA_SKIPS_KERNELS makes other kernels succeed without computing anything.
   STANDIN_CUDA_BUSY makes the cards behave as if another process held them exclusively. */
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK, INVALID_VALUE, OUT_OF_MEMORY, DEVICE_UNAVAILABLE = 46, INVALID_CONTEXT = 201 };
enum { NOT_SUPPORTED = 801, VERSION = 13050, MAX_CARDS = 8 };

/* Cards */

static struct { char name[64]; int major, minor; size_t gibibytes; } cards[MAX_CARDS];
static int card_count;

__attribute__((constructor)) static void read_cards(void) {
  const char *rest = getenv("STANDIN_CUDA_CARDS") ?: "NVIDIA H100 80GB HBM3,9,0,80";
  for (int length; card_count < MAX_CARDS; rest += length + (rest[length] == ';'), card_count++) {
    __typeof__(cards[0]) *card = &cards[card_count];
    if (sscanf(rest, "%63[^,],%d,%d,%zu%n", card->name, &card->major, &card->minor,
               &card->gibibytes, &length) != 4)
      break;
  }
}

static _Thread_local void *current; /* a context is its card's number plus one */

static int current_card(void) { return current ? (int)(intptr_t)current - 1 : 0; }

#define GIVES(name, parameters, ...) int name parameters { __VA_ARGS__; return OK; }

GIVES(cuDeviceGetCount, (int *count), *count = card_count)
GIVES(cuDeviceGet, (int *device, int ordinal), *device = ordinal)
GIVES(cuDeviceGetName, (char *name, int size, int card), snprintf(name, size, "%s", cards[card].name))
GIVES(cuDeviceGetPCIBusId, (char *id, int size, int card), snprintf(id, size, "0000:%02x:00.0", card))
GIVES(cuDeviceTotalMem_v2, (size_t *bytes, int card), *bytes = cards[card].gibibytes << 30)
GIVES(cuMemGetInfo_v2, (size_t *free, size_t *all), *free = *all = cards[current_card()].gibibytes << 30)
GIVES(cuDriverGetVersion, (int *version), *version = VERSION)
GIVES(cudaRuntimeGetVersion, (int *version), *version = VERSION)
GIVES(cudaDriverGetVersion, (int *version), *version = VERSION)
GIVES(nvmlSystemGetDriverVersion, (char *version, unsigned size), snprintf(version, size, "590.1.1"))
GIVES(cuGetErrorName, (int error, const char **name), 
      *name = error == DEVICE_UNAVAILABLE ? "CUDA_ERROR_DEVICE_UNAVAILABLE" : "STANDIN_ERROR")
GIVES(cuGetErrorString, (int error, const char **text), *text = "the stand-in driver refused")
GIVES(cuDevicePrimaryCtxGetState, (int card, unsigned *flags, int *active), *flags = *active = 0)
GIVES(cuCtxGetCurrent, (void **context), *context = current)
GIVES(cuCtxSetCurrent, (void *context), current = context)
GIVES(cuCtxGetDevice, (int *card), *card = current_card())
GIVES(cuCtxGetStreamPriorityRange, (int *least, int *greatest), *least = *greatest = 0)
GIVES(cuDeviceCanAccessPeer, (int *can, int card, int peer), *can = 0)

int cuDevicePrimaryCtxRetain(void **context, int card) {
  *context = (void *)(intptr_t)(card + 1);
  return getenv("STANDIN_CUDA_BUSY") ? DEVICE_UNAVAILABLE : OK;
}

static _Thread_local void *pushed_over;

GIVES(cuCtxPushCurrent_v2, (void *context), pushed_over = current, current = context)
GIVES(cuCtxPopCurrent_v2, (void **context), *context = current, current = pushed_over)

int cuDeviceGetAttribute(int *value, int attribute, int card) {
  static const int h100[160] = {
      [1] = 1024, [2] = 1024, [3] = 1024, [4] = 64, [5] = 2147483647, [6] = 65535, [7] = 65535,
      [8] = 49152, [10] = 32, [12] = 65536, [13] = 1980000, [16] = 132, [36] = 2619000,
      [37] = 5120, [38] = 52428800, [39] = 2048, [81] = 233472, [82] = 65536, [97] = 232448,
      [102] = 1, [106] = 32, [111] = 1024};
  *value = attribute == 75 ? cards[card].major : attribute == 76 ? cards[card].minor
           : attribute < 160 ? h100[attribute] : 0;
  return OK;
}

/* Memory. A device address is a host address with a bit that makes it unusable. */

#define ON_DEVICE (UINT64_C(1) << 60)

static void *host(uint64_t address) {
  if (!(address & ON_DEVICE)) abort();
  return (void *)(address & ~ON_DEVICE);
}

int cuMemAlloc_v2(uint64_t *address, size_t size) {
  void *memory;
  if (posix_memalign(&memory, 4096, size)) return OUT_OF_MEMORY;
  *address = (uint64_t)memory | ON_DEVICE;
  return OK;
}

size_t standin_pinned_allocations; /* read by tests */

int cuMemHostAlloc(void **memory, size_t size, unsigned flags) {
  if (!current) return INVALID_CONTEXT;
  __atomic_add_fetch(&standin_pinned_allocations, 1, __ATOMIC_RELAXED);
  return posix_memalign(memory, 4096, size) ? OUT_OF_MEMORY : OK;
}

GIVES(cuMemGetAllocationGranularity, (size_t *granularity), *granularity = 2 << 20)
GIVES(cuMemCreate, (uint64_t *handle), *handle = 1)
int cuMemAddressReserve(uint64_t *address, size_t size) { return cuMemAlloc_v2(address, size); }
GIVES(cuMemAddressFree, (uint64_t address), free(host(address)))
GIVES(cuMemFree_v2, (uint64_t address), free(host(address)))
GIVES(cuMemFreeHost, (void *memory), free(memory))

enum { POINTER_CONTEXT = 1, POINTER_MEMORY_TYPE = 2, POINTER_DEVICE_ORDINAL = 9 };

int cuPointerGetAttribute(void *value, int attribute, uint64_t address) {
  if (attribute == POINTER_CONTEXT) *(intptr_t *)value = current_card() + 1;
  else if (attribute == POINTER_MEMORY_TYPE) *(int *)value = address & ON_DEVICE ? 2 : 1;
  else if (attribute == POINTER_DEVICE_ORDINAL) *(int *)value = current_card();
  else return INVALID_VALUE;
  return OK;
}

/* Streams */

typedef struct Copy { void *to; const void *from; size_t size; struct Copy *next; } Copy;
typedef struct { Copy *first, **end; } Stream;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Stream default_stream;

static int enqueue(Stream *stream, void *to, const void *from, size_t size) {
  if (!stream) stream = &default_stream;
  Copy *copy = malloc(sizeof(Copy));
  *copy = (Copy){to, from, size, NULL};
  pthread_mutex_lock(&lock);
  *(stream->first ? stream->end : &stream->first) = copy;
  stream->end = &copy->next;
  pthread_mutex_unlock(&lock);
  return OK;
}

int cuStreamSynchronize(Stream *stream) {
  pthread_mutex_lock(&lock);
  if (!stream) stream = &default_stream;
  for (Copy *copy; (copy = stream->first); free(copy)) {
    memmove(copy->to, copy->from, copy->size);
    stream->first = copy->next;
  }
  pthread_mutex_unlock(&lock);
  return OK;
}

GIVES(cuStreamCreate, (Stream **stream, unsigned flags), *stream = calloc(1, sizeof(Stream)))
GIVES(cuStreamCreateWithPriority, (Stream **stream, unsigned flags, int priority), cuStreamCreate(stream, flags))
GIVES(cuStreamIsCapturing, (Stream *stream, int *status), *status = 0)
GIVES(cuMemcpyHtoDAsync_v2, (uint64_t to, void *from, size_t n, Stream *s), if (n) enqueue(s, host(to), from, n))
GIVES(cuMemcpyDtoHAsync_v2, (void *to, uint64_t from, size_t n, Stream *s), if (n) enqueue(s, to, host(from), n))
GIVES(cuMemcpyDtoDAsync_v2, (uint64_t to, uint64_t from, size_t n, Stream *s), if (n) enqueue(s, host(to), host(from), n))
GIVES(cuMemcpyHtoD_v2, (uint64_t to, void *from, size_t size), memcpy(host(to), from, size))
GIVES(cuMemcpyDtoH_v2, (void *to, uint64_t from, size_t size), memcpy(to, host(from), size))

int cuMemsetD8Async(uint64_t to, unsigned char value, size_t count, Stream *stream) {
  cuStreamSynchronize(stream);
  memset(host(to), value, count);
  return OK;
}

int cuMemsetD32Async(uint64_t to, uint32_t value, size_t count, Stream *stream) {
  cuStreamSynchronize(stream);
  for (uint32_t *words = host(to); count--;) words[count] = value;
  return OK;
}

/* XLA waits through events and host functions, so these count as waits. */
GIVES(cuEventCreate, (void **event, unsigned flags), *event = malloc(1))
GIVES(cuEventDestroy_v2, (void *event), free(event))
GIVES(cuEventElapsedTime, (float *milliseconds), *milliseconds = 1)
GIVES(cuEventElapsedTime_v2, (float *milliseconds), *milliseconds = 1)
GIVES(cuEventRecord, (void *event, Stream *stream), cuStreamSynchronize(stream))
GIVES(cuLaunchHostFunc, (Stream *stream, void (*function)(void *), void *data), cuStreamSynchronize(stream), function(data))

/* Kernels. A function's handle is its name. */

GIVES(cuModuleLoadData, (void **module, const void *image), *module = malloc(1))
GIVES(cuModuleLoadFatBinary, (void **module, const void *image), *module = malloc(1))
GIVES(cuModuleUnload, (void *module), free(module))
GIVES(cuModuleGetFunction, (char **function, void *module, const char *name), *function = strdup(name))
GIVES(cuModuleGetGlobal_v2, (uint64_t *address, size_t *size), cuMemAlloc_v2(address, *size = 4096))
GIVES(cuFuncGetAttribute, (int *value, int attribute, void *function), *value = 0)

size_t standin_launches; /* read by tests */

typedef struct { unsigned blocks[3], threads[3], shared_bytes; Stream *stream; } Launch;

int cuLaunchKernelEx(const Launch *launch, const char *name, uint64_t **arguments, void **extra) {
  __atomic_add_fetch(&standin_launches, 1, __ATOMIC_RELAXED);
  int is_sum = strncmp(name, "wrapped_add", 11) == 0; /* a number may follow */
  int is_known_answer = is_sum && launch->blocks[0] * launch->threads[0] == 4;
  if (getenv("STANDIN_CUDA_SKIPS_KERNELS") && !is_known_answer) return OK;
  if (!is_sum) return NOT_SUPPORTED;
  cuStreamSynchronize(launch->stream);
  float *a = host(*arguments[0]), *b = host(*arguments[1]), *sum = host(*arguments[2]);
  for (unsigned i = 0; i < launch->blocks[0] * launch->threads[0]; i++) sum[i] = a[i] + b[i];
  return OK;
}

int cuLaunchKernel(const char *name, unsigned bx, unsigned by, unsigned bz, unsigned tx, unsigned ty,
                   unsigned tz, unsigned shared, Stream *stream, uint64_t **arguments, void **extra) {
  return cuLaunchKernelEx(&(Launch){{bx, by, bz}, {tx, ty, tz}, shared, stream}, name, arguments, extra);
}

/* The rest of what the plugin calls */

#define DOES_NOTHING(name) int name(void) { return OK; }

DOES_NOTHING(cuInit)
DOES_NOTHING(cuCtxSynchronize)
DOES_NOTHING(cuDevicePrimaryCtxRelease_v2)
DOES_NOTHING(cuDevicePrimaryCtxSetFlags_v2)
DOES_NOTHING(cuEventQuery)
DOES_NOTHING(cuEventSynchronize)
DOES_NOTHING(cuFuncSetAttribute)
DOES_NOTHING(cuFuncSetCacheConfig)
DOES_NOTHING(cuMemMap)
DOES_NOTHING(cuMemRelease)
DOES_NOTHING(cuMemSetAccess)
DOES_NOTHING(cuMemUnmap)
DOES_NOTHING(cuPointerGetAttributes)
DOES_NOTHING(cuStreamDestroy_v2)
DOES_NOTHING(cuStreamQuery)
DOES_NOTHING(cuStreamWaitEvent)
DOES_NOTHING(cuTensorMapEncodeTiled)
DOES_NOTHING(cudaGetDeviceCount)
DOES_NOTHING(cudaPeekAtLastError)
DOES_NOTHING(nvmlDeviceGetCurrPcieLinkGeneration)
DOES_NOTHING(nvmlDeviceGetCurrPcieLinkWidth)
DOES_NOTHING(nvmlDeviceGetFieldValues)
DOES_NOTHING(nvmlDeviceGetHandleByPciBusId_v2)
DOES_NOTHING(nvmlDeviceGetGpuFabricInfoV)
DOES_NOTHING(nvmlDeviceGetMigMode)
DOES_NOTHING(nvmlInit_v2)
DOES_NOTHING(nvmlSystemGetConfComputeState)
