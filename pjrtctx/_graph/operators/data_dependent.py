"""Operators whose results have a size that depends on data. `traced/counts.py` has static forms."""

import numpy as np

from pjrtctx._graph.operators.table import operator, require_shape
from pjrtctx._graph.values import Known, Value


@operator("NonZero")
def nonzero(x: Value) -> Value:
    return np.array(np.nonzero(np.atleast_1d(x)), np.int64)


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
) -> Value:
    require_shape("list of boxes", boxes, [scores.shape[0], scores.shape[2], 4])
    limit, selected = 0 if most is None else int(most.item()), []
    overlap = 0 if iou_threshold is None else iou_threshold.reshape(())
    is_candidate = scores == scores if score_threshold is None else scores > score_threshold.item()
    for image, kind in np.argwhere(is_candidate.any(-1)).tolist():
        places = np.flatnonzero(is_candidate[image, kind])
        places = places[np.argsort(-scores[image, kind, places], kind="stable")]
        a, b = np.split(boxes[image, places].T, 2)
        ends = (a - b / 2, a + b / 2) if center_point_box else (np.minimum(a, b), np.maximum(a, b))
        selected += [(image, kind, each) for each in places[_kept(*ends, overlap, limit)].tolist()]
    return np.array(selected, np.int64).reshape(-1, 3)


def _kept(low: Value, high: Value, overlap: Value, limit: int, block: int = 64) -> list[int]:
    """The best boxes come first. Each block of those that are left is compared with the rest."""
    area, left, kept = (high - low).prod(0), np.arange(low.shape[1]), list[int]()

    def covers(a: Value, b: Value) -> Value:
        sides = np.minimum(high[:, a, None], high[:, None, b])
        sides = np.maximum(sides - np.maximum(low[:, a, None], low[:, None, b]), 0)
        shared = sides[0] * sides[1]
        return shared / (area[b] + area[a, None] - shared) > overlap

    while len(left) and len(kept) < limit:
        first, left, chosen, is_gone = left[:block], left[block:], [], 0
        rows = np.packbits(covers(first, first), -1, "little")
        for at, (box, row) in enumerate(zip(first.tolist(), rows, strict=True)):
            if not is_gone >> at & 1:
                chosen.append(box)
                is_gone |= int.from_bytes(row, "little")
        if len(kept := kept + chosen) < limit:
            left = left[~covers(np.array(chosen), left).any(0)]
    return kept[: max(limit, 0)]
