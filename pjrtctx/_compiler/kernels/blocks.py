"""Hands the products of ONNX's MatMulNBits and QMoE to the kernel in matmul.h.

The trace leaves a custom call for each, because the file's own words are what the kernel reads.
"""

from pjrtctx._compiler.ir import arrays, mlir
from pjrtctx._compiler.ir.constants import ConstantAnalysis
from pjrtctx._compiler.ir.mlir import Operation, Value, ir
from pjrtctx._compiler.kernels import call, live
from pjrtctx._compiler.kernels.live import Span
from pjrtctx._compiler.optimize.hoist import required
from pjrtctx._kernels import layouts, parameters
from pjrtctx._kernels.native import PANEL_WIDTH
from pjrtctx._kernels.parameters import BLOCK_MATMULS
from pjrtctx._types.errors import CompileError


def rewrite(op: Operation, constants: ConstantAnalysis) -> None:
    if (name := mlir.target(op)) not in BLOCK_MATMULS:
        return
    a, b, scales, *zeros = op.operands
    *rows, k = a.type.shape
    # The matrix of an expert comes packed already, as [panels, words, PANEL_WIDTH, 4].
    is_packed = len(b.type.shape) == 4
    n, count = op.result.type.shape[-1], scales.type.shape[1]
    length = b.type.shape[1] * (4 if is_packed else 1)
    factors = [n // PANEL_WIDTH, count, PANEL_WIDTH] if is_packed else [n, count]
    shapes = [each.type.shape for each in (op.result, scales, *zeros)]
    is_typed = all(arrays.has_type(x, "f32") for x in (a, op.result, scales, *zeros))
    fits = shapes == [[*rows, n], *[factors] * (1 + len(zeros))] and arrays.nbytes(b) == n * length
    if not is_typed or not fits or (is_packed and n % PANEL_WIDTH):
        raise CompileError(f"the custom call name {name} is reserved")
    with ir.InsertionPoint(op):
        a, sizes = live.unmasked(a, range(len(rows)))
        spans, scales = live.spans(a, range(len(rows)), sizes), _narrowest(scales)
        middle = arrays.filled(2 ** (8 * length // k - 1), a, [PANEL_WIDTH])
        packed = [b, scales, *zeros]
        if not is_packed:
            packed[0] = arrays.reshape(b, [n, length // 4, 4])
            packed = [required(layouts.columns(arrays, each)) for each in packed]
    _, height, width = (span.room for span in [*spans, *[Span(1)] * 3][:3])
    fields = parameters.product(1, int(arrays.nbytes(a)) // (4 * k), n, k, height, width)
    fields |= parameters.blocks(k, length, count, bool(zeros), rounds=BLOCK_MATMULS.index(name))
    fields["scale_type"] = call.FLOAT_TYPES[str(scales.type.element_type)]
    operands = [a, *packed, middle][:4]
    call.replace(op.result, "matmul", fields, operands, spans=spans)
    call.detach(op)


def _narrowest(scales: Value) -> Value:
    op = mlir.producer(arrays.unreshaped(scales), "stablehlo.convert")
    is_widened = op and arrays.has_type(op.operands[0], *call.FLOAT_TYPES)
    return arrays.reshape(op.operands[0], scales.type.shape) if op and is_widened else scales
