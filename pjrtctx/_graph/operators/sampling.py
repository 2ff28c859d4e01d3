"""Operators that read an image at positions that the model computes."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from typing import Any

import numpy as np

from pjrtctx._graph.interface import jnp, lax, ranges
from pjrtctx._graph.operators.indexing import checked
from pjrtctx._graph.operators.normalization import per_channel, widened
from pjrtctx._graph.operators.resize import cubic
from pjrtctx._graph.operators.table import (
    MICROSOFT,
    Context,
    operator,
    require_shape,
)
from pjrtctx._graph.operators.windows import Window
from pjrtctx._graph.values import Value, is_known
from pjrtctx._graph.varying import sizes

Tap = tuple[Value, Value, Value]  # a cell along one axis, its share, and whether it is inside


def _taps(place: Value, size: Value, mode: str, padding: Callable[..., Value]) -> Tap:
    """Returns the taps around each place, along a new first axis. `padding` moves those outside."""
    if mode == "nearest":
        cells, shares = jnp.rint(place)[None], jnp.ones_like(place)[None]
    else:
        steps = np.array((0, 1) if mode == "linear" else (-1, 0, 1, 2), place.dtype)
        cells = jnp.floor(place) + steps.reshape(-1, *[1] * place.ndim)
        shares = 1 - abs(place - cells) if mode == "linear" else cubic(place - cells, -0.75, jnp)
    cells = padding(cells, size)
    return jnp.clip(cells.astype(np.int32), 0, size - 1), shares, (cells >= 0) & (cells < size)


def _blended(images: Value, items: Value, taps: Sequence[Tap], context: Context) -> Value:
    """Returns [*points, channels] from [items, channels, *sizes], given each axis's taps."""
    rank, pixels = len(taps), jnp.moveaxis(jnp.asarray(images), 1, -1)

    def corners(combine: Callable[..., Value], parts: Sequence[Value]) -> Value:
        others = ([n for n in range(rank) if n != axis] for axis in range(rank))
        return reduce(combine, map(jnp.expand_dims, parts, others))

    cells, shares, are_inside = zip(*taps, strict=True)
    strides = [math.prod(images.shape[3 + axis :]) for axis in range(rank)]
    starts = items * math.prod(images.shape[2:])
    starts = starts.astype(np.int32 if images.size < 2**31 else np.int64)
    offsets = [each.astype(starts.dtype) * n for each, n in zip(cells, strides, strict=True)]
    places = corners(jnp.add, [offsets[0] + starts, *offsets[1:]])
    places = jnp.where(corners(jnp.logical_and, are_inside), places, -1)
    matrix = jnp.reshape(pixels, (math.prod(pixels.shape[:-1]), images.shape[1]))
    shape = math.prod(places.shape[:rank]), *places.shape[rank:]
    places, weights = places.reshape(shape), corners(jnp.multiply, shares).reshape(shape)
    if context.has_kernel_for(matrix, np.float32) and context.has_kernel_for(places, np.int32):
        return lax.kernel("blend", matrix, places, weights.astype(np.float32))
    terms = (
        jnp.where(at[..., None] < 0, 0, jnp.take(matrix, jnp.maximum(at, 0), 0) * each[..., None])
        for at, each in zip(places, weights, strict=True)
    )
    return reduce(jnp.add, terms)


def _interpolate(
    images: Value,
    positions: Sequence[Value],
    shape: Sequence[Value],
    mode: str,
    padding: Callable[..., Value],
    context: Context,
) -> Value:
    """Returns [items, channels, *points]. There are positions of [items, *points] for each axis."""
    taps = [_taps(*pair, mode, padding) for pair in zip(positions, shape, strict=True)]
    items = np.arange(len(images)).reshape(-1, *[1] * (positions[0].ndim - 1))
    return jnp.moveaxis(_blended(images, items, taps, context), -1, 1)


def _real_shape(x: Value) -> list[Value]:
    """Returns the sizes of an image, as numbers that the program can compute with."""
    return [size.value if sizes.varies(size) else size for size in x.shape[2:]]


