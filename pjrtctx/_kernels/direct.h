/* The functions of direct.c, which module.c exports. _native.pyi describes them. */
#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>

PyObject *begin_run(PyObject *module, PyObject *threads);
PyObject *end_run(PyObject *module, PyObject *unused);
PyObject *call_kernel(PyObject *module, PyObject *const *given, Py_ssize_t count);
