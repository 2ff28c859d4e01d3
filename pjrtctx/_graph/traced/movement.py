"""Rules for the functions that move elements along an axis, which must use the real offsets."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from pjrtctx._graph.traced.arrays import (
    Ranged,
    Value,
    aligned,
    any_ranged,
    axes_of,
    filled,
    fitted,
    fitted_to,
    meet,
    padded,
    ranged,
)
from pjrtctx._graph.varying import sizes
from pjrtctx._graph.varying.sizes import Dim, Size


def _with(items: Sequence[Any], axis: int, item: Any) -> list[Any]:
    return [*items[:axis], item, *items[axis + 1 :]]


def _extended(array: Value, axis: int, extent: int) -> Value:
    return fitted(array, _with(array.shape, axis, extent))


def arange(size: Dim, dtype: Any = None) -> Value:
    return ranged(jnp.arange(sizes.bound(size), dtype=dtype), [size])


def broadcast_to(x: Value, shape: Sequence[Dim]) -> Value:
    if not any_ranged(x) and not sizes.varies(*shape):
        return jnp.broadcast_to(x, shape)
    own = [(1, 1)] * (len(shape) - len(axes_of(x))) + axes_of(x)
    axes = [
        axis
        if sizes.is_same(axis[0], size)
        else meet((size, sizes.bound(size)), axis, broadcasts=True)
        for size, axis in zip(shape, own, strict=True)
    ]
    sizes.require(all(size == met for size, (met, _) in zip(shape, axes, strict=True)))
    return ranged(jnp.broadcast_to(fitted_to(x, axes), [n for _, n in axes]), [n for n, _ in axes])


def window(x: Value, axis: int, start: Dim, length: Dim, step: int = 1) -> Value:
    """Returns `length` elements of an axis, all of which exist, from `start` on."""
    array = jnp.asarray(padded(x))
    room = array.shape[axis] - (0 if isinstance(start, Size) else start)
    extent = max(min(sizes.bound(length), -(-room // step)), 0)
    if not extent:
        return ranged(_extended(array, axis, 0), _with(x.shape, axis, length))
    span = (extent - 1) * step + 1
    if isinstance(start, Size):
        # XLA would move a slice that runs past the end, so there must be room for all of it.
        array = _extended(array, axis, max(array.shape[axis], sizes.bound(start) + span))
        array = lax.dynamic_slice_in_dim(
            array, start.value, span, axis, allow_negative_indices=False
        )
        start = 0
    array = lax.slice_in_dim(array, start, start + span, min(step, span), axis)
    return ranged(array, _with(x.shape, axis, length))


def flip(x: Value, axis: Any) -> Value:
    if not isinstance(x, Ranged):
        return jnp.flip(x, axis)
    for each in np.ravel(axis) % x.ndim:
        array = jnp.flip(padded(x), each)
        size, extent = axes_of(x)[each]
        x = window(ranged(array, _with(x.shape, each, extent)), each, extent - size, size)
    return x


def sliced(x: Value, axis: int, part: slice) -> Value:
    size, step = x.shape[axis], int(1 if part.step is None else part.step)

    def place(given: Dim, low: int, high: Dim) -> Dim:
        if not isinstance(given, Size) and abs(given) >= 2**31 - 1:  # which stands for an end
            return low if given < 0 else high
        return sizes.clamped(given + size if given < 0 else given, low, high)

    if step > 0:
        start = 0 if part.start is None else place(part.start, 0, size)
        stop = size if part.stop is None else place(part.stop, 0, size)
    else:
        start = 0 if part.start is None else size - 1 - place(part.start, 0, size - 1)
        stop = size if part.stop is None else size - 1 - place(part.stop, -1, size - 1)
        x, step = flip(x, axis), -step
    if step == 1 and sizes.is_same(start, 0) and sizes.is_same(stop, size):
        return x
    return window(x, axis, start, (sizes.clamped(stop - start, 0) + step - 1) // step, step)


def index(x: Value, where: Any) -> Value:
    """Returns `x[where]`. Index arrays must come first, and must not be negative."""
    parts = list(where) if isinstance(where, tuple) else [where]
    ends = [n for each in parts if isinstance(each, slice) for n in (each.start, each.stop)]
    if not any_ranged(x, *parts) and not sizes.varies(*parts, *ends):
        return (x if all(map(_is_known, parts)) else jnp.asarray(x))[where]
    if all(hasattr(each, "dtype") for each in parts):
        shape, arrays = aligned(*parts)
        found = jnp.asarray(padded(x)).at[tuple(arrays)].get(mode="clip")
        return ranged(found, [*shape, *x.shape[len(parts) :]])
    axis, named = 0, sum(each is not None and each is not ... for each in parts)
    skipped = x.ndim - named
    for part in parts:
        if part is ...:
            axis += skipped
        elif part is None:
            x = ranged(jnp.expand_dims(padded(x), axis), [*x.shape[:axis], 1, *x.shape[axis:]])
            axis += 1
        elif isinstance(part, slice):
            x, axis = sliced(x, axis, part), axis + 1
        else:
            at = part if isinstance(part, Size) else part.__index__()
            at = at + x.shape[axis] if at < 0 else at
            sizes.require(0 <= at < x.shape[axis])
            x = window(x, axis, at, 1)
            x = ranged(padded(x).squeeze(axis), [*x.shape[:axis], *x.shape[axis + 1 :]])
    return x


def _is_known(part: Any) -> bool:
    return not hasattr(part, "dtype") or isinstance(part, np.ndarray | np.generic)


def take(x: Value, indices: Value, axis: int, mode: str = "clip") -> Value:
    """The indices must not be negative."""
    axis %= x.ndim
    shape = [*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]]
    if not padded(x).shape[axis]:  # so the indices are all padding, or a check has failed
        x = _extended(padded(x), axis, 1)
    return ranged(jnp.take(padded(x), padded(indices), axis, mode=mode), shape)


def take_along_axis(x: Value, indices: Value, axis: int, mode: str = "clip") -> Value:
    axis %= x.ndim
    extents = _with(padded(indices).shape, axis, padded(x).shape[axis])
    array = fitted(x.array, extents) if isinstance(x, Ranged) else x
    return ranged(jnp.take_along_axis(array, padded(indices), axis, mode=mode), indices.shape)


def scatter(x: Value, places: Sequence[Value], updates: Value, method: str) -> Value:
    """Returns `x.at[places].method(updates)`. Updates that are padding go nowhere."""
    array = jnp.asarray(padded(x))
    if any_ranged(x, updates, *places):
        count = updates.ndim - (x.ndim - len(places))
        first = broadcast_to(places[0], updates.shape[:count])
        shape, arrays = aligned(first, *places[1:])
        first = filled(ranged(arrays[0].astype(np.int64), shape), array.shape[0])
        places = first, *arrays[1:]
        updates = fitted(padded(updates), first.shape + array.shape[len(places) :])
    return ranged(getattr(array.at[tuple(places)], method)(updates, mode="drop"), x.shape)


def concatenate(parts: Sequence[Value], axis: int = 0, dtype: Any = None) -> Value:
    if not any_ranged(*parts):
        return jnp.concatenate(parts, axis, dtype)
    axis %= parts[0].ndim
    columns = enumerate(zip(*map(axes_of, parts), strict=True))
    axes = [(0, 0) if at == axis else meet(*column) for at, column in columns]
    extents, lengths = [extent for _, extent in axes], [each.shape[axis] for each in parts]
    arrays = [fitted(padded(x), _with(extents, axis, padded(x).shape[axis])) for x in parts]
    whole = jnp.concatenate(arrays, axis, dtype)
    for at in range(1, len(parts)):
        if isinstance(start := sum(lengths[:at]), Size):
            whole = _updated(whole, arrays[at].astype(whole.dtype), start, axis)
    total = sum(lengths)
    whole = _extended(whole, axis, min(sizes.bound(total), whole.shape[axis]))
    return ranged(whole, _with([size for size, _ in axes], axis, total))


def append(past: Value, new: Value, axis: int) -> Value:
    """Concatenates within the padding of `past` if there is room, so that it can work in place."""
    axis %= past.ndim
    (size, capacity), extent = axes_of(past)[axis], padded(new).shape[axis]
    if not isinstance(size, Size) or sizes.hint(size) + extent > capacity:
        return concatenate([past, new], axis)
    sizes.require(size + extent <= capacity)
    sizes.require(_with(past.shape, axis, 0) == _with(new.shape, axis, 0))
    rows = fitted(padded(new), _with(past.array.shape, axis, extent))
    whole = _updated(past.array, rows, size, axis)
    return ranged(whole, _with(past.shape, axis, size + new.shape[axis]))


def written(cache: Value, new: Value, starts: Value, latest: Dim, is_own: bool = False) -> Value:
    """Writes rows along axis 2, from a start for each item. No start is past `latest`."""
    array, extent = jnp.asarray(padded(cache)), padded(new).shape[2]
    if sizes.varies(new.shape[2]) and latest + extent > array.shape[2]:
        array = _extended(array, 2, sizes.bound(latest) + extent)
    batch, heads, _, size = array.shape
    rows, starts = (
        fitted(padded(new), (batch, heads, extent, size)),
        jnp.asarray(fitted(padded(starts), [batch])),
    )

    def write(item: Value, array: Value) -> Value:
        corner = [jnp.asarray(each, np.int32) for each in (item, 0, starts[item], 0)]
        part = lax.dynamic_index_in_dim(rows, item)
        if sizes.varies(new.shape[2]):
            is_new = jnp.arange(extent)[:, None] < new.shape[2]
            part = jnp.where(is_new, part, lax.dynamic_slice(array, corner, part.shape))
        return lax.dynamic_update_slice(array, part, corner)

    array = write(0, array) if batch == 1 else lax.fori_loop(0, batch, write, array)
    return ranged(array, cache.shape)


def _updated(whole: Value, part: Value, start: Size, axis: int) -> Value:
    return lax.dynamic_update_slice_in_dim(
        whole, part, start.value, axis, allow_negative_indices=False
    )


def pad(x: Value, widths: Sequence[Any], mode: str = "constant", constant_values: Any = 0) -> Value:
    if not any_ranged(x) and not sizes.varies(*(n for pair in widths for n in pair)):
        if mode != "constant":
            return jnp.pad(x, widths, mode)
        fill = jnp.asarray(constant_values, x.dtype)
        return lax.pad(x, fill, [(before, after, 0) for before, after in widths])
    for axis, (before, after) in enumerate(widths):
        if sizes.is_same(before, 0) and sizes.is_same(after, 0):
            continue
        size = x.shape[axis]
        length = before + size + after
        if mode == "constant":
            most = sizes.bound(before)
            growth = _with([(0, 0, 0)] * x.ndim, axis, (most, sizes.bound(after), 0))
            array = padded(x) if sizes.is_same(after, 0) else filled(x, constant_values, [axis])
            array = lax.pad(array, jnp.asarray(constant_values, x.dtype), growth)
            whole = ranged(array, _with(x.shape, axis, array.shape[axis]))
            x = window(whole, axis, most - before, length)
            continue
        sizes.require(size > 0)
        places, last = jnp.arange(sizes.bound(length)) - before, sizes.value(size - 1)
        if mode == "reflect":
            places = last - abs(last - abs(places))
        places = places % (last + 1) if mode == "wrap" else jnp.clip(places, 0, last)
        x = take(x, ranged(places, [length]), axis)
    return x


def reshape(x: Value, shape: Sequence[Dim]) -> Value:
    if not any_ranged(x) and not sizes.varies(*shape):
        return jnp.reshape(x, shape)
    new = list(shape)
    for axis, size in enumerate(shape):
        if sizes.is_same(size, -1):
            new[axis] = x.size // math.prod(_with(shape, axis, 1))
    sizes.require(all(size >= 0 for size in new) and math.prod(new) == x.size)
    groups = _groups(axes_of(x), new)
    array = jnp.reshape(padded(x), [math.prod(extent for _, extent in old) for old, _ in groups])
    extents = []
    for axis, (old, wanted) in enumerate(groups):
        array, room = _regrouped(array, axis, old, wanted)
        extents += room
    return ranged(array.reshape(extents), new)


Axes = list[tuple[Dim, int]]


def _groups(old: Axes, new: list[Dim]) -> list[tuple[Axes, list[Dim]]]:
    """Cuts both shapes into the shortest runs of axes that have the same number of elements."""

    def shortest(old: Axes, new: list[Dim]) -> tuple[int, int] | None:
        for i, j in sorted(np.ndindex(len(old) + 1, len(new) + 1), key=sum)[1:-1]:
            a, b = math.prod(size for size, _ in old[:i]), math.prod(new[:j])
            if sizes.is_same(a, b) and not sizes.is_same(a, 0):
                return i, j
            is_pair = i == j == 1 and isinstance(a, Size) and isinstance(b, Size)
            if is_pair and not sizes.is_counted(a - b) and sizes.hint(a) == sizes.hint(b) > 1:
                sizes.require(a == b and a > 0)
                return i, j
        return None

    if found := shortest(old, new):
        i, j = found
        return [(old[:i], new[:j]), *_groups(old[i:], new[j:])]
    if found := shortest(old[::-1], new[::-1]):
        i, j = len(old) - found[0], len(new) - found[1]
        return [*_groups(old[:i], new[:j]), (old[i:], new[j:])]
    return [(old, new)]


def _regrouped(array: Value, axis: int, old: Axes, new: list[Dim]) -> tuple[Value, list[int]]:
    """Rearranges one flattened group of axes, and returns the extents to unflatten it to."""
    extents = [sizes.bound(size) for size in new]
    if not array.shape[axis] or 0 in extents:
        return _extended(array, axis, math.prod(extents)), extents
    # Padding stays at the end only if nothing but the first axis has any.
    if not sizes.varies(*(size for size, _ in old[1:]), *new[1:]):
        if new and isinstance(new[0], Size):
            extents[0] = max(min(extents[0], array.shape[axis] // math.prod(extents[1:])), 1)
        return _extended(array, axis, math.prod(extents)), extents
    flat: Value = np.int32(0)
    for size, extent in zip(new, extents, strict=True):
        flat = flat[..., None] * sizes.value(size) + jnp.arange(extent, dtype=np.int32)
    places, stride = np.int32(0), 1
    for size, extent in old[:0:-1]:
        divisor = jnp.maximum(sizes.value(size), 1)
        places, flat = places + lax.rem(flat, divisor) * stride, lax.div(flat, divisor)
        stride *= extent
    return jnp.take(array, jnp.ravel(places + flat * stride), axis, mode="clip"), extents
