"""Hands depthwise convolutions and pools to the kernel in window.h."""

import math

from pjrtctx._compiler.ir import arrays
from pjrtctx._compiler.ir.constants import ConstantAnalysis
from pjrtctx._compiler.ir.mlir import Operation, ir
from pjrtctx._compiler.kernels import call, live, matmul, rows
from pjrtctx._compiler.kernels.window import of_convolution, of_pool
from pjrtctx._kernels.parameters import LEAST_CHANNELS, depthwise


def rewrite(op: Operation, constants: ConstantAnalysis) -> None:
    if op.result in constants or (window := of_convolution(op)) is None:
        return
    channels = op.result.type.shape[-1]
    is_depthwise = (
        op.attributes["feature_group_count"].value == channels == op.operands[0].type.shape[-1]
    )
    if is_depthwise and channels >= LEAST_CHANNELS and matmul.is_float(op):
        with ir.InsertionPoint(op):
            image, sizes = live.unmasked(op.operands[0], range(op.result.type.rank - 1), 0)
            operands = [arrays.cast(each, "f32") for each in (image, op.operands[1])]
        fields = depthwise(window, op.result.type.shape[0], channels, "WEIGHTED_SUM")
        call.replace(op.result, "window", fields, operands, spans=live.of_image(image, sizes))


def rewrite_pool(op: Operation, constants: ConstantAnalysis) -> None:
    combination = rows.combination(op)
    if combination in ("SUM", "LARGEST") and op.result not in constants:
        window = of_pool(op)
        if window and op.result.type.shape[-1] >= LEAST_CHANNELS:
            start = 0 if combination == "SUM" else -math.inf
            with ir.InsertionPoint(op):
                image, sizes = live.unmasked(op.operands[0], range(op.result.type.rank - 1), start)
            images, *_, channels = op.result.type.shape
            fields = depthwise(window, images, channels, combination)
            call.replace(op.result, "window", fields, [image], spans=live.of_image(image, sizes))
