"""Hands reductions, softmax and normalisations to the kernels in rows.h."""

import math

from pjrtctx._compiler.ir import arrays, mlir
from pjrtctx._compiler.ir.constants import ConstantAnalysis
from pjrtctx._compiler.ir.mlir import Operation, Value
from pjrtctx._compiler.ir.patterns import Op
from pjrtctx._compiler.kernels import call, live
from pjrtctx._compiler.kernels.live import Span
from pjrtctx._kernels.expressions import bits
from pjrtctx._kernels.native import Fields

LEAST_COLUMNS = 8
LEAST_REDUCED = 1024  # elements; XLA fuses a smaller reduction with its neighbours

_COMBINATIONS = {
    ("stablehlo.add", 0): "SUM",
    ("stablehlo.maximum", -math.inf): "LARGEST",
    ("stablehlo.minimum", math.inf): "SMALLEST",
}
_SOFTMAX = Op("divide", Op("exponential", Op("subtract", "x", "top"), name="terms"), "total")
_SCALED = {"multiply": Op("rsqrt", "inner"), "divide": Op("sqrt", "inner")}


def combination(op: Operation) -> str | None:
    """Returns how a reduction of float32 combines its elements, if it starts from the identity."""
    if len(op.results) != 1 or not all(
        arrays.has_type(v, "f32") for v in (*op.operands, op.result)
    ):
        return None
    block = mlir.body(op)
    first, *rest = mlir.operations(block)
    is_plain = (
        len(rest) == 1
        and set(first.operands) == set(block.arguments)
        and list(rest[0].operands) == list(first.results)
    )
    return _COMBINATIONS.get((first.name, arrays.splat(op.operands[1]))) if is_plain else None  # type: ignore[arg-type]


def rewrite_reduction(op: Operation, constants: ConstantAnalysis) -> None:
    if (kind := combination(op)) is None or op.result in constants:
        return
    x = op.operands[0]
    x = live.masks(x, set(range(x.type.rank)) - set(arrays.listed(op, "dimensions")))[0]
    shape, long = x.type.shape, arrays.long_axes(x)
    reduced = [axis for axis in long if axis in arrays.listed(op, "dimensions")]
    if (
        math.prod(shape) < LEAST_REDUCED
        or not reduced
        or reduced != [n for n in long if reduced[0] <= n <= reduced[-1]]
    ):
        return
    rows, columns = math.prod(shape[: reduced[0]]), math.prod(shape[reduced[-1] + 1 :])
    length = math.prod(shape) // rows // columns
    bare, sizes = live.masks(x, reduced, arrays.splat(op.operands[1]))
    if spans := live.spans(x, reduced, sizes):
        x = bare
    # XLA would fuse the arithmetic before a reduction into it, and not write that array out.
    is_written = (
        mlir.producer(x, *arrays.ELEMENTWISE, *arrays.MOVES[:1]) is None or len(mlir.users(x)) > 1
    )
    if is_written and (columns >= LEAST_COLUMNS or (columns == 1 and length >= 4 * LEAST_COLUMNS)):
        fields: Fields = {"rows": rows, "length": length, "columns": columns, "combination": kind}
        _replace(op, "reduce", fields, x, spans or [Span(length)])


def softmax_input(result: Value) -> Value | None:
    """Returns `x` if `result` is the softmax of `x` along its last axis."""
    if not _has_rows(result) or not (found := _SOFTMAX.match(result)):
        return None
    parts = (found["top"], found["x"], "LARGEST"), (found["total"], found["terms"], "SUM")
    matches = all(_is(x, _reduced(_per_row(value), kind, result)) for value, x, kind in parts)
    return found["x"] if matches else None


def mask_softmax_once(result: Value) -> None:
    """Replaces the masks on a softmax's two reductions by one on its input, as ONNX's has."""
    if not _has_rows(result) or not (found := _SOFTMAX.match(result)):
        return
    top = _reduced(_per_row(found["top"]), "LARGEST", result)
    total = _reduced(_per_row(found["total"]), "SUM", result)
    if top is None or total is None:
        return
    last = [result.type.rank - 1]
    (x, sizes), (terms, others) = live.masks(top, last, -math.inf), live.masks(total, last, 0)
    if sizes and sizes == others and (x, terms) == (found["x"], found["terms"]):
        terms.owner.operands[0].owner.operands[0] = top
        total.replace_all_uses_with(terms)


