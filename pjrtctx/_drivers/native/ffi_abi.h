/* The part of XLA's FFI that a handler of ours uses. Names are upstream's without XLA_;
   tests/runtime/test_abi.py compares them. Include pjrt_abi.h first. */

enum FFI_Constant {
  FFI_Extension_Metadata = 1,
  FFI_ExecutionStage_EXECUTE = 3,
  FFI_Error_Code_ABORTED = 10
};

typedef struct { HEAD; int major_version, minor_version; } FFI_Api_Version;
typedef struct { size_t struct_size; FFI_Api_Version api_version; uint32_t traits; } FFI_Metadata;
typedef struct { Extension_Base extension_base; FFI_Metadata *metadata; } FFI_Metadata_Extension;

typedef struct { HEAD; const char *message; int errc; } FFI_Error_Create_Args;
typedef struct { HEAD; void *error; } FFI_Error_Destroy_Args;
typedef struct { HEAD; void *ctx, *stream; } FFI_Stream_Get_Args;
typedef struct { HEAD; void *ctx; void (*task)(void *); void *data; } FFI_ThreadPool_Schedule_Args;
typedef struct { HEAD; void *ctx; int64_t *num_threads; } FFI_ThreadPool_NumThreads_Args;

typedef struct {
  HEAD;
  FFI_Api_Version api_version;
  void *internal_api;
  void *(*XLA_FFI_Error_Create)(FFI_Error_Create_Args *args);
  void *unused_error_details;
  void (*XLA_FFI_Error_Destroy)(FFI_Error_Destroy_Args *args);
  void *unused_registration;
  void *(*XLA_FFI_Stream_Get)(FFI_Stream_Get_Args *args);
  void *unused_state_and_memory[6];
  void *(*XLA_FFI_ThreadPool_Schedule)(FFI_ThreadPool_Schedule_Args *args);
  void *(*XLA_FFI_ThreadPool_NumThreads)(FFI_ThreadPool_NumThreads_Args *args);
} FFI_Api;

typedef struct { HEAD; int dtype; void *data; int64_t rank, *dims; } FFI_Buffer;
typedef struct { int dtype; void *value; } FFI_Scalar;

typedef struct { HEAD; int64_t size; void *types; FFI_Buffer **args; } FFI_Args;
typedef struct { HEAD; int64_t size; void *types; FFI_Buffer **rets; } FFI_Rets;
typedef struct { HEAD; int64_t size; void *types, *names; FFI_Scalar **attrs; } FFI_Attrs;

typedef struct {
  size_t struct_size;
  Extension_Base *extension_start;
  FFI_Api *api;
  void *ctx;
  int stage;
  FFI_Args args;
  FFI_Rets rets;
  FFI_Attrs attrs;
} FFI_CallFrame;
