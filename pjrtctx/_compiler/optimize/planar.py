"""Writes rarer channels-last convolutions in terms of those that our kernels have.

XLA takes up to a hundred times as long for them.
"""

from functools import partial, reduce
from typing import Any

import numpy as np

from pjrtctx._compiler.ir import arrays, mlir
from pjrtctx._compiler.ir.arrays import integers, listed
from pjrtctx._compiler.ir.constants import ConstantAnalysis
from pjrtctx._compiler.ir.mlir import Operation, Value, ir
from pjrtctx._compiler.optimize import channels_last

MAX_DEPTH = 16  # of a kernel, each of whose planes becomes a convolution
MAX_MULTIPLIER = 8  # from here on, a group's outputs fill a vector


def apply(main: Operation, constants: ConstantAnalysis) -> None:
    for rewrite in (_by_planes, _as_depthwise):
        for op in mlir.walk(main, "stablehlo.convolution"):
            with ir.InsertionPoint(op):
                if op.result not in constants and _is_plain(op) and (result := rewrite(op)):
                    mlir.replace(op, [result])


def group_count(count: int) -> Any:
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), count)


def repeated(image: Value, count: int, *, in_runs: bool) -> Value:
    """Repeats each channel in a run of its own, or all of them together."""
    *pixels, channels = image.type.shape
    pair, rank = [channels, count] if in_runs else [count, channels], len(pixels)
    spread = arrays.broadcast(image, [*range(rank), rank + (not in_runs)], pixels + pair)
    return arrays.reshape(spread, [*pixels, count * channels])


def _is_plain(op: Operation) -> bool:
    values = *op.operands, op.result
    return (
        all(arrays.has_type(each, "f32") and 0 not in each.type.shape for each in values)
        and op.attributes["dimension_numbers"]
        == channels_last.dimension_numbers(op.result.type.rank)
        and max([op.attributes["batch_group_count"].value, *listed(op, "lhs_dilation")]) == 1
        and not any(listed(op, "window_reversal"))
    )


def _as_depthwise(op: Operation) -> Value | None:
    """Gives each output its own copy of its one input channel."""
    (image, kernel), groups = op.operands, op.attributes["feature_group_count"].value
    *_, inputs, outputs = kernel.type.shape
    if inputs > 1 or not 1 < groups < outputs < MAX_MULTIPLIER * groups:
        return None
    operands = [repeated(image, outputs // groups, in_runs=True), kernel]
    attributes = mlir.attributes(op) | {"feature_group_count": group_count(outputs)}
    return mlir.create(op.name, operands, [op.result.type], **attributes).result


def _by_planes(op: Operation) -> Value | None:
    """Adds up a 2-D convolution for each plane of a 3-D kernel. The depth joins the batch."""
    image, kernel = op.operands
    if image.type.rank != 5 or (depth := kernel.type.shape[0]) > MAX_DEPTH:
        return None
    strides, dilations = (listed(op, name, [1] * 3) for name in ("window_strides", "rhs_dilation"))
    before, after, *padding = listed(op, "padding", [0] * 6)
    zero = arrays.filled(0, image, [])
    image = arrays.pad(image, zero, [0, before, 0, 0, 0], [0, after, 0, 0, 0], [0] * 5)
    (batch, count, *pixels), plane = op.result.type.shape, image.type.shape[2:]
    attributes = {
        "dimension_numbers": channels_last.dimension_numbers(4),
        "window_strides": integers(strides[1:]),
        "rhs_dilation": integers(dilations[1:]),
        "padding": ir.DenseElementsAttr.get(np.array(padding, np.int64).reshape(2, 2)),
        **{name: op.attributes[name] for name in ("feature_group_count", "batch_group_count")},
    }

    def part(tap: int) -> Value:
        first, window = tap * dilations[0], kernel.type.shape[1:]
        ends = [batch, first + (count - 1) * strides[0] + 1, *plane]
        planes = arrays.section(image, [0, first, 0, 0, 0], ends, [1, strides[0], 1, 1, 1])
        weights = arrays.section(kernel, [tap, 0, 0, 0, 0], [tap + 1, *window])
        operands = [
            arrays.reshape(planes, [batch * count, *plane]),
            arrays.reshape(weights, window),
        ]
        type = arrays.shaped(op.result, [batch * count, *pixels])
        return mlir.create(op.name, operands, [type], **attributes).result

    total = reduce(partial(mlir.elementwise, "add"), map(part, range(depth)))
    return arrays.reshape(total, op.result.type.shape)
