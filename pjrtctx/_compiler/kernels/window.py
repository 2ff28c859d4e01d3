"""Reads the geometry of a convolution or a pooling window, over a channels-last image."""

from pjrtctx._compiler.ir.arrays import listed
from pjrtctx._compiler.ir.mlir import Operation
from pjrtctx._compiler.optimize import channels_last
from pjrtctx._kernels.parameters import Window


def of_convolution(op: Operation) -> Window | None:
    """Returns None for a convolution of a kind that no kernel takes."""
    image, kernel = (value.type.shape for value in op.operands)
    spatial = len(image) - 2
    padding = listed(op, "padding", [0, 0] * spatial)
    if (
        spatial not in (1, 2)
        or 0 in (*image, *kernel, *op.result.type.shape)
        or op.attributes["dimension_numbers"] != channels_last.dimension_numbers(spatial + 2)
        or max([op.attributes["batch_group_count"].value, *listed(op, "lhs_dilation")]) > 1
        or any(listed(op, "window_reversal"))
        or min(padding) < 0
    ):
        return None
    steps = listed(op, "window_strides"), listed(op, "rhs_dilation")
    sizes = image[1:-1], op.result.type.shape[1:-1], kernel[:-2]
    return Window.padded(*sizes, *steps, padding=padding)


def of_pool(op: Operation) -> Window | None:
    """Returns None for a `reduce_window` that does not go over the pixels of an image."""
    image, rank = op.operands[0].type.shape, op.result.type.rank
    names = "window_dimensions", "window_strides", "window_dilations"
    steps = [listed(op, name, [1] * rank) for name in names]
    padding = listed(op, "padding", [0, 0] * rank)
    if (
        rank not in (3, 4)
        or 0 in (*image, *op.result.type.shape)
        or any(each[0] != 1 or each[-1] != 1 for each in steps)
        or max(listed(op, "base_dilations", [1])) > 1
        or any(padding[:2] + padding[-2:])
        or min(padding) < 0
    ):
        return None
    sizes = (each[1:-1] for each in (image, op.result.type.shape, *steps))
    return Window.padded(*sizes, padding=padding[2:-2])
