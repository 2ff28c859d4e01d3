"""Recognises attention, from its second matmul back to its first."""

import math
from collections.abc import Iterator
from itertools import permutations
from typing import NamedTuple

from pjrtctx._compiler.gpu.operands import HALVES, Heads, factor_of
from pjrtctx._compiler.ir import arrays, matmuls, mlir
from pjrtctx._compiler.ir.matmuls import Side
from pjrtctx._compiler.ir.mlir import Operation, Value
from pjrtctx._compiler.kernels import live
from pjrtctx._compiler.kernels.shares import Softmax, only_restates, softmax_behind

HIDDEN = -57344  # a score so low counts as masked; float16 and bfloat16 both hold this number
_TYPES = ("f32", *HALVES)


class Adjustment(NamedTuple):
    """Something that is done to the scores: `bias + s`, or `where(keeps == is_true, s, bias)`."""

    bias: Value
    scale: float  # by which the scores are multiplied afterwards
    keeps: Value | None = None
    is_true: bool = True


class Attention(NamedTuple):
    first: Operation
    second: Operation
    shares_come_first: bool
    order: list[int]  # of the axes of the adjustments and cleared rows, to make up `shape`
    shape: list[int]  # [items, heads, queries, keys]
    q: Heads
    k: Heads
    v: Heads
    scale: float
    adjustments: list[Adjustment]  # from first to last
    key_count: Value | None  # this and the next two are as in `Softmax`
    cleared_rows: list[Value]
    clears_nan: bool


class _Scores(NamedTuple):
    first: Operation
    scale: float
    adjustments: list[Adjustment]
    transposition: list[int] | None = None  # of the first matmul's result, before any adjustment


def ending_in(second: Operation) -> Attention | None:
    left, right = matmuls.sides(second)
    for shares, values in ((left, right), (right, left)):
        last = [shares.value.type.rank - 1]
        if shares.contracted == last and (softmax := softmax_behind(shares.value, _TYPES)):
            scores = _scores(softmax.scores)
            return scores and _attention(second, shares, values, softmax, scores)
    return None


def number(value: Value) -> float | None:
    """Does what `arrays.splat` does, also through conversions to float32."""
    op = mlir.producer(arrays.spread(value)[0], "stablehlo.convert")
    return number(op.operands[0]) if op and arrays.has_type(value, "f32") else arrays.splat(value)


def _scores(value: Value, scale: float = 1, depth: int = 24) -> _Scores | None:
    """Goes back to the first matmul, and collects what is done to its result."""
    if not depth or not (op := mlir.producer(value)):
        return None
    if op.name in matmuls.NAMES:
        return _Scores(op, scale, [])
    for x, factor, adjustments in _ways_back(op, scale):
        if len(mlir.users(x)) > 1 or not (found := _scores(x, factor, depth - 1)):
            continue
        if op.name != "stablehlo.transpose":
            return found._replace(adjustments=[*found.adjustments, *adjustments])
        is_fresh = x.type.shape == found.first.result.type.shape
        if is_fresh and not found.adjustments and not found.transposition:
            return found._replace(transposition=arrays.listed(op, "permutation"))
    return None


def _ways_back(op: Operation, scale: float) -> Iterator[tuple[Value, float, list[Adjustment]]]:
    """Yields each operand that may be the scores, their scale, and what `op` does to them."""
    if only_restates(op, _TYPES) or op.name == "stablehlo.transpose":
        yield op.operands[0], scale, []
    elif scaled := factor_of(op):
        yield scaled[0], scale * scaled[1], []
    elif op.name == "stablehlo.add":
        for x, bias in permutations(op.operands):
            yield x, scale, [Adjustment(bias, scale)]
    elif op.name == "stablehlo.select" and op.operands[0].type.rank:
        keeps, a, b = op.operands
        for x, fill, is_true in ((a, b, True), (b, a, False)):
            if (number(fill) or 0) * scale <= HIDDEN:
                yield x, scale, [Adjustment(fill, scale, keeps, is_true)]


def _attention(
    second: Operation, shares: Side, v: Side, softmax: Softmax, scores: _Scores
) -> Attention | None:
    """Checks that the axes fit together. The second matmul decides the order of the heads."""
    first, own = scores.first, softmax.scores.type.shape
    parts = (*(each.bias for each in scores.adjustments), *softmax.cleared_rows)
    written, *others = {tuple(each.type.shape) for each in parts} or {tuple(own)}
    order = list(range(len(written)))
    if list(written) == shares.value.type.shape:
        order = [*shares.batch, *shares.free, *shares.contracted]
    elif not shares.lies_as(*shares[1:]):
        return None
    sides = _sides(scores, order, list(written))
    if others or not sides or len(order) < 2 or first.block != second.block or 0 in written:
        return None
    (q, k), lengths = sides, [written[axis] for axis in order]
    items = lengths[0] if len(lengths) > 3 else 1
    shape = [items, math.prod(lengths[:-2]) // items, *lengths[-2:]]
    own_heads, keys, size = k.size(k.batch) // items, shape[3], q.size(q.contracted)
    if {own[-1], k.size(k.free), v.size(v.contracted)} != {keys} or not size * v.size(v.free):
        return None
    if {k.size(k.batch), v.size(v.batch)} != {items * own_heads} or shape[1] % own_heads:
        return None
    bare, sizes = live.unmasked(v.value, v.contracted, 0)
    if sizes and set(sizes.values()) == {softmax.key_count}:
        v = v._replace(value=bare)
    queries = Heads.of(q, q.free, q.contracted, [*shape[:3], size])
    keyed = Heads.of(k, k.free, k.contracted, [items, own_heads, keys, size])
    values = Heads.of(v, v.contracted, v.free, [items, own_heads, keys, v.size(v.free)])
    if not queries or not keyed or not values:
        return None
    return Attention(
        first=first,
        second=second,
        shares_come_first=shares.value == second.operands[0],
        order=order,
        shape=shape,
        q=queries,
        k=keyed,
        v=values,
        scale=scores.scale * queries.view.scale * keyed.view.scale,
        adjustments=scores.adjustments,
        key_count=softmax.key_count,
        cleared_rows=softmax.cleared_rows,
        clears_nan=softmax.clears_nan,
    )


def _sides(scores: _Scores, order: list[int], written: list[int]) -> tuple[Side, Side] | None:
    """Returns the queries and the keys, with their axes in the order that the shares have."""
    (left, right), result = matmuls.sides(scores.first), scores.first.result.type.shape
    if not scores.transposition and order == sorted(order):
        return left, right
    moves = scores.transposition or range(len(result))
    if [result[axis] for axis in moves] != written:
        return None
    axes, count = [moves[axis] for axis in order], len(left.batch)
    lefts = dict(enumerate(left.free, count))
    rights = dict(enumerate(right.free, count + len(lefts)))
    batch, free, last = axes[:count], axes[count:-1], axes[-1:]
    (q, rows), (k, columns) = sorted(
        [(left, lefts), (right, rights)], key=lambda x: last[0] in x[1]
    )
    if sorted(free) != list(rows) or last != list(columns):
        return None
    return (
        q._replace(batch=[q.batch[at] for at in batch], free=[rows[at] for at in free]),
        k._replace(batch=[k.batch[at] for at in batch]),
    )
