"""Tidies what exporters write, so that the kernels' patterns have fewer forms to know."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from pjrtctx._compiler.ir import arrays, mlir
from pjrtctx._compiler.ir.constants import ConstantAnalysis, drop_unused, operations_in_order
from pjrtctx._compiler.ir.mlir import Operation, Value, ir
from pjrtctx._compiler.kernels import live, rows

_FOLDED: dict[str, Callable[..., Any]] = {
    "stablehlo.convert": operator.pos,
    "stablehlo.subtract": operator.sub,
    "stablehlo.multiply": operator.mul,
    "stablehlo.divide": operator.truediv,
    "stablehlo.sqrt": np.sqrt,
}
_COMPARISONS = {"GT": operator.gt, "LT": operator.lt, "EQ": operator.eq}


def apply(main: Operation, constants: ConstantAnalysis) -> None:
    for op in operations_in_order(main):
        if rule := _RULES.get(op.name):
            with ir.InsertionPoint(op):
                if (simpler := rule(op)) is not None:
                    mlir.replace(op, [simpler])
    drop_unused(main)
    for op in mlir.walk(main, "stablehlo.divide"):
        rows.mask_softmax_once(op.result)


def _numbers(op: Operation) -> list[float] | None:
    numbers = []
    for operand in op.operands:
        is_plain = arrays.has_type(operand, "f32", "f64", "i32", "i64")
        if not is_plain or (number := arrays.splat(operand)) is None or not abs(number) < 2**53:
            return None
        numbers.append(number)
    return numbers


def _fold(op: Operation) -> Value | None:
    if not arrays.has_type(op.result, "f32") or not (numbers := _numbers(op)):
        return None
    with np.errstate(all="ignore"):
        result = float(_FOLDED[op.name](*map(np.float32, numbers)))
    is_normal = result == 0 or 1e-30 < abs(result) < math.inf
    return (
        arrays.broadcast(arrays.filled(result, op.result, []), [], op.result.type.shape)
        if is_normal
        else None
    )


def _choose(op: Operation) -> Value | None:
    """jnp.var, for one, selects on a comparison of constants."""
    condition = mlir.producer(arrays.spread(op.operands[0])[0], "stablehlo.compare")
    if condition is None or not (numbers := _numbers(condition)) or not all(numbers[:1]):
        return None
    direction = mlir.direction(condition)
    return (
        op.operands[1 if _COMPARISONS[direction](*numbers) else 2]
        if direction in _COMPARISONS
        else None
    )


def _broadcast(op: Operation) -> Value | None:
    (x,), places = op.operands, arrays.listed(op, "broadcast_dimensions")
    only_adds_ones = [places[axis] for axis in arrays.long_axes(x)] == arrays.long_axes(op.result)
    return arrays.reshape(x, op.result.type.shape) if only_adds_ones else None


def _slice(op: Operation) -> Value | None:
    return op.operands[0] if op.operands[0].type == op.result.type else None


def _maximum(op: Operation) -> Value | None:
    a, b = op.operands
    return b if arrays.splat(a) == -math.inf else None


def _transpose(op: Operation) -> Value | None:
    """Under `vmap`, a softmax takes the maximum of its scores before it transposes both."""
    top = mlir.producer(op.operands[0], "stablehlo.reduce")
    if top is None or rows.combination(top) != "LARGEST":
        return None
    order = [*arrays.listed(op, "permutation"), last := op.result.type.rank]
    x, sizes = live.masks(top.operands[0], [last], -math.inf)
    users = (each for each in mlir.users(x) if each.name == op.name)
    twin = next((each for each in users if arrays.listed(each, "permutation") == order), None)
    if arrays.listed(top, "dimensions") != [last] or twin is None or twin.block != top.block:
        return None
    with ir.InsertionPoint(twin if twin.is_before_in_block(top) else top):
        twin.result.replace_all_uses_with(moved := arrays.transpose(x, order))
    for size in sizes.values():
        is_real = live.is_real(moved.type.shape, last, size)
        moved = arrays.select(is_real, moved, arrays.filled(-math.inf, moved))
    return arrays.reduce(moved, "maximum", -math.inf, [last])


def _square(op: Operation) -> Value | None:
    return (
        mlir.elementwise("multiply", *[op.operands[0]] * 2)
        if arrays.has_type(op.result, "f32")
        else None
    )


_RULES: dict[str, Callable[[Operation], Value | None]] = {
    **dict.fromkeys(_FOLDED, _fold),
    "stablehlo.select": _choose,
    "stablehlo.broadcast_in_dim": _broadcast,
    "stablehlo.slice": _slice,
    "stablehlo.maximum": _maximum,
    "stablehlo.transpose": _transpose,
    "chlo.square": _square,
}
