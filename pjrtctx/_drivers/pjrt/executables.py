"""What can be asked of a compiled program, whether or not it is loaded on a device."""

from contextlib import suppress
from functools import partial
from typing import Any

from pjrtctx._drivers.pjrt.api import Api, ffi, read_values, text
from pjrtctx._types.errors import CompileError

_SIZES = ("generated_code", "argument", "output", "alias", "temp")


def compile(api: Api, function: str, bytecode: bytes, options: bytes, **where: Any) -> Any:
    code, format = ffi.from_buffer(bytecode), ffi.from_buffer(b"mlir")
    program = api.new(
        "Program", code=code, code_size=len(code), format=format, format_size=len(format)
    )
    given = {"compile_options": ffi.from_buffer(options), "compile_options_size": len(options)}
    return api.call(function, CompileError, program=program, **given, **where).executable


def serialize(api: Api, executable: Any) -> bytes:
    held = api.call("Executable_Serialize", CompileError, executable=executable)
    try:
        return bytes(ffi.buffer(held.serialized_bytes, held.serialized_bytes_size))
    finally:
        held.serialized_executable_deleter(held.serialized_executable)


def statistics(api: Api, executable: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    with suppress(CompileError):
        cost = api.call("Executable_GetCostAnalysis", CompileError, executable=executable)
        found |= read_values(cost.properties, cost.num_properties)
    with suppress(CompileError):
        memory = api.call("Executable_GetCompiledMemoryStats", CompileError, executable=executable)
        found |= {name: getattr(memory, name) for name in (f"{s}_size_in_bytes" for s in _SIZES)}
    return found


def shardings(api: Api, executable: Any) -> tuple[list[bytes], list[bytes]]:
    from pjrtctx._drivers.shardings import of_module

    program = api.new("Program")
    ask = partial(api.call, "Executable_OptimizedProgram", CompileError, executable=executable)
    ask(program=program)  # the first time for its size
    program.code = code = ffi.new("char[]", program.code_size)
    ask(program=program)
    if (format := text(program.format, program.format_size)) != "hlo_with_config":
        raise CompileError(f"the plugin describes its partitioning as {format}, which is unknown")
    return of_module(bytes(ffi.buffer(code)))
