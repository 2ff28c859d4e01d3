/* An allocator for NumPy that keeps large blocks, which the interpreter uses while it runs.

   The C library gives such blocks back to the system, and touching new pages then takes longer than
   most arithmetic on them. NumPy holds the GIL whenever it calls these functions. */
#include "native.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

#define LEAST_KEPT 32768
#define MOST_BLOCKS 256
#define MOST_IDLE_RUNS 64
#define HUGE_PAGE ((size_t)2 << 20)

typedef struct {
  void *start;
  size_t capacity;
  int64_t run; /* in which it was last freed */
} Header;

static char *kept[MOST_BLOCKS]; /* the most recently freed last */
static int kept_count;
static int64_t run;

static Header *header_of(void *data) { return (Header *)data - 1; }

static char *unkeep(int at) {
  char *data = kept[at];
  memmove(kept + at, kept + at + 1, (--kept_count - at) * sizeof *kept);
  return data;
}

static size_t drop_oldest(void) {
  const Header header = *header_of(unkeep(0));
  free(header.start);
  return header.capacity;
}

void empty_arena(void) {
  while (kept_count) drop_oldest();
}

static void *allocate(size_t size, int is_cleared) {
  size_t capacity = size;
  if (size >= LEAST_KEPT) {
    for (int at = kept_count - 1; at >= 0; at--)
      if (size <= (capacity = header_of(kept[at])->capacity) && capacity <= 2 * size)
        return is_cleared ? memset(unkeep(at), 0, size) : unkeep(at);
    /* Blocks that this run has had no use for make room, so the total follows what runs need. */
    for (size_t freed = 0; freed < size && kept_count && header_of(kept[0])->run < run;) freed += drop_oldest();
    capacity = size + size / 8; /* so that it also serves a cache that has grown by a row */
  }
  const size_t total = capacity + sizeof(Header) + ALIGNMENT;
  char *start = total < size ? NULL : is_cleared ? calloc(1, total) : malloc(total);
  if (!start) return NULL;
  char *data = (char *)(((uintptr_t)start + sizeof(Header) + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT);
  *header_of(data) = (Header){start, capacity, run};
#ifdef MADV_HUGEPAGE
  const uintptr_t first = ((uintptr_t)data + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE;
  if (size >= 2 * HUGE_PAGE) madvise((void *)first, ((uintptr_t)data + size - first) / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
#endif
  return data;
}

static void give_back(void *unused, void *data, size_t size) {
  if (!data) return;
  if (header_of(data)->capacity < LEAST_KEPT) {
    free(header_of(data)->start);
    return;
  }
  if (kept_count == MOST_BLOCKS) drop_oldest();
  header_of(kept[kept_count++] = data)->run = run;
}

static void *plain(void *unused, size_t size) { return allocate(size, 0); }

static void *cleared(void *unused, size_t count, size_t size) { return allocate(count * size, 1); }

static void *resized(void *unused, void *old, size_t size) {
  void *data = allocate(size, 0);
  if (data && old) {
    memcpy(data, old, size < header_of(old)->capacity ? size : header_of(old)->capacity);
    give_back(NULL, old, 0);
  }
  return data;
}

static PyDataMem_Handler handler = {"pjrtctx", 1, {NULL, plain, cleared, resized, give_back}};

/* Takes None to begin a run, or what that returned to end it. */
PyObject *swap_allocator(PyObject *module, PyObject *earlier) {
  static PyObject *capsule;
  if (earlier != Py_None) return PyDataMem_SetHandler(earlier);
  if (!capsule && !(capsule = PyCapsule_New(&handler, "mem_handler", NULL))) return NULL;
  for (run++; kept_count && header_of(kept[0])->run < run - MOST_IDLE_RUNS;) drop_oldest();
  return PyDataMem_SetHandler(capsule);
}

PyObject *copy_in_arena(PyArrayObject *array) {
  PyObject *earlier = swap_allocator(NULL, Py_None);
  if (!earlier) return NULL;
  PyObject *copy = PyArray_NewLikeArray(array, NPY_CORDER, NULL, 0);
  Py_XDECREF(swap_allocator(NULL, earlier));
  Py_DECREF(earlier);
  if (copy) copy_bytes(PyArray_DATA((PyArrayObject *)copy), PyArray_DATA(array), PyArray_NBYTES(array));
  return copy;
}