def rewrite_softmax(op: Operation, constants: ConstantAnalysis) -> None:
    if op.result not in constants and (x := softmax_input(op.result)) is not None:
        _replace(op, "softmax", _fields(x), x, [])


def rewrite_normalization(op: Operation, constants: ConstantAnalysis) -> None:
    """Matches `c / sqrt(mean(c * c) + epsilon)`, where `c` may be `x - mean(x)`."""
    if op.result in constants or not _has_rows(op.result):
        return
    kind, operands = op.name.removeprefix("stablehlo."), list(op.operands)
    for centred, factor in (operands, operands[::-1]) if kind == "multiply" else (operands,):
        statistic, how = _per_row(factor), kind
        if (
            statistic
            and kind == "multiply"
            and (inverse := Op("divide", "one", "root").match(statistic))
        ):
            statistic, how = (
                arrays.splat(inverse["one"]) == 1 and arrays.unreshaped(inverse["root"]),
                "divide",
            )
        found = statistic and _SCALED[how].match(statistic)
        found = found and Op("add", "a", "b").match(arrays.unreshaped(found["inner"]))
        if not found:
            continue
        variance, epsilon = sorted(found.values(), key=lambda each: arrays.splat(each) is not None)
        if arrays.splat(epsilon) is None or not _is(
            centred, _squared(_averaged(variance, centred))
        ):
            continue
        parts = Op("subtract", "x", "mean").match(centred)
        x = (
            parts["x"]
            if parts and _is(parts["x"], _averaged(_per_row(parts["mean"]), centred))
            else centred
        )
        fields = _fields(x) | {
            "is_centred": x != centred,
            "epsilon": bits(arrays.splat(epsilon) or 0),
        }
        total = Op("divide", "total", "count").match(arrays.unreshaped(variance))
        reduction = total and mlir.producer(arrays.unreshaped(total["total"]))
        axes = range(x.type.rank - 1)
        sizes = live.masks(reduction.operands[0], axes)[1] if reduction else {}
        _replace(op, "normalize", fields, x, live.spans(x, axes, sizes))
        return


def _replace(op: Operation, handler: str, fields: Fields, x: Value, spans: list[Span]) -> None:
    """The spans divide the length of a reduction, and the rows of anything else."""
    spans = [*[Span(1)] * 3, *(spans or [Span(int(fields["rows"]))])][-3:]
    fields |= {"height": spans[1].room, "width": spans[2].room}
    call.replace(op.result, handler, fields, [x], spans=spans)


def _is(value: Value, other: Value | None) -> bool:
    return other is not None and value == other  # MLIR's == does not take None


def _has_rows(value: Value) -> bool:
    shape = value.type.shape
    return (
        arrays.has_type(value, "f32")
        and bool(shape)
        and shape[-1] >= LEAST_COLUMNS
        and 0 not in shape
    )


def _fields(x: Value) -> Fields:
    return {"rows": math.prod(x.type.shape[:-1]), "columns": x.type.shape[-1]}


def _per_row(value: Value) -> Value | None:
    """Returns what `value` is a broadcast of, if that has one element for each row, in order."""
    source, places = arrays.spread(value)
    return source if list(places.values()) == arrays.long_axes(value)[:-1] else None


def _reduced(value: Value | None, kind: str, like: Value) -> Value | None:
    """Returns the array, of the same shape as `like`, whose rows `value` is a reduction of."""
    op = value and mlir.producer(arrays.unreshaped(value), "stablehlo.reduce")
    if not op or combination(op) != kind or op.operands[0].type != like.type:
        return None
    reduced = set(arrays.listed(op, "dimensions")).intersection(arrays.long_axes(like))
    x = live.masks(op.operands[0], range(like.type.rank - 1))[0]
    return x if reduced == {like.type.rank - 1} else None


def _averaged(value: Value | None, like: Value) -> Value | None:
    found = value and Op("divide", "total", "count").match(arrays.unreshaped(value))
    is_mean = found and arrays.splat(found["count"]) == like.type.shape[-1]
    return _reduced(found["total"], "SUM", like) if found and is_mean else None


def _squared(value: Value | None) -> Value | None:
    found = value and (
        Op("multiply", "x", "x").match(value) or Op("power", "x", "two").match(value)
    )
    return found["x"] if found and ("two" not in found or arrays.splat(found["two"]) == 2) else None
