"""What a program is, short of compiling it."""

from collections import Counter

from pjrtctx._compiler.ir import mlir
from pjrtctx._compiler.ir.parse import parse, producer_version
from pjrtctx._compiler.legalize import compatibility, custom_calls, entry, inline, versions
from pjrtctx._compiler.spec import Lowered, Survey
from pjrtctx._types.spec import Signature


def signature(program: Lowered) -> Signature:
    """Returns the inputs and outputs, as the other passes will see them."""
    with mlir.new_context():
        module = parse(program.code, program.function)
        entry.normalize(module, program.platform_index)
        return entry.signature(module)


def contents(program: Lowered) -> Survey:
    with mlir.new_context():
        module = parse(program.code, program.function)
        entry.normalize(module, program.platform_index)
        inline.apply(module)
        names = (op.name for op in mlir.walk(mlir.functions(module)["main"]))
        counts = Counter(name for name in names if not name.endswith((".return", ".func")))
        calls = custom_calls.needed(module)
        returning = {
            mlir.target(call)
            for call in mlir.custom_calls(module)
            if not all(map(mlir.is_token, mlir.types(call.results)))
        }
        taps = tuple(name for name in calls if name not in returning)
        return Survey(producer_version(program.code), dict(counts), calls, taps)


def portable(program: Lowered) -> bytes:
    """Returns the program as bytecode that every supported jaxlib reads, and later ones too."""
    version = versions.version_for(versions.OLDEST_READER)
    written_for = producer_version(program.code) if isinstance(program.code, bytes) else None
    is_old = written_for and mlir.stablehlo.get_smaller_version(written_for, version) == written_for
    if isinstance(program.code, bytes) and is_old and not program.function:
        return program.code
    with mlir.new_context():
        module = parse(program.code, program.function)
        compatibility.apply(module, plugin_is_older=True)
        try:
            return versions.serialize(module, version)
        except ValueError:  # it has an operation that the oldest cannot express
            return versions.serialize(module, mlir.stablehlo.get_current_version())
