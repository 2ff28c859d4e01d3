/* The part of the PJRT C API that pjrtctx uses.

   Both the C compiler and cffi read this file, so it has no include and no macro but HEAD.
   Names are upstream's without the PJRT_ prefix: tests/runtime/test_abi.py compares them by name. */

#define HEAD size_t struct_size; void *extension_start

/* Positions in the plugin's function table. Function X takes a pointer to X_Args. */
enum Slot {
  Slot_Error_Destroy = 0,
  Slot_Error_Message = 1,
  Slot_Error_GetCode = 2,
  Slot_Plugin_Initialize = 3,
  Slot_Plugin_Attributes = 4,
  Slot_Event_Destroy = 5,
  Slot_Event_IsReady = 6,
  Slot_Event_Error = 7,
  Slot_Event_OnReady = 9,
  Slot_Client_Create = 10,
  Slot_Client_Destroy = 11,
  Slot_Client_PlatformName = 12,
  Slot_Client_PlatformVersion = 14,
  Slot_Client_Devices = 15,
  Slot_Client_AddressableDevices = 16,
  Slot_Client_Compile = 20,
  Slot_Client_BufferFromHostBuffer = 22,
  Slot_DeviceDescription_Id = 23,
  Slot_DeviceDescription_ProcessIndex = 24,
  Slot_DeviceDescription_Attributes = 25,
  Slot_DeviceDescription_Kind = 26,
  Slot_Device_GetDescription = 29,
  Slot_Device_LocalHardwareId = 31,
  Slot_Device_DefaultMemory = 33,
  Slot_Device_MemoryStats = 34,
  Slot_Executable_Destroy = 40,
  Slot_Executable_GetCostAnalysis = 46,
  Slot_Executable_OptimizedProgram = 48,
  Slot_Executable_Serialize = 49,
  Slot_LoadedExecutable_Destroy = 50,
  Slot_LoadedExecutable_GetExecutable = 51,
  Slot_LoadedExecutable_Execute = 55,
  Slot_Executable_DeserializeAndLoad = 56,
  Slot_Buffer_Destroy = 58,
  Slot_Buffer_ToHostBuffer = 70,
  Slot_Buffer_ReadyEvent = 72,
  Slot_Buffer_OpaqueDeviceMemoryDataPointer = 76,
  Slot_TopologyDescription_Create = 82,
  Slot_TopologyDescription_GetDeviceDescriptions = 86,
  Slot_Compile = 89,
  Slot_Buffer_CopyToMemory = 92,
  Slot_Client_CreateViewOfDeviceBuffer = 93,
  Slot_Executable_GetCompiledMemoryStats = 96,
  SLOT_COUNT
};

enum Buffer_Type {
  Buffer_Type_PRED = 1,
  Buffer_Type_S8, Buffer_Type_S16, Buffer_Type_S32, Buffer_Type_S64,
  Buffer_Type_U8, Buffer_Type_U16, Buffer_Type_U32, Buffer_Type_U64,
  Buffer_Type_F16, Buffer_Type_F32, Buffer_Type_F64, Buffer_Type_BF16,
  Buffer_Type_C64, Buffer_Type_C128,
  Buffer_Type_F8E5M2, Buffer_Type_F8E4M3FN, Buffer_Type_F8E4M3B11FNUZ,
  Buffer_Type_F8E5M2FNUZ, Buffer_Type_F8E4M3FNUZ,
  Buffer_Type_S4, Buffer_Type_U4,
  Buffer_Type_S2 = 24, Buffer_Type_U2,
  Buffer_Type_F8E4M3, Buffer_Type_F8E3M4, Buffer_Type_F8E8M0FNU, Buffer_Type_F4E2M1FN
};

enum NamedValue_Type {
  NamedValue_kString, NamedValue_kInt64, NamedValue_kInt64List, NamedValue_kFloat, NamedValue_kBool
};
enum HostBufferSemantics {
  HostBufferSemantics_kImmutableOnlyDuringCall = 0, HostBufferSemantics_kImmutableZeroCopy = 2
};
enum Buffer_MemoryLayout_Type { Buffer_MemoryLayout_Type_Tiled = 0 };

typedef struct Extension_Base {
  size_t struct_size;
  int type;
  struct Extension_Base *next;
} Extension_Base;

typedef struct { HEAD; int major_version, minor_version; } Api_Version;

/* The function table follows this, up to struct_size. */
typedef struct {
  size_t struct_size;
  Extension_Base *extension_start;
  Api_Version pjrt_api_version;
} Api;

typedef struct {
  HEAD;
  const char *name;
  size_t name_size;
  int type;
  union {
    const char *string_value;
    int64_t int64_value;
    const int64_t *int64_array_value;
    float float_value;
    bool bool_value;
  };
  size_t value_size;
} NamedValue;

/* Errors, the plugin and events */

typedef struct { HEAD; void *error; } Error_Destroy_Args;
typedef struct { HEAD; void *error; const char *message; size_t message_size; } Error_Message_Args;
typedef struct { HEAD; void *error; int code; } Error_GetCode_Args;

