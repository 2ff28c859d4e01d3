"""Hands convolutions to the matmul kernel, which reads each window of the image as a row."""

from pjrtctx._compiler.ir import arrays
from pjrtctx._compiler.ir.constants import ConstantAnalysis
from pjrtctx._compiler.ir.matmuls import Side
from pjrtctx._compiler.ir.mlir import Operation, ir
from pjrtctx._compiler.kernels import call, live, matmul, packing
from pjrtctx._compiler.kernels.packing import Weight
from pjrtctx._compiler.kernels.window import of_convolution
from pjrtctx._kernels import parameters

FEW_CHANNELS = 4


def rewrite(op: Operation, constants: ConstantAnalysis) -> None:
    if op.result in constants or (window := of_convolution(op)) is None:
        return
    image, kernel = op.operands
    groups = op.attributes["feature_group_count"].value
    *_, inputs, outputs = kernel.type.shape
    if window.runs(groups) > parameters.MAX_TAPS:
        return
    with ir.InsertionPoint(op):
        image, sizes = live.unmasked(image, range(image.type.rank - 1), 0)
        spans = live.of_image(image, sizes)
        side = Side.of(kernel, [], list(range(kernel.type.rank - 1)))
        weight = packing.find(side, constants)
        if groups == 1 and matmul.is_integer(op, image, weight):
            # Channels that are added would count in the sum of a window that meets the padding.
            takes_quads = packing.is_centred(weight) or not inputs % 4
            image, count, fields, operands = matmul.in_words(image, weight, inputs, takes_quads)
            image = arrays.pad_to_multiple(image, image.type.rank - 1, count)
            inputs = -(-inputs // count)
        elif matmul.is_float(op):
            image = arrays.cast(image, "f32")
            if groups > 1:
                weight = _by_group(side, groups, constants)
            fields, operands = matmul.right_side(weight, side)
        else:
            return
    fields = parameters.convolution(window, image.type.shape[0], inputs, outputs, groups, fields)
    size = image.type.shape[0] * int(fields["image_stride"])
    source, order = arrays.untransposed(image)
    is_in_planes = order == [0, *range(2, len(order)), 1] and source.type.shape[1] <= FEW_CHANNELS
    if is_in_planes and arrays.has_type(image, "f32") and not fields["is_for_winograd"]:
        image = source  # a picture, which the kernel transposes as it pads it
        fields |= {"planes": source.type.shape[1], "lines": window.image[0]}
    scratch = [ir.RankedTensorType.get([size], ir.F32Type.get())] if fields["lines"] else []
    call.replace(op.result, "matmul", fields, [image, *operands], scratch, spans)


def _by_group(side: Side, groups: int, constants: ConstantAnalysis) -> Weight:
    *window, outputs = side.value.type.shape
    split = arrays.reshape(side.value, [*window, groups, outputs // groups])
    grouped = Side.of(split, [len(window)], side.contracted)
    return Weight(grouped, is_packable=constants.can_replace(side.value))
