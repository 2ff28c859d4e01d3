"""Turns the masks and biases of an attention into the one array that cuDNN adds to the scores.

Each layer of a model builds the same operations, and they are merged afterwards.
"""

import math
from functools import partial, reduce
from itertools import chain
from typing import NamedTuple

import ml_dtypes

from pjrtctx._compiler.gpu.operands import HALVES
from pjrtctx._compiler.gpu.pattern import HIDDEN, Adjustment, Attention, number
from pjrtctx._compiler.ir import arrays, mlir
from pjrtctx._compiler.ir.mlir import Value, ir
from pjrtctx._compiler.kernels import live
from pjrtctx._types.dtypes import BY_MLIR

_ABSORBING = -(2**29)  # adding a float32 so low leaves nothing of an ordinary score
_LOWEST = {name: float(ml_dtypes.finfo(BY_MLIR[name].dtype).min) for name in ("f32", *HALVES)}


class Bias(NamedTuple):
    """Each array has four axes, of which the first two may be 1 so that they broadcast."""

    array: Value  # from HIDDEN to 0, because cuDNN can give NaN for a row of very low numbers
    even_rows: Value | None  # where the masks leave nothing of the scores, if that can happen
    empty_rows: Value | None  # where every score is minus infinity, if that can happen
    is_real: Value | None  # for each key

    @staticmethod
    def of(attention: Attention) -> "Bias":
        adjustments = attention.adjustments
        total, is_real = _total(attention, adjustments)
        top = _top(total)
        shifted = combine("subtract", total, combine("maximum", top, _LOWEST["f32"]))

        even = []
        if selects := [each for each in adjustments if each.keeps is not None]:
            even.append(compare("LE", _top(_total(attention, selects)[0]), HIDDEN))
        lowest = sum(_lowest(each.bias) * each.scale for each in adjustments)
        limit = _ABSORBING * min(each.scale for each in adjustments)
        if lowest <= limit and any(_element(each.bias) != "f16" for each in adjustments):
            even.append(compare("LE", top, limit))
        return Bias(
            combine("maximum", shifted, HIDDEN),
            reduce(partial(combine, "or"), even) if even else None,
            compare("EQ", top, -math.inf) if lowest < _LOWEST["f32"] else None,
            is_real,
        )

    def seen_keys(self) -> Value:
        """Returns whether any query sees a key, with the axes [items, 1, keys, 1]."""
        items, *_, keys = self.array.type.shape
        top = arrays.reduce(self.array, "maximum", -math.inf, [1, 2])
        return compare("NE", arrays.reshape(top, [items, 1, keys, 1]), HIDDEN)

    def choice(self) -> Value:
        """Returns 0 if nothing is masked, 1 if just the later keys are, and otherwise 2."""
        is_open, is_hidden = compare("EQ", self.array, 0), compare("EQ", self.array, HIDDEN)
        rows, columns = (arrays.iota(self.array.type.shape, axis, "i32") for axis in (2, 3))
        is_causal = arrays.select(mlir.compare("LE", columns, rows), is_open, is_hidden)
        masks, is_general = (self._fails(test) for test in (is_open, is_causal))
        return combine("add", masks, combine("and", masks, is_general))

    def _fails(self, test: Value) -> Value:
        """Returns 1 if a test fails for any real key, or if any row needs special treatment."""
        fails = mlir.elementwise("not", test)
        if self.is_real is not None:
            fails = combine("and", fails, self.is_real)
        for rows in filter(None, (self.even_rows, self.empty_rows)):
            fails = combine("or", fails, rows)
        return arrays.reduce(arrays.cast(fails, "i32"), "maximum", 0, range(4))


def _total(attention: Attention, adjustments: list[Adjustment]) -> tuple[Value, Value | None]:
    """Returns what some adjustments make of scores that are all zero, and which keys are real."""
    every = attention.adjustments
    parts = (x for each in every for x in (each.bias, each.keeps) if x is not None)
    outer = zip(*(compact(x, attention).type.shape[:2] for x in parts), strict=True)
    shape = [*map(max, outer), *attention.shape[2:]]
    total = mlir.constant(0.0, ir.RankedTensorType.get(shape, ir.F32Type.get()))
    for each in adjustments:
        term = combine("multiply", arrays.cast(compact(each.bias, attention), "f32"), each.scale)
        if each.keeps is None:
            total = combine("add", total, term)
        else:
            choices = [total, broadcast_to(term, shape)][:: 1 if each.is_true else -1]
            total = arrays.select(broadcast_to(compact(each.keeps, attention), shape), *choices)
    if (is_real := real_keys(attention, shape, 3)) is not None:
        total = arrays.select(is_real, total, arrays.filled(-math.inf, total))
    return total, is_real


def _top(x: Value) -> Value:
    return arrays.reshape(arrays.reduce(x, "maximum", -math.inf, [3]), [*x.type.shape[:3], 1])


def compact(value: Value, attention: Attention) -> Value:
    """Returns an array of the scores' shape with four axes, and with 1 where it does not vary."""
    value = arrays.transpose(value, attention.order)
    *outer, rows, columns = range(value.type.rank)
    items, varying = outer[: len(outer) > 1], arrays.varying_axes(value)
    groups = items, outer[len(items) :], [rows], [columns]
    kept = [group * (not varying.isdisjoint(group)) for group in groups]
    shape = [size if axes else 1 for size, axes in zip(attention.shape, kept, strict=True)]
    return arrays.reshape(arrays.unbroadcast(value, [*chain(*kept)]), shape)


def real_keys(attention: Attention, shape: list[int], axis: int) -> Value | None:
    """Returns where along an axis the keys are no padding, in a program with ranges."""
    return None if attention.key_count is None else live.is_real(shape, axis, attention.key_count)


def broadcast_to(value: Value, shape: list[int]) -> Value:
    return value if value.type.shape == shape else arrays.broadcast(value, range(4), shape)


def combine(name: str, value: Value, other: Value | float) -> Value:
    if isinstance(other, int | float):
        return mlir.elementwise(name, value, arrays.filled(other, value))
    return mlir.elementwise(name, value, broadcast_to(other, value.type.shape))


def compare(direction: str, value: Value, limit: float) -> Value:
    return mlir.compare(direction, value, arrays.filled(limit, value))


def _lowest(value: Value, depth: int = 6) -> float:
    """Returns a number that no element is below."""
    if (only := number(value)) is not None:
        return min(only, 0)
    choices = _choices(value) if depth else []
    lowest = min((_lowest(each, depth - 1) for each in choices), default=-math.inf)
    return lowest if lowest >= _LOWEST.get(str(value.type.element_type), 0) else -math.inf


def is_coarse(value: Value, depth: int = 6) -> bool:
    """Returns whether a bias is only a mask, or already has no more digits than bfloat16."""
    if number(value) is not None or _element(value) == "bf16":
        return True
    choices = _choices(value) if depth else []
    return bool(choices) and all(is_coarse(each, depth - 1) for each in choices)


def _choices(value: Value) -> list[Value]:
    """Returns the values that a selection or a conversion takes its elements from."""
    op = mlir.producer(arrays.spread(value)[0], "stablehlo.select", "stablehlo.convert")
    return list(op.operands)[-2:] if op else []


def _element(value: Value) -> str:
    """Returns the type that a value had before it was widened to float32."""
    op = mlir.producer(arrays.spread(value)[0], "stablehlo.convert")
    return str(
        (op.operands[0] if op and arrays.has_type(value, "f32") else value).type.element_type
    )
