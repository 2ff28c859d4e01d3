/* DLPack capsules, whose destructors are called from C, on any thread. */
#include "native.h"

typedef struct {
  void *data;
  int32_t device_type, device_id, rank;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
} Tensor;

typedef struct Legacy {
  Tensor tensor;
  void *owner;
  void (*deleter)(struct Legacy *);
} Legacy;

typedef struct Versioned {
  uint32_t major, minor;
  void *owner;
  void (*deleter)(struct Versioned *);
  uint64_t flags;
  Tensor tensor;
} Versioned;

typedef struct {
  union { Legacy legacy; Versioned versioned; };
  int64_t shape[NPY_MAXDIMS], strides[NPY_MAXDIMS];
} Export;

#define LEGACY "dltensor"
#define VERSIONED "dltensor_versioned"
#define FLAG_READ_ONLY 1
#define FLAG_COPIED 2

static void release(void *export, PyObject *owner) {
  if (Py_IsInitialized()) {
    PyGILState_STATE gil = PyGILState_Ensure();
    Py_DECREF(owner);
    PyGILState_Release(gil);
  }
  free(export);
}

static void delete_legacy(Legacy *self) { release(self, self->owner); }
static void delete_versioned(Versioned *self) { release(self, self->owner); }

/* A consumer renames the capsule when it takes over the tensor. */
static void delete_if_unused(PyObject *capsule) {
  if (PyCapsule_IsValid(capsule, LEGACY))
    delete_legacy(PyCapsule_GetPointer(capsule, LEGACY));
  else if (PyCapsule_IsValid(capsule, VERSIONED))
    delete_versioned(PyCapsule_GetPointer(capsule, VERSIONED));
}

/* (owner, address, (device type, id), (code, bits), shape, versioned, copied) -> capsule */
PyObject *dlpack_export(PyObject *module, PyObject *args) {
  PyObject *owner, *shape;
  unsigned long long address;
  int versioned, copied;
  Tensor tensor = {.lanes = 1};
  if (!PyArg_ParseTuple(args, "OK(ii)(bb)O!pp", &owner, &address, &tensor.device_type,
                        &tensor.device_id, &tensor.code, &tensor.bits, &PyTuple_Type, &shape,
                        &versioned, &copied))
    return NULL;
  Export *export = malloc(sizeof(Export));
  if (!export) return PyErr_NoMemory();
  tensor.data = (void *)(uintptr_t)address;
  tensor.rank = (int32_t)PyTuple_GET_SIZE(shape);
  tensor.shape = export->shape;
  tensor.strides = export->strides;
  int64_t stride = 1;
  for (int axis = tensor.rank - 1; axis >= 0; axis--) {
    tensor.shape[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(shape, axis));
    tensor.strides[axis] = stride;
    stride *= tensor.shape[axis];
  }
  if (versioned)
    export->versioned =
        (Versioned){1, 1, owner, delete_versioned, copied ? FLAG_COPIED : FLAG_READ_ONLY, tensor};
  else
    export->legacy = (Legacy){tensor, owner, delete_legacy};
  PyObject *capsule = PyCapsule_New(export, versioned ? VERSIONED : LEGACY, delete_if_unused);
  if (capsule) Py_INCREF(owner);
  else free(export);
  return capsule;
}

static Tensor *find_tensor(PyObject *capsule) {
  if (PyCapsule_IsValid(capsule, LEGACY))
    return &((Legacy *)PyCapsule_GetPointer(capsule, LEGACY))->tensor;
  if (!PyCapsule_IsValid(capsule, VERSIONED)) return NULL;
  Versioned *managed = PyCapsule_GetPointer(capsule, VERSIONED);
  return managed->major == 1 ? &managed->tensor : NULL;
}

/* (capsule, allowed device types, {(code, bits): dtype}) -> a read-only array that keeps the capsule.
   The capsule stays unconsumed, so its own destructor frees the tensor. */
PyObject *dlpack_import(PyObject *module, PyObject *args) {
  PyObject *capsule, *host_types, *dtypes;
  if (!PyArg_ParseTuple(args, "OOO!", &capsule, &host_types, &PyDict_Type, &dtypes)) return NULL;
  Tensor *tensor = find_tensor(capsule);
  if (!tensor || tensor->rank < 0 || tensor->rank > NPY_MAXDIMS)
    return PyErr_Format(PyExc_BufferError, "%R is not an unused DLPack 1 tensor", capsule);

  PyObject *device_type = PyLong_FromLong(tensor->device_type);
  int on_host = device_type ? PySequence_Contains(host_types, device_type) : -1;
  Py_XDECREF(device_type);
  if (on_host < 0) return NULL;
  if (!on_host) return PyErr_Format(PyExc_BufferError, "the tensor is not in host memory");

  PyObject *key = Py_BuildValue("(ii)", tensor->code, tensor->bits);
  if (!key) return NULL;
  PyObject *dtype = PyDict_GetItem(dtypes, key);
  Py_DECREF(key);
  if (!dtype || tensor->lanes != 1)
    return PyErr_Format(PyExc_BufferError, "DLPack type %d with %d bits and %d lanes has no dtype",
                        tensor->code, tensor->bits, tensor->lanes);

  npy_intp dims[NPY_MAXDIMS], strides[NPY_MAXDIMS];
  for (int axis = 0; axis < tensor->rank; axis++) {
    dims[axis] = tensor->shape[axis];
    if (tensor->strides) strides[axis] = tensor->strides[axis] * (tensor->bits / 8);
  }
  PyObject *array = PyArray_NewFromDescr(
      &PyArray_Type, (PyArray_Descr *)Py_NewRef(dtype), tensor->rank, dims,
      tensor->strides ? strides : NULL, (char *)tensor->data + tensor->byte_offset, 0, NULL);
  if (array && PyArray_SetBaseObject((PyArrayObject *)array, Py_NewRef(capsule)) < 0)
    Py_CLEAR(array);
  return array;
}
