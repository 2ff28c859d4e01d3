"""Operators that make tensors, or rearrange them without looking at their values."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from pjrtctx._formats.onnx.operators.casts import dtype_of
from pjrtctx._formats.onnx.operators.table import (
    MICROSOFT,
    Context,
    movement,
    operator,
    require_shape,
    structural,
)
from pjrtctx._formats.onnx.values import Known, Value, integers


@structural("Identity")
def identity(x: Value) -> Value:
    return x


@structural("Constant")
def constant(
    *,
    value: Value = None,
    sparse_value: Value = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Value:
    for given, dtype in (
        (value_float, "f4"),
        (value_floats, "f4"),
        (value_int, "i8"),
        (value_ints, "i8"),
    ):
        if given is not None:
            return np.array(given, dtype)
    return sparse_value if value is None else value


@structural("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return np.array(x.shape[start:end], np.int64)


@structural("Size")
def size_of(x: Value) -> Value:
    return np.int64(x.size)


@operator("ConstantOfShape")
def constant_of_shape(shape: Known, *, value: Value = None, xp: Any) -> Value:
    return xp.broadcast_to(np.float32(0) if value is None else value.reshape(()), integers(shape))


@operator("EyeLike")
def eye_like(x: Value, *, dtype: int = 0, k: int = 0) -> Value:
    return jnp.eye(*x.shape, k=k, dtype=dtype_of(dtype) if dtype else x.dtype)


@operator("Range")
def arange(start: Known, limit: Known, delta: Known, *, stash_type: int = 1, xp: Any) -> Value:
    first, last, step = (each.item() for each in (start, limit, delta))
    count = max(
        -((first - last) // step) if isinstance(step, int) else math.ceil((last - first) / step), 0
    )
    if count > 2**31:
        raise ValueError(f"it would have {count} elements")
    wide = start.dtype if start.dtype.itemsize >= 4 or start.dtype.kind == "i" else np.dtype("f4")
    return (xp.arange(count, dtype=wide) * wide.type(step) + wide.type(first)).astype(start.dtype)


@movement("Reshape")
def reshape(x: Value, shape: Known, *, allowzero: int = 0, xp: Any) -> Value:
    sizes = [n if n or allowzero else x.shape[axis] for axis, n in enumerate(integers(shape))]
    return xp.reshape(x, sizes)


@movement("Flatten")
def flatten(x: Value, *, axis: int = 1, xp: Any) -> Value:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@movement("Squeeze")
def squeeze(x: Value, axes: Known = None, *, xp: Any) -> Value:
    return xp.squeeze(x, None if axes is None else tuple(integers(axes)) or None)


@movement("Unsqueeze")
def unsqueeze(x: Value, axes: Known, *, xp: Any) -> Value:
    return xp.expand_dims(x, tuple(integers(axes)))


@movement("Transpose")
def transpose(x: Value, *, perm: Sequence[int] | None = None, xp: Any) -> Value:
    return xp.transpose(x, perm)


@movement("Expand")
def expand(x: Value, shape: Known, *, xp: Any) -> Value:
    return xp.broadcast_to(x, np.broadcast_shapes(x.shape, integers(shape)))


@movement("Tile")
def tile(x: Value, repeats: Known, *, xp: Any) -> Value:
    require_shape("list of repeats", repeats, [x.ndim])
    return xp.tile(x, integers(repeats))


@movement("Concat")
def concatenate(*inputs: Value, axis: int, xp: Any) -> Value:
    return xp.concatenate([each for each in inputs if each.size] or inputs, axis)


@movement("Split")
def split(
    x: Value, split: Known = None, *, axis: int = 0, num_outputs: int = 0, xp: Any, context: Context
) -> tuple[Value, ...]:
    size, count = x.shape[axis], num_outputs or context.declared_outputs
    if split is None or not np.size(split):
        if (size % count and not num_outputs) or (count - 1) * -(-size // count) > size:
            raise ValueError(f"a size of {size} cannot be split into {count} equal parts")
        ends = np.minimum(np.arange(1, count + 1) * -(-size // count), size)
    elif (ends := np.cumsum(integers(split)))[-1] != size:
        raise ValueError(f"the parts {integers(split)} do not add up to {size}")
    return tuple(xp.split(x, ends[:-1].tolist(), axis))


@movement("Slice")
def take_slice(
    x: Value, starts: Known, ends: Known, axes: Known = None, steps: Known = None, *, xp: Any
) -> Value:
    count, index = np.size(starts), [slice(None)] * x.ndim
    axes, steps = range(count) if axes is None else axes, [1] * count if steps is None else steps
    for start, end, axis, step in zip(*map(integers, (starts, ends, axes, steps)), strict=True):
        start = max(start, -x.shape[axis])  # going backwards, Python would take nothing
        first, last, step = slice(start, end, step).indices(x.shape[axis])
        index[axis] = slice(first, last if last >= 0 else None, step)
    if xp is np:
        return x[tuple(index)]
    rows = [range(size)[each] for size, each in zip(x.shape, index, strict=True)]
    if not all(rows):
        return jnp.zeros(list(map(len, rows)), x.dtype)
    lows, highs = zip(*(sorted((r[0], r[-1])) for r in rows), strict=True)
    x = lax.slice(x, lows, [n + 1 for n in highs], [min(abs(r.step), 2**31) for r in rows])
    return (
        lax.rev(x, backwards) if (backwards := [a for a, r in enumerate(rows) if r.step < 0]) else x
    )


@movement("Pad")
def pad(
    x: Value,
    pads: Known,
    value: Value = None,
    axes: Known = None,
    *,
    mode: str = "constant",
    xp: Any,
) -> Value:
    widths = np.zeros((x.ndim, 2), np.int64)
    widths[slice(None) if axes is None else integers(axes)] = np.reshape(pads, (2, -1)).T
    growth, cuts = np.maximum(widths, 0).tolist(), np.maximum(-widths, 0).tolist()

    def cropped(x: Value) -> Value:
        return x[tuple(slice(a, max(n - b, 0)) for n, (a, b) in zip(x.shape, cuts, strict=True))]

    if mode == "reflect" and any(
        max(pair) >= max(size, 1) for pair, size in zip(growth, cropped(x).shape, strict=True)
    ):
        raise ValueError("it reflects more than its input has")
    if mode != "constant":
        return xp.pad(
            cropped(x), growth, {"edge": "edge", "reflect": "reflect", "wrap": "wrap"}[mode]
        )
    fill = xp.asarray(0 if value is None or not np.size(value) else value, x.dtype).reshape(())
    if xp is np:
        return cropped(np.pad(x, growth, constant_values=fill))
    return cropped(lax.pad(x, fill, [(*pair, 0) for pair in growth]))


@movement("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (n, c, h, w), b = x.shape, blocksize
    if mode == "DCR":
        x = x.reshape(n, b, b, c // b**2, h, w).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(n, c // b**2, b, b, h, w).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(n, c // b**2, h * b, w * b)


@movement("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (n, c, h, w), b = x.shape, blocksize
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return (
        x.reshape(n, c, h // b, b, w // b, b).transpose(order).reshape(n, c * b * b, h // b, w // b)
    )


@operator("Trilu")
@operator("Trilu", MICROSOFT)
def triangle(x: Value, k: Value = None, *, upper: int = 1, xp: Any) -> Value:
    diagonal = xp.arange(x.shape[-1]) - xp.arange(x.shape[-2])[:, None]
    k = 0 if k is None else k.reshape(())
    return xp.where(diagonal >= k if upper else diagonal <= k, x, np.zeros((), x.dtype))
