"""Moves of data that NumPy lacks, is slow to set up, or would do in another order of memory."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from pjrtctx._graph.interpreted.epilogues import inverse, memory_order
from pjrtctx._graph.interpreted.stored import Stored
from pjrtctx._types.dtypes import Array

_UPDATES = {"add": np.add, "multiply": np.multiply, "max": np.maximum, "min": np.minimum}


def index(x: Any, where: Any) -> Any:
    found = x[where]
    return found if hasattr(found, "dtype") else np.array(found, object)  # which is one text


def take(x: Any, indices: Any, axis: int, mode: str = "clip") -> Any:
    if isinstance(x, Stored):  # which stays as narrow as it is stored
        return take(x.kept(), indices, axis).astype(x.dtype, copy=False)
    x, indices = np.asarray(x), np.asarray(indices)
    if x.flags.c_contiguous:
        return np.asarray(x.take(indices, axis, mode="clip"), x.dtype)
    axis, order = axis % x.ndim, memory_order(x)
    if indices.ndim == 1 and (moved := x.transpose(order)).flags.c_contiguous:
        return moved.take(indices, order.index(axis), mode="clip").transpose(inverse(order))
    inside = np.clip(indices, 0, max(x.shape[axis] - 1, 0))
    return np.asarray(x[(*[slice(None)] * axis, inside)], x.dtype)


def take_along_axis(x: Any, indices: Array, axis: int, mode: str = "clip") -> Array:
    return np.take_along_axis(np.asarray(x), indices, axis)


def split(x: Any, cuts: Any, axis: int = 0) -> list[Any]:
    size, before = x.shape[axis], [slice(None)] * (axis % x.ndim)
    if not isinstance(cuts, Sequence):
        if size % cuts:
            raise ValueError(f"a size of {size} cannot be split into {cuts} equal parts")
        cuts = [size // cuts * at for at in range(1, cuts)]
    return [x[(*before, slice(*pair))] for pair in pairwise([0, *cuts, size])]


def pad(x: Any, widths: Sequence[Any], mode: Any = "constant", constant_values: Any = 0) -> Array:
    x = np.asarray(x)
    if not any(map(any, widths)):
        return np.asarray(x)
    if mode != "constant":
        order = memory_order(x)
        moved = np.pad(x.transpose(order), [widths[axis] for axis in order], mode)
        return moved.transpose(inverse(order))
    axes = list(zip(x.shape, widths, strict=True))
    y: Array = np.full_like(x, constant_values, shape=[a + n + b for n, (a, b) in axes])
    y[tuple(slice(a, a + n) for n, (a, _) in axes)] = x
    return y


def scatter(x: Any, places: Sequence[Array], updates: Any, method: str) -> Array:
    y = np.array(x)
    if method == "set":
        y[tuple(places)] = updates
    else:
        _UPDATES[method].at(y, tuple(places), np.asarray(updates))
    return y


def append(past: Array, new: Array, axis: int) -> Array:
    return np.concatenate([past, new], axis)


def written(cache: Array, new: Array, starts: Array, latest: int, is_own: bool = False) -> Array:
    """Writes rows along axis 2, from a start for each item. A cache that `is_own` may change."""
    cache, length = cache if is_own else cache.copy(), new.shape[2]
    for item, start in enumerate(starts.tolist()):
        start = min(start, cache.shape[2] - length)
        cache[item, :, start : start + length] = new[item]
    return cache
