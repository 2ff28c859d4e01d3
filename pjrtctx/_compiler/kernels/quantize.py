"""Hands a quantisation that follows no kernel to elementwise.h. XLA rounds several times slower."""

import math

from pjrtctx._compiler.ir import arrays, mlir
from pjrtctx._compiler.ir.constants import ConstantAnalysis
from pjrtctx._compiler.ir.mlir import Operation
from pjrtctx._compiler.kernels import call, epilogue
from pjrtctx._kernels.native import Fields

LEAST_SIZE = 4096


def rewrite(op: Operation, constants: ConstantAnalysis) -> None:
    """`op` divides by the scale."""
    if op.result in constants or (size := math.prod(op.result.type.shape)) < LEAST_SIZE:
        return
    fused = epilogue.starting_with(op, columns := op.result.type.shape[-1])
    if fused and arrays.has_type(fused.result, *epilogue.BYTES):
        with mlir.rewriting(fused.result) as redirect:
            fields: Fields = {"rows": size // columns, "columns": columns}
            redirect(call.create("elementwise", fields, [], fused, [fused.result.type]))
        for each in reversed(fused.operations):
            call.detach(each)
