"""Hands attention to cuDNN, which never stores the matrix of scores."""

import math
from collections.abc import Callable
from functools import partial

from pjrtctx._compiler.gpu import cudnn, pattern
from pjrtctx._compiler.gpu.bias import (
    Bias,
    broadcast_to,
    combine,
    compact,
    compare,
    is_coarse,
    real_keys,
)
from pjrtctx._compiler.gpu.operands import HALVES
from pjrtctx._compiler.gpu.pattern import Attention
from pjrtctx._compiler.ir import arrays, matmuls, mlir
from pjrtctx._compiler.ir.constants import ConstantAnalysis
from pjrtctx._compiler.ir.mlir import Operation, Value, ir, stablehlo

# The sizes from which each way should pay, as estimated. The last two count scores.
LEAST_QUERIES = 16
LEAST_FLOAT32 = 2**22  # which must first be rounded
LEAST_CHOOSING = 2**26  # to look at the mask in each run, which has the host wait for the card


def apply(main: Operation, constants: ConstantAnalysis) -> None:
    for op in mlir.walk(main, *matmuls.NAMES):
        with ir.InsertionPoint(op):
            found = matmuls.is_ordinary(op, constants) and pattern.ending_in(op)
            if found and _suits(found):
                mlir.replace(op, [_as_result(_attend(found), found)])


def _suits(attention: Attention) -> bool:
    return (
        attention.q.size == attention.v.size
        and attention.q.size in cudnn.HEAD_SIZES
        and min(attention.shape[2:]) >= LEAST_QUERIES
        and (_is_narrow(attention) or math.prod(attention.shape) >= LEAST_FLOAT32)
        and all(map(_may_round, (attention.first, attention.second)))
    )


def _is_narrow(attention: Attention) -> bool:
    """Returns whether cuDNN can take the operands in their own type, which the bias gets too."""
    elements = {each.element for each in (attention.q, attention.k, attention.v)}
    fits = all(is_coarse(each.bias) for each in attention.adjustments)
    return elements == {"f16"} or (elements == {"bf16"} and fits)


def _may_round(op: Operation) -> bool:
    if all(arrays.has_type(x, *HALVES) for x in op.operands):
        return True
    asked = map(stablehlo.PrecisionAttr, mlir.attribute(op, "precision_config") or ())
    is_default = all(each.value == "DEFAULT" for each in asked) and "algorithm" not in op.attributes
    return is_default and all(arrays.has_type(x, "f32", *HALVES) for x in op.operands)


def _attend(attention: Attention) -> Value:
    """Returns the result in float32, with the axes [items, heads, queries, size]."""
    repeats = math.gcd(attention.k.repeats, attention.v.repeats)
    q, k, v = attention.q.array(), attention.k.array(repeats), attention.v.array(repeats)
    bias, is_narrow = Bias.of(attention) if attention.adjustments else None, _is_narrow(attention)
    # A key that is not seen may hold anything, which cuDNN would add to or multiply by zero.
    is_seen = real_keys(attention, v.type.shape, 2)
    if bias and (not is_narrow or any(each.keeps is not None for each in attention.adjustments)):
        is_seen = broadcast_to(bias.seen_keys(), v.type.shape)
    if is_seen is not None:
        k, v = (arrays.select(is_seen, x, arrays.filled(0, x)) for x in (k, v))
    scale, v_unit = attention.scale, None
    if not is_narrow:
        q, k, v = (arrays.cast(x, "f32") for x in (q, k, v))
        (q, k, v, v_unit), scale = _in_float16(combine("multiply", q, scale), k, v), 1
    call = partial(cudnn.attend, k=k, v=v, scale=scale, key_count=attention.key_count)
    y = arrays.cast(_with_masks(attention, bias, call, q) if bias else call(q), "f32")
    if v_unit is not None:
        y = combine("multiply", y, _for_each_head(v_unit, y))
    if attention.v.view.scale != 1:
        y = combine("multiply", y, attention.v.view.scale)
    for rows in attention.cleared_rows:
        y = _filled_at(compact(rows, attention), y, 0)
    return y


def _in_float16(q: Value, k: Value, v: Value) -> tuple[Value, Value, Value, Value]:
    """Rounds operands to the digits that TF32 would leave them. Also returns the unit of `v`.

    float16 has those digits, but a small range, so each head is scaled to fit.
    """
    k_unit, v_unit = _unit(k, 2**6), _unit(v, 2**14)
    q = combine("multiply", q, _for_each_head(k_unit, q))
    q = combine("minimum", combine("maximum", q, -65504), 65504)
    k, v = combine("divide", k, k_unit), combine("divide", v, v_unit)
    return arrays.cast(q, "f16"), arrays.cast(k, "f16"), arrays.cast(v, "f16"), v_unit


def _unit(x: Value, largest: float) -> Value:
    """Returns for each head the unit in which its largest finite element is `largest`."""
    sizes = mlir.elementwise("abs", x)
    finite = arrays.select(compare("LT", sizes, math.inf), sizes, arrays.filled(0, x))
    top = arrays.reduce(finite, "maximum", 0, [2, 3])
    top = arrays.reshape(top, [*x.type.shape[:2], 1, 1])
    return combine("maximum", combine("divide", top, largest), 1e-30)


def _for_each_head(unit: Value, like: Value) -> Value:
    (items, heads, *_), wanted = unit.type.shape, like.type.shape[1]
    repeated = broadcast_to(unit, [items, heads, wanted // heads, 1])
    return arrays.reshape(repeated, [items, wanted, 1, 1])


def _with_masks(attention: Attention, bias: Bias, call: Callable[..., Value], q: Value) -> Value:
    narrow = arrays.cast(bias.array, str(q.type.element_type))

    def in_general() -> Value:
        y = call(_filled_at(bias.even_rows, q, 0), bias=narrow)
        return _filled_at(bias.empty_rows, y, 0 if attention.clears_nan else math.nan)

    if math.prod(attention.shape) < LEAST_CHOOSING:
        return in_general()
    # Exporters spell out a causal mask, or one that hides nothing, in the same way as any other.
    branches: list[Callable[[], Value]] = [
        partial(call, q),
        partial(call, q, is_causal=True),
        in_general,
    ]
    items, heads, queries, size = q.type.shape
    type = arrays.shaped(q, [items, queries, heads, size])  # as cuDNN writes it
    choice = ir.Operation.create("stablehlo.case", [type], [bias.choice()], regions=len(branches))
    for region, branch in zip(choice.regions, branches, strict=True):
        with ir.InsertionPoint(region.blocks.append()):
            mlir.create("stablehlo.return", [arrays.transpose(branch(), cudnn.BY_TOKEN)], [])
    return arrays.transpose(choice.result, cudnn.BY_TOKEN)


def _filled_at(rows: Value | None, x: Value, fill: float) -> Value:
    if rows is None:
        return x
    return arrays.select(broadcast_to(rows, x.type.shape), arrays.filled(fill, x), x)


def _as_result(y: Value, attention: Attention) -> Value:
    """Returns `y` with the type and the order of axes that the second matmul has."""
    result = attention.second.result
    y = arrays.cast(y, str(result.type.element_type))
    if not attention.shares_come_first:
        v = matmuls.sides(attention.second)[0]
        batch, size = v.size(v.batch), v.size(v.free)
        y = arrays.reshape(y, [batch, math.prod(y.type.shape) // batch // size, size])
        y = arrays.transpose(y, [0, 2, 1])
    return arrays.reshape(y, result.type.shape)
