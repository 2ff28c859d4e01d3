"""Hands a matmul, a softmax and another matmul to the kernel in attention.h."""

import math
from itertools import islice, permutations, product
from typing import NamedTuple

from pjrtctx._compiler.ir import arrays, matmuls, mlir
from pjrtctx._compiler.ir.constants import ConstantAnalysis
from pjrtctx._compiler.ir.matmuls import Side
from pjrtctx._compiler.ir.mlir import Operation, Value, ir
from pjrtctx._compiler.kernels import call, epilogue, live
from pjrtctx._compiler.kernels.live import Span
from pjrtctx._compiler.kernels.shares import softmax_behind
from pjrtctx._compiler.kernels.strides import View
from pjrtctx._kernels import parameters
from pjrtctx._kernels.expressions import bits
from pjrtctx._kernels.native import Fields
from pjrtctx._types.errors import CompileError

FEW_QUERIES = 5  # attention.h has the same number
MAX_BETWEEN = 40  # operations from the scores to the second matmul


class _Second(NamedTuple):
    op: Operation
    shares: Side
    values: Side
    keys: Value | None  # their real number
    clears_nan: bool


def rewrite(op: Operation, constants: ConstantAnalysis) -> None:
    if not matmuls.is_ordinary(op, constants) or not _is_float32(op):
        return
    q, k = matmuls.sides(op)
    items, m, n, depth = q.size(q.batch), q.size(q.free), k.size(k.free), q.size(q.contracted)
    if not items * m * n * depth:
        return
    fused = epilogue.following(op.result, n)
    second = _second_matmul(fused.result, constants)
    if second is None or list(map(second.shares.size, second.shares[1:])) != [items, m, n]:
        return
    v, heads = second.values, q.size(q.batch[-1:])
    if v.size(v.batch[-1:]) != heads or not (size := v.size(v.free)):
        return
    with ir.InsertionPoint(op):
        value, sizes = live.unmasked(q.value, [*q.batch, *q.free])
        q = q._replace(value=value)
    with ir.InsertionPoint(second.op):
        v = v._replace(value=live.unmasked(v.value, [*v.batch, *v.free, *v.contracted])[0])
    if (cache := _cache(k, v, heads, m <= FEW_QUERIES)) is None and m <= FEW_QUERIES:
        return
    fields: Fields = {"items": items // heads, "heads": heads, "m": m, "columns": n}
    fields |= {"depth": depth, "size": size, "clears_nan": second.clears_nan}
    spans = [_span(q, q.batch[:-1], sizes), _span(q, q.free, sizes), Span(n, second.keys)]
    with mlir.rewriting(second.op.result) as redirect:
        keys, values, group = cache or (
            _copied(k, k.contracted, k.free),
            _copied(v, v.contracted, v.free),
            1,
        )
        queries = _arranged(View.of(q.value), q, q.free, q.contracted, 1)
        if queries is None or queries.strides[-1] != 1:
            queries = _copied(q, q.free, q.contracted)
        for name, (view, strides) in zip("qkv", (queries, keys, values), strict=True):
            names = ("start", "item", "head", "row", "column")[: 4 if name == "q" else 5]
            fields |= {
                f"{name}_{key}": n for key, n in zip(names, (view.start, *strides), strict=False)
            }
        fields |= {"group": group, "k_scale": bits(keys.view.scale)}
        fields["type"] = call.FLOAT_TYPES[str(keys.view.base.type.element_type)]
        operands = [each.view.base for each in (queries, keys, values)]
        type = ir.RankedTensorType.get([items // heads, m, heads, size], ir.F32Type.get())
        result = call.create("attention", fields, operands, fused, [type], spans)
        shares_first = second.shares.value == second.op.operands[0]
        moved = arrays.transpose(result, [0, 2, 1, 3] if shares_first else [0, 2, 3, 1])
        redirect(arrays.reshape(moved, second.op.result.type.shape))
    call.detach(second.op)


def rewrite_limited(op: Operation, constants: ConstantAnalysis) -> None:
    """Takes the custom call that a trace leaves for a decoder's attention."""
    if mlir.target(op) != parameters.LIMITED_ATTENTION:
        return
    q, k, v, limits, sinks = op.operands
    (items, m, heads, depth), (_, shared, n, size) = q.type.shape, v.type.shape
    kind = str(k.type.element_type)
    wanted = [
        f"tensor<{items}x{shared}x{n}x{depth}x{kind}>",
        f"tensor<{items}x{shared}x{n}x{size}x{kind}>",
        f"tensor<{items}x{m}x2xi32>",
        f"tensor<{heads}xf32>",
        f"tensor<{items}x{m}x{heads}x{size}xf32>",
    ]
    types = [str(each.type) for each in (k, v, limits, sinks, op.result)]
    if (
        types != wanted
        or kind not in call.FLOAT_TYPES
        or not arrays.has_type(q, "f32")
        or heads % shared
    ):
        raise CompileError(f"the custom call name {parameters.LIMITED_ATTENTION} is reserved")
    fields = parameters.limited_attention(q.type.shape, k.type.shape, size) | {
        "type": call.FLOAT_TYPES[kind]
    }
    with mlir.rewriting(op.result) as redirect:
        q, sizes = live.unmasked(q, [0, 1])
        spans = [Span(items, sizes.get(0)), Span(m, sizes.get(1)), Span(n)]
        operands, plain = [q, k, v, limits, sinks], epilogue.Epilogue(op.result, [], [], [])
        redirect(call.create("attention", fields, operands, plain, [op.result.type], spans))
    call.detach(op)


def _is_float32(op: Operation) -> bool:
    return all(arrays.has_type(value, "f32") for value in (*op.operands, op.result))


def _second_matmul(scores: Value, constants: ConstantAnalysis) -> _Second | None:
    """Finds the matmul that is the only user of the softmax of `scores`."""
    op = _next_matmul(scores)
    if not op or not matmuls.is_ordinary(op, constants) or not _is_float32(op):
        return None
    if len(mlir.users(live.after_masks(scores))) != 2 or op.block != scores.owner.operation.block:
        return None
    for shares, values in permutations(matmuls.sides(op)):
        found = softmax_behind(shares.value, ["f32"], skips_padding=True)
        is_plain = shares.lies_as(*shares[1:])
        if found and found.scores == scores and not found.cleared_rows and is_plain:
            return _Second(op, shares, values, found.key_count, found.clears_nan)
    return None


def _next_matmul(value: Value) -> Operation | None:
    pending = list(dict.fromkeys(mlir.users(value)))
    for op in islice(pending, MAX_BETWEEN):
        if op.name in matmuls.NAMES:
            return op
        pending += (each for x in op.results for each in mlir.users(x) if each not in pending)
    return None


def _span(side: Side, axes: list[int], sizes: live.Sizes) -> Span:
    found = live.spans(side.value, axes, sizes)
    return found[0] if len(found) == 1 else Span(side.size(axes))


class _Operand(NamedTuple):
    view: View
    strides: list[int]  # of its items, heads, rows and columns


def _arranged(
    view: View, side: Side, rows: list[int], columns: list[int], group: int
) -> _Operand | None:
    """With a `group` above 1, that many heads in a row must be the same."""
    groups = side.batch[:-1], side.batch[-1:], rows, columns
    items, heads, *rest = map(side.size, groups)
    view = view.transposed([axis for each in groups for axis in each])
    strides = view.strides([items, heads // group, group, *rest])
    if strides is None or (group > 1 and strides[2]):
        return None
    return _Operand(view, [*strides[:2], *strides[3:]])


def _copied(side: Side, rows: list[int], columns: list[int]) -> _Operand:
    groups = side.batch[:-1], side.batch[-1:], rows, columns
    shape = list(map(side.size, groups))
    strides = [math.prod(shape[at + 1 :]) for at in range(4)]
    return _Operand(View.whole(side.arranged(*groups)), strides)


def _cache(k: Side, v: Side, heads: int, is_few: bool) -> tuple[_Operand, _Operand, int] | None:
    """Returns the keys and values where they lie, and the number of heads that share each."""
    for widens, group in product((True, False), range(heads, 0, -1)):
        if heads % group:
            continue
        keys = _arranged(View.of(k.value, widens, scales=True), k, k.contracted, k.free, group)
        values = _arranged(View.of(v.value, widens), v, v.contracted, v.free, group)
        if (
            keys
            and values
            and keys.view.base.type.element_type == values.view.base.type.element_type
        ):
            is_by_token = keys.strides[2] == values.strides[3] == 1
            if is_by_token or (not is_few and arrays.has_type(keys.view.base, "f32")):
                return keys, values, group
    return None
