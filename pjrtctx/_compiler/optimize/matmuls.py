"""Arranges the operands of matmuls in the way that is read fastest."""

from pjrtctx._compiler.ir import arrays, matmuls, mlir
from pjrtctx._compiler.ir.constants import ConstantAnalysis
from pjrtctx._compiler.ir.matmuls import Side, sides
from pjrtctx._compiler.ir.mlir import Operation, Value, ir


def normalize(main: Operation, constants: ConstantAnalysis) -> None:
    """Puts each weight on the right of its matmul, and reads it without a transpose."""
    for op in _ordinary(main, constants):
        left, right = sides(op)
        with ir.InsertionPoint(op):
            if right.value in constants:
                mlir.replace(op, [matmuls.product(op, left, _untransposed(right))])
            elif left.value in constants:
                swapped = matmuls.product(op, right, _untransposed(left), swapped=True)
                batch, middle = len(left.batch), len(left.batch) + len(right.free)
                order = [*range(batch), *range(middle, swapped.type.rank), *range(batch, middle)]
                mlir.replace(op, [arrays.transpose(swapped, order)])


def store_by_row(main: Operation, constants: ConstantAnalysis) -> None:
    """Stores the weights of XLA's own matmuls as [contracted, free].

    Narrower types are left alone: XLA converts them in each run, and is then quicker as they are.
    """
    replaceable = [
        op
        for op in _ordinary(main, constants)
        if arrays.has_type(weight := op.operands[1], "f32", "f64")
        and constants.can_replace(weight)
        and matmuls.is_only_multiplied(weight)
    ]
    for op in replaceable:
        left, right = sides(op)
        if not right.lies_as(right.batch, right.contracted, right.free):
            with ir.InsertionPoint(op):
                stored = right.stored_as(right.batch, right.contracted, right.free)
                mlir.replace(op, [matmuls.product(op, left, stored)])


def read_in_place(main: Operation, constants: ConstantAnalysis) -> None:
    """Has a matmul read a cache where it lies, and not through a transpose.

    XLA would move the transpose before the update of the cache, which is then no longer in place.
    """
    for op in _ordinary(main, constants):
        left, right = sides(op)
        source, places = arrays.spread(right.value)
        long = list(places.values())
        if _is_cache(source) and long != sorted(long) == arrays.long_axes(right.value):
            order = [axis for axis in range(right.value.type.rank) if axis not in long] + long
            with ir.InsertionPoint(op):
                cache = arrays.reshape(source, [right.value.type.shape[axis] for axis in order])
                stored = right.moved(cache, arrays.inverse(order))
                if stored.free == sorted(stored.free):  # or the result would change
                    mlir.replace(op, [matmuls.product(op, left, stored)])


def _is_cache(value: Value) -> bool:
    widening = mlir.producer(value, "stablehlo.convert")
    stored = widening.operands[0] if widening else value
    return mlir.producer(stored, "stablehlo.dynamic_update_slice") is not None


def _ordinary(main: Operation, constants: ConstantAnalysis) -> list[Operation]:
    return [op for op in mlir.walk(main, *matmuls.NAMES) if matmuls.is_ordinary(op, constants)]


def _untransposed(side: Side) -> Side:
    moved = side.untransposed()
    return moved if moved.free == sorted(moved.free) else side  # or the result would change
