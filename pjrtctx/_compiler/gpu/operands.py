"""Reads an operand of attention from before the copies that exporters spell out.

Those copies widen it, scale it, transpose it, and repeat each head for the queries that share it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pjrtctx._compiler.ir import arrays, mlir
from pjrtctx._compiler.ir.matmuls import Side
from pjrtctx._compiler.ir.mlir import Value
from pjrtctx._compiler.kernels.strides import View

HALVES = ("f16", "bf16")


class Heads(NamedTuple):
    """An operand whose view has the axes [items, heads, length, size]."""

    view: View

    @staticmethod
    def of(side: Side, rows: list[int], columns: list[int], shape: Sequence[int]) -> "Heads | None":
        view = source(side.value).transposed([*side.batch, *rows, *columns]).reshaped(shape)
        return view and Heads(view)

    @property
    def repeats(self) -> int:
        """The number of heads in a row that are the same."""
        return next((size for size, stride in self.view.axes[1][-1:] if not stride), 1)

    @property
    def size(self) -> int:
        return math.prod(size for size, _ in self.view.axes[3])

    @property
    def element(self) -> str:
        return str(self.view.base.type.element_type)

    def array(self, repeats: int = 1) -> Value:
        """Returns one in each `repeats` of the heads, without the scale."""
        items, heads, *rest = self.view.axes
        if repeats > 1:
            heads = [*heads[:-1], (self.repeats // repeats, 0)]
        return built(self.view._replace(axes=[items, heads, *rest]))


def source(value: Value) -> View:
    """Returns a view of the whole of an earlier value, which may be of a narrower type."""
    op, whole = mlir.producer(value), View.whole(value)
    if op is None or not arrays.has_type(value, "f32", *HALVES):
        return whole
    if op.name in arrays.MOVES:
        return source(op.operands[0]).moved(op) or whole
    if op.name == "stablehlo.convert" and arrays.has_type(op.operands[0], "f32", *HALVES):
        inner = source(op.operands[0])
        is_same = inner.base.type.element_type == value.type.element_type
        return inner if is_same or arrays.has_type(value, "f32") else whole
    if scaled := factor_of(op):
        inner = source(scaled[0])
        return inner._replace(scale=inner.scale * scaled[1])
    return whole


def factor_of(op: mlir.Operation) -> tuple[Value, float] | None:
    """Returns what an operation multiplies by a positive constant, and that constant."""
    if op.name not in ("stablehlo.multiply", "stablehlo.divide"):
        return None
    operands, divides = list(op.operands), op.name == "stablehlo.divide"
    for value, other in (operands,) if divides else (operands, operands[::-1]):
        if 1e-9 < (number := arrays.splat(other) or 0) < 1e9:
            return value, 1 / number if divides else number
    return None


def built(view: View) -> Value:
    """Returns a view that `source` gave as an array, without its scale."""
    runs = [run for axis in view.axes for run in axis]
    real = [at for at, (_, stride) in enumerate(runs) if stride]
    stored = sorted(real, key=lambda at: -runs[at][1])
    value = arrays.reshape(view.base, [runs[at][0] for at in stored])
    value = arrays.transpose(value, list(map(stored.index, real)))
    if math.prod(value.type.shape) < math.prod(sizes := [size for size, _ in runs]):
        value = arrays.broadcast(value, real, sizes)
    return arrays.reshape(value, [math.prod(size for size, _ in axis) for axis in view.axes])
