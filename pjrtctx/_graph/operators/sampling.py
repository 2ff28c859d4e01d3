"""Operators that read an image at positions that the model computes."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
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
from pjrtctx._graph.values import Value
from pjrtctx._graph.varying import sizes


def _interpolate(
    image: Value,
    positions: Sequence[Value],
    shape: Sequence[Value],
    mode: str,
    padding: Callable[..., Value],
) -> Value:
    """Returns [channels, *points] from [channels, *shape]. `padding` moves the taps outside."""
    taps = []
    for size, place in zip(shape, positions, strict=True):
        if mode == "nearest":
            near = [(jnp.rint(place), 1)]
        else:
            cells = [jnp.floor(place) + n for n in ((0, 1) if mode == "linear" else (-1, 0, 1, 2))]
            distances = [abs(place - cell) for cell in cells]
            shares = [1 - d if mode == "linear" else cubic(d, -0.75, jnp) for d in distances]
            near = list(zip(cells, shares, strict=True))
        moved = [(padding(cell, size), share) for cell, share in near]
        taps.append(
            [
                (jnp.clip(c.astype(np.int32), 0, size - 1), share, (c >= 0) & (c < size))
                for c, share in moved
            ]
        )
    total = 0
    for corner in product(*taps):
        cells, shares, are_inside = zip(*corner, strict=True)
        values = jnp.asarray(image)[:, *cells] * math.prod(shares)
        total = total + jnp.where(reduce(jnp.logical_and, are_inside), values, 0)
    return total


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
) -> Value:
    mode, margin = mode.removeprefix("bi"), 0 if align_corners else 0.5

    def reflect(place: Value, size: int) -> Value:
        span = size - 1 + 2 * margin
        return jnp.where(span == 0, 0, span - abs((place + margin) % (2 * span) - span) - margin)

    padding = {"zeros": _zeros_outside, "border": _border, "reflection": reflect}[padding_mode]

    def sample(image: Value, points: Value) -> Value:
        positions = [
            (points[..., x.ndim - 3 - axis] + 1) / 2 * (size - 1 + 2 * margin) - margin
            for axis, size in enumerate(_real_shape(x))
        ]
        return _interpolate(image, positions, _real_shape(x), mode, padding)

    require_shape("grid", grid, [*grid.shape[:-1], x.ndim - 2])
    batch, arrays = ranges.with_rows(x, widened(grid))
    y = lax.vmap(sample)(*arrays).astype(x.dtype)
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
    sample = partial(_interpolate, shape=x.shape[2:], mode="linear", padding=_zeros_outside)
    columns = lax.vmap(sample)(x.reshape(n * offset_group, -1, *x.shape[2:]), positions)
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

    def pool(roi: Value, image: Value) -> Value:
        start, end = (roi * spatial_scale - 0.5 * is_aligned).reshape(2, 2)[:, ::-1]
        step = (end - start if is_aligned else jnp.maximum(end - start, 1)) / bins.astype(roi.dtype)
        counts = (
            np.full(2, sampling_ratio)
            if sampling_ratio
            else jnp.maximum(jnp.ceil(step), 0).astype(int)
        )

        def add_sample(index: Value, total: Value) -> Value:
            taps = []
            for axis, nth in enumerate(jnp.divmod(index, counts[1])):
                size = _real_shape(x)[axis]
                place = (
                    start[axis] + (jnp.arange(bins[axis]) + (nth + 0.5) / counts[axis]) * step[axis]
                )
                is_inside, place = (place >= -1) & (place <= size), _border(place, size)
                low = jnp.maximum(jnp.floor(place).astype(np.int32), 0)
                share = ((place - low) * is_inside).astype(x.dtype)
                taps.append([(low, is_inside - share), (jnp.minimum(low + 1, size - 1), share)])
            corners = [
                jnp.asarray(ranges.padded(x))[image, :, row[:, None], column]
                * (a[:, None] * b)[..., None]
                for (row, a), (column, b) in product(*taps)
            ]
            if mode == "avg":
                return total + reduce(jnp.add, corners) / (counts[0] * counts[1]).astype(x.dtype)
            best = reduce(jnp.maximum, corners)
            return jnp.where(index == 0, best, jnp.maximum(total, best))

        zeros = jnp.zeros((*bins, ranges.padded(x).shape[1]), x.dtype)
        return lax.fori_loop(0, counts[0] * counts[1], add_sample, zeros).transpose(2, 0, 1)

    # A box of padding could be so large that sampling it would never end.
    boxes = ranges.ranged(ranges.filled(rois, 0), rois.shape)
    count, arrays = ranges.with_rows(boxes, checked(batch_indices, x.shape[0], context))
    return ranges.ranged(lax.vmap(pool)(*arrays), [count, x.shape[1], output_height, output_width])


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
