"""Writes a transposed convolution as an ordinary one, with an output channel for each sub-pixel.

As it stands, most of its multiplications are with the zeros that dilate its input.
"""

import math
from collections.abc import Sequence

import numpy as np

from pjrtctx._compiler.ir import arrays, mlir
from pjrtctx._compiler.ir.arrays import integers, listed
from pjrtctx._compiler.ir.constants import ConstantAnalysis
from pjrtctx._compiler.ir.mlir import Operation, Value, ir
from pjrtctx._compiler.optimize import channels_last
from pjrtctx._compiler.optimize.planar import group_count, repeated


def apply(main: Operation, constants: ConstantAnalysis) -> None:
    for op in mlir.walk(main, "stablehlo.convolution"):
        if op.result not in constants and _is_suitable(op):
            with ir.InsertionPoint(op):
                mlir.replace(op, [_by_sub_pixels(op)])


def _is_suitable(op: Operation) -> bool:
    image, kernel = (each.type.shape for each in op.operands)
    factors, padding = listed(op, "lhs_dilation"), listed(op, "padding", [0, 0] * (len(image) - 2))
    batches, sizes = op.attributes["batch_group_count"].value, _rounded(kernel, factors)
    return (
        max(factors, default=1) > 1
        and max([batches, *listed(op, "window_strides"), *listed(op, "rhs_dilation")]) == 1
        and op.attributes["dimension_numbers"] == channels_last.dimension_numbers(len(image))
        and not any(listed(op, "window_reversal"))
        and 0 not in (*image, *kernel, *op.result.type.shape)
        and all(
            0 <= each < (sizes if at % 2 else kernel)[at // 2] for at, each in enumerate(padding)
        )
    )


def _rounded(kernel: list[int], factors: list[int]) -> list[int]:
    return [size + -size % factor for size, factor in zip(kernel, factors, strict=False)]


def _by_sub_pixels(op: Operation) -> Value:
    (image, kernel), factors = op.operands, listed(op, "lhs_dilation")
    *sizes, inputs, outputs = kernel.type.shape
    rank, rounded = len(factors), _rounded(sizes, factors)
    taps = [size // factor for size, factor in zip(rounded, factors, strict=True)]
    extra, none = [new - old for new, old in zip(rounded, sizes, strict=True)], [0] * (rank + 2)
    kernel = arrays.pad(kernel, arrays.filled(0, kernel, []), [*extra, 0, 0], none, none)
    # Sub-pixel p of a pixel reads every tap whose index is factor - 1 - p, modulo the factor.
    split = arrays.reshape(
        kernel, [*(n for pair in zip(taps, factors, strict=True) for n in pair), inputs, outputs]
    )
    phases = range(1, 2 * rank, 2)
    split = mlir.create(
        "stablehlo.reverse", [split], [split.type], dimensions=integers(phases)
    ).result
    split = arrays.transpose(split, [*range(0, 2 * rank, 2), 2 * rank, *phases, 2 * rank + 1])
    batch, *pixels = image.type.shape[:-1]
    pixels = [size + count - 1 for size, count in zip(pixels, taps, strict=True)]

    def joined(*chosen: tuple[int, range]) -> Value:
        """Convolves apart the sub-pixels whose first tap is padding, since `0 * inf` is NaN."""
        if (axis := len(chosen)) == rank:
            return _convolved(op, split, chosen, [batch, *pixels])
        whole = factors[axis] - extra[axis]
        kinds = (0, range(whole)), (1, range(whole, factors[axis]))
        parts = [joined(*chosen, kind) for kind in kinds if kind[1]]
        return arrays.concatenate(parts, 1 + rank + axis)

    y = joined()
    y = arrays.transpose(
        y, [0, *(1 + n + rank * k for n in range(rank) for k in (0, 1)), 2 * rank + 1]
    )
    y = arrays.reshape(y, [batch, *(a * b for a, b in zip(pixels, factors, strict=True)), outputs])
    before = listed(op, "padding", [0, 0] * rank)[::2]
    starts = [0, *(size - 1 - each for size, each in zip(sizes, before, strict=True)), 0]
    return arrays.section(
        y, starts, [a + b for a, b in zip(starts, op.result.type.shape, strict=True)]
    )


def _convolved(
    op: Operation, split: Value, chosen: Sequence[tuple[int, range]], pixels: list[int]
) -> Value:
    """`chosen` has each axis's first tap and sub-pixels. The result has an axis for the latter."""
    image, rank, (firsts, phases) = op.operands[0], len(chosen), zip(*chosen, strict=True)
    taps, inputs, outputs = split.type.shape[:rank], split.type.shape[rank], split.type.shape[-1]
    shape, count = [*pixels, *map(len, phases), outputs], math.prod(map(len, phases))
    if any(first == size for first, size in zip(firsts, taps, strict=True)):
        return arrays.filled(0, op.result, shape)
    starts = [*firsts, 0, *(each.start for each in phases), 0]
    part = arrays.section(split, starts, [*taps, inputs, *(each.stop for each in phases), outputs])
    kernel = arrays.reshape(part, [*part.type.shape[: rank + 1], count * outputs])
    padding = [[size - 1 - first, size - 1] for first, size in zip(firsts, taps, strict=True)]
    attributes = mlir.attributes(op) | {
        "lhs_dilation": integers([1] * rank),
        "padding": ir.DenseElementsAttr.get(np.array(padding, np.int64)),
    }
    if (groups := op.attributes["feature_group_count"].value) > 1:
        image = repeated(image, count, in_runs=False)
        attributes["feature_group_count"] = group_count(groups * count)
    type = arrays.shaped(op.result, [*pixels, count * outputs])
    y = mlir.create("stablehlo.convolution", [image, kernel], [type], **attributes).result
    return arrays.reshape(y, shape)
