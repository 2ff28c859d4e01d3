"""Stores each weight matrix as [contracted, free], which XLA's CPU kernels read fastest.

First, `normalize` makes products read their operands where they lie, with any weight on the right.
"""

import math
from typing import NamedTuple, Self

from pjrtctx._compiler.ir import arrays, mlir
from pjrtctx._compiler.ir.constants import ConstantAnalysis
from pjrtctx._compiler.ir.mlir import Operation, Value, ir, stablehlo


class Side(NamedTuple):
    """One operand of a product, and the part that each of its axes plays."""

    value: Value
    batch: list[int]
    free: list[int]
    contracted: list[int]

    @classmethod
    def of(cls, value: Value, batch: list[int], contracted: list[int]) -> Self:
        free = [axis for axis in range(value.type.rank) if axis not in (*batch, *contracted)]
        return cls(value, list(batch), free, list(contracted))

    def size(self, axes: list[int]) -> int:
        return math.prod(int(self.value.type.shape[axis]) for axis in axes)

    def lies_as(self, *groups: list[int]) -> bool:
        order = [axis for group in groups for axis in group if self.value.type.shape[axis] != 1]
        return order == sorted(order)

    def arranged(self, *groups: list[int]) -> Value:
        order = [axis for group in groups for axis in group]
        return self.value if self.lies_as(order) else arrays.transpose(self.value, order)


def sides(op: Operation) -> tuple[Side, Side]:
    left, right = op.operands
    if op.name == "stablehlo.dot":
        return Side.of(left, [], [left.type.rank - 1]), Side.of(right, [], [0])
    axes = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
    return (
        Side.of(left, axes.lhs_batching_dimensions, axes.lhs_contracting_dimensions),
        Side.of(right, axes.rhs_batching_dimensions, axes.rhs_contracting_dimensions),
    )


def products(main: Operation, constants: ConstantAnalysis) -> list[Operation]:
    """Those that are computed in each run, in the ordinary way."""
    found = mlir.walk(main, "stablehlo.dot", "stablehlo.dot_general")
    return [op for op in found if op.result not in constants and "algorithm" not in op.attributes]


def normalize(main: Operation, constants: ConstantAnalysis) -> None:
    for op in products(main, constants):
        left, right = sides(op)
        with ir.InsertionPoint(op):
            if right.value in constants:
                mlir.replace(op, [_product(op, left, _untransposed(right))])
            elif left.value in constants:
                swapped = _product(op, right, _untransposed(left), swapped=True)
                batch, middle = len(left.batch), len(left.batch) + len(right.free)
                order = [*range(batch), *range(middle, swapped.type.rank), *range(batch, middle)]
                mlir.replace(op, [arrays.transpose(swapped, order)])


def store(main: Operation, constants: ConstantAnalysis) -> None:
    for op in replaceable(main, constants):
        left, right = sides(op)
        if not right.lies_as(right.batch, right.contracted, right.free):
            order = [*right.batch, *right.contracted, *right.free]
            with ir.InsertionPoint(op):
                stored = _moved(right, arrays.transpose(right.value, order), arrays.inverse(order))
                mlir.replace(op, [_product(op, left, stored)])


def replaceable(main: Operation, constants: ConstantAnalysis) -> list[Operation]:
    """The products whose right side is a weight that is only ever multiplied, in this one way."""
    every = {op: sides(op)[1] for op in products(main, constants)}
    return [
        op
        for op, right in every.items()
        if constants.can_replace(right.value)
        and all(every.get(user) == right for user in mlir.users(right.value))
    ]


def _untransposed(side: Side) -> Side:
    source, permutation = arrays.untransposed(side.value)
    moved = _moved(side, source, permutation)
    return moved if moved.free == sorted(moved.free) else side  # or the result would change


def _moved(side: Side, value: Value, place_of: list[int]) -> Side:
    batch, free, contracted = ([place_of[axis] for axis in axes] for axes in side[1:])
    return Side(value, batch, free, contracted)


def _product(op: Operation, left: Side, right: Side, swapped: bool = False) -> Value:
    parts = (left, left.batch), (left, left.free), (right, right.free)
    shape = [side.value.type.shape[axis] for side, axes in parts for axis in axes]
    axes = stablehlo.DotDimensionNumbers.get(
        left.batch, right.batch, left.contracted, right.contracted
    )
    operands, type = [left.value, right.value], arrays.shaped(op.result, shape)
    product = mlir.create("stablehlo.dot_general", operands, [type], dot_dimension_numbers=axes)
    if precisions := list(mlir.attribute(op, "precision_config") or ()):
        product.attributes["precision_config"] = ir.ArrayAttr.get(
            precisions[:: -1 if swapped else 1]
        )
    return product.result
