"""Hands depthwise convolutions and pools to the kernel in window.h."""

import math

from pjrtctx._compiler.ir import arrays
from pjrtctx._compiler.ir.constants import ConstantAnalysis
from pjrtctx._compiler.ir.mlir import Operation, Value, ir
from pjrtctx._compiler.kernels import call, matmul, rows
from pjrtctx._compiler.kernels.expressions import Fields, bits
from pjrtctx._compiler.kernels.window import Window

LEAST_CHANNELS = 4  # with fewer, most of each vector is wasted


def rewrite(op: Operation, constants: ConstantAnalysis) -> None:
    if op.result in constants or (window := Window.of_convolution(op)) is None:
        return
    channels = op.result.type.shape[-1]
    is_depthwise = (
        op.attributes["feature_group_count"].value == channels == op.operands[0].type.shape[-1]
    )
    if is_depthwise and channels >= LEAST_CHANNELS and matmul.is_float(op):
        with ir.InsertionPoint(op):
            operands = [arrays.cast(each, "f32") for each in op.operands]
        call.replace(op.result, "window", _fields(window, op.result, "WEIGHTED_SUM", 0), operands)


def rewrite_pool(op: Operation, constants: ConstantAnalysis) -> None:
    combination = rows.combination(op)
    if combination in ("SUM", "LARGEST") and op.result not in constants:
        window = Window.of_pool(op)
        if window and op.result.type.shape[-1] >= LEAST_CHANNELS:
            fields = _fields(
                window, op.result, combination, 0 if combination == "SUM" else -math.inf
            )
            call.replace(op.result, "window", fields, [op.operands[0]])


def _fields(window: Window, result: Value, combination: str, start: float) -> Fields:
    pairs = {
        ("image_height", "image_width"): window.image,
        ("height", "width"): window.result,
        ("taps_y", "taps_x"): window.taps,
        ("stride_y", "stride_x"): window.strides,
        ("dilation_y", "dilation_x"): window.dilations,
        ("top", "left"): window.before,
        ("images", "columns"): [result.type.shape[0], result.type.shape[-1]],
    }
    fields: Fields = {"combination": combination, "start": bits(start)}
    return fields | {
        name: n for names, sizes in pairs.items() for name, n in zip(names, sizes, strict=True)
    }
