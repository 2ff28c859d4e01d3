"""Hands a matmul, a softmax and another matmul to the kernel in attention.h."""

import math
from typing import NamedTuple

from pjrtctx._compiler.ir import arrays, matmuls, mlir
from pjrtctx._compiler.ir.constants import ConstantAnalysis
from pjrtctx._compiler.ir.matmuls import Side
from pjrtctx._compiler.ir.mlir import Operation, Value, ir
from pjrtctx._compiler.kernels import call, epilogue, rows
from pjrtctx._compiler.kernels.expressions import Fields
from pjrtctx._compiler.kernels.strides import View

LEAST_QUERIES = 6  # with fewer, packing the keys and values costs more than the arithmetic


class _Second(NamedTuple):
    op: Operation
    shares: Side
    values: Side


def rewrite(op: Operation, constants: ConstantAnalysis) -> None:
    if not matmuls.is_ordinary(op, constants) or not _is_float32(op):
        return
    q, k = matmuls.sides(op)
    items, m, n, depth = q.size(q.batch), q.size(q.free), k.size(k.free), q.size(q.contracted)
    if m < LEAST_QUERIES or not items * n * depth:
        return
    fused = epilogue.following(op.result, n)
    second = _second_matmul(fused.result, constants)
    if second is None or list(map(second.shares.size, second.shares[1:])) != [items, m, n]:
        return
    v, heads = second.values, q.size(q.batch[-1:])
    if v.size(v.batch[-1:]) != heads or not (size := v.size(v.free)):
        return
    fields: Fields = {
        "items": items // heads,
        "heads": heads,
        "m": m,
        "columns": n,
        "depth": depth,
        "size": size,
    }
    with mlir.rewriting(second.op.result) as redirect:
        operands = []
        for name, side, axes in (("q", q, q[2:]), ("k", k, k[:1:-1]), ("v", v, v[:1:-1])):
            base, start, strides = _strided(side, *axes, needs_plain_rows=name == "q")
            keys = ("start", "item", "head", "row", "column")[: 4 if name == "q" else 5]
            fields |= {f"{name}_{key}": n for key, n in zip(keys, (start, *strides), strict=False)}
            operands.append(base)
        type = ir.RankedTensorType.get([items // heads, m, heads, size], ir.F32Type.get())
        result = call.create("attention", fields, operands, fused, [type])
        shares_first = second.shares.value == second.op.operands[0]
        moved = arrays.transpose(result, [0, 2, 1, 3] if shares_first else [0, 2, 3, 1])
        redirect(arrays.reshape(moved, second.op.result.type.shape))
    call.detach(second.op)


def _is_float32(op: Operation) -> bool:
    return all(arrays.has_type(value, "f32") for value in (*op.operands, op.result))


def _second_matmul(scores: Value, constants: ConstantAnalysis) -> _Second | None:
    """Finds the matmul that is the only user of the softmax of `scores`."""
    if len(users := mlir.users(scores)) != 2:
        return None
    value = next((each.result for each in users if each.name == "stablehlo.subtract"), None)
    for name in ("stablehlo.exponential", "stablehlo.divide"):
        value = value and next(
            (each.result for each in mlir.users(value) if each.name == name), None
        )
    if value is None or (x := rows.softmax_input(value)) is None or x != scores:
        return None
    columns = scores.type.shape[-1]
    while len(users := mlir.users(value)) == 1 and users[0].name == "stablehlo.reshape":
        value = users[0].result
    if len(users) != 1 or not matmuls.is_ordinary(op := users[0], constants) or not _is_float32(op):
        return None
    shares, values = matmuls.sides(op)[:: 1 if op.operands[0] == value else -1]
    is_plain = shares.lies_as(*shares[1:]) and shares.size(shares.contracted) == columns
    return (
        _Second(op, shares, values)
        if is_plain and op.block == scores.owner.operation.block
        else None
    )


def _strided(
    side: Side, rows: list[int], columns: list[int], needs_plain_rows: bool
) -> tuple[Value, int, list[int]]:
    """Returns an array, and where in it the side's [items, heads, rows, columns] lie."""
    groups = side.batch[:-1], side.batch[-1:], rows, columns
    order, shape = [axis for group in groups for axis in group], list(map(side.size, groups))
    view = View.of(side.value).transposed(order).reshaped(shape)
    if view is None or (needs_plain_rows and view.strides[-1] != 1):
        return side.arranged(*groups), 0, [math.prod(shape[at + 1 :]) for at in range(4)]
    return view.base, view.start, view.strides
