"""The operands of a matmul, described by the part that each of their axes plays."""

import math
from typing import NamedTuple, Self

from pjrtctx._compiler.ir import arrays, mlir
from pjrtctx._compiler.ir.constants import ConstantAnalysis
from pjrtctx._compiler.ir.mlir import Operation, Value, ir, stablehlo

NAMES = ("stablehlo.dot", "stablehlo.dot_general")


class Side(NamedTuple):
    """One operand of a matmul. Each list has axes of `value`, in the order in which they count."""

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
        """Returns whether the elements already lie in memory with the axes in this order."""
        order = [axis for group in groups for axis in group if self.value.type.shape[axis] != 1]
        return order == sorted(order)

    def arranged(self, *groups: list[int]) -> Value:
        order = [axis for group in groups for axis in group]
        return self.value if self.lies_as(order) else arrays.transpose(self.value, order)

    def matrices(self) -> Value:
        """Returns the value with the shape [batch, contracted, free]."""
        groups = self.batch, self.contracted, self.free
        return arrays.reshape(self.arranged(*groups), list(map(self.size, groups)))

    def moved(self, value: Value, place_of: list[int]) -> "Side":
        """Returns the same operand as part of `value`, where each axis has a new place."""
        batch, free, contracted = ([place_of[axis] for axis in axes] for axes in self[1:])
        return Side(value, batch, free, contracted)

    def stored_as(self, *groups: list[int]) -> "Side":
        """Returns the same operand, read from a transpose that has the axes in this order."""
        order = [axis for group in groups for axis in group]
        return self.moved(arrays.transpose(self.value, order), arrays.inverse(order))

    def untransposed(self) -> "Side":
        return self.moved(*arrays.untransposed(self.value))


def sides(op: Operation) -> tuple[Side, Side]:
    left, right = op.operands
    if op.name == "stablehlo.dot":
        return Side.of(left, [], [left.type.rank - 1]), Side.of(right, [], [0])
    axes = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
    return (
        Side.of(left, axes.lhs_batching_dimensions, axes.lhs_contracting_dimensions),
        Side.of(right, axes.rhs_batching_dimensions, axes.rhs_contracting_dimensions),
    )


def is_ordinary(op: Operation, constants: ConstantAnalysis) -> bool:
    """Returns whether `op` is a matmul that each run computes, with no algorithm of its own."""
    return op.name in NAMES and op.result not in constants and "algorithm" not in op.attributes


def is_only_multiplied(value: Value) -> bool:
    """Returns whether `value` has a single user, or is the same right side of several matmuls."""
    first, *others = users = mlir.users(value)
    return not others or all(
        op.name in NAMES and op.operands[0] != value and sides(op)[1] == sides(first)[1]
        for op in users
    )


def product(op: Operation, left: Side, right: Side, swapped: bool = False) -> Value:
    """Returns a matmul of other operands, with the precision and the element type of `op`."""
    parts = (left, left.batch), (left, left.free), (right, right.free)
    shape = [side.value.type.shape[axis] for side, axes in parts for axis in axes]
    axes = stablehlo.DotDimensionNumbers.get(
        left.batch, right.batch, left.contracted, right.contracted
    )
    operands, type = [left.value, right.value], arrays.shaped(op.result, shape)
    new = mlir.create("stablehlo.dot_general", operands, [type], dot_dimension_numbers=axes)
    if precisions := list(mlir.attribute(op, "precision_config") or ()):
        new.attributes["precision_config"] = ir.ArrayAttr.get(
            precisions[::-1] if swapped else precisions
        )
    return new.result
