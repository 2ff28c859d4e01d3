"""Resize. Each axis is a weighted sum of a few gathers, whose indices NumPy works out."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np

from pjrtctx._formats.onnx.operators.indexing import take
from pjrtctx._formats.onnx.operators.table import (
    Context,
    operator,
)
from pjrtctx._formats.onnx.values import Known, Value

TIE = 1e-6  # ONNX Runtime takes a place that is this near to a half for a half

_NEAREST: dict[str, Callable[[Any], Any]] = {
    "round_prefer_floor": lambda x: np.floor(x) + (x - np.floor(x) - 0.5 > TIE),
    "round_prefer_ceil": lambda x: np.floor(x) + (x - np.floor(x) - 0.5 >= -TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


def cubic(distance: Value, a: float, xp: Any) -> Value:
    d = abs(distance)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((d - 5) * d + 8) * d * a - 4 * a
    return xp.where(d <= 1, near, xp.where(d < 2, far, 0))


def _sources(mode: str, size: int, length: int, scale: Any, region: Any) -> Any:
    """Returns where each element of the result lies in the input, in ONNX Runtime's float32."""
    x, one = np.arange(length, dtype=np.float32), np.float32(1)
    match mode:
        case "half_pixel":
            return (x + 0.5) / scale - 0.5
        case "half_pixel_symmetric":
            return size / 2 * (1 - length / (scale * size)) + (x + 0.5) / scale - 0.5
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


def _lengths(shape: Sequence[int], scales: Any, sizes: Any, policy: str) -> tuple[Any, Any]:
    given = np.array(shape, np.float32)
    if sizes is None or not sizes.size:
        scales = np.asarray(scales, np.float32)
        return np.floor(given * scales).astype(int), scales
    scales = sizes.astype(np.float32) / given
    if policy == "stretch":
        return sizes, scales
    scales[:] = {"not_larger": min, "not_smaller": max}[policy](scales)
    return np.floor(given * scales + 0.5).astype(int), scales


@operator("Resize")
def resize(
    x: Value,
    roi: Known = None,
    scales: Known = None,
    sizes: Known = None,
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
    lengths, scales = _lengths([x.shape[a] for a in axes], scales, sizes, keep_aspect_ratio_policy)
    crops = transformation == "tf_crop_and_resize"
    regions = roi.reshape(2, -1).T if crops else [None] * len(axes)
    is_outside: Any = np.False_
    for axis, length, scale, region in zip(axes, lengths, scales, regions, strict=True):
        size, others = x.shape[axis], tuple(n for n in range(x.ndim) if n != axis)
        sources = _sources(transformation, size, int(length), scale, region)
        if np.array_equal(sources, np.arange(size)) or (scale == 1 and not crops):
            continue
        if crops:
            is_outside = is_outside | np.expand_dims((sources < 0) | (sources > size - 1), others)
        if mode == "nearest":
            rounding = ("floor" if scale >= 1 else "ceil") if is_old else nearest_mode
            x = take(x, np.clip(_NEAREST[rounding](sources), 0, size - 1), axis)
            continue
        narrowing = min(float(scale), 1) if antialias else 1
        reach = math.ceil({"linear": 1, "bilinear": 1, "cubic": 2}[mode] / narrowing)
        taps = np.floor(sources) + np.arange(1 - reach, reach + 1)[:, None]
        distance = abs(taps - sources) * narrowing
        shares = (
            cubic(distance, cubic_coeff_a, np) if mode == "cubic" else np.maximum(1 - distance, 0)
        )
        shares = shares * ((taps >= 0) & (taps < size)) if exclude_outside else shares
        x = jnp.asarray(x, np.promote_types(np.float32, dtype) if dtype.kind == "f" else np.float32)
        parts = (
            take(x, np.clip(tap, 0, size - 1), axis) * np.expand_dims(share, others).astype(x.dtype)
            for tap, share in zip(taps, shares / shares.sum(axis=0), strict=True)
        )
        x = reduce(jnp.add, parts)
    if dtype.kind in "iu" and x.dtype != dtype:
        x = jnp.rint(x) if antialias or mode == "cubic" else x
    return (jnp.where(is_outside, extrapolation_value, x) if crops else x).astype(dtype)


@operator("Upsample")
def upsample(x: Value, scales: Known, *, mode: str = "nearest", context: Context) -> Value:
    return resize(x, scales, mode=mode, context=replace(context, opset=10))
