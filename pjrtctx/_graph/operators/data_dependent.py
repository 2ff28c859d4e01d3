"""Operators whose results have a size that depends on data. `traced/counts.py` has static forms."""

import numpy as np

from pjrtctx._graph.interface import lax
from pjrtctx._graph.operators.table import Context, operator, require_shape
from pjrtctx._graph.values import Known, Value
from pjrtctx._kernels.expressions import bits


@operator("NonZero")
def nonzero(x: Value) -> Value:
    """NumPy is many times quicker with one axis of booleans than with anything else."""
    x = np.atleast_1d(x)
    places = np.empty((x.ndim, len(rest := np.flatnonzero(x.astype(bool, copy=False)))), np.int64)
    for axis in range(x.ndim - 1, 0, -1):
        outer = rest // max(x.shape[axis], 1)
        places[axis], rest = rest - outer * x.shape[axis], outer
    places[0] = rest
    return places


@operator("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    return np.compress(condition[: x.size if axis is None else x.shape[axis]], x, axis)


@operator("Unique")
def unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> tuple[Value, ...]:
    x, axis = (x.ravel(), 0) if axis is None else (x, axis % x.ndim)
    codes = np.unique(x, return_inverse=True)[1].reshape(x.shape)  # which also serves text and NaN
    _, firsts, inverse, counts = np.unique(codes, True, True, True, axis if x.ndim > 1 else None)
    if not sorted:
        order = np.argsort(firsts)
        firsts, counts, inverse = firsts[order], counts[order], np.argsort(order)[inverse]
    places = (each.astype(np.int64).ravel() for each in (firsts, inverse, counts))
    return x.take(firsts, axis), *places


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    most: Known = None,
    iou_threshold: Value = None,
    score_threshold: Value = None,
    *,
    center_point_box: int = 0,
    context: Context,
) -> Value:
    require_shape("list of boxes", boxes, [scores.shape[0], scores.shape[2], 4])
    limit = min(0 if most is None else int(most.item()), scores.shape[2])
    overlap = np.float32(0 if iou_threshold is None else iou_threshold.item())
    least = np.float32(np.nan if score_threshold is None else score_threshold.item())
    if limit <= 0 or not scores.size:
        return np.zeros((0, 3), np.int64)
    if context.has_kernel_for(scores, np.float32) and boxes.dtype == np.float32:
        limits = {"overlap": bits(overlap), "least": bits(least), "limit": limit}
        has_least, is_centred = score_threshold is not None, center_point_box
        kept = lax.kernel(
            "suppress", boxes, scores, has_least=has_least, is_centred=is_centred, **limits
        )
    else:
        kept = np.full((*scores.shape[:2], limit), -1)
        for row in np.ndindex(scores.shape[:2]):
            own = scores[row]
            places = np.flatnonzero(own == own if score_threshold is None else own > least)
            places = places[np.argsort(-own[places], kind="stable")]
            _suppress(boxes[row[0]], places, center_point_box, overlap, kept[row])
    images, classes, _ = found = np.nonzero(kept >= 0)
    return np.stack([images, classes, kept[found]], 1)


def _suppress(boxes: Value, places: Value, is_centred: int, overlap: Value, kept: Value) -> None:
    """Fills `kept` from `places`, which has the best boxes first."""
    a, b = boxes[:, :2], boxes[:, 2:]
    low, high = (a - b / 2, a + b / 2) if is_centred else (np.minimum(a, b), np.maximum(a, b))
    area = (high - low).prod(1)
    for at in range(len(kept)):
        if not len(places):
            return
        kept[at], places = (best := places[0]), places[1:]
        sides = np.minimum(high[best], high[places]) - np.maximum(low[best], low[places])
        shared = np.maximum(sides, 0).prod(1)
        places = places[~(shared / (area[best] + area[places] - shared) > overlap)]
