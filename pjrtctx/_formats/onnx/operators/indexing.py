"""Gathers and scatters. XLA would clamp a bad index, so each is checked as the program runs."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from pjrtctx._formats.onnx.operators.table import (
    MICROSOFT,
    Context,
    movement,
    operator,
    require_shape,
)
from pjrtctx._formats.onnx.values import Known, Value, is_known


def checked(indices: Value, size: Any, context: Context) -> Value:
    """Returns the indices counted from the front. `size` may have one entry for each last index."""
    size = np.asarray(size, indices.dtype)
    context.require((indices >= -size) & (indices < size), "an index is out of range")
    return (np if is_known(indices) else jnp).where(indices < 0, indices + size, indices)


def take(x: Value, indices: Value, axis: int) -> Value:
    return jnp.take(
        x, jnp.asarray(indices, np.int32 if x.shape[axis] < 2**31 else None), axis, mode="clip"
    )


def look_up(table: Value, rows: Value, context: Context) -> Value:
    """Gathers rows by ids, which unlike indices cannot count from the end."""
    context.require((rows >= 0) & (rows < len(table)), "an id is out of range")
    return take(table, rows, 0)


@movement("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0, xp: Any, context: Context) -> Value:
    indices = checked(indices, x.shape[axis], context)
    if xp is np:
        return np.take(x, indices, axis)
    if is_known(indices) and indices.size and (np.diff(indices.ravel()) == 1).all():
        axis, first = axis % x.ndim, int(indices.flat[0])
        part = lax.slice_in_dim(jnp.asarray(x), first, first + indices.size, axis=axis)
        return part.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])
    return take(x, indices, axis)


def _along_axis(x: Value, indices: Value, axis: int, context: Context) -> tuple[Value, ...]:
    context.require(
        np.delete(np.less_equal(indices.shape, x.shape), axis), "its indices are too many"
    )
    places: list[Value] = list(np.indices(indices.shape, sparse=True))
    places[axis] = checked(indices, x.shape[axis], context)
    return tuple(places)


@movement("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int = 0, xp: Any, context: Context) -> Value:
    return xp.asarray(x)[_along_axis(x, indices, axis, context)]


def _by_tuples(x: Value, indices: Value, batch: int, context: Context) -> tuple[Value, ...]:
    count = indices.shape[-1]
    indices = checked(indices, x.shape[batch : batch + count], context)
    return *np.indices(indices.shape[:-1], sparse=True)[:batch], *(
        indices[..., n] for n in range(count)
    )


@movement("GatherND")
@movement("GatherND", MICROSOFT)
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0, xp: Any, context: Context) -> Value:
    if not indices.shape[-1]:
        whole = x.reshape(
            x.shape[:batch_dims] + (1,) * (indices.ndim - 1 - batch_dims) + x.shape[batch_dims:]
        )
        return xp.broadcast_to(whole, indices.shape[:-1] + x.shape[batch_dims:])
    return xp.asarray(x)[_by_tuples(x, indices, batch_dims, context)]


def _scatter(x: Value, places: tuple[Value, ...], updates: Value, reduction: str, xp: Any) -> Value:
    if xp is np and reduction == "none":
        x = x.copy()
        x[places] = updates
        return x
    x = jnp.asarray(x)
    if reduction == "mean":
        wide = x.astype(np.int64 if x.dtype.kind in "iu" else np.promote_types(x.dtype, "f4"))
        counts, sums = (
            jnp.ones_like(wide).at[places].add(1),
            wide.at[places].add(updates.astype(wide.dtype)),
        )
        return (sums // counts if x.dtype.kind in "iu" else sums / counts).astype(x.dtype)
    method = {"none": "set", "add": "add", "mul": "multiply", "max": "max", "min": "min"}[reduction]
    return getattr(x.at[places], method)(updates)


@operator("ScatterElements Scatter")
def scatter_elements(
    x: Value,
    indices: Value,
    updates: Value,
    *,
    axis: int = 0,
    reduction: str = "none",
    xp: Any,
    context: Context,
) -> Value:
    require_shape("updates", updates, indices.shape)
    return _scatter(x, _along_axis(x, indices, axis, context), updates, reduction, xp)


@operator("ScatterND")
def scatter_nd(
    x: Value, indices: Value, updates: Value, *, reduction: str = "none", xp: Any, context: Context
) -> Value:
    require_shape("updates", updates, indices.shape[:-1] + x.shape[indices.shape[-1] :])
    if not indices.shape[-1]:  # each update is of the whole array
        places = (np.zeros(indices.shape[:-1], np.int64),)
        return _scatter(x[None], places, updates, reduction, xp)[0]
    return _scatter(x, _by_tuples(x, indices, 0, context), updates, reduction, xp)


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
    starts = np.zeros(len(cache), np.int64) if starts is None else starts
    rows = starts[:, None] + np.arange(update.shape[axis])
    rows = (
        rows % cache.shape[axis]
        if mode == "circular"
        else checked(rows, cache.shape[axis], context)
    )
    moved = jnp.moveaxis(cache, axis, 1).at[np.arange(len(cache))[:, None], rows]
    return jnp.moveaxis(moved.set(jnp.moveaxis(update, axis, 1)), 1, axis)


@movement("OneHot")
def one_hot(indices: Value, depth: Known, values: Value, *, axis: int = -1) -> Value:
    size, indices = int(depth.item()), jnp.asarray(indices, np.int64)
    is_hot = jnp.where(indices < 0, indices + size, indices)[..., None] == jnp.arange(size)
    return jnp.where(jnp.moveaxis(is_hot, -1, axis), values[1], values[0])


def check_lengths(lengths: Value, x: Value, context: Context) -> None:
    """Checks the lengths of the sequences in `x`, whose first axes are the time and the batch."""
    require_shape("list of sequence lengths", lengths, x.shape[1:2])
    context.require((lengths >= 0) & (lengths <= len(x)), "a sequence length is out of range")


@movement("ReverseSequence")
def reverse_sequence(
    x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0, context: Context
) -> Value:
    x = jnp.moveaxis(x, (time_axis, batch_axis), (0, 1))
    check_lengths(lengths, x, context)
    steps = np.arange(len(x))[:, None]
    x = x[jnp.where(steps < lengths, lengths - 1 - steps, steps), np.arange(x.shape[1])]
    return jnp.moveaxis(x, (0, 1), (time_axis, batch_axis))
