"""Finds the values whose last bit matters, because they are rounded or compared later on."""

from pjrtctx._compiler.ir import arrays, mlir
from pjrtctx._compiler.ir.mlir import Operation, Value, ir

MAX_USERS = 100  # which keeps a pass that asks about every division linear


def _named(names: str) -> set[str]:
    return {f"stablehlo.{name}" for name in names.split()}


_STEPS = _named("floor ceil round_nearest_even round_nearest_afz compare sign remainder")
# These give an exact result for exact operands that are small enough.
_EXACT = set(arrays.MOVES) | _named(
    "add subtract multiply divide negate abs maximum minimum clamp select convert "
    "slice concatenate pad reverse gather dynamic_slice optimization_barrier"
)


def is_rounded(value: Value) -> bool:
    """Returns whether a difference in the last bit of `value` could grow into a whole step."""
    pending, seen = mlir.users(value), set[Operation]()
    for op in pending:
        if op.name == "stablehlo.compare" and op.operands[0] == op.operands[1]:  # a test for NaN
            continue
        if op.name in _STEPS or _converts_to_integer(op):
            return True
        if op.name in _EXACT and op not in seen and len(seen) < MAX_USERS:
            seen.add(op)
            pending += mlir.users(op.result)
    return False


def _converts_to_integer(op: Operation) -> bool:
    is_conversion = op.name == "stablehlo.convert"
    return is_conversion and isinstance(op.result.type.element_type, ir.IntegerType)
