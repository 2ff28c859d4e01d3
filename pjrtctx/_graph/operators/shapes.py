"""Operators that make tensors, or rearrange them without looking at their values."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from pjrtctx._graph.graph import OWN
from pjrtctx._graph.interface import jnp, lax, ranges
from pjrtctx._graph.operators.casts import dtype_of
from pjrtctx._graph.operators.table import (
    MICROSOFT,
    Context,
    movement,
    operator,
    require_shape,
    structural,
)
from pjrtctx._graph.values import Known, Value, integers, is_known
from pjrtctx._graph.varying import sizes, symbolic
from pjrtctx._graph.varying.sizes import Dim


@structural("Identity")
def identity(x: Value) -> Value:
    return x


@structural("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    shape = x.shape[start:end]
    return symbolic.tensor(shape, [len(shape)], np.int64)


@structural("Size")
def size_of(x: Value) -> Value:
    return symbolic.tensor([x.size], [], np.int64)


@operator("ConstantOfShape")
def constant_of_shape(shape: Known, *, value: Value = None) -> Value:
    return jnp.broadcast_to(np.float32(0) if value is None else value.reshape(()), integers(shape))


@operator("EyeLike")
def eye_like(x: Value, *, dtype: int = 0, k: int = 0) -> Value:
    rows, columns = map(jnp.asarray, jnp.indices(x.shape))
    return (columns == rows + k).astype(dtype_of(dtype) if dtype else x.dtype)


@operator("Range")
def arange(start: Known, limit: Known, delta: Known, *, stash_type: int = 1) -> Value:
    first, last, step = (each.item() for each in (start, limit, delta))
    if start.dtype.kind in "iu":
        count = -((first - last) // step)
    elif sizes.varies(first, last, step):
        span = symbolic.add(last, symbolic.multiply(first, -1))
        count = sizes.rounded("ceil", sizes.real("truediv", span, step))
    else:
        count = math.ceil((last - first) / step)
    if sizes.bound(count := sizes.clamped(count, 0)) > 2**31:
        raise ValueError(f"it would have {count} elements")
    wide = start.dtype if start.dtype.itemsize >= 4 or start.dtype.kind == "i" else np.dtype("f4")
    first, step = (symbolic.traced(each).reshape(()).astype(wide) for each in (start, delta))
    return (jnp.arange(count, dtype=wide) * step + first).astype(start.dtype)


@movement("Reshape")
def reshape(x: Value, shape: Known, *, allowzero: int = 0) -> Value:
    def size(axis: int, given: Dim) -> Dim:
        is_own = axis < x.ndim and sizes.is_same(given, x.shape[axis])
        # A count of 0 would stand for the input's size, but only an empty input could have it.
        return given if allowzero or is_own or sizes.is_counted(given) or given else x.shape[axis]

    return jnp.reshape(x, [size(*each) for each in enumerate(integers(shape))])


@movement("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@movement("Squeeze")
def squeeze(x: Value, axes: Known = None) -> Value:
    return jnp.squeeze(x, None if axes is None else tuple(integers(axes)) or None)


@movement("Unsqueeze")
@movement("ExpandDims", MICROSOFT)
def unsqueeze(x: Value, axes: Known) -> Value:
    return jnp.expand_dims(x, tuple(integers(axes)))


@movement("Transpose")
def transpose(x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return jnp.transpose(x, perm)


@movement("Expand")
def expand(x: Value, shape: Known) -> Value:
    return jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, integers(shape)))


@movement("Tile")
def tile(x: Value, repeats: Known) -> Value:
    require_shape("list of repeats", repeats, [x.ndim])
    return jnp.tile(x, integers(repeats))


@movement("Concat")
def concatenate(*inputs: Value, axis: int) -> Value:
    """As in ONNX Runtime, an empty input is skipped if it does not fit the others."""
    full = next((each for each in inputs if not sizes.is_same(each.size, 0)), None)

    def counts(x: Value) -> bool:
        if full is None or not sizes.is_same(x.size, 0):
            return True
        # A size that varies may turn out to be 0, and then `full` is empty too.
        others = (at for at in range(x.ndim) if at != axis % x.ndim)
        is_long = x.ndim == full.ndim and not sizes.is_same(x.shape[axis], 0)
        return is_long and all(x.shape[at] == full.shape[at] for at in others)

    return jnp.concatenate(list(filter(counts, inputs)), axis)


@movement("Append", OWN)
def append(past: Value, new: Value, *, axis: int) -> Value:
    if any(sizes.is_same(each.size, 0) for each in (past, new)):
        return concatenate(past, new, axis=axis)
    return jnp.append(past, new, axis)


@movement("Split")
def split(
    x: Value, split: Known = None, *, axis: int = 0, num_outputs: int = 0, context: Context
) -> tuple[Value, ...]:
    size, count = x.shape[axis], num_outputs or len(context.node.outputs)
    if split is None or not np.size(split):
        part = -(-size // count) if num_outputs else size // count
        if (count - 1) * part > size or not (num_outputs or count * part == size):
            raise ValueError(f"a size of {size} cannot be split into {count} equal parts")
        ends = [part * at for at in range(1, count + 1)]
    elif (ends := list(accumulate(integers(split))))[-1] != size:
        raise ValueError(f"the parts {integers(split)} do not add up to {size}")
    return tuple(jnp.split(x, ends[:-1], axis))


@movement("Slice")
def take_slice(
    x: Value, starts: Known, ends: Known, axes: Known = None, steps: Known = None
) -> Value:
    count, index = np.size(starts), [slice(None)] * x.ndim
    axes, steps = range(count) if axes is None else axes, [1] * count if steps is None else steps
    parts = list(zip(*map(integers, (starts, ends, axes, steps)), strict=True))
    if ranges.any_ranged(x) or any(sizes.varies(*each) for each in parts):
        for start, end, axis, step in parts:
            x = ranges.sliced(x, range(x.ndim)[axis], slice(start, end, step))
        return x
    for start, end, axis, step in parts:
        start = max(start, -x.shape[axis])  # going backwards, Python would take nothing
        first, last, step = slice(start, end, step).indices(x.shape[axis])
        index[axis] = slice(first, last if last >= 0 else None, step)
    if is_known(x):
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
) -> Value:
    widths, given = [(0, 0)] * x.ndim, integers(pads)
    listed = range(x.ndim) if axes is None else integers(axes)
    for axis, *pair in zip(listed, given[: len(listed)], given[len(listed) :], strict=True):
        widths[axis] = tuple(pair)
    growth = [[n if n >= 0 else 0 for n in pair] for pair in widths]

    def cropped(x: Value) -> Value:
        cuts = (slice(None if a >= 0 else -a, None if b >= 0 else b) for a, b in widths)
        return jnp.index(x, tuple(cuts)) if any(n < 0 for pair in widths for n in pair) else x

    if mode == "reflect" and any(
        n >= size and n > 0
        for pair, size in zip(growth, cropped(x).shape, strict=True)
        for n in pair
    ):
        raise ValueError("it reflects more than its input has")
    if mode != "constant":
        return jnp.pad(
            cropped(x), growth, {"edge": "edge", "reflect": "reflect", "wrap": "wrap"}[mode]
        )
    fill = (
        (np if is_known(value) else jnp)
        .asarray(0 if value is None or not np.size(value) else value, x.dtype)
        .reshape(())
    )
    return cropped(jnp.pad(x, growth, constant_values=fill))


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
def triangle(x: Value, k: Value = None, *, upper: int = 1) -> Value:
    k = 0 if k is None else jnp.clip(k.reshape(()), -(2**30), 2**30).astype(np.int32)
    columns, edges = (
        jnp.arange(x.shape[-1], dtype=np.int32),
        jnp.arange(x.shape[-2], dtype=np.int32)[:, None] + k,
    )
    return jnp.where(columns >= edges if upper else columns <= edges, x, np.zeros((), x.dtype))