typedef struct { HEAD; } Plugin_Initialize_Args;
typedef struct { HEAD; NamedValue *attributes; size_t num_attributes; } Plugin_Attributes_Args;

typedef struct { HEAD; void *event; } Event_Destroy_Args;
typedef struct { HEAD; void *event; bool is_ready; } Event_IsReady_Args;
typedef struct { HEAD; void *event; } Event_Error_Args;
typedef struct {
  HEAD;
  void *event;
  void (*callback)(void *error, void *user_arg);
  void *user_arg;
} Event_OnReady_Args;

/* The extensions for streams, profiling and, in its version 3, FFI. No wheel has their headers. */

typedef struct { size_t struct_size; void *device; intptr_t stream; } Stream_Get_Args;
typedef struct { Extension_Base base; void *(*get_stream)(Stream_Get_Args *args); } Stream_Extension;

typedef struct { size_t struct_size; const char *options; size_t options_size; void *profiler; }
    Profiler_Create_Args;
typedef struct { size_t struct_size; void *profiler; } Profiler_Handle_Args;
typedef struct { size_t struct_size; void *profiler; char *buffer; size_t buffer_size_in_bytes; }
    Profiler_CollectData_Args;

typedef struct {
  HEAD;
  void (*error_destroy)(void *), (*error_message)(void *), *error_get_code;
  void *(*create)(void *), *(*destroy)(void *), *(*start)(void *), *(*stop)(void *);
  void *(*collect_data)(void *);
} Profiler_Api;

typedef struct { Extension_Base base; Profiler_Api *profiler_api; } Profiler_Extension;

typedef struct {
  size_t struct_size;
  const char *target_name;
  size_t target_name_size;
  void *handler;
  const char *platform_name;
  size_t platform_name_size;
  int traits;
} FFI_Register_Handler_Args;

typedef struct {
  Extension_Base base;
  void *type_register, *user_data_add;
  void *(*register_handler)(FFI_Register_Handler_Args *args);
} FFI_Extension;

/* Clients and devices */

typedef struct {
  HEAD;
  NamedValue *create_options;
  size_t num_options;
  void *kv_get_callback, *kv_get_user_arg, *kv_put_callback, *kv_put_user_arg;
  void *client;
  void *kv_try_get_callback, *kv_try_get_user_arg;
} Client_Create_Args;

typedef void *(*CallbackError)(int code, const char *message, size_t message_size);

typedef struct {
  HEAD;
  const char *key;
  size_t key_size;
  int timeout_in_ms;
  CallbackError *callback_error;
  void *user_arg;
  char *value;
  size_t value_size;
  void (*value_deleter_callback)(char *value);
} KeyValueGetCallback_Args;

typedef struct {
  HEAD;
  const char *key;
  size_t key_size;
  CallbackError *callback_error;
  void *user_arg;
  char *value;
  size_t value_size;
  void (*value_deleter_callback)(char *value);
} KeyValueTryGetCallback_Args;

typedef struct {
  HEAD;
  const char *key;
  size_t key_size;
  const char *value;
  size_t value_size;
  CallbackError *callback_error;
  void *user_arg;
} KeyValuePutCallback_Args;

typedef struct { HEAD; void *client; } Client_Destroy_Args;
typedef struct { HEAD; void *client, **devices; size_t num_devices; } Client_Devices_Args;

typedef struct {
  HEAD;
  void *client;
  const char *platform_name;
  size_t platform_name_size;
} Client_PlatformName_Args;

typedef struct {
  HEAD;
  void *client;
  const char *platform_version;
  size_t platform_version_size;
} Client_PlatformVersion_Args;

typedef struct {
  HEAD;
  void *client;
  void **addressable_devices;
  size_t num_addressable_devices;
} Client_AddressableDevices_Args;

typedef struct { HEAD; void *device, *device_description; } Device_GetDescription_Args;
typedef struct { HEAD; void *device; int local_hardware_id; } Device_LocalHardwareId_Args;
typedef struct { HEAD; void *device, *memory; } Device_DefaultMemory_Args;
typedef struct { HEAD; void *device_description; int id; } DeviceDescription_Id_Args;

typedef struct {
  HEAD;
  void *device_description;
  int process_index;
} DeviceDescription_ProcessIndex_Args;

typedef struct {
  HEAD;
  void *device_description;
  size_t num_attributes;
  NamedValue *attributes;
} DeviceDescription_Attributes_Args;

typedef struct {
  HEAD;
  void *device_description;
  const char *device_kind;
  size_t device_kind_size;
} DeviceDescription_Kind_Args;

typedef struct {
  HEAD;
  void *device;
  int64_t bytes_in_use;
  int64_t peak_bytes_in_use;        bool peak_bytes_in_use_is_set;
  int64_t num_allocs;               bool num_allocs_is_set;
  int64_t largest_alloc_size;       bool largest_alloc_size_is_set;
  int64_t bytes_limit;              bool bytes_limit_is_set;
  int64_t bytes_reserved;           bool bytes_reserved_is_set;
  int64_t peak_bytes_reserved;      bool peak_bytes_reserved_is_set;
  int64_t bytes_reservable_limit;   bool bytes_reservable_limit_is_set;
  int64_t largest_free_block_bytes; bool largest_free_block_bytes_is_set;
  int64_t pool_bytes;               bool pool_bytes_is_set;
  int64_t peak_pool_bytes;          bool peak_pool_bytes_is_set;
} Device_MemoryStats_Args;

