"""Lets the heads that share their keys or values read one copy of them."""

from pjrtctx._compiler.gpu import operands
from pjrtctx._compiler.ir import arrays, matmuls, mlir
from pjrtctx._compiler.ir.constants import ConstantAnalysis
from pjrtctx._compiler.ir.matmuls import Side
from pjrtctx._compiler.ir.mlir import Operation, ir, stablehlo
from pjrtctx._compiler.kernels import live
from pjrtctx._compiler.kernels.strides import View

LEAST_SCALE = 1 / 16  # that may move to the other operand, where it must not underflow


def apply(main: Operation, constants: ConstantAnalysis) -> None:
    for op in mlir.walk(main, "stablehlo.dot_general"):
        left, right = matmuls.sides(op)
        is_batched = right.batch and len(right.free) == len(right.contracted) == 1
        is_batched = is_batched and left.value.type.element_type == right.value.type.element_type
        is_empty = 0 in (*right.value.type.shape, *op.result.type.shape)
        if is_batched and not is_empty and matmuls.is_ordinary(op, constants):
            with ir.InsertionPoint(op):
                _regroup(op, left, right)


def _regroup(op: Operation, left: Side, right: Side) -> None:
    """Moves the repeats of the right operand from the batch to the rows of the left one."""
    bare, sizes = live.unmasked(right.value, right.contracted, 0)
    view = operands.source(bare)
    *outer, heads = (view.axes[axis] for axis in right.batch)
    if not heads or heads[-1][1] or not LEAST_SCALE <= view.scale <= 1:
        return
    inner = sorted([*right.free, *right.contracted], key=lambda axis: -_stride(view, axis))
    stored = view._replace(axes=[*outer, heads[:-1], *(view.axes[axis] for axis in inner)])
    shared = arrays.cast(operands.built(stored), str(bare.type.element_type))
    batch, shape = list(range(len(right.batch))), shared.type.shape
    contracted = len(batch) + inner.index(*right.contracted)
    for size in sizes.values():
        is_real = live.is_real(shape, contracted, size)
        shared = arrays.select(is_real, shared, arrays.filled(0, shared))

    rows = [*shape[:-2], heads[-1][0] * left.size(left.free)]
    x = arrays.reshape(left.arranged(*left[1:]), [*rows, left.size(left.contracted)])
    if view.scale != 1:  # which would otherwise make a copy of the larger operand
        x = mlir.elementwise("multiply", x, arrays.filled(view.scale, x))
    type = arrays.shaped(op.result, [*rows, right.size(right.free)])
    product = mlir.recreate(op, [x, shared], [type])
    axes = stablehlo.DotDimensionNumbers.get(batch, batch, [len(rows)], [contracted])
    product.attributes["dot_dimension_numbers"] = axes
    mlir.replace(op, [arrays.reshape(product.result, op.result.type.shape)])


def _stride(view: View, axis: int) -> int:
    return max((stride for _, stride in view.axes[axis]), default=0)
