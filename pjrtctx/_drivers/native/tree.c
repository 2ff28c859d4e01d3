/* Takes nested arguments apart and puts nested results together, on the call path.

   A template is made of plain tuples, lists, dicts and None, and anything else in it is a leaf.
   The readers of model files limit its depth. */
#include "native.h"

static bool is_sequence(PyObject *value) { return PyTuple_Check(value) || PyList_Check(value); }

/* Appends the leaves of `value`. Returns 1, 0 if it does not have the template's form, or -1. */
static int collect(PyObject *template, PyObject *value, PyObject *leaves) {
  int fits = 1;
  if (PyDict_CheckExact(template)) {
    if (!PyDict_CheckExact(value) || PyDict_GET_SIZE(value) != PyDict_GET_SIZE(template)) return 0;
    PyObject *key, *child;
    for (Py_ssize_t at = 0; fits == 1 && PyDict_Next(template, &at, &key, &child);) {
      PyObject *item = Py_XNewRef(PyDict_GetItemWithError(value, key));
      fits = item ? collect(child, item, leaves) : PyErr_Occurred() ? -1 : 0;
      Py_XDECREF(item);
    }
  } else if (is_sequence(template)) {
    Py_ssize_t size = Py_SIZE(template);
    if (!is_sequence(value) || Py_SIZE(value) != size) return 0;
    for (Py_ssize_t i = 0; fits == 1 && i < size; i++) {
      if (Py_SIZE(value) != size) return 0; /* comparing a key can run code that edits the list */
      PyObject *item = Py_NewRef(PySequence_Fast_GET_ITEM(value, i));
      fits = collect(PySequence_Fast_GET_ITEM(template, i), item, leaves);
      Py_DECREF(item);
    }
  } else if (template == Py_None) {
    fits = value == Py_None;
  } else {
    fits = PyList_Append(leaves, value) < 0 ? -1 : 1;
  }
  return fits;
}

/* (template, value) -> a tuple of the leaves, or None if Python must look at the value */
PyObject *flatten(PyObject *module, PyObject *const *args, Py_ssize_t count) {
  if (count != 2) return PyErr_Format(PyExc_TypeError, "flatten takes a template and a value");
  PyObject *leaves = PyList_New(0);
  int fits = leaves ? collect(args[0], args[1], leaves) : -1;
  PyObject *result = fits < 0 ? NULL : fits ? PyList_AsTuple(leaves) : Py_NewRef(Py_None);
  Py_XDECREF(leaves);
  return result;
}

static PyObject *build(PyObject *template, PyObject *leaves) {
  if (template == Py_None) return Py_NewRef(Py_None);
  if (PyDict_CheckExact(template)) {
    PyObject *dict = PyDict_New(), *key, *child;
    for (Py_ssize_t at = 0; dict && PyDict_Next(template, &at, &key, &child);) {
      PyObject *item = build(child, leaves);
      if (!item || PyDict_SetItem(dict, key, item) < 0) Py_CLEAR(dict);
      Py_XDECREF(item);
    }
    return dict;
  }
  if (!is_sequence(template)) return PyObject_GetItem(leaves, template);
  PyObject *sequence = (PyList_Check(template) ? PyList_New : PyTuple_New)(Py_SIZE(template));
  for (Py_ssize_t i = 0; sequence && i < Py_SIZE(template); i++) {
    PyObject *item = build(PySequence_Fast_GET_ITEM(template, i), leaves);
    if (item) PySequence_Fast_ITEMS(sequence)[i] = item;
    else Py_CLEAR(sequence);
  }
  return sequence;
}

/* (a template whose leaves are indices, leaves) -> the template with leaves[index] at each leaf */
PyObject *unflatten(PyObject *module, PyObject *const *args, Py_ssize_t count) {
  if (count != 2) return PyErr_Format(PyExc_TypeError, "unflatten takes a template and leaves");
  return build(args[0], args[1]);
}
