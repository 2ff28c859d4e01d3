"""Runs convolutions channels-last, and keeps that order through the operations between them."""

from typing import Any

import numpy as np

from pjrtctx._compiler.ir import arrays, mlir
from pjrtctx._compiler.ir.arrays import integers, inverse, listed, transpose
from pjrtctx._compiler.ir.constants import ConstantAnalysis, operations_in_order
from pjrtctx._compiler.ir.mlir import Operation, Value, ir, stablehlo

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
    restored: set[Value] = set()  # our transposes back to the program's own order
    for op in operations_in_order(main):
        with ir.InsertionPoint(op):
            if op.name == "stablehlo.convolution":
                result = None if op.result in constants else _convolution(op)
            elif ours := next((value for value in op.operands if value in restored), None):
                result = _push_through(op, inverse(arrays.untransposed(ours)[1]))
            else:
                continue
        if result is not None:
            mlir.replace(op, [result])
            if mlir.producer(result, "stablehlo.transpose"):
                restored.add(result)


def dimension_numbers(rank: int) -> Any:
    spatial = list(range(1, rank - 1))
    kernel = rank - 2, rank - 1, list(range(rank - 2))
    return stablehlo.ConvDimensionNumbers.get(0, rank - 1, spatial, *kernel, 0, rank - 1, spatial)


def _convolution(op: Operation) -> Value:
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
    return transpose(moved.result, inverse(output))


def _push_through(op: Operation, order: list[int]) -> Value | None:
    """`op` on operands whose axes are in `order`, transposed back."""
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
    return transpose(moved.result, inverse(order))


def _recreate(op: Operation, operands: list[Value], order: list[int]) -> Operation:
    shape = [op.result.type.shape[axis] for axis in order]
    return mlir.recreate(op, operands, [arrays.shaped(op.result, shape)])
