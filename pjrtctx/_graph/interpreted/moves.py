"""Moves of data that NumPy lacks, is slow to set up, or would do in another order of memory."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from operator import mul
from typing import Any

import numpy as np

from pjrtctx._graph.interpreted.epilogues import inverse, memory_order, merged
from pjrtctx._graph.interpreted.stored import Stored
from pjrtctx._kernels import copies
from pjrtctx._types.dtypes import Array

_UPDATES = {"add": np.add, "multiply": np.multiply, "max": np.maximum, "min": np.minimum}


def index(x: Any, where: Any) -> Any:
    found = x[where]
    return found if hasattr(found, "dtype") else np.array(found, object)  # which is one text


def take(x: Any, indices: Any, axis: int, mode: str = "clip") -> Any:
    if isinstance(x, Stored):  # which stays as narrow as it is stored
        return take(x.kept(), indices, axis).astype(x.dtype, copy=False)
    x, indices = np.asarray(x), np.asarray(indices)
    axis = axis % x.ndim
    if x.flags.c_contiguous:
        shape = *x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]
        if not copies.is_worth_it(x, math.prod(shape)):
            return np.asarray(x.take(indices, axis, mode="clip"), x.dtype)
        return copies.gathered(
            x, indices, math.prod(shape[:axis]), x.shape[axis], 1, False
        ).reshape(shape)
    order = memory_order(x)
    if indices.ndim == 1 and (moved := x.transpose(order)).flags.c_contiguous:
        return take(moved, indices, order.index(axis)).transpose(inverse(order))
    inside = np.clip(indices, 0, max(x.shape[axis] - 1, 0))
    return np.asarray(x[(*[slice(None)] * axis, inside)], x.dtype)


def take_along_axis(x: Any, indices: Array, axis: int, mode: str = "clip") -> Array:
    x, axis = np.asarray(x), axis % x.ndim
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    is_whole = indices.shape == (*before, indices.shape[axis], *after)
    if is_whole and x.flags.c_contiguous and copies.is_worth_it(x, 16 * indices.size):
        sizes = math.prod(before), x.shape[axis], math.prod(after)
        return copies.gathered(x, indices, *sizes, are_own=True).reshape(indices.shape)
    return np.take_along_axis(x, indices, axis)


def reshape(x: Any, shape: Sequence[int]) -> Any:
    if type(x) is np.ndarray and x.size >= copies.LEAST_COPIED and not x.flags.c_contiguous:
        rest = x.size // max(abs(math.prod(shape)), 1)
        cuts = set(accumulate((rest if size < 0 else size for size in shape), mul))
        runs = accumulate((size for size, _ in merged(x.shape, x.strides)), mul)
        x = x if cuts.issuperset(runs) else copies.copied(x)  # NumPy would copy it more slowly
    return x.reshape(shape)


def concatenate(parts: Sequence[Any], axis: int = 0, dtype: Any = None) -> Array:
    """The result lies in memory as its largest part does."""
    arrays = list(map(np.asarray, parts))
    largest = max(arrays, key=np.size, default=np.zeros(0))
    if largest.size < 4 * copies.LEAST_COPIED or dtype is not None:
        return np.concatenate(arrays, axis, dtype=dtype)
    shape, axis = list(largest.shape), range(largest.ndim)[axis]
    if len({(x.dtype, x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in arrays}) > 1:
        return np.concatenate(arrays, axis)
    *cuts, shape[axis] = accumulate(each.shape[axis] for each in arrays)
    out = np.empty_like(largest, shape=shape)
    for target, source in zip(split(out, cuts, axis), arrays, strict=True):
        copies.assign(target, source)
    return out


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
    axes = list(zip(x.shape, widths, strict=True))
    y: Array = np.empty_like(x, shape=[a + n + b for n, (a, b) in axes])
    copies.assign(y[tuple(slice(a, a + n) for n, (a, _) in axes)], x)
    for axis, (n, (a, b)) in enumerate(axes):
        lines = y.swapaxes(0, axis)
        if mode == "constant" and (a or b):
            lines[:a] = lines[a + n :] = constant_values
        elif a or b:
            sources = _sources(n, a, b, mode)
            lines[:a], lines[a + n :] = lines[sources[:a]], lines[sources[a + n :]]
    return y


@lru_cache(256)
def _sources(size: int, before: int, after: int, mode: Any) -> Any:
    return np.pad(np.arange(before, before + size), (before, after), mode)


def scatter(x: Any, places: Sequence[Array], updates: Any, method: str) -> Any:
    copies.assign(y := np.empty_like(x), np.asarray(x))
    if method == "set":
        y[tuple(places)] = updates
    else:
        _UPDATES[method].at(y, tuple(places), np.asarray(updates))
    return y


def append(past: Array, new: Array, axis: int) -> Array:
    return concatenate([past, new], axis)


def written(cache: Array, new: Array, starts: Array, latest: int, is_own: bool = False) -> Array:
    """Writes rows along axis 2, from a start for each item. A cache that `is_own` may change."""
    cache, length = cache if is_own else cache.copy(), new.shape[2]
    for item, start in enumerate(starts.tolist()):
        start = min(start, cache.shape[2] - length)
        cache[item, :, start : start + length] = new[item]
    return cache
