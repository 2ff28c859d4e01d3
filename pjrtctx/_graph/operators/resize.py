"""Resize. Each axis is a weighted sum of a few gathers, whose indices NumPy works out."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from pjrtctx._graph.interface import jnp, ranges
from pjrtctx._graph.operators.indexing import take
from pjrtctx._graph.operators.table import (
    Context,
    operator,
)
from pjrtctx._graph.values import Known, Value, integers, is_known
from pjrtctx._graph.varying import sizes, symbolic
from pjrtctx._graph.varying.ledger import NeedsExact
from pjrtctx._graph.varying.sizes import Dim

TIE = 1e-6  # ONNX Runtime takes a place that is this near to a half for a half

_NEAREST: dict[str, Callable[[Any, Any], Any]] = {
    "round_prefer_floor": lambda x, xp: xp.floor(x) + (x - xp.floor(x) - 0.5 > TIE),
    "round_prefer_ceil": lambda x, xp: xp.floor(x) + (x - xp.floor(x) - 0.5 >= -TIE),
    "floor": lambda x, xp: xp.floor(x),
    "ceil": lambda x, xp: xp.ceil(x),
}


def cubic(distance: Value, a: float, xp: Any) -> Value:
    d = abs(distance)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((d - 5) * d + 8) * d * a - 4 * a
    return xp.where(d <= 1, near, xp.where(d < 2, far, 0))


def _sources(mode: str, size: Dim, length: Dim, scale: Any, region: Any) -> Any:
    """Returns where each element of the result lies in the input, in ONNX Runtime's float32."""
    x, one = np.arange(sizes.bound(length), dtype=np.float32), np.float32(1)
    scale = scale.value if sizes.varies(scale) else scale
    match mode:
        case "half_pixel":
            return (x + 0.5) / scale - 0.5
        case "half_pixel_symmetric":
            return size * one / 2 * (1 - length * one / (scale * size)) + (x + 0.5) / scale - 0.5
        case "pytorch_half_pixel":
            return (x + 0.5) / scale - 0.5 if length > 1 else x
        case "align_corners":
            return x * (size - 1) / (length - 1) if length > 1 else x
        case "asymmetric":
            return x / scale
        case "tf_half_pixel_for_nn":
            return (x + 0.5) / scale
        case "tf_crop_and_resize":
            start, end = region
            share = x / (length - 1) if length > 1 else x + one / 2
            return start * (size - 1) + share * (end - start) * (size - 1)
    raise ValueError(f"the coordinate transformation {mode!r} is unknown")


def _lengths(shape: Sequence[Dim], scales: Any, wanted: Any, policy: str) -> list[tuple[Dim, Any]]:
    """Returns the length and the scale for each axis. A scale is a float32, or a `Real`."""
    if wanted is None or not wanted.size:
        given = scales.items.flat if isinstance(scales, symbolic.Symbolic) else np.ravel(scales)
        return [_scaled(*pair, 0) for pair in zip(shape, given, strict=True)]
    pairs = [(n, _ratio(n, size)) for n, size in zip(integers(wanted), shape, strict=True)]
    if policy == "stretch":
        return pairs
    scale = {"not_larger": min, "not_smaller": max}[policy](scale for _, scale in pairs)
    return [_scaled(size, scale, 0.5) for size in shape]


