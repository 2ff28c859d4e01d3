"""The geometry of a convolution or a pooling window, over a channels-last image."""

from typing import NamedTuple, Self

from pjrtctx._compiler.ir.arrays import listed
from pjrtctx._compiler.ir.mlir import Operation
from pjrtctx._compiler.optimize import channels_last

MAX_TAPS = 256  # matmul.h has the same number


class Window(NamedTuple):
    """Each field has the vertical and then the horizontal value. A sequence is a one-line image."""

    image: list[int]
    result: list[int]
    taps: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[int]
    after: list[int]

    @classmethod
    def of_convolution(cls, op: Operation) -> Self | None:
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
        return cls.padded(*sizes, *steps, padding=padding)

    @classmethod
    def padded(cls, *sizes: list[int], padding: list[int]) -> Self:
        padding = [0] * (4 - len(padding)) + padding
        both = [[1] * (2 - len(each)) + each for each in sizes]
        return cls._make([*both, padding[0::2], padding[1::2]])
