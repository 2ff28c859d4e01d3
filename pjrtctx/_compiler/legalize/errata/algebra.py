"""Stops the rewrites of XLA's algebraic simplifier that change a float by more than rounding.

Each matches an operation together with those that make its operands. Hiding one operand stops it.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from pjrtctx._compiler.ir import arrays, constants, mlir, rounding
from pjrtctx._compiler.ir.arrays import filled, select
from pjrtctx._compiler.ir.mlir import Operation, Value, compare, ir
from pjrtctx._compiler.ir.rounding import named
from pjrtctx._compiler.legalize.errata import barriers
from pjrtctx._compiler.legalize.errata.barriers import may_be_constant

MAX_SOURCES = 100  # which keeps the pass linear

_SUMS, _PRODUCTS = named("add subtract"), named("multiply divide")
_POWERS = named("exponential power")
_NATURAL = named("abs multiply exponential power maximum minimum")
# The simplifier may remove these, or move another operation past them.
_REMOVABLE = set(arrays.MOVES) | named(
    "slice dynamic_slice reverse pad concatenate convert negate abs select maximum minimum clamp"
)
_IDENTITIES = {"add": 0, "subtract": 0, "multiply": 1, "divide": 1, "power": 1}
_OPAQUE = named("custom_call optimization_barrier dot dot_general convolution compare while")


def keep_sum(op: Operation) -> None:
    """`(1 - p) + 1e-9` must not become `(1 + 1e-9) - p`, nor `x/2 + y/2` become `(x + y) / 2`."""
    for at, (own, other) in _sides(op):
        is_shifted = _comes_from(own, _SUMS, _has_constant) and may_be_constant(other)
        shares_factor = all(_comes_from(x, _PRODUCTS, _scales_by_two) for x in (own, other))
        if is_shifted or shares_factor or _comes_from(own, named("scatter")):
            _hide(op, at)
        elif op.name == "stablehlo.add" and _is_plain(own) and str(arrays.splat(other)) == "0.0":
            op.operands[at] = select(compare("EQ", own, other), other, own)  # -0 + 0 is 0


def keep_product(op: Operation) -> None:
    """Factors must stay in their groups, and a mask's zero times infinity must stay NaN."""
    for at, (own, other) in _sides(op):
        is_rescaled = _comes_from(own, _PRODUCTS, _has_constant) and (
            _comes_from(other, named("broadcast_in_dim"))
            or _comes_from(other, _PRODUCTS, _has_constant)
            or may_be_constant(other)
        )
        is_mask = _comes_from(own, named("convert"), lambda x: arrays.has_type(x.operands[0], "i1"))
        if op.name == "stablehlo.divide":
            is_merged = _comes_from(own, named("divide power") | (_POWERS if at else set()))
        else:
            is_merged = all(_comes_from(x, named("exponential")) for x in (own, other))
        if is_rescaled or is_mask or is_merged:
            _hide(op, at)


def keep_inverse(op: Operation) -> None:
    """`log(exp(x))`, `sqrt(x * x)` and their kin must overflow where their inner value does."""
    inner = {
        "stablehlo.log": _POWERS | named("rsqrt"),
        "stablehlo.sqrt": named("multiply power"),
        "stablehlo.rsqrt": named("divide power"),
        "stablehlo.power": _POWERS | named("multiply"),
    }
    if _sides(op) and _comes_from(op.operands[0], inner[op.name]):
        _hide(op, 0)


def keep_nan_unordered(op: Operation) -> None:
    """XLA takes `abs(x) >= 0` for true, which it is not for NaN."""
    if mlir.direction(op) not in ("GE", "LE") or mlir.is_total_order(op):
        return
    for _, (own, other) in _sides(op):
        if _comes_from(own, _NATURAL) and not arrays.splat(other) and may_be_constant(other):
            with mlir.rewriting(op.result) as replace:
                replace(mlir.elementwise("and", op.result, compare("EQ", own, own)))


def keep_divisor(op: Operation) -> None:
    """XLA multiplies by a reciprocal, which may be out of range. `floor(41 * (1 / 41))` is 0."""
    if not _sides(op):
        return
    if may_be_constant(divisor := op.operands[1]):
        if not _has_reciprocal(divisor) or rounding.is_rounded(op.result):
            barriers.hide_operand(op, 1)
    elif _comes_from(divisor, named("sqrt rsqrt")) and rounding.is_rounded(op.result):
        _hide(op, 1)


