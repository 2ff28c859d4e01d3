"""Our declarations against the headers that the wheels ship, as the C compiler sees both."""

import subprocess
from pathlib import Path

import cffi
import jaxlib
from support import CPU_PLUGIN, REPOSITORY, linux_only

from pjrtctx._drivers.pjrt.api import ADDED, SLOTS, STATUS_CODES, ffi
from pjrtctx._drivers.pjrt.driver import EXTENSIONS

PJRT_HEADER = CPU_PLUGIN.parent / "include/pjrt_c_api.h"
FFI_HEADER = Path(jaxlib.__file__).parent / "include/xla/ffi/api/c_api.h"
HEADER_MINOR = 81


def assert_holds(header, claims):
    source = "".join(f'_Static_assert({claim}, "");\n' for claim in claims)
    command = ["cc", "-fsyntax-only", "-include", header, "-xc", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert claims


def field_claims(ours, theirs, absent=(), ffi=ffi):
    for name, field in ffi.typeof(ours).fields:
        if name in absent:
            return
        if name.startswith("unused_"):
            continue
        yield f"offsetof({theirs}, {name}) == {field.offset}"
        yield f"sizeof((({theirs} *)0)->{name}) == {ffi.sizeof(field.type)}"


@linux_only
def test_structs():
    claims = []
    for name in (
        name
        for name in ffi.list_types()[0]
        if not name.startswith(("FFI_", "Profiler_", "Stream_", "CallbackError"))
    ):
        newer = {f: minor for f, minor in ADDED.get(name, {}).items() if minor > HEADER_MINOR}
        claims += field_claims(name, f"PJRT_{name}", newer)
        last = ffi.typeof(name).fields[-1][1]
        size = (
            ffi.offsetof(name, *list(newer)[:1]) if newer else last.offset + ffi.sizeof(last.type)
        )
        if name != "Api":
            claims.append(f"PJRT_{name}_STRUCT_SIZE == {size}")
    assert_holds(PJRT_HEADER, claims)


@linux_only
def test_function_table():
    start = ffi.sizeof("Api")
    claims = [f"offsetof(PJRT_Api, PJRT_{n}) == {start + 8 * slot}" for n, slot in SLOTS.items()]
    assert_holds(PJRT_HEADER, [f"PJRT_API_MINOR == {HEADER_MINOR}", *claims])


@linux_only
def test_enums():
    enums = ("Buffer_Type", "NamedValue_Type", "HostBufferSemantics", "Buffer_MemoryLayout_Type")
    values = {n: v for enum in enums for n, v in ffi.typeof(f"enum {enum}").relements.items()}
    values |= {f"Error_Code_{name}": code for code, name in enumerate(STATUS_CODES)}
    values |= {
        f"Extension_Type_{n}": EXTENSIONS.index(n.lower()) for n in ("FFI", "Profiler", "Stream")
    }
    assert_holds(PJRT_HEADER, [f"PJRT_{name} == {value}" for name, value in values.items()])


def test_xla_ffi():
    declared = cffi.FFI()
    declared.cdef("typedef struct { size_t size; int type; void *next; } Extension_Base;")
    text = (REPOSITORY / "pjrtctx/_drivers/native/ffi_abi.h").read_text()
    declared.cdef(text.replace("HEAD", "size_t struct_size; void *extension_start"))
    constants = declared.typeof("enum FFI_Constant").relements
    claims = [f"XLA_{name} == {value}" for name, value in constants.items()]
    for name in declared.list_types()[0][1:]:
        claims += field_claims(name, f"XLA_{name}", ffi=declared)
    assert_holds(FFI_HEADER, claims)