def _ratio(length: Dim, size: Dim) -> Any:
    if not sizes.varies(length, size):
        return np.float32(length) / np.float32(size)
    if not sizes.varies(whole := length // size) and sizes.is_same(whole * size, length):
        return np.float32(whole)
    return symbolic.single(sizes.real("truediv", length, size))


def _scaled(size: Dim, scale: Any, rounding: float) -> tuple[Dim, Any]:
    scale = scale if sizes.varies(scale) else np.float32(scale)
    if not sizes.varies(size, scale):
        return int(np.float32(size) * scale + rounding), scale
    if not sizes.varies(scale) and scale == int(scale):
        return size * int(scale), scale
    length = symbolic.multiply(size, scale if sizes.varies(scale) else float(scale))
    return sizes.rounded("floor", symbolic.add(symbolic.single(length), rounding)), scale


def _along(vector: Value, length: Dim, axis: int, rank: int) -> Value:
    return ranges.ranged(vector, [length])[(slice(None), *[None] * (rank - 1 - axis))]


def _gathered(x: Value, places: Value, length: Dim, scale: Any, axis: int) -> Value:
    """Takes the elements at these places, or at the nearer end."""
    size, xp = x.shape[axis], np if is_known(places) else jnp
    places = xp.maximum(places, 0).astype(np.int32)
    if not sizes.varies(size):
        places = xp.minimum(places, size - 1)
    elif not (
        xp is np
        and not sizes.varies(scale)
        and sizes.is_same(size * int(scale), length)
        and (places <= np.arange(len(places)) // int(scale)).all()
    ):
        places = jnp.minimum(places, size - 1)
    return take(x, ranges.ranged(places, [length]), axis)


@operator("Resize")
def resize(
    x: Value,
    roi: Known = None,
    scales: Known = None,
    wanted: Known = None,
    *,
    mode: str = "nearest",
    axes: Sequence[int] = (),
    antialias: int = 0,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    nearest_mode: str = "round_prefer_floor",
    context: Context,
) -> Value:
    transformation, is_old = coordinate_transformation_mode, context.opset < 11
    if is_old:  # it had no roi, and no choice of coordinates
        transformation, roi, scales = "asymmetric", None, roi
    axes, dtype = [axis % x.ndim for axis in axes or range(x.ndim)], x.dtype
    lengths = _lengths([x.shape[a] for a in axes], scales, wanted, keep_aspect_ratio_policy)
    crops = transformation == "tf_crop_and_resize"
    regions = roi.reshape(2, -1).T if crops else [None] * len(axes)
    is_outside: Any = np.False_
    for axis, (length, scale), region in zip(axes, lengths, regions, strict=True):
        size = x.shape[axis]
        if transformation.startswith("tf_") and sizes.varies(scale):  # a scale of 1 is special
            raise NeedsExact(sizes.sources([scale]))
        if not sizes.varies(scale) and scale == 1 and not crops:
            continue
        sources = _sources(transformation, size, length, scale, region)
        xp: Any = np if is_known(sources) else jnp
        if not sizes.varies(size, length, scale) and np.array_equal(sources, np.arange(size)):
            continue
        if crops:
            is_outside = is_outside | _along(
                (sources < 0) | (sources > size - 1), length, axis, x.ndim
            )
        if mode == "nearest":
            rounding = ("floor" if scale >= 1 else "ceil") if is_old else nearest_mode
            x = _gathered(x, _NEAREST[rounding](sources, xp), length, scale, axis)
            continue
        narrowing = min(float(scale), 1) if antialias else 1
        reach = math.ceil({"linear": 1, "bilinear": 1, "cubic": 2}[mode] / narrowing)
        taps = xp.floor(sources) + np.arange(1 - reach, reach + 1, dtype=np.float32)[:, None]
        distance = abs(taps - sources) * narrowing
        shares = (
            cubic(distance, cubic_coeff_a, xp) if mode == "cubic" else xp.maximum(1 - distance, 0)
        )
        shares = shares * ((taps >= 0) & (taps < size)) if exclude_outside else shares
        x = jnp.asarray(x, np.promote_types(np.float32, dtype) if dtype.kind == "f" else np.float32)
        parts = (
            jnp.fusing(_gathered(x, tap, length, scale, axis))
            * _along(share.astype(x.dtype), length, axis, x.ndim)
            for tap, share in zip(taps, shares / shares.sum(axis=0), strict=True)
        )
        x = reduce(jnp.add, parts)
    if dtype.kind in "iu" and x.dtype != dtype:
        x = jnp.rint(x) if antialias or mode == "cubic" else x
    return jnp.asarray(jnp.where(is_outside, extrapolation_value, x) if crops else x, dtype)


@operator("Upsample")
def upsample(x: Value, scales: Known, *, mode: str = "nearest", context: Context) -> Value:
    return resize(x, scales, mode=mode, context=replace(context, opset=10))
