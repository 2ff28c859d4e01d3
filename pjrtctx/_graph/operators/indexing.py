"""Gathers and scatters. XLA would clamp a bad index, so each is checked as the program runs."""

from typing import Any

import numpy as np

from pjrtctx._graph.interface import jnp, ranges
from pjrtctx._graph.interpreted.stored import Stored
from pjrtctx._graph.operators.table import (
    MICROSOFT,
    Context,
    movement,
    operator,
    require_shape,
)
from pjrtctx._graph.values import Known, Packable, Value, is_known
from pjrtctx._graph.varying import sizes


def checked(indices: Value, size: Any, context: Context) -> Value:
    """Returns the indices counted from the front. `size` may have one entry for each last index."""
    if isinstance(size, tuple) and sizes.varies(*size):
        return jnp.stack([checked(indices[..., at], n, context) for at, n in enumerate(size)], -1)
    is_static = is_known(indices) and not sizes.varies(size)
    is_plain = is_static and indices.dtype == np.int64 and indices.size
    if is_plain and indices.view(np.uint64).max() < (min(size) if type(size) is tuple else size):
        return indices  # of which none is negative either
    size = (
        jnp.asarray(size, indices.dtype) if sizes.varies(size) else np.asarray(size, indices.dtype)
    )
    context.require((indices >= -size) & (indices < size), "an index is out of range")
    return (np if is_static else jnp).where(indices < 0, indices + size, indices)


def take(x: Value, indices: Value, axis: int) -> Value:
    is_short = not is_known(indices) and ranges.padded(x).shape[axis] < 2**31
    return jnp.take(x, jnp.asarray(indices, np.int32 if is_short else None), axis)


def look_up(table: Value, rows: Value, context: Context) -> Value:
    """Gathers rows by ids, which unlike indices cannot count from the end."""
    context.require((rows >= 0) & (rows < table.shape[0]), "an id is out of range")
    return take(table, rows, 0)


@movement("Gather")
def gather(x: Packable, indices: Value, *, axis: int = 0, context: Context) -> Value:
    axis = range(x.ndim)[axis]
    if isinstance(x, np.ndarray | np.generic | Stored) and is_known(indices):
        return jnp.take(x, checked(indices, x.shape[axis], context), axis)
    is_run = is_known(indices) and indices.size and (np.diff(indices.ravel()) == 1).all()
    if is_run and not indices.min() < 0 <= indices.max() and not sizes.is_counted(x.shape[axis]):
        size, first = x.shape[axis], int(indices.flat[0])
        first += size if first < 0 else 0
        context.require(np.bool_(0 <= first <= size - indices.size), "an index is out of range")
        part = ranges.window(x, axis, first, indices.size)
        return part.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])
    return take(x, checked(indices, x.shape[axis], context), axis)


def _along_axis(x: Value, indices: Value, axis: int, context: Context) -> tuple[Value, ...]:
    pairs = enumerate(zip(indices.shape, x.shape, strict=True))
    if any(own > size for at, (own, size) in pairs if at != axis % x.ndim):
        raise ValueError("its indices are too many")
    axis %= x.ndim
    if is_known(x) and is_known(indices) and indices.size:
        # Indices that an Expand has repeated along the last axes name whole rows.
        while (
            indices.ndim - 1 > axis
            and not indices.strides[-1]
            and indices.shape[-1] == x.shape[indices.ndim - 1]
        ):
            indices = indices[..., 0]
    places = jnp.indices(indices.shape)
    places[axis] = checked(indices, x.shape[axis], context)
    return tuple(places)


@movement("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int = 0, context: Context) -> Value:
    places = _along_axis(x, indices, axis, context)
    if is_known(x) and is_known(indices) and len(places) == x.ndim:
        cut = (slice(None if at == axis % x.ndim else n) for at, n in enumerate(indices.shape))
        return jnp.take_along_axis(x[tuple(cut)], places[axis], axis)
    return jnp.index(jnp.asarray(x), places)


def _by_tuples(x: Value, indices: Value, batch: int, context: Context) -> tuple[Value, ...]:
    count = indices.shape[-1]
    indices = checked(indices, x.shape[batch : batch + count], context)
    return *jnp.indices(indices.shape[:-1])[:batch], *(indices[..., n] for n in range(count))


@movement("GatherND")
@movement("GatherND", MICROSOFT)
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0, context: Context) -> Value:
    if not indices.shape[-1]:
        whole = x.reshape(
            x.shape[:batch_dims] + (1,) * (indices.ndim - 1 - batch_dims) + x.shape[batch_dims:]
        )
        return jnp.broadcast_to(whole, indices.shape[:-1] + x.shape[batch_dims:])
    return jnp.index(jnp.asarray(x), _by_tuples(x, indices, batch_dims, context))


