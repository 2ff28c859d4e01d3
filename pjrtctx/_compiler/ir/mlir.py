"""jaxlib's MLIR bindings, and small helpers over them."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from pjrtctx._process import jax_internals
from pjrtctx._process.environment import LOG_LEVEL, default_variables
from pjrtctx._types.errors import CompileError, Error

# jaxlib takes its log level from whoever imports it first. This is the one that jax would set.
with default_variables({LOG_LEVEL: "1"}), jax_internals.required():
    # Its C++ half imports this module, which would copy its names before they exist and break JAX.
    import jaxlib.mlir.dialects.sdy  # noqa: F401
    from jaxlib.mlir import ir
    from jaxlib.mlir.passmanager import PassManager

__all__ = ["ir", "sdy", "stablehlo", "xla"]

# The C++ halves of the dialects. Their Python halves take longer to import than most compiles.
stablehlo = jax_internals.stablehlo
sdy = jax_internals.sdy
xla = jax_internals.xla_passes
is_token = stablehlo.TokenType.isinstance

Module = Any
Operation = Any
Value = Any
Type = Any

MAX_DIAGNOSTIC = 2000
UPGRADE = "Upgrade jaxlib (new releases need a recent Python), or export with an older JAX"
_UNKNOWN_OP = re.compile(r"op '\w+\.\w+' is unknown|unregistered operation")

stablehlo.register_stablehlo_passes()


@contextmanager
def new_context() -> Iterator[None]:
    """Everything MLIR happens in one of these. Its complaints become a CompileError."""
    context, registry = ir.Context(), ir.DialectRegistry()
    context.enable_multithreading(False)
    # The bindings abort if they capture a diagnostic with a name that is not UTF-8.
    context.emit_error_diagnostics = True
    jax_internals.dialects.register_dialects(registry)
    context.append_dialect_registry(registry)
    for dialect in (stablehlo, jax_internals.chlo, sdy):
        dialect.register_dialect(context)
    jax_internals.mhlo.register_mhlo_dialect(context)
    context.get_dialect_descriptor("func")
    complaints: list[str] = []

    def note(diagnostic: Any) -> bool:
        if diagnostic.severity == ir.DiagnosticSeverity.ERROR:
            with suppress(RuntimeError, UnicodeError):  # a damaged file's names may not be UTF-8
                complaints.append(f"{diagnostic.location}: {diagnostic.message}")
        return True

    with context, ir.Location.unknown(), context.attach_diagnostic_handler(note):
        try:
            yield
        except Error:
            raise
        except (ir.MLIRError, ValueError, RuntimeError) as error:
            words = "\n".join([str(error), *complaints])[:MAX_DIAGNOSTIC]
            if _UNKNOWN_OP.search(words):
                ours = stablehlo.get_current_version()
                words += f"\nThe installed jaxlib reads StableHLO {ours}. {UPGRADE}"
            raise CompileError(words) from None


def run_passes(module: Module, pipeline: str) -> None:
    PassManager.parse(f"builtin.module({pipeline})").run(module.operation)


def walk(root: Module | Operation, *names: str) -> list[Operation]:
    """The operations in `root`, inner ones first; only those with these names, if any."""
    found = []

    def visit(operation: Operation) -> Any:
        if not names or operation.name in names:
            found.append(operation)
        return ir.WalkResult.ADVANCE

    root.operation.walk(visit)
    return found


def functions(module: Module) -> dict[str, Operation]:
    top_level = (view.operation for view in module.body.operations)
    return {op.attributes["sym_name"].value: op for op in top_level if op.name == "func.func"}


def body(operation: Operation, region: int = 0) -> Any:
    return operation.regions[region].blocks[0]


def terminator(block: Any) -> Operation:
    return block.operations[len(block.operations) - 1].operation


def attribute(operation: Operation, name: str) -> Any:
    """Its attribute of that name, or None."""
    listed = operation.attributes
    return listed[name] if name in listed else None  # noqa: SIM401


def create(name: str, operands: list[Value], results: list[Type], /, **named: Any) -> Operation:
    """Makes an operation with these attributes, at the current insertion point."""
    return ir.Operation.create(name, results, operands, named).operation


def constant(value: float | str, type: Type) -> Value:
    dense = ir.Attribute.parse(f"dense<{value}> : {type}")
    return create("stablehlo.constant", [], [type], value=dense).result


def replace(operation: Operation, values: list[Value]) -> None:
    for result, value in zip(operation.results, values, strict=True):
        result.replace_all_uses_with(value)
    operation.erase()


@contextmanager
def rewriting(value: Value) -> Iterator[Callable[[Value], None]]:
    """Builds operations just after `value`. The function that it gives redirects the old uses."""
    uses = [(use.owner.operation, use.operand_number) for use in value.uses]

    def redirect(new: Value) -> None:
        for user, position in uses:
            user.operands[position] = new

    with ir.InsertionPoint.after(value.owner):
        yield redirect


def integer(value: int, bits: int = 64) -> Any:
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(bits), value)


def operations(block: Any) -> list[Operation]:
    return [view.operation for view in block.operations]


def types(values: Iterable[Value]) -> list[Type]:
    return [value.type for value in values]


def tuple_types(packed: Type) -> list[Type]:
    return [packed.get_type(index) for index in range(packed.num_types)]


def producer(value: Value, *names: str) -> Operation | None:
    """The operation that makes `value`; only one with these names, if any."""
    if isinstance(owner := value.owner, ir.Block):
        return None
    return owner.operation if not names or owner.operation.name in names else None


def users(value: Value) -> list[Operation]:
    return [use.owner.operation for use in value.uses]


def is_used(value: Value) -> bool:
    return next(iter(value.uses), None) is not None


def erase_unused(operation: Operation) -> None:
    if not any(map(is_used, operation.results)):
        operation.erase()


def recreate(operation: Operation, operands: list[Value], results: list[Type]) -> Operation:
    """The same operation on other operands. It takes the regions, so erase the original."""
    regions = len(operation.regions)
    copy = ir.Operation.create(
        operation.name, results, operands, attributes(operation), regions=regions
    )
    for index in range(regions):
        body(operation, index).append_to(copy.regions[index])
    return copy.operation


def attributes(operation: Operation) -> dict[str, Any]:
    listed = operation.attributes
    return {named.name: named.attr for named in map(listed.__getitem__, range(len(listed)))}


def set_returned(block: Any, values: list[Value]) -> None:
    name = terminator(block).name
    terminator(block).erase()
    with ir.InsertionPoint(block):
        create(name, values, [])


def elementwise(name: str, *operands: Value) -> Value:
    return create(f"stablehlo.{name}", list(operands), [operands[0].type]).result


def compare(direction: str, left: Value, right: Value) -> Value:
    type = ir.RankedTensorType.get(left.type.shape, ir.IntegerType.get_signless(1))
    how = stablehlo.ComparisonDirectionAttr.get(direction)
    return create("stablehlo.compare", [left, right], [type], comparison_direction=how).result


def is_total_order(comparison: Operation) -> bool:
    return "TOTALORDER" in str(attribute(comparison, "compare_type"))


def direction(comparison: Operation) -> str:
    attribute = comparison.attributes["comparison_direction"]
    return str(stablehlo.ComparisonDirectionAttr(attribute).value)


def convert(value: Value, type: Type) -> Value:
    return value if value.type == type else create("stablehlo.convert", [value], [type]).result


def custom_calls(root: Module | Operation) -> list[Operation]:
    return walk(root, "stablehlo.custom_call")


def target(call: Operation) -> str:
    return str(call.attributes["call_target_name"].value_bytes, errors="replace")


def layouts(orders: Iterable[Sequence[int]]) -> Any:
    """Returns the attribute for arrays whose axes lie in these orders, from the outermost in."""
    texts = (f"dense<{list(reversed(order))}> : tensor<{len(order)}xindex>" for order in orders)
    return ir.ArrayAttr.get(list(map(ir.Attribute.parse, texts)))


def ffi_call(name: str, operands: list[Value], results: list[Type], **config: Any) -> Operation:
    """A custom call on row-major arrays. Without layouts, a GPU may hand over transposed ones."""
    call = create(
        "stablehlo.custom_call",
        operands,
        results,
        call_target_name=ir.StringAttr.get(name),
        operand_layouts=layouts(range(type.rank) for type in types(operands)),
        result_layouts=layouts(range(type.rank) for type in results),
    )
    call.attributes["mhlo.backend_config"] = ir.DictAttr.get(config)
    return call
