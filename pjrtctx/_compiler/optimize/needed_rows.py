"""Computes only the rows that a slice keeps, such as a classifier's first token in its last layer.

A slice moves before an operation if every use of that operation is the same slice.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pjrtctx._compiler.ir import arrays, matmuls, mlir
from pjrtctx._compiler.ir.constants import ConstantAnalysis, operations_in_order
from pjrtctx._compiler.ir.mlir import Operation, Value, ir

LEAST_GAIN = 4  # times fewer rows

Axes = Sequence[int | None]  # for each operand, its axis that becomes the one that is cut


class Cut(NamedTuple):
    axis: int
    start: int
    end: int


def apply(main: Operation, constants: ConstantAnalysis) -> None:
    worthwhile = _after_products(main)
    for op in reversed(operations_in_order(main)):
        if op not in worthwhile or op.result in constants:
            continue
        users = mlir.users(op.result)
        cuts = {_cut_of(user) if user.block == op.block else None for user in users}
        if len(cuts) == 1 and (cut := cuts.pop()) and (axes := _sources(op, cut.axis)):
            with ir.InsertionPoint(op):
                operands = [_part(x, axis, cut) for x, axis in zip(op.operands, axes, strict=True)]
                new = mlir.recreate(op, operands, [users[0].result.type])
            for user in users:
                mlir.replace(user, [new.result])
            op.erase()


def _after_products(main: Operation) -> set[Operation]:
    """XLA moves slices through the other operations by itself."""
    found = set[Operation]()
    for op in operations_in_order(main):
        follows = any(mlir.producer(each) in found for each in op.operands)
        if len(op.results) == 1 and (follows or op.name in matmuls.NAMES):
            found.add(op)
    return found


def _cut_of(op: Operation) -> Cut | None:
    if op.name != "stablehlo.slice" or max(arrays.listed(op, "strides"), default=1) > 1:
        return None
    old, new = op.operands[0].type.shape, op.result.type.shape
    axes = [axis for axis in range(len(old)) if old[axis] != new[axis]]
    if len(axes) != 1 or not 0 < LEAST_GAIN * new[axes[0]] <= old[axes[0]] or 0 in new:
        return None
    start = arrays.listed(op, "start_indices")[axes[0]]
    return Cut(axes[0], start, start + new[axes[0]])


def _sources(op: Operation, axis: int) -> Axes | None:
    """Returns None if an element of the result may depend on other places along this axis."""
    name, shape = op.name.removeprefix("stablehlo."), op.result.type.shape
    if op.name in arrays.ELEMENTWISE or (name == "custom_call" and mlir.target(op) == "mhlo.erf"):
        return [axis if each.type.rank else None for each in op.operands]
    old = op.operands[0].type.shape
    if name == "transpose":
        return [arrays.listed(op, "permutation")[axis]]
    if name == "broadcast_in_dim":
        places = arrays.listed(op, "broadcast_dimensions")
        return [next((at for at, n in enumerate(places) if n == axis and old[at] > 1), None)]
    if name == "reshape":
        wanted = math.prod(shape[:axis]), shape[axis]
        same = [at for at, size in enumerate(old) if (math.prod(old[:at]), size) == wanted]
        return same[:1] or None
    if name == "reduce":
        kept = [at for at in range(len(old)) if at not in arrays.listed(op, "dimensions")]
        return [kept[axis], None]
    if op.name in matmuls.NAMES:
        left, _ = matmuls.sides(op)
        place = axis - len(left.batch)
        return [left.free[place], None] if 0 <= place < len(left.free) else None
    return None


def _part(value: Value, axis: int | None, cut: Cut) -> Value:
    if axis is None:
        return value
    starts, ends = [0] * value.type.rank, value.type.shape
    starts[axis], ends[axis] = cut.start, cut.end
    op = mlir.producer(value, "stablehlo.broadcast_in_dim")  # which kernels read unexpanded
    if op and _sources(op, axis) == [None]:
        shape = [end - start for start, end in zip(starts, ends, strict=True)]
        return arrays.broadcast(op.operands[0], arrays.listed(op, "broadcast_dimensions"), shape)
    return arrays.section(value, starts, ends)
