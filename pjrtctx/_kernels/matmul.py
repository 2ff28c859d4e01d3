"""Hands float32 products and convolutions to our own CPU kernel, with the steps that follow them.

Sums are taken in another order, which changes rounding.
"""

import math
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from pjrtctx._compiler.ir import arrays, matmuls, mlir
from pjrtctx._compiler.ir.arrays import listed
from pjrtctx._compiler.ir.constants import ConstantAnalysis
from pjrtctx._compiler.ir.mlir import Operation, Value, ir
from pjrtctx._compiler.optimize import channels_last
from pjrtctx._compiler.optimize.hoist import required
from pjrtctx._compiler.sites import PRODUCT_HANDLER

LEAST_WORK = 4096  # multiplications; XLA fuses smaller products with their neighbours
CACHED_ELEMENTS = 2**17  # a matrix that stays in the cache needs no rearranging
FEW_ROWS = 4  # for more, XLA's rearranging of a larger one pays for itself
LEAST_COLUMN = 64  # a shorter inner product is mostly its final sum


class Layout(IntEnum):
    PANELS, BY_ROW, BY_COLUMN = range(3)


class Geometry(NamedTuple):
    """product.h explains these."""

    layout: int
    batch: int
    m: int
    n: int
    run: int
    has_bias: int = 0
    has_residual: int = 0
    relu: int = 0
    height: int = 1
    width: int = 1
    image_stride: int = 0
    y_stride: int = 0
    x_stride: int = 0
    taps_y: int = 1
    taps_x: int = 1
    tap_y_stride: int = 0
    tap_x_stride: int = 0
    lines: int = 0
    line_size: int = 0
    padded_line_size: int = 0
    padding_before: int = 0


def apply(main: Operation, constants: ConstantAnalysis, width: int) -> None:
    """`width` is the number of columns in a panel, which depends on the processor."""
    replaceable = set(matmuls.replaceable(main, constants))
    for op in [*matmuls.products(main, constants), *mlir.walk(main, "stablehlo.convolution")]:
        values = [*op.operands, op.result]
        if op.result in constants or not all(
            arrays.has_type(v, "f32") and arrays.nbytes(v) for v in values
        ):
            continue
        with ir.InsertionPoint(op):
            if op.name == "stablehlo.convolution":
                planned = _convolution(op, constants, width)
            else:
                packs = op in replaceable and not constants.is_shared(op.operands[1])
                planned = _product(op, op.operands[1] in constants, packs, width)
        if planned is not None:
            _call(op.result, *planned, constants)


Plan = tuple[Geometry, Value, Value]


def _product(op: Operation, is_weight: bool, packs: bool, width: int) -> Plan | None:
    left, right = matmuls.sides(op)
    batch, m = left.size(left.batch), left.size(left.free)
    n, k = right.size(right.free), right.size(right.contracted)
    if batch * m * n * k < LEAST_WORK:
        return None
    if not is_weight and n * k > CACHED_ELEMENTS and m > FEW_ROWS:
        return None
    if packs and batch == 1 and _pads_little(n, width):
        matrix = right.arranged(right.batch, right.contracted, right.free)
        layout, b = Layout.PANELS, _panels(matrix, k, n, width)
    elif k >= LEAST_COLUMN and right.lies_as(right.batch, right.free, right.contracted):
        layout, b = Layout.BY_COLUMN, right.value
    elif n >= width and (n * k <= CACHED_ELEMENTS or m <= FEW_ROWS):
        layout, b = Layout.BY_ROW, right.arranged(right.batch, right.contracted, right.free)
    else:
        return None
    a = left.arranged(left.batch, left.free, left.contracted)
    return Geometry(layout, batch, m, n, k, image_stride=k), a, b


