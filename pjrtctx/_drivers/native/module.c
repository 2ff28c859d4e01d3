/* The extension module pjrtctx._drivers._native. _native.pyi has its Python signatures. */
#define DEFINES_MODULE
#include "native.h"

PyObject *ArgumentError, *ExecutionError, *PlatformUnavailable;

#ifdef __GLIBC__
#include <link.h>
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

static int unmap_if_inside(struct dl_phdr_info *library, size_t size, void *address) {
  const ElfW(Phdr) *first = library->dlpi_phdr, *end = first + library->dlpi_phnum;
  const uintptr_t base = library->dlpi_addr, page = sysconf(_SC_PAGESIZE);
  bool is_inside = false;
  for (const ElfW(Phdr) *each = first; each < end; each++)
    is_inside |= each->p_type == PT_LOAD && (uintptr_t)address - base - each->p_vaddr < each->p_memsz;
  for (const ElfW(Phdr) *each = first; is_inside && each < end; each++) {
    const uintptr_t start = (base + each->p_vaddr + page - 1) / page * page;
    const uintptr_t stop = (base + each->p_vaddr + each->p_filesz) / page * page;
    if (each->p_type == PT_LOAD && !(each->p_flags & PF_W) && start < stop)
      madvise((void *)start, stop - start, MADV_DONTNEED);
  }
  return is_inside;
}
#endif

/* Starting the CPU's plugin touches 50 MB of its code, most of which never runs again. The pages that
   are needed come back from the system's cache of the file. */
static PyObject *release_code(PyObject *module, PyObject *address) {
#ifdef __GLIBC__
  dl_iterate_phdr(unmap_if_inside, PyLong_AsVoidPtr(address));
#endif
  Py_RETURN_NONE;
}

static PyObject *hang_thread_at_exit(PyObject *module, PyObject *unused) {
  hang_at_exit();
  Py_RETURN_NONE;
}

/* A compile frees tens of megabytes, in pieces that glibc would otherwise keep. */
static PyObject *release_free_memory(PyObject *module, PyObject *unused) {
  empty_arena();
#ifdef __GLIBC__
  Py_BEGIN_ALLOW_THREADS
  malloc_trim(0);
  Py_END_ALLOW_THREADS
#endif
  Py_RETURN_NONE;
}

static void do_nothing(void) {}

/* For a callback that a plugin insists on. */
static PyObject *idle_callback(PyObject *module, PyObject *unused) {
  return PyLong_FromVoidPtr((void *)do_nothing);
}

static PyMethodDef functions[] = {
    {"dlpack_export", dlpack_export, METH_VARARGS, NULL},
    {"dlpack_import", dlpack_import, METH_VARARGS, NULL},
    {"python_handler", python_handler, METH_VARARGS, NULL},
    {"forwarding_handler", forwarding_handler, METH_O, NULL},
    {"read_memory", read_memory, METH_VARARGS, NULL},
    {"write_memory", write_memory, METH_VARARGS, NULL},
    {"copy_corners", copy_corners, METH_VARARGS, NULL},
    {"flatten", (PyCFunction)(void (*)(void))flatten, METH_FASTCALL, NULL},
    {"unflatten", (PyCFunction)(void (*)(void))unflatten, METH_FASTCALL, NULL},
    {"idle_callback", idle_callback, METH_NOARGS, NULL},
    {"release_free_memory", release_free_memory, METH_NOARGS, NULL},
    {"release_code", release_code, METH_O, NULL},
    {"swap_allocator", swap_allocator, METH_O, NULL},
    {"hang_thread_at_exit", hang_thread_at_exit, METH_NOARGS, NULL},
    {"skip_static_destructors", skip_static_destructors, METH_NOARGS, NULL},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "pjrtctx._drivers._native", NULL, -1,
                                 functions};

static int import_errors(void) {
  PyObject *errors = PyImport_ImportModule("pjrtctx._types.errors");
  bool found = errors && (ArgumentError = PyObject_GetAttrString(errors, "ArgumentError")) &&
               (ExecutionError = PyObject_GetAttrString(errors, "ExecutionError")) &&
               (PlatformUnavailable = PyObject_GetAttrString(errors, "PlatformUnavailable"));
  Py_XDECREF(errors);
  return found ? 0 : -1;
}

PyMODINIT_FUNC PyInit__native(void) {
  import_array();
  if (import_errors() < 0 || PyType_Ready(&CompletionType) < 0) return NULL;
  PyObject *module = PyModule_Create(&definition);
  if (module &&
      (PyModule_AddType(module, &ClientType) < 0 || PyModule_AddType(module, &BufferType) < 0 ||
       PyModule_AddType(module, &LauncherType) < 0))
    Py_CLEAR(module);
  return module;
}
