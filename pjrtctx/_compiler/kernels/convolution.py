"""Hands convolutions to the matmul kernel, which reads each window of the image as a row."""

import math

from pjrtctx._compiler.ir import arrays
from pjrtctx._compiler.ir.constants import ConstantAnalysis
from pjrtctx._compiler.ir.matmuls import Side
from pjrtctx._compiler.ir.mlir import Operation, Value, ir
from pjrtctx._compiler.kernels import call, live, matmul, packing
from pjrtctx._compiler.kernels.expressions import Fields
from pjrtctx._compiler.kernels.packing import Weight
from pjrtctx._compiler.kernels.window import MAX_TAPS, Window
from pjrtctx._kernels.native import PANEL_WIDTH

FEW_CHANNELS = 4


def rewrite(op: Operation, constants: ConstantAnalysis) -> None:
    if op.result in constants or (window := Window.of_convolution(op)) is None:
        return
    image, kernel = op.operands
    groups = op.attributes["feature_group_count"].value
    *_, inputs, outputs = kernel.type.shape
    # Taps that lie side by side in memory are read as one run.
    merged = window.taps[1] if window.dilations[1] == 1 and groups == 1 else 1
    if window.taps[0] * window.taps[1] // merged > MAX_TAPS:
        return
    with ir.InsertionPoint(op):
        image, sizes = live.unmasked(image, range(image.type.rank - 1), 0)
        spans = live.of_image(image, sizes)
        side = Side.of(kernel, [], list(range(kernel.type.rank - 1)))
        weight = packing.find(side, constants)
        if groups == 1 and matmul.is_integer(op, image, weight):
            fields, operands = packing.in_pairs(weight, run=inputs)
            image, inputs = matmul.in_pairs(image), (inputs + 1) // 2
        elif matmul.is_float(op):
            image = arrays.cast(image, "f32")
            if groups > 1:
                weight = _by_group(side, groups, constants)
            fields, operands = matmul.right_side(weight, side)
        else:
            return
    fields |= {"n": outputs // groups, "k": merged * inputs, "columns": outputs}
    fields |= {"items": groups, "a_item_stride": inputs, "item_columns": outputs // groups}
    fields |= _rows(window, image, inputs * groups, merged)
    is_packed = groups == 1 and (fields["layout"], fields["weight_type"]) == ("PANELS", "FLOAT32")
    fields["is_for_winograd"] = is_packed and _suits_winograd(
        window, image.type.shape[0], inputs, outputs
    )
    size = image.type.shape[0] * int(fields["image_stride"])
    source, order = arrays.untransposed(image)
    is_in_planes = order == [0, *range(2, len(order)), 1] and source.type.shape[1] <= FEW_CHANNELS
    if is_in_planes and arrays.has_type(image, "f32") and not fields["is_for_winograd"]:
        image = source  # a picture, which the kernel transposes as it pads it
        fields |= {"planes": source.type.shape[1], "lines": window.image[0]}
    scratch = [ir.RankedTensorType.get([size], ir.F32Type.get())] if fields["lines"] else []
    call.replace(op.result, "matmul", fields, [image, *operands], scratch, spans)


def _suits_winograd(window: Window, images: int, inputs: int, outputs: int) -> bool:
    patches = images * math.prod(-(-size // 4) for size in window.result)
    is_plain = window.taps == [3, 3] and window.strides == window.dilations == [1, 1]
    # For each pair of channels, a patch costs as much as 45 multiplications, and the weights 150.
    is_faster = 45 * patches + 150 < 9 * images * math.prod(window.result)
    return is_plain and is_faster and min(inputs, outputs) >= 16 and not inputs % (PANEL_WIDTH // 2)


def _by_group(side: Side, groups: int, constants: ConstantAnalysis) -> Weight:
    *window, outputs = side.value.type.shape
    split = arrays.reshape(side.value, [*window, groups, outputs // groups])
    grouped = Side.of(split, [len(window)], side.contracted)
    return Weight(grouped, is_packable=constants.can_replace(side.value))


def _rows(window: Window, image: Value, channels: int, merged: int) -> Fields:
    """Returns the parameters that say where each window lies in the padded image."""
    padded_lines, padded_width = map(
        sum, zip(window.before, window.image, window.after, strict=True)
    )
    line = padded_width * channels
    return {
        "m": image.type.shape[0] * window.result[0] * window.result[1],
        "height": window.result[0],
        "width": window.result[1],
        "image_stride": padded_lines * line,
        "y_stride": window.strides[0] * line,
        "x_stride": window.strides[1] * channels,
        "step_y": window.strides[0],
        "step_x": window.strides[1],
        "taps_y": window.taps[0],
        "taps_x": window.taps[1] // merged,
        "tap_y_stride": window.dilations[0] * line,
        "tap_x_stride": window.dilations[1] * channels,
        "lines": window.image[0] if any(window.before + window.after) else 0,
        "padded_lines": padded_lines,
        "top": window.before[0],
        "line_size": window.image[1] * channels,
        "padded_line_size": line,
        "left": window.before[1] * channels,
    }
