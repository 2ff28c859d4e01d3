"""The kernel table. table.h lists the handlers that these kernels call.

Kernels take their sums in another order than XLA does, which changes rounding.
"""

from collections.abc import Callable
from typing import NamedTuple

from pjrtctx._compiler.ir import matmuls
from pjrtctx._compiler.ir.constants import ConstantAnalysis
from pjrtctx._compiler.ir.mlir import Operation
from pjrtctx._compiler.kernels import (
    attention,
    blocks,
    convolution,
    depthwise,
    matmul,
    plain,
    quantize,
    rows,
)


class Kernel(NamedTuple):
    name: str
    operations: tuple[str, ...]  # where its pattern can start
    rewrite: Callable[[Operation, ConstantAnalysis], None]  # which leaves alone what it declines


# An earlier kernel has the first choice.
KERNELS = (
    Kernel("attention", matmuls.NAMES, attention.rewrite),
    Kernel("limited attention", ("stablehlo.custom_call",), attention.rewrite_limited),
    Kernel("softmax", ("stablehlo.divide",), rows.rewrite_softmax),
    Kernel("normalization", ("stablehlo.multiply", "stablehlo.divide"), rows.rewrite_normalization),
    Kernel("dynamic quantize", ("stablehlo.divide",), quantize.rewrite_dynamic),
    Kernel("depthwise", ("stablehlo.convolution",), depthwise.rewrite),
    Kernel("convolution", ("stablehlo.convolution",), convolution.rewrite),
    Kernel("blocks", ("stablehlo.custom_call",), blocks.rewrite),
    Kernel("plain", ("stablehlo.custom_call",), plain.rewrite),
    Kernel("matmul", matmuls.NAMES, matmul.rewrite),
    Kernel("pool", ("stablehlo.reduce_window",), depthwise.rewrite_pool),
    Kernel("reduction", ("stablehlo.reduce",), rows.rewrite_reduction),
    Kernel("quantize", ("stablehlo.divide",), quantize.rewrite),
)