def _convolution(op: Operation, constants: ConstantAnalysis, width: int) -> Plan | None:
    image, kernel = op.operands
    spatial = image.type.rank - 2
    groups = (op.attributes[f"{kind}_group_count"].value for kind in ("feature", "batch"))
    padding = listed(op, "padding", [0, 0] * spatial)
    if (
        spatial not in (1, 2)
        or op.attributes["dimension_numbers"] != channels_last.dimension_numbers(spatial + 2)
        or not constants.is_storable(kernel)
        or max(*groups, *listed(op, "lhs_dilation")) > 1
        or any(listed(op, "window_reversal"))
        or min(padding) < 0
    ):
        return None

    def both(values: list[int]) -> list[int]:
        return [1] * (2 - len(values)) + values

    (count, *_, channels), n = image.type.shape, kernel.type.shape[-1]
    (lines, columns), (height, out_width) = (both(v.type.shape[1:-1]) for v in (image, op.result))
    taps_y, taps_x = both(kernel.type.shape[:-2])
    stride_y, stride_x = both(listed(op, "window_strides"))
    dilation_y, dilation_x = both(listed(op, "rhs_dilation"))
    top, bottom, before, after = [0, 0] * (2 - spatial) + padding
    line = (before + columns + after) * channels
    merged = taps_x if dilation_x == 1 else 1  # taps that lie side by side are one run
    geometry = Geometry(
        *(Layout.PANELS, 1, count * height * out_width, n, merged * channels),
        height=height,
        width=out_width,
        image_stride=(top + lines + bottom) * line,
        y_stride=stride_y * line,
        x_stride=stride_x * channels,
        taps_y=taps_y,
        taps_x=taps_x // merged,
        tap_y_stride=dilation_y * line,
        tap_x_stride=dilation_x * channels,
        lines=lines * any(padding),
        line_size=columns * channels,
        padded_line_size=line,
        padding_before=top * line + before * channels,
    )
    return geometry, image, _panels(kernel, taps_y * taps_x * channels, n, width)


def _pads_little(n: int, width: int) -> bool:
    return -n % width <= n // 4


def _panels(matrix: Value, k: int, n: int, width: int) -> Value:
    count = math.ceil(n / width)
    padded = arrays.pad_last(arrays.reshape(matrix, [k, n]), count * width)
    return required(arrays.transpose(arrays.reshape(padded, [k, count, width]), [1, 0, 2]))


def _call(
    result: Value, geometry: Geometry, a: Value, b: Value, constants: ConstantAnalysis
) -> None:
    operands, types = [a, b], [result.type]
    has_columns = result.type.shape[-1:] == [geometry.n]
    if has_columns and (step := mlir.sole_use(result, "stablehlo.add")) and step[1] in constants:
        with ir.InsertionPoint(step[0]):
            bias = arrays.channel_vector(step[1])
        if bias is not None:
            result, operands = step[0].result, [*operands, bias]
            geometry = geometry._replace(has_bias=1)
    # XLA would have to write out a broadcast, which it otherwise fuses.
    if (step := mlir.sole_use(result, "stablehlo.add")) and not mlir.producer(
        step[1], "stablehlo.broadcast_in_dim"
    ):
        result, operands = step[0].result, [*operands, step[1]]
        geometry = geometry._replace(has_residual=1)
    if (step := mlir.sole_use(result, "stablehlo.maximum")) and arrays.splat(step[1]) == 0:
        result, geometry = step[0].result, geometry._replace(relu=1)
    if geometry.lines:
        images = geometry.m // (geometry.height * geometry.width)
        types.append(arrays.shaped(result, [images * geometry.image_stride]))

    last = mlir.producer(result)
    with ir.InsertionPoint(last):
        numbers = ir.DenseElementsAttr.get(np.array(geometry, np.int64))
        described = mlir.create("stablehlo.constant", [], [numbers.type], value=numbers).result
        call = mlir.ffi_call(PRODUCT_HANDLER, [described, *operands], types)
    result.replace_all_uses_with(call.results[0])
