"""Hands depthwise convolutions and pools to the kernel in window.h."""

import math

from pjrtctx._compiler.ir import arrays
from pjrtctx._compiler.ir.constants import ConstantAnalysis
from pjrtctx._compiler.ir.mlir import Operation, Value, ir
from pjrtctx._compiler.kernels import call, live, matmul, rows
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
            image, sizes = live.unmasked(op.operands[0], range(op.result.type.rank - 1), 0)
            operands = [arrays.cast(each, "f32") for each in (image, op.operands[1])]
        fields = _fields(window, op.result, "WEIGHTED_SUM", 0)
        call.replace(op.result, "window", fields, operands, spans=live.of_image(image, sizes))


def rewrite_pool(op: Operation, constants: ConstantAnalysis) -> None:
    combination = rows.combination(op)
    if combination in ("SUM", "LARGEST") and op.result not in constants:
        window = Window.of_pool(op)
        if window and op.result.type.shape[-1] >= LEAST_CHANNELS:
            start = 0 if combination == "SUM" else -math.inf
            with ir.InsertionPoint(op):
                image, sizes = live.unmasked(op.operands[0], range(op.result.type.rank - 1), start)
            fields = _fields(window, op.result, combination, start)
            call.replace(op.result, "window", fields, [image], spans=live.of_image(image, sizes))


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
