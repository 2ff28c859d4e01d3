"""Operators whose results have a size that depends on data. Each computes at an upper bound."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from pjrtctx._formats.onnx.operators.indexing import take
from pjrtctx._formats.onnx.operators.table import (
    operator,
)
from pjrtctx._formats.onnx.values import Bounded, Known, Value, is_known


def _true_first(mask: Value) -> tuple[Value, Value]:
    """Returns the places of a vector's true elements, padded with zeros, and their number."""
    mask = jnp.asarray(mask)
    ranks = jnp.where(mask, jnp.cumsum(mask) - 1, len(mask))
    return jnp.zeros(len(mask), np.int64).at[ranks].set(
        jnp.arange(len(mask)), mode="drop"
    ), mask.sum()


@operator("NonZero")
def nonzero(x: Value, *, xp: Any) -> Value:
    if xp is np:
        return np.array(np.nonzero(np.atleast_1d(x)), np.int64)
    places, count = _true_first(x.ravel() != 0)
    return Bounded(jnp.stack(jnp.unravel_index(places, x.shape or (1,))), 1, count)


@operator("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None, xp: Any) -> Value:
    x, axis = (x.ravel(), 0) if axis is None else (x, axis % x.ndim)
    condition = condition[: x.shape[axis]]
    if is_known(condition):
        return xp.take(x, np.flatnonzero(condition), axis)
    places, count = _true_first(condition)
    return Bounded(take(x, places, axis), axis, count)


@operator("Unique")
def unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> tuple[Value, ...]:
    x, axis = (x.ravel(), 0) if axis is None else (x, axis % x.ndim)
    size = x.shape[axis]
    _, firsts, inverse, counts = jnp.unique(x, True, True, True, axis, size=size)
    inverse, count = inverse.ravel(), (counts > 0).sum()
    if not sorted:
        order = jnp.argsort(jnp.where(counts > 0, firsts, size))
        firsts, counts, inverse = firsts[order], counts[order], jnp.argsort(order)[inverse]
    firsts, inverse, counts = (each.astype(np.int64) for each in (firsts, inverse, counts))
    values = Bounded(take(x, firsts, axis), axis, count)
    return values, Bounded(firsts, 0, count), inverse, Bounded(counts, 0, count)


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    most: Known = None,
    iou_threshold: Value = None,
    score_threshold: Value = None,
    *,
    center_point_box: int = 0,
) -> Value:
    images, classes, size = scores.shape
    limit = min(max(0 if most is None else most.item(), 0), size)
    if not limit * images * classes:
        return np.zeros((0, 3), np.int64)
    a, b = jnp.asarray(boxes[..., :2]).mT, jnp.asarray(boxes[..., 2:]).mT
    lows, highs = (
        (a - b / 2, a + b / 2) if center_point_box else (jnp.minimum(a, b), jnp.maximum(a, b))
    )
    areas, overlap = (
        (highs - lows).prod(axis=1),
        0 if iou_threshold is None else iou_threshold.reshape(()),
    )
    is_candidate = (
        scores == scores if score_threshold is None else scores > score_threshold.reshape(())
    )
    scores = jnp.where(is_candidate, jnp.maximum(scores, jnp.finfo(scores.dtype).min), -np.inf)

    def select(row: Value, state: tuple[Value, Value]) -> tuple[Value, Value]:
        """Appends the boxes of one image and class. The work goes with the number that it keeps."""
        image, kind = row // classes, row % classes
        low, high, area = lows[image], highs[image], areas[image]

        def keep_best(state: tuple[Value, ...]) -> tuple[Value, ...]:
            selected, count, left = state
            best = left.argmax()
            sides = jnp.minimum(high, high[:, best, None]) - jnp.maximum(low, low[:, best, None])
            shared = jnp.maximum(sides[0], 0) * jnp.maximum(sides[1], 0)
            is_gone = (shared / (area + area[best] - shared) > overlap) | (jnp.arange(size) == best)
            selected = selected.at[count].set(jnp.stack([image, kind, best]))
            return selected, count + 1, jnp.where(is_gone, -np.inf, left)

        def has_more(now: tuple[Value, ...]) -> Value:
            return (now[1] < state[1] + limit) & (now[2].max() > -np.inf)

        selected, count, _ = lax.while_loop(has_more, keep_best, (*state, scores[image, kind]))
        return selected, count

    start = jnp.zeros((images * classes * limit, 3), np.int64), np.int64(0)
    selected, count = lax.fori_loop(np.int64(0), np.int64(images * classes), select, start)
    return Bounded(selected, 0, count)
