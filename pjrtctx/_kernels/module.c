/* The extension module pjrtctx._kernels._native. _native.pyi has its Python signature. */
#include "direct.h"

#ifdef _WIN32 /* where there are no kernels */
typedef struct { const char *name, *members; void *handler; } Export;
typedef struct { const char *name; int panel_width; const Export *exports; int has_quads; } InstructionSet;
#else
#include "kernel.h"
#endif

extern const InstructionSet avx2, avx512, neon;

static const InstructionSet *best_instruction_set(void) {
#if defined(EMULATED) /* a test builds another processor's kernels from portable code */
  extern const InstructionSet emulated;
  return &emulated;
#elif defined(__x86_64__) && !defined(_WIN32)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return NULL;
  bool is_wide = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                 __builtin_cpu_supports("avx512vl");
  return is_wide ? &avx512 : &avx2;
#elif defined(__aarch64__) && !defined(_WIN32)
  return &neon;
#else
  return NULL;
#endif
}

static PyObject *instruction_set(PyObject *module, PyObject *unused) {
  const InstructionSet *set = best_instruction_set();
  if (!set) Py_RETURN_NONE;
  PyObject *exports = PyList_New(0);
  for (const Export *each = set->exports; exports && each->name; each++) {
    PyObject *entry = Py_BuildValue("ssK", each->name, each->members,
                                    (unsigned long long)(uintptr_t)each->handler);
    if (!entry || PyList_Append(exports, entry) < 0) Py_CLEAR(exports);
    Py_XDECREF(entry);
  }
  return Py_BuildValue("siNN", set->name, set->panel_width, PyBool_FromLong(set->has_quads), exports);
}

static PyObject *set_profiling(PyObject *module, PyObject *is_on) {
#ifdef _WIN32
  return PyBytes_FromString("");
#else
  const Timing *timings;
  is_profiling = is_on == Py_True;
  int64_t count = take_timings(&timings);
  return PyBytes_FromStringAndSize((const char *)timings, count * sizeof(Timing));
#endif
}

#ifndef _WIN32
static PyObject *simulate_threads(PyObject *module, PyObject *count) {
  const long threads = PyLong_AsLong(count);
  if (PyErr_Occurred()) return NULL;
  simulated_threads = threads;
  Py_RETURN_NONE;
}
#endif

static PyMethodDef functions[] = {
    {"instruction_set", instruction_set, METH_NOARGS, NULL},
    {"set_profiling", set_profiling, METH_O, NULL},
#ifndef _WIN32
    {"simulate_threads", simulate_threads, METH_O, NULL},
    {"begin_run", begin_run, METH_O, NULL},
    {"end_run", end_run, METH_NOARGS, NULL},
    {"call_kernel", (PyCFunction)(void (*)(void))call_kernel, METH_FASTCALL, NULL},
#endif
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "pjrtctx._kernels._native", NULL, -1,
                                 functions};

PyMODINIT_FUNC PyInit__native(void) { return PyModule_Create(&definition); }