def _zeros_outside(place: Value, size: int) -> Value:
    return place


def _border(place: Value, size: int) -> Value:
    return jnp.clip(place, 0, size - 1)


@operator("GridSample")
@operator("GridSample", MICROSOFT)
def grid_sample(
    x: Value,
    grid: Value,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
    context: Context,
) -> Value:
    mode, margin = mode.removeprefix("bi"), 0 if align_corners else 0.5

    def reflect(place: Value, size: int) -> Value:
        span = size - 1 + 2 * margin
        return jnp.where(span == 0, 0, span - abs((place + margin) % (2 * span) - span) - margin)

    padding = {"zeros": _zeros_outside, "border": _border, "reflection": reflect}[padding_mode]

    require_shape("grid", grid, [*grid.shape[:-1], x.ndim - 2])
    batch, (images, points) = ranges.with_rows(x, widened(grid))
    positions = [
        (points[..., x.ndim - 3 - axis] + 1) / 2 * (size - 1 + 2 * margin) - margin
        for axis, size in enumerate(_real_shape(x))
    ]
    y = jnp.asarray(
        _interpolate(images, positions, _real_shape(x), mode, padding, context), x.dtype
    )
    return ranges.ranged(y, [batch, x.shape[1], *grid.shape[1:-1]])


@operator("DeformConv")
def deformable_convolution(
    x: Value,
    w: Value,
    offset: Value,
    bias: Value = None,
    mask: Value = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Sequence[int] = (),
    context: Context,
    **geometry: Any,
) -> Value:
    window, rank, (n, channels) = (
        Window(x.shape[2:], w.shape[2:], **geometry),
        x.ndim - 2,
        x.shape[:2],
    )
    result, taps = offset.shape[2:], math.prod(w.shape[2:])
    offset = offset.reshape(n * offset_group, *w.shape[2:], rank, *result)
    positions = [
        jnp.moveaxis(offset, 1 + rank, 0)[axis]
        + np.expand_dims(
            window.positions(axis).T, tuple(a for a in range(2 * rank) if a % rank != axis)
        ).astype(x.dtype)
        for axis in range(rank)
    ]
    images = x.reshape(n * offset_group, -1, *x.shape[2:])
    columns = _interpolate(images, positions, x.shape[2:], "linear", _zeros_outside, context)
    if mask is not None:
        columns = columns * mask.reshape(n * offset_group, 1, *columns.shape[2:])
    columns = columns.reshape(n, group, channels // group * taps, -1)
    y = jnp.matmul(w.reshape(group, len(w) // group, -1), columns).reshape(n, len(w), *result)
    return y if bias is None else y + per_channel(bias, y.ndim)


@operator("RoiAlign")
def roi_align(
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1,
    coordinate_transformation_mode: str | None = None,
    context: Context,
) -> Value:
    default = "half_pixel" if context.opset >= 16 else "output_half_pixel"
    is_aligned = (coordinate_transformation_mode or default) == "half_pixel"
    bins = np.array([output_height, output_width])

    def layout(boxes: Value) -> tuple[Value, Value, Value]:
        """Returns each box's first corner, the size of its bins, and the samples in a bin."""
        corners = (boxes * spatial_scale - 0.5 * is_aligned).reshape(*boxes.shape[:-1], 2, 2)
        start, end = corners[..., 0, ::-1], corners[..., 1, ::-1]
        step = (end - start if is_aligned else jnp.maximum(end - start, 1)) / bins.astype(
            boxes.dtype
        )
        adapted = jnp.maximum(jnp.ceil(step), 0).astype(int)
        return start, step, np.full(2, sampling_ratio) if sampling_ratio else adapted

    def taps(axis: int, start: Value, step: Value, fraction: Value) -> list[tuple[Value, Value]]:
        size = _real_shape(x)[axis]
        place = start + (jnp.arange(bins[axis]) + fraction) * step
        is_inside, place = (place >= -1) & (place <= size), _border(place, size)
        low = jnp.maximum(jnp.floor(place).astype(np.int32), 0)
        share = ((place - low) * is_inside).astype(x.dtype)
        return [(low, is_inside - share), (jnp.minimum(low + 1, size - 1), share)]

    def all_at_once(start: Value, step: Value, images: Value, counts: Sequence[int]) -> Value:
        every = []
        for axis, count in enumerate(counts):
            fractions = (np.arange(count)[:, None, None] + 0.5) / count
            pairs = taps(axis, start[:, axis, None], step[:, axis, None], fractions)
            cells, shares = (
                jnp.expand_dims(jnp.concatenate(each), 3 - axis)
                for each in zip(*pairs, strict=True)
            )
            every.append((cells, shares / count, np.ones((1,) * 4, bool)))
        return _blended(ranges.padded(x), images[:, None, None], every, context)

    def one_by_one(roi: Value, image: Value) -> Value:
        start, step, counts = layout(roi)

        def add_sample(index: Value, total: Value) -> Value:
            near = [
                taps(axis, start[axis], step[axis], (nth + 0.5) / counts[axis])
                for axis, nth in enumerate(jnp.divmod(index, counts[1]))
            ]
            corners = [
                jnp.asarray(ranges.padded(x))[image, :, row[:, None], column]
                * (a[:, None] * b)[..., None]
                for (row, a), (column, b) in product(*near)
            ]
            if mode == "avg":
                return total + reduce(jnp.add, corners) / (counts[0] * counts[1]).astype(x.dtype)
            best = reduce(jnp.maximum, corners)
            return jnp.where(index == 0, best, jnp.maximum(total, best))

        zeros = jnp.zeros((*bins, ranges.padded(x).shape[1]), x.dtype)
        return lax.fori_loop(0, counts[0] * counts[1], add_sample, zeros)

    # A box of padding could be so large that sampling it would never end.
    boxes = ranges.ranged(ranges.filled(rois, 0), rois.shape)
    count, (boxes, images) = ranges.with_rows(boxes, checked(batch_indices, x.shape[0], context))
    start, step, counts = layout(boxes)
    suits_kernel = mode == "avg" and context.has_kernel_for(x, np.float32)
    if suits_kernel and sampling_ratio > 0:
        y = all_at_once(start, step, images, counts.tolist())
    elif suits_kernel and is_known(x) and is_known(counts) and is_known(images):
        x = jnp.moveaxis(jnp.dense(jnp.moveaxis(x, 1, -1)), -1, 1)  # once for all the groups
        y = np.zeros((count, *bins, x.shape[1]), x.dtype)
        for own in np.unique(counts[(counts > 0).all(1)], axis=0):
            alike = (counts == own).all(1)
            y[alike] = all_at_once(start[alike], step[alike], images[alike], own.tolist())
    else:
        y = lax.vmap(one_by_one)(boxes, images)
    return ranges.ranged(jnp.moveaxis(y, -1, 1), [count, x.shape[1], output_height, output_width])


@operator("MaxRoiPool")
def max_roi_pool(
    x: Value, rois: Value, *, pooled_shape: Sequence[int], spatial_scale: float = 1
) -> Value:
    def pool(roi: Value) -> Value:
        start, end = lax.round(roi[1:] * spatial_scale).reshape(2, 2)[:, ::-1]
        y = jnp.asarray(x)[roi[0].astype(np.int32)]
        for axis, count in enumerate(pooled_shape):
            edges = jnp.arange(count + 1, dtype=roi.dtype) * (
                jnp.maximum(end - start + 1, 1)[axis] / count
            )
            places = jnp.arange(x.shape[2 + axis])[:, None] - start[axis]
            is_in_bin = (places >= jnp.floor(edges[:-1])) & (places < jnp.ceil(edges[1:]))
            y = jnp.where(is_in_bin, jnp.moveaxis(y, 1, -1)[..., None], -np.inf).max(axis=-2)
        return jnp.where(y == -np.inf, 0, y)

    return lax.map(pool, jnp.asarray(rois))