/* Executables */

typedef struct {
  HEAD;
  const char *code;
  size_t code_size;
  const char *format;
  size_t format_size;
} Program;

typedef struct {
  HEAD;
  void *client;
  Program *program;
  const char *compile_options;
  size_t compile_options_size;
  void *executable;
} Client_Compile_Args;

typedef struct { HEAD; void *executable; } LoadedExecutable_Destroy_Args;
typedef struct { HEAD; void *executable; } Executable_Destroy_Args;
typedef struct { HEAD; void *executable; Program *program; } Executable_OptimizedProgram_Args;
typedef struct { HEAD; void *loaded_executable, *executable; } LoadedExecutable_GetExecutable_Args;

typedef struct {
  HEAD;
  void *executable;
  const char *serialized_bytes;
  size_t serialized_bytes_size;
  void *serialized_executable;
  void (*serialized_executable_deleter)(void *serialized_executable);
} Executable_Serialize_Args;

typedef struct {
  HEAD;
  void *client;
  const char *serialized_executable;
  size_t serialized_executable_size;
  void *loaded_executable;
  const char *overridden_serialized_compile_options;
  size_t overridden_serialized_compile_options_size;
} Executable_DeserializeAndLoad_Args;

typedef struct {
  HEAD;
  void *executable;
  size_t num_properties;
  NamedValue *properties;
} Executable_GetCostAnalysis_Args;

typedef struct {
  HEAD;
  void *executable;
  int64_t generated_code_size_in_bytes, argument_size_in_bytes, output_size_in_bytes;
  int64_t alias_size_in_bytes, temp_size_in_bytes;
  int64_t unused_host_sizes[5];
  int64_t peak_memory_in_bytes;
} Executable_GetCompiledMemoryStats_Args;

typedef struct {
  HEAD;
  const char *topology_name;
  size_t topology_name_size;
  NamedValue *create_options;
  size_t num_options;
  void *topology;
} TopologyDescription_Create_Args;

typedef struct {
  HEAD;
  void *topology, **descriptions;
  size_t num_descriptions;
} TopologyDescription_GetDeviceDescriptions_Args;

typedef struct {
  HEAD;
  void *topology;
  Program *program;
  const char *compile_options;
  size_t compile_options_size;
  void *client, *executable;
} Compile_Args;

typedef struct {
  HEAD;
  void *send_callbacks, *recv_callbacks;
  size_t num_send_ops, num_recv_ops;
  int launch_id;
  const int64_t *non_donatable_input_indices;
  size_t num_non_donatable_input_indices;
  void *context;
  const char *call_location;
  size_t num_tasks;
  void *task_ids, *incarnation_ids;
  void *multi_slice_config;
} ExecuteOptions;

typedef struct {
  HEAD;
  void *executable;
  ExecuteOptions *options;
  void ***argument_lists;
  size_t num_devices, num_args;
  void ***output_lists;
  void **device_complete_events;
  void *execute_device;
} LoadedExecutable_Execute_Args;

/* Buffers */

typedef struct {
  HEAD;
  const int64_t *minor_to_major;
  size_t minor_to_major_size;
  void *tile_dims, *tile_dim_sizes;
  size_t num_tiles;
} Buffer_MemoryLayout_Tiled;

typedef struct { HEAD; Buffer_MemoryLayout_Tiled tiled; int type; } Buffer_MemoryLayout;

typedef struct {
  HEAD;
  void *client;
  const void *data;
  int type;
  const int64_t *dims;
  size_t num_dims;
  const int64_t *byte_strides;
  size_t num_byte_strides;
  int host_buffer_semantics;
  void *device, *memory, *device_layout;
  void *done_with_host_buffer;
  void *buffer;
} Client_BufferFromHostBuffer_Args;

typedef struct {
  HEAD;
  void *client, *device_buffer_ptr;
  const int64_t *dims;
  size_t num_dims;
  int element_type;
  void *layout, *device, *on_delete_callback, *on_delete_callback_arg;
  intptr_t stream;
  void *buffer, *memory;
} Client_CreateViewOfDeviceBuffer_Args;

typedef struct { HEAD; void *buffer, *dst_memory, *dst_buffer; } Buffer_CopyToMemory_Args;
typedef struct { HEAD; void *buffer; } Buffer_Destroy_Args;
typedef struct { HEAD; void *buffer, *event; } Buffer_ReadyEvent_Args;
typedef struct { HEAD; void *buffer, *device_memory_ptr; } Buffer_OpaqueDeviceMemoryDataPointer_Args;

typedef struct {
  HEAD;
  void *src;
  Buffer_MemoryLayout *host_layout;
  void *dst;
  size_t dst_size;
  void *event;
} Buffer_ToHostBuffer_Args;
