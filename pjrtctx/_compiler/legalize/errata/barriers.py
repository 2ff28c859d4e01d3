"""Optimisation barriers, which keep XLA's simplifiers from seeing through a value.

The CPU's compiler removes them before it fuses operations, so there they cost nothing. A GPU
stores the value.
"""

from collections.abc import Iterator

from pjrtctx._compiler.ir import mlir
from pjrtctx._compiler.ir.mlir import Operation, Value, ir

# No simplification makes the result of one of these into one of its operands.
_OPAQUE = tuple(
    f"stablehlo.{name}"
    for name in ("custom_call", "optimization_barrier", "tanh", "logistic", "rsqrt", "sine")
)
MAX_ORIGINS = 200  # which keeps the pass linear; no simplification reaches that far


def hide_operand(op: Operation, index: int) -> None:
    op.operands[index] = mlir.elementwise("optimization_barrier", op.operands[index])


def hide(value: Value) -> None:
    if any(user.name != "stablehlo.optimization_barrier" for user in mlir.users(value)):
        with mlir.rewriting(value) as replace:
            replace(mlir.elementwise("optimization_barrier", value))


def origins(value: Value) -> Iterator[Operation]:
    """The operations whose result `value` might be, once XLA has simplified the program."""
    pending, seen = [value], {value}
    for each in pending:
        if op := mlir.producer(each):
            yield op
        if len(seen) < MAX_ORIGINS:
            pending += (new := [v for v in _inputs(each) if v not in seen])
            seen.update(new)


def may_be_constant(value: Value) -> bool:
    """Whether no input of the program plainly goes into `value`."""
    pending, seen = [value], {value}
    for each in pending:
        op = mlir.producer(each)
        if op.name in _OPAQUE[:2] if op else each.owner.owner.operation.name == "func.func":
            return False
        if len(seen) > MAX_ORIGINS:
            return False
        pending += (new := [v for v in _inputs(each) if v not in seen])
        seen.update(new)
    return True


def _inputs(value: Value) -> list[Value]:
    """XLA inlines a branch whose choice is constant, and a loop that runs once or never."""
    if isinstance(value.owner, ir.Block):
        owner = value.owner.owner.operation
        return [owner.operands[value.arg_number]] if owner.name == "stablehlo.while" else []
    op, at = value.owner.operation, value.result_number
    if op.name == "stablehlo.while":
        return [op.operands[at], mlir.terminator(mlir.body(op, 1)).operands[at]]
    if op.name in ("stablehlo.case", "stablehlo.if"):
        return [mlir.terminator(region.blocks[0]).operands[at] for region in op.regions]
    return [] if op.name in _OPAQUE else list(op.operands)
