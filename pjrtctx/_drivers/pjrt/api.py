"""Calls into a plugin's function table, whichever minor version of the API it has."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from pjrtctx._types.errors import Error, PlatformUnavailable
from pjrtctx._types.options import PluginOption

ffi = import_module("pjrtctx._drivers.pjrt._abi").ffi  # which the build makes from pjrt_abi.h

VERSION = (0, 104)  # the newest version whose structs pjrt_abi.h describes in full
OLDEST_MINOR = 57  # which rearranged the function table

# The minor version that added a field. Some plugins accept only their own version's exact size.
ADDED = {
    "Client_Create_Args": {"kv_try_get_callback": 61},
    "Device_MemoryStats_Args": {},
    "Executable_DeserializeAndLoad_Args": {"overridden_serialized_compile_options": 71},
    "Executable_GetCompiledMemoryStats_Args": {},
    "ExecuteOptions": {
        "context": 64,
        "call_location": 76,
        "num_tasks": 78,
        "multi_slice_config": 97,
    },
}
COMPLETE = {"Executable_GetCompiledMemoryStats_Args": (0, 81)}  # earlier than VERSION
# A newer plugin may reject those structs as too short, so it gets zeros, which mean "default".
HEADROOM = 128

SLOTS: dict[str, int] = {
    name.removeprefix("Slot_"): slot
    for name, slot in ffi.typeof("enum Slot").relements.items()
    if name.startswith("Slot_")
}
STATUS_CODES = (
    *("OK", "CANCELLED", "UNKNOWN", "INVALID_ARGUMENT", "DEADLINE_EXCEEDED", "NOT_FOUND"),
    *("ALREADY_EXISTS", "PERMISSION_DENIED", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION"),
    *("ABORTED", "OUT_OF_RANGE", "UNIMPLEMENTED", "INTERNAL", "UNAVAILABLE", "DATA_LOSS"),
    "UNAUTHENTICATED",
)
OPTIONAL = {
    *("Device_MemoryStats", "Device_LocalHardwareId", "DeviceDescription_Attributes"),
    *("Client_PlatformVersion", "Executable_Serialize", "Executable_DeserializeAndLoad"),
    *("Executable_GetCostAnalysis", "Executable_GetCompiledMemoryStats", "Compile"),
    "Executable_OptimizedProgram",
    *("Device_DefaultMemory", "Buffer_CopyToMemory", "Client_CreateViewOfDeviceBuffer"),
    *("TopologyDescription_Create", "TopologyDescription_GetDeviceDescriptions"),
}

_VALUE_TYPES = ffi.typeof("enum NamedValue_Type").relements


class Api:
    def __init__(self, table: Any) -> None:
        self.table = table
        header_size = ffi.sizeof("Api")
        if not table or table.struct_size < header_size:
            raise PlatformUnavailable("GetPjrtApi returned no function table")
        self.version = (table.pjrt_api_version.major_version, table.pjrt_api_version.minor_version)
        versions = "the plugin has PJRT API {}.{} and pjrtctx has {}.{}".format(
            *self.version, *VERSION
        )
        if self.version[0] != VERSION[0] or self.version[1] < OLDEST_MINOR:
            raise PlatformUnavailable(
                f"{versions}, which works with 0.{OLDEST_MINOR} and later 0.x"
            )

        entries = ffi.cast("uintptr_t *", table + 1)
        count = (table.struct_size - header_size) // ffi.sizeof("void *")
        self.addresses: dict[str, int] = {
            name: entries[slot] for name, slot in SLOTS.items() if slot < count and entries[slot]
        }
        if missing := sorted(SLOTS.keys() - self.addresses.keys() - OPTIONAL):
            names = ", ".join(f"PJRT_{name}" for name in missing)
            raise PlatformUnavailable(f"the plugin lacks {names}; {versions}")

    def struct_size(self, struct: str) -> int:
        """The size that this plugin expects: up to the end of the last field that it knows."""
        for field, minor in ADDED.get(struct, {}).items():
            if self.version[1] < minor:
                return int(ffi.offsetof(struct, field))
        _, last = ffi.typeof(struct).fields[-1]
        headroom = (
            HEADROOM if struct in ADDED and self.version > COMPLETE.get(struct, VERSION) else 0
        )
        return int(last.offset + ffi.sizeof(last.type) + headroom)

    def new(self, struct: str, **fields: Any) -> Any:
        """The caller keeps alive what the fields point to."""
        memory = ffi.new("char[]", ffi.sizeof(struct) + HEADROOM)
        pointer = ffi.from_buffer(f"{struct} *", ffi.buffer(memory))
        pointer.struct_size = self.struct_size(struct)
        for name, value in fields.items():
            setattr(pointer, name, value)
        return pointer

    def call(self, function: str, raises: type[Error], **fields: Any) -> Any:
        """Calls a function without the GIL, and returns its arguments with the outputs set."""
        if function not in self.addresses:
            raise raises(f"UNIMPLEMENTED: the plugin lacks PJRT_{function}", "UNIMPLEMENTED")
        args = self.new(f"{function}_Args", **fields)
        if error := ffi.cast("void *(*)(void *)", self.addresses[function])(args):
            raise raises(*self.take_status(error))
        return args

    def take_status(self, error: Any) -> tuple[str, str]:
        """Destroys an error, and returns its text and code."""
        number = self._ask("Error_GetCode", error).code
        code = STATUS_CODES[number] if 0 <= number < len(STATUS_CODES) else f"code {number}"
        message = self._ask("Error_Message", error)
        words = text(message.message, message.message_size)
        self._ask("Error_Destroy", error)
        return f"{code}: {words}", code

    def _ask(self, function: str, error: Any) -> Any:
        args = self.new(f"{function}_Args", error=error)
        ffi.cast("void (*)(void *)", self.addresses[function])(args)
        return args


def address(pointer: Any) -> int:
    return int(ffi.cast("uintptr_t", pointer))


def text(pointer: Any, size: int) -> str:
    return str(ffi.buffer(pointer, size), errors="replace") if size else ""


def read_values(values: Any, count: int) -> dict[str, PluginOption]:
    found: dict[str, PluginOption] = {}
    for value in (values[index] for index in range(count)):
        name = text(value.name, value.name_size)
        if value.type == _VALUE_TYPES["NamedValue_kString"]:
            found[name] = text(value.string_value, value.value_size)
        elif value.type == _VALUE_TYPES["NamedValue_kInt64List"]:
            found[name] = tuple(value.int64_array_value[i] for i in range(value.value_size))
        elif value.type == _VALUE_TYPES["NamedValue_kInt64"]:
            found[name] = value.int64_value
        elif value.type == _VALUE_TYPES["NamedValue_kFloat"]:
            found[name] = value.float_value
        elif value.type == _VALUE_TYPES["NamedValue_kBool"]:
            found[name] = value.bool_value
    return found


def write_values(options: Mapping[str, PluginOption]) -> tuple[Any, list[Any]]:
    """An array of NamedValue, and the memory that it points to."""
    values, memory = ffi.new("NamedValue[]", len(options)), []
    for value, (name, option) in zip(values, options.items(), strict=True):
        memory.append(ffi.new("char[]", name.encode()))
        value.struct_size = ffi.sizeof("NamedValue")
        value.name, value.name_size, value.value_size = memory[-1], len(name.encode()), 1
        if isinstance(option, bool):
            kind, value.bool_value = "Bool", option
        elif isinstance(option, int):
            kind, value.int64_value = "Int64", option
        elif isinstance(option, float):
            kind, value.float_value = "Float", option
        elif isinstance(option, str):
            memory.append(ffi.new("char[]", option.encode()))
            kind, value.string_value, value.value_size = "String", memory[-1], len(option.encode())
        else:
            memory.append(ffi.new("int64_t[]", list(option)))
            kind, value.int64_array_value, value.value_size = "Int64List", memory[-1], len(option)
        value.type = _VALUE_TYPES[f"NamedValue_k{kind}"]
    return values, memory