def _scatter(x: Value, places: tuple[Value, ...], updates: Value, reduction: str) -> Value:
    x = jnp.asarray(x)
    if reduction == "mean":
        wide = x.astype(np.int64 if x.dtype.kind in "iu" else np.promote_types(x.dtype, "f4"))
        counts = jnp.scatter(
            jnp.full_like(wide, 1), places, jnp.ones(updates.shape, wide.dtype), "add"
        )
        sums = jnp.scatter(wide, places, updates.astype(wide.dtype), "add")
        return (sums // counts if x.dtype.kind in "iu" else sums / counts).astype(x.dtype)
    method = {"none": "set", "add": "add", "mul": "multiply", "max": "max", "min": "min"}[reduction]
    return jnp.scatter(x, places, updates, method)


@operator("ScatterElements Scatter")
def scatter_elements(
    x: Value,
    indices: Value,
    updates: Value,
    *,
    axis: int = 0,
    reduction: str = "none",
    context: Context,
) -> Value:
    require_shape("updates", updates, indices.shape)
    return _scatter(x, _along_axis(x, indices, axis, context), updates, reduction)


@operator("ScatterND")
def scatter_nd(
    x: Value, indices: Value, updates: Value, *, reduction: str = "none", context: Context
) -> Value:
    require_shape("updates", updates, indices.shape[:-1] + x.shape[indices.shape[-1] :])
    if not indices.shape[-1]:  # each update is of the whole array
        places = (np.zeros(indices.shape[:-1], np.int64),)
        return _scatter(x[None], places, updates, reduction)[0]
    return _scatter(x, _by_tuples(x, indices, 0, context), updates, reduction)


@movement("TensorScatter")
def tensor_scatter(
    cache: Value,
    update: Value,
    starts: Value = None,
    *,
    axis: int = -2,
    mode: str = "linear",
    context: Context,
) -> Value:
    batch, rows = jnp.indices([cache.shape[0], update.shape[axis]])
    rows = rows if starts is None else starts[:, None] + rows
    size = cache.shape[axis]
    rows = rows % size if mode == "circular" else checked(rows, size, context)
    cache, update = jnp.moveaxis(cache, axis, 1), jnp.moveaxis(update, axis, 1)
    return jnp.moveaxis(jnp.scatter(cache, (batch, rows), update, "set"), 1, axis)


@movement("OneHot")
def one_hot(indices: Value, depth: Known, values: Value, *, axis: int = -1) -> Value:
    size = depth.item() if depth.dtype.kind == "i" else int(depth.item())
    indices = jnp.asarray(indices, np.int64)
    is_hot = jnp.where(indices < 0, indices + size, indices)[..., None] == jnp.arange(size)
    return jnp.where(jnp.moveaxis(is_hot, -1, axis), values[1], values[0])


def check_lengths(lengths: Value, x: Value, context: Context) -> None:
    """Checks the lengths of the sequences in `x`, whose first axes are the time and the batch."""
    require_shape("list of sequence lengths", lengths, x.shape[1:2])
    context.require((lengths >= 0) & (lengths <= x.shape[0]), "a sequence length is out of range")


@movement("ReverseSequence")
def reverse_sequence(
    x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0, context: Context
) -> Value:
    x = jnp.moveaxis(x, (time_axis, batch_axis), (0, 1))
    check_lengths(lengths, x, context)
    steps, batch = jnp.indices(x.shape[:2])
    x = jnp.index(x, (jnp.where(steps < lengths, lengths - 1 - steps, steps), batch))
    return jnp.moveaxis(x, (0, 1), (time_axis, batch_axis))
