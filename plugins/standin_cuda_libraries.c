/* A stand-in for cuDNN, cuBLAS and cuBLASLt, as far as XLA needs them to compile and launch a matrix
   product. It computes nothing. Build it with each of the sonames libcudnn.so.9, libcublas.so.13
   and libcublasLt.so.13, and load them with the stand-in driver. */
#include <stdlib.h>
#include <string.h>

#define GIVES(name, parameters, ...) int name parameters { __VA_ARGS__; return 0; }
#define CREATES(name) GIVES(name, (void **handle), *handle = malloc(1))
#define DESTROYS(name) GIVES(name, (void *handle), free(handle))
#define DOES_NOTHING(name) int name(void) { return 0; }

/* A property is the major version, the minor version or the patch level. */
GIVES(cudnnGetProperty, (int property, int *value), *value = (int[]){9, 99, 0}[property])
GIVES(cublasGetProperty, (int property, int *value), *value = (int[]){13, 5, 0}[property])
GIVES(cublasGetVersion_v2, (void *handle, int *version), *version = 130500)
size_t cudnnGetVersion(void) { return 99900; }
size_t cublasLtGetVersion(void) { return 130500; }

CREATES(cudnnCreate)
CREATES(cublasCreate_v2)
CREATES(cublasLtCreate)
CREATES(cublasLtMatmulPreferenceCreate)
DESTROYS(cudnnDestroy)
DESTROYS(cublasDestroy_v2)
DESTROYS(cublasLtDestroy)
DESTROYS(cublasLtMatmulDescDestroy)
DESTROYS(cublasLtMatmulPreferenceDestroy)
DESTROYS(cublasLtMatrixLayoutDestroy)

/* XLA reads back the types that it created a description with, which are its first attributes. */
static int describe(int **description, int first, int second) {
  *description = memcpy(malloc(2 * sizeof(int)), (int[]){first, second}, 2 * sizeof(int));
  return 0;
}

static int read_attribute(int *description, int attribute, int *value) {
  *value = attribute < 2 ? description[attribute] : 0;
  return 0;
}

int cublasLtMatmulDescCreate(int **made, int compute, int scale) { return describe(made, compute, scale); }
int cublasLtMatrixLayoutCreate(int **made, int type) { return describe(made, type, 0); }
int cublasLtMatmulDescGetAttribute(int *of, int which, int *value) { return read_attribute(of, which, value); }
int cublasLtMatrixLayoutGetAttribute(int *of, int which, int *value) { return read_attribute(of, which, value); }
const char *cublasGetStatusString(int status) { return "the stand-in library lacks this function"; }

enum { HEURISTIC_RESULT_BYTES = 96 };

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *product, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *results, int *count) {
  memset(results, 0, HEURISTIC_RESULT_BYTES);
  *count = 1;
  return 0;
}

DOES_NOTHING(cudnnSetStream)
DOES_NOTHING(cublasGemmEx)
DOES_NOTHING(cublasGemmStridedBatchedEx)
DOES_NOTHING(cublasGetMathMode)
DOES_NOTHING(cublasGetPointerMode_v2)
DOES_NOTHING(cublasGetStream_v2)
DOES_NOTHING(cublasSetMathMode)
DOES_NOTHING(cublasSetPointerMode_v2)
DOES_NOTHING(cublasSetStream_v2)
DOES_NOTHING(cublasSetWorkspace_v2)
DOES_NOTHING(cublasSgemm_v2)
DOES_NOTHING(cublasSgemmStridedBatched)
DOES_NOTHING(cublasLtMatmul)
DOES_NOTHING(cublasLtMatmulDescSetAttribute)
DOES_NOTHING(cublasLtMatmulPreferenceSetAttribute)
DOES_NOTHING(cublasLtMatrixLayoutSetAttribute)
