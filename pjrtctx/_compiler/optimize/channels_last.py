"""Runs convolutions channels-last, and keeps that order through the operations between them."""

from typing import Any

import numpy as np

from pjrtctx._compiler.ir import arrays, mlir
from pjrtctx._compiler.ir.arrays import integers, inverse, listed, transpose
from pjrtctx._compiler.ir.constants import ConstantAnalysis, operations_in_order
from pjrtctx._compiler.ir.mlir import Operation, Value, ir, stablehlo

Moved = tuple[Value, list[int]]  # a result, and the order in which it has the original's axes

# Operations that work in any order of axes, and their attributes that have an entry per axis.
_PER_AXIS = {
    **dict.fromkeys(arrays.ELEMENTWISE, ()),
    "stablehlo.concatenate": (),
    "stablehlo.pad": ("edge_padding_low", "edge_padding_high", "interior_padding"),
    "stablehlo.slice": ("start_indices", "limit_indices", "strides"),
    "stablehlo.reduce_window": (
        *("window_dimensions", "window_strides", "base_dilations", "window_dilations"),
    ),
}


def apply(main: Operation, constants: ConstantAnalysis) -> None:
    restored: dict[Value, list[int]] = {}  # our transposes back to the program's own order
    for op in operations_in_order(main):
        with ir.InsertionPoint(op):
            if op.name == "stablehlo.convolution":
                moved = None if op.result in constants else _convolution(op)
            elif order := next((restored[each] for each in op.operands if each in restored), None):
                moved = _PUSHES.get(op.name, _push_through)(op, order)
            else:
                continue
            if moved is not None:
                value, order = moved
                mlir.replace(op, [result := transpose(value, inverse(order))])
                if order != sorted(order):
                    restored[result] = order


def dimension_numbers(rank: int) -> Any:
    spatial = list(range(1, rank - 1))
    kernel = rank - 2, rank - 1, list(range(rank - 2))
    return stablehlo.ConvDimensionNumbers.get(0, rank - 1, spatial, *kernel, 0, rank - 1, spatial)


def _convolution(op: Operation) -> Moved:
    axes = stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"])
    input, kernel, output = (
        [axes.input_batch_dimension, *axes.input_spatial_dimensions, axes.input_feature_dimension],
        [
            *axes.kernel_spatial_dimensions,
            axes.kernel_input_feature_dimension,
            axes.kernel_output_feature_dimension,
        ],
        [
            axes.output_batch_dimension,
            *axes.output_spatial_dimensions,
            axes.output_feature_dimension,
        ],
    )
    operands = [transpose(op.operands[0], input), transpose(op.operands[1], kernel)]
    moved = _recreate(op, operands, output)
    moved.attributes["dimension_numbers"] = dimension_numbers(len(input))
    return moved.result, output


def _push_through(op: Operation, order: list[int]) -> Moved | None:
    """Makes `op` work on operands whose axes are in `order`."""
    if op.name not in _PER_AXIS or len(op.results) != 1:
        return None
    moved = _recreate(op, [transpose(v, order) if v.type.rank else v for v in op.operands], order)
    for name in _PER_AXIS[op.name]:
        if values := listed(op, name):
            moved.attributes[name] = integers([values[axis] for axis in order])
    if "padding" in op.attributes:
        padding = np.array(list(op.attributes["padding"]), np.int64).reshape(-1, 2)
        moved.attributes["padding"] = ir.DenseElementsAttr.get(padding[order])
    if "dimension" in op.attributes:
        moved.attributes["dimension"] = mlir.integer(order.index(op.attributes["dimension"].value))
    return moved.result, order


def _push_through_reduce(op: Operation, order: list[int]) -> Moved | None:
    if len(op.results) != 1:
        return None
    reduced = listed(op, "dimensions")
    kept = [axis for axis in order if axis not in reduced]
    left = [sorted(kept).index(axis) for axis in kept]
    moved = _recreate(op, [transpose(op.operands[0], order), op.operands[1]], left)
    moved.attributes["dimensions"] = integers(sorted(map(order.index, reduced)))
    return moved.result, left


def _push_through_gather(op: Operation, order: list[int]) -> Moved | None:
    """Handles a gather along one axis, which is how an image is resized."""
    (x, indices), numbers = (
        op.operands,
        stablehlo.GatherDimensionNumbers(op.attributes["dimension_numbers"]),
    )
    axes, sizes = list(numbers.start_index_map), listed(op, "slice_sizes")
    if (
        len(axes) != 1
        or list(numbers.collapsed_slice_dims) != axes
        or list(numbers.offset_dims) != [n for n in range(x.type.rank) if n not in axes]
        or not op.result.type.rank == x.type.rank == len(order)
        or indices.type.rank > 2
        or indices.type.rank == len(order)
        or numbers.operand_batching_dims
    ):
        return None
    axis = order.index(axes[0])
    moved = _recreate(op, [transpose(x, order), indices], order)
    others = [n for n in range(len(order)) if n != axis]
    moved.attributes["dimension_numbers"] = stablehlo.GatherDimensionNumbers.get(
        others, [axis], [], [], [axis], numbers.index_vector_dim
    )
    moved.attributes["slice_sizes"] = integers([sizes[n] for n in order])
    return moved.result, order


def _push_through_reshape(op: Operation, order: list[int]) -> Moved | None:
    """Handles axes of size 1, which TensorFlow's exports add and drop around a 1-D convolution."""
    (x,), shape = op.operands, op.result.type.shape
    before, after = arrays.long_axes(x), arrays.long_axes(op.result)
    if [x.type.shape[axis] for axis in before] != [shape[axis] for axis in after]:
        return None
    long = (after[before.index(axis)] for axis in order if axis in before)
    moved = [next(long) if axis in after else axis for axis in range(len(shape))]
    return arrays.reshape(transpose(x, order), [shape[axis] for axis in moved]), moved


_PUSHES = {
    "stablehlo.reduce": _push_through_reduce,
    "stablehlo.gather": _push_through_gather,
    "stablehlo.reshape": _push_through_reshape,
}


def _recreate(op: Operation, operands: list[Value], order: list[int]) -> Operation:
    shape = [op.result.type.shape[axis] for axis in order]
    return mlir.recreate(op, operands, [arrays.shaped(op.result, shape)])
