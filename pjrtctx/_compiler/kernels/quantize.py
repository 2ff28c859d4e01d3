"""Hands a quantisation that follows no kernel to elementwise.h. XLA rounds several times slower."""

import math

from pjrtctx._compiler.ir import arrays, mlir
from pjrtctx._compiler.ir.constants import ConstantAnalysis
from pjrtctx._compiler.ir.mlir import Operation, Value
from pjrtctx._compiler.kernels import call, epilogue, live
from pjrtctx._compiler.kernels.live import Span
from pjrtctx._kernels.native import Fields

LEAST_SIZE = 4096
_CENTRING = "stablehlo.convert", "stablehlo.subtract"


def rewrite_dynamic(op: Operation, constants: ConstantAnalysis) -> None:
    """A scale that the run works out from a kernel's result cannot be in that kernel's epilogue."""
    if op.operands[1] not in constants and not arrays.varying_axes(op.operands[1]):
        rewrite(op, constants)


def rewrite(op: Operation, constants: ConstantAnalysis) -> None:
    """`op` divides by the scale."""
    if op.result in constants or math.prod(op.result.type.shape) < LEAST_SIZE:
        return
    fused = epilogue.starting_with(op, columns := op.result.type.shape[-1])
    if not fused or not arrays.has_type(result := fused.result, *epilogue.BYTES):
        return
    rows = math.prod(result.type.shape) // columns
    spans = [*[Span(1)] * 3, *(_spans(result, columns) or [Span(rows)])][-3:]
    fields: Fields = dict(zip(("images", "height", "width"), (x.room for x in spans), strict=True))
    with mlir.rewriting(result) as redirect:
        fields["columns"] = columns
        redirect(call.create("elementwise", fields, [], fused, [result.type], spans))
    for each in reversed(fused.operations):
        call.detach(each)


def _spans(result: Value, columns: int) -> list[Span]:
    """Returns the real rows, if the only use of the bytes masks all the others."""
    value, axes = result, range(result.type.rank - 1)
    while len(users := mlir.users(value)) == 1 and users[0].name in _CENTRING:
        value = users[0].result
    last = live.after_masks(value)
    sizes = live.masks(last, axes)[1] if last != value else {}
    are_ready = all(
        (maker := mlir.producer(size)) is None
        or (maker.block == result.owner.operation.block and maker.is_before_in_block(result.owner))
        for size in sizes.values()
    )
    return live.spans(result, axes, sizes) if are_ready and result.type.shape[-1] == columns else []