def keep_broadcast_divisor(op: Operation) -> None:
    if _sides(op) and _comes_from(op.operands[1], named("broadcast_in_dim")):
        barriers.hide_operand(op, 1)


def round_products(op: Operation) -> None:
    """A fused `a*a - b*b` is below zero for half of the equal numbers."""
    if (products := _fusable(op)) and rounding.is_delicate(op.result):
        for at in products:
            _hide(op, at)


def compute_alike(op: Operation) -> None:
    """XLA computes a value anew for each use. With nothing to fuse, the copies are equal."""
    if not meets_its_own_kin(op):
        return
    pending, seen = list(op.operands), set[Operation]()
    for each in pending:
        maker = mlir.producer(each)
        if maker and maker.name not in _OPAQUE and maker not in seen and len(seen) < MAX_SOURCES:
            seen.add(maker)
            pending += maker.operands
    for each in (op, *seen):
        for at in _fusable(each):
            with ir.InsertionPoint(each):
                _hide(each, at)


def meets_its_own_kin(op: Operation) -> bool:
    """Whether `op` compares two computed floats, or takes a row's largest from a float."""
    if op.name == "stablehlo.subtract":
        return bool(_sides(op)) and _comes_from(op.operands[1], named("reduce"), _is_extreme)
    computed = (mlir.producer(x) and not may_be_constant(x) for x in op.operands)
    return bool(_sides(op)) and op.operands[0] != op.operands[1] and all(computed)


def compares_narrow_kin(op: Operation) -> bool:
    return arrays.has_type(op.operands[0], "f16", "bf16") and meets_its_own_kin(op)


def _sides(op: Operation) -> list[tuple[int, tuple[Value, Value]]]:
    """Returns each operand's position, with itself and the other. Whole numbers have none."""
    a, b = op.operands[0], op.operands[len(op.operands) - 1]
    is_float = isinstance(a.type.element_type, ir.FloatType | ir.ComplexType)
    return [(0, (a, b)), (1, (b, a))] if is_float else []


def _is_plain(x: Value) -> bool:
    return arrays.has_type(x, "f16", "bf16", "f32", "f64") and x.type.has_static_shape


def _hide(op: Operation, at: int) -> None:
    """A selection that changes nothing also stops a fused multiply-add, and needs no memory."""
    if _is_plain(x := op.operands[at]):
        op.operands[at] = select(compare("NE", x, x), filled(math.nan, x), x)
    else:
        barriers.hide_operand(op, at)


def _sources(value: Value) -> Iterator[Operation]:
    """Yields the operations that may make `value` once the simplifier has tidied up."""
    pending = [value]
    for each in pending:
        if (op := mlir.producer(each)) is None or len(pending) > MAX_SOURCES:
            continue
        if op.name == "stablehlo.select" and arrays.is_nan_test(op.operands[0], op.operands[2]):
            continue
        yield op
        identity = _IDENTITIES.get(op.name.removeprefix("stablehlo."))
        if op.name in _REMOVABLE or (
            identity is not None and identity in map(arrays.splat, op.operands)
        ):
            pending += (x for x in op.operands if not arrays.has_type(x, "i1"))


def _comes_from(
    value: Value, names: set[str], test: Callable[[Operation], bool] = lambda op: True
) -> bool:
    return any(op.name in names and test(op) for op in _sources(value))


def _has_constant(op: Operation) -> bool:
    return sum(map(may_be_constant, op.operands)) == 1


def _scales_by_two(op: Operation) -> bool:
    numbers = (arrays.splat(x) or 2 for x in op.operands if may_be_constant(x))
    return any(abs(math.frexp(each)[0]) == 0.5 for each in numbers)


def _is_extreme(reduction: Operation) -> bool:
    return bool(mlir.walk(reduction, *named("maximum minimum")))


def _fusable(op: Operation) -> list[int]:
    """Returns the positions of the operands of a sum or a difference that may be products."""
    sides = _sides(op) if op.name in _SUMS else []
    products = _PRODUCTS | named("power") | {"chlo.square"}
    return [at for at, (own, _) in sides if _is_plain(own) and _comes_from(own, products)]


def _has_reciprocal(divisor: Value) -> bool:
    numbers = constants.floats(divisor)
    limit = 1e4 if arrays.has_type(divisor, "f16") else 1e30
    return numbers is not None and bool(np.all((abs(numbers) > 1 / limit) & (abs(numbers) < limit)))
