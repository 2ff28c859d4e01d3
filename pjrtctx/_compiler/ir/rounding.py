"""Finds the values whose last bit matters, because they are rounded or compared later on."""

from collections.abc import Iterator

from pjrtctx._compiler.ir import arrays, mlir
from pjrtctx._compiler.ir.mlir import Operation, Value, ir

MAX_USERS = 100  # which keeps a pass that asks about every division linear


def named(names: str) -> set[str]:
    return {f"stablehlo.{name}" for name in names.split()}


_STEPS = named("floor ceil round_nearest_even round_nearest_afz compare sign remainder")
# These give an exact result for exact operands that are small enough.
_EXACT = set(arrays.MOVES) | named(
    "add subtract multiply divide negate abs maximum minimum clamp select convert "
    "slice concatenate pad reverse gather dynamic_slice optimization_barrier reduce_precision"
)
_STEEP = named("sqrt rsqrt log log_plus_one power")


def is_rounded(value: Value) -> bool:
    """Returns whether a difference in the last bit of `value` could grow into a whole step."""
    return any(_is_step(op) for op, _ in _uses(value, _EXACT))


def is_delicate(value: Value) -> bool:
    """Returns whether it could do that, or decide between a finite result and another."""
    return any(
        _is_step(op) or op.name in _STEEP or (op.name == "stablehlo.divide" and op.operands[1] == x)
        for op, x in _uses(value, _EXACT | named("reduce"), passes_squares=False)
    )


def _uses(
    value: Value, through: set[str], passes_squares: bool = True
) -> Iterator[tuple[Operation, Value]]:
    pending, seen = [value], set[Operation]()
    for each in pending:
        for op in mlir.users(each):
            yield op, each
            is_square = op.name == "stablehlo.multiply" and op.operands[0] == op.operands[1]
            is_open = op.name in through and (passes_squares or not is_square)
            if is_open and op not in seen and len(seen) < MAX_USERS:
                seen.add(op)
                pending += op.results


def _is_step(op: Operation) -> bool:
    if op.name == "stablehlo.compare":
        return bool(op.operands[0] != op.operands[1])  # which would be a test for NaN
    return op.name in _STEPS or _converts_to_integer(op)


def _converts_to_integer(op: Operation) -> bool:
    is_conversion = op.name == "stablehlo.convert"
    return is_conversion and isinstance(op.result.type.element_type, ir.IntegerType)
