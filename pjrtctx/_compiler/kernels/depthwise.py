"""Hands depthwise convolutions and pools to the kernel in window.h."""

import math

from pjrtctx._compiler.ir import arrays
from pjrtctx._compiler.ir.constants import ConstantAnalysis
from pjrtctx._compiler.ir.mlir import Operation, Value, ir
from pjrtctx._compiler.ir.patterns import Op
from pjrtctx._compiler.kernels import call, epilogue, live, matmul, rows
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
            image, zero = _as_stored(arrays.cast(image, "f32"))
            operands = [image, arrays.cast(op.operands[1], "f32")]
        fields = depthwise(window, op.result.type.shape[0], channels, "WEIGHTED_SUM", zero)
        call.replace(op.result, "window", fields, operands, spans=live.of_image(image, sizes))


def rewrite_pool(op: Operation, constants: ConstantAnalysis) -> None:
    combination = rows.combination(op)
    if combination in ("SUM", "LARGEST") and op.result not in constants:
        window = of_pool(op)
        if window and op.result.type.shape[-1] >= LEAST_CHANNELS:
            start = 0 if combination == "SUM" else -math.inf
            with ir.InsertionPoint(op):
                image, sizes = live.unmasked(op.operands[0], range(op.result.type.rank - 1), start)
                takes_bytes = combination == "SUM" or window.always_meets_image()
                image, zero = _as_stored(image) if takes_bytes else (image, None)
            images, *_, channels = op.result.type.shape
            fields = depthwise(window, images, channels, combination, zero)
            call.replace(op.result, "window", fields, [image], spans=live.of_image(image, sizes))


def _as_stored(image: Value) -> tuple[Value, int | None]:
    """Returns the unsigned bytes and their zero point, if a float32 image is made from such."""
    source, order = arrays.untransposed(image)
    found = Op("subtract", "wide", "zero").match(source)
    stored = epilogue.bytes_behind(found["wide"] if found else source)
    zero = arrays.splat(found["zero"]) if found else 0
    if stored and arrays.has_type(stored, "ui8") and zero in range(256):
        return arrays.transpose(stored, order), int(zero or 0)
    return image, None
