"""The static forms of operators that count or search. A count is computed at an upper bound."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from pjrtctx._graph.operators import lookups
from pjrtctx._graph.operators.indexing import take
from pjrtctx._graph.operators.table import ML, require_shape, static
from pjrtctx._graph.traced import jnp, lax
from pjrtctx._graph.traced.arrays import filled, fitted, padded, ranged
from pjrtctx._graph.traced.context import TracedContext
from pjrtctx._graph.values import Known, Value, is_known
from pjrtctx._graph.varying import sizes

SHORTLIST = 256  # candidates of one class, which are then compared only with each other


def _true_first(mask: Value, context: TracedContext) -> Value:
    """Returns the places of the true elements of a mask, among its own and its padding's."""
    flat = jnp.asarray(filled(mask, False)).ravel()
    ranks = jnp.where(flat, flat.cumsum(dtype=np.int32) - 1, len(flat))
    places = jnp.zeros(len(flat), np.int64).at[ranks].set(jnp.arange(len(flat)), mode="drop")
    return ranged(places, [context.count(flat.sum(), len(flat))])


@static("NonZero")
def nonzero(x: Value, *, context: TracedContext) -> Value:
    places, shape = _true_first(x != 0, context), padded(x).shape or (1,)
    indices = jnp.stack(jnp.unravel_index(padded(places), shape))
    return ranged(indices, [len(shape), *places.shape])


@static("Compress")
def compress(
    x: Value, condition: Value, *, axis: int | None = None, context: TracedContext
) -> Value:
    x, axis = (x.ravel(), 0) if axis is None else (x, axis % x.ndim)
    if not sizes.is_same(condition.shape[0], x.shape[axis]):
        condition = jnp.index(condition, slice(x.shape[axis]))
    if is_known(condition):
        return take(x, np.flatnonzero(condition), axis)
    return take(x, _true_first(condition, context), axis)


@static("Unique")
def unique(
    x: Value, *, axis: int | None = None, sorted: int = 1, context: TracedContext
) -> tuple[Value, ...]:
    x, axis = (x.ravel(), 0) if axis is None else (x, axis % x.ndim)
    size, extent = x.shape[axis], padded(x).shape[axis]
    whole = take(x, filled(ranged(jnp.arange(extent), [size]), 0), axis)  # padded with the first
    _, firsts, inverse, counts = jnp.unique(whole, True, True, True, axis, size=extent)
    inverse = inverse.ravel()
    counts = counts.at[inverse[:1]].add(jnp.asarray(size - extent, counts.dtype))
    count = context.count((counts > 0).sum(), extent)
    if not sorted:
        order = jnp.argsort(jnp.where(counts > 0, firsts, extent))
        firsts, counts, inverse = firsts[order], counts[order], jnp.argsort(order)[inverse]
    firsts, counts = (ranged(each.astype(np.int64), [count]) for each in (firsts, counts))
    return take(x, firsts, axis), firsts, ranged(inverse.astype(np.int64), [size]), counts


@static("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    most: Known = None,
    iou_threshold: Value = None,
    score_threshold: Value = None,
    *,
    center_point_box: int = 0,
    context: TracedContext,
) -> Value:
    require_shape("list of boxes", boxes, [scores.shape[0], scores.shape[2], 4])
    images, classes, size = padded(scores).shape
    boxes = fitted(padded(boxes), (images, size, 4))
    limit = min(max(0 if most is None else int(most.item()), 0), size)
    if not limit * images * classes:
        return np.zeros((0, 3), np.int64)
    a, b = jnp.asarray(boxes[..., :2]).mT, jnp.asarray(boxes[..., 2:]).mT
    lows, highs = (
        (a - b / 2, a + b / 2) if center_point_box else (jnp.minimum(a, b), jnp.maximum(a, b))
    )
    overlap = 0 if iou_threshold is None else iou_threshold.reshape(())
    corners = lows, highs, (highs - lows).prod(axis=1)
    is_candidate = (
        scores == scores if score_threshold is None else scores > score_threshold.reshape(())
    )
    scores = jnp.where(is_candidate, jnp.maximum(scores, jnp.finfo(scores.dtype).min), -np.inf)
    scores = filled(scores, -np.inf)

    def select(row: Value, state: tuple[Value, Value]) -> tuple[Value, Value]:
        """Appends the boxes of one image and class. The work goes with the number that it keeps."""
        image, kind = row // classes, row % classes
        own, own_boxes = scores[image, kind], [each[image] for each in corners]
        among = partial(_suppress, own_boxes, overlap, (image, kind), state[1] + limit)
        if size > 4 * SHORTLIST:  # most boxes are usually below the threshold
            found = (own > -np.inf).sum()
            is_short, none = (found > 0) & (found <= SHORTLIST), jnp.zeros(SHORTLIST, np.int32)
            places = lax.cond(is_short, lambda: lax.top_k(own, SHORTLIST, -np.inf), lambda: none)
            state = among(places, jnp.where(is_short, own[places], -np.inf), state)
            own = jnp.where(is_short, -np.inf, own)
        return among(slice(None), own, state)

    start = jnp.zeros((images * classes * limit, 3), np.int64), np.int64(0)
    selected, count = lax.fori_loop(np.int64(0), np.int64(images * classes), select, start)
    return ranged(selected, [context.count(count, len(selected)), 3])


def _suppress(
    boxes: Sequence[Value],
    overlap: Value,
    label: tuple[Value, Value],
    end: Value,
    places: Value,
    scores: Value,
    state: tuple[Value, Value],
) -> tuple[Value, Value]:
    """Appends the best of the boxes at `places` that overlap little, until there are `end` rows."""
    low, high, area = (each[..., places] for each in boxes)

    def keep_best(state: tuple[Value, ...]) -> tuple[Value, ...]:
        selected, count, left = state
        best = left.argmax()
        sides = jnp.minimum(high, high[:, best, None]) - jnp.maximum(low, low[:, best, None])
        shared = jnp.maximum(sides[0], 0) * jnp.maximum(sides[1], 0)
        is_gone = shared / (area + area[best] - shared) > overlap
        is_gone |= jnp.arange(len(left)) == best
        box = best if isinstance(places, slice) else places[best]
        selected = selected.at[count].set(jnp.stack([*label, box]))
        return selected, count + 1, jnp.where(is_gone, -np.inf, left)

    def has_more(now: tuple[Value, ...]) -> Value:
        return (now[1] < end) & (now[2].max() > -np.inf)

    selected, count, _ = lax.while_loop(has_more, keep_best, (*state, scores))
    return selected, count


@static("LabelEncoder", ML)
def label_encoder(x: Value, **given: Any) -> Value:
    keys, values = lookups.listed(given, "keys"), lookups.listed(given, "values")
    y = lookups.mapping(keys, values, lookups.label_default(given, values.dtype))(padded(x))
    return ranged(y, x.shape)
