"""`jax.numpy` for arrays whose sizes vary. A name that is not defined here is JAX's own."""

import builtins
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pjrtctx._graph.interpreted.jnp import highest, lowest
from pjrtctx._graph.traced.arrays import (
    Ranged,
    Value,
    aligned,
    announced,
    any_ranged,
    axes_of,
    broadcast_axes,
    elementwise,
    filled,
    fitted,
    padded,
    ranged,
)
from pjrtctx._graph.traced.movement import append as append
from pjrtctx._graph.traced.movement import arange as arange
from pjrtctx._graph.traced.movement import broadcast_to as broadcast_to
from pjrtctx._graph.traced.movement import concatenate as concatenate
from pjrtctx._graph.traced.movement import flip as flip
from pjrtctx._graph.traced.movement import index as index
from pjrtctx._graph.traced.movement import pad as pad
from pjrtctx._graph.traced.movement import reshape as reshape
from pjrtctx._graph.traced.movement import scatter as scatter
from pjrtctx._graph.traced.movement import take as take
from pjrtctx._graph.traced.movement import take_along_axis as take_along_axis
from pjrtctx._graph.traced.movement import written as written
from pjrtctx._graph.traced.products import einsum as einsum
from pjrtctx._graph.traced.products import matmul as matmul
from pjrtctx._graph.varying import sizes
from pjrtctx._graph.varying.ledger import NeedsExact
from pjrtctx._graph.varying.sizes import Dim

_ELEMENTWISE = """
    abs add arccos arccosh arcsin arcsinh arctan arctanh bitwise_and bitwise_or bitwise_xor ceil
    clip copysign cos cosh equal exp expm1 floor fmod greater greater_equal imag invert isinf isnan
    less less_equal log log1p logaddexp logical_and logical_not logical_or logical_xor maximum
    minimum mod multiply negative not_equal power real reciprocal rint sign sin sinh sqrt subtract
    tan tanh where
"""
globals().update({name: elementwise(getattr(jnp, name)) for name in _ELEMENTWISE.split()})


def __getattr__(name: str) -> Any:
    return getattr(jnp, name)


def _as_it_is(x: Value) -> Value:
    return x


# These ask the interpreter for row-major order, and to do the arithmetic that follows in one pass.
dense = fusing = _as_it_is


def centred(x: Value, zero: Value, dtype: Any = np.int32) -> Value:
    """Returns whole numbers less their zero points."""
    x = asarray(x).astype(dtype)
    return x if zero is None else x - zero.astype(dtype)


def asarray(x: Value, dtype: Any = None) -> Value:
    if isinstance(x, Ranged):
        return x if dtype is None else x.astype(dtype)
    return jnp.asarray(x.value if isinstance(x, sizes.Size) else x, dtype)


def full(shape: Any, fill: Any, dtype: Any = None) -> Value:
    return broadcast_to(jnp.asarray(fill, dtype), shape if isinstance(shape, Sequence) else [shape])


def zeros(shape: Any, dtype: Any = float) -> Value:
    return full(shape, 0, dtype)


def ones(shape: Any, dtype: Any = float) -> Value:
    return full(shape, 1, dtype)


def full_like(x: Value, fill: Any) -> Value:
    return full(x.shape, fill, x.dtype)


def broadcast_arrays(*operands: Value) -> list[Value]:
    shape, arrays = aligned(*operands)
    return [ranged(each, shape) for each in jnp.broadcast_arrays(*arrays)]


def broadcast_shapes(*shapes: Sequence[Dim]) -> list[Dim]:
    return [size for size, _ in broadcast_axes(*([(n, 0) for n in shape] for shape in shapes))]


def indices(shape: Sequence[Dim]) -> list[Value]:
    """Returns what NumPy's does with `sparse`."""
    every = set(range(len(shape)))
    return [
        expand_dims(arange(size), tuple(every - {axis}))
        if sizes.varies(size)
        else np.expand_dims(np.arange(size), tuple(every - {axis}))
        for axis, size in enumerate(shape)
    ]


def transpose(x: Value, axes: Sequence[int] | None = None) -> Value:
    axes = range(x.ndim)[::-1] if axes is None else axes
    return ranged(jnp.transpose(padded(x), axes), [x.shape[axis] for axis in axes])


def _permutation(function: Callable[..., Any]) -> Callable[..., Value]:
    def apply(x: Value, *axes: Any) -> Value:
        return transpose(x, function(np.broadcast_to(0, range(x.ndim)), *axes).shape)

    return apply


moveaxis, swapaxes = _permutation(np.moveaxis), _permutation(np.swapaxes)


def expand_dims(x: Value, axis: Any) -> Value:
    array, own = jnp.expand_dims(padded(x), axis), iter(x.shape)
    added = set(np.ravel(axis) % builtins.max(array.ndim, 1))
    return ranged(array, [1 if at in added else next(own) for at in range(array.ndim)])


def squeeze(x: Value, axis: Any = None) -> Value:
    if not isinstance(x, Ranged):
        return jnp.squeeze(x, axis)
    gone = [at for at, size in enumerate(x.shape) if size == 1] if axis is None else _axes(x, axis)
    sizes.require(builtins.all(x.shape[at] == 1 for at in gone))
    array = fitted(x.array, [1 if at in gone else n for at, n in enumerate(x.array.shape)])
    return ranged(array.squeeze(tuple(gone)), [n for at, n in enumerate(x.shape) if at not in gone])


def ravel(x: Value) -> Value:
    return reshape(x, [x.size])


def stack(parts: Sequence[Value], axis: int = 0) -> Value:
    return concatenate([expand_dims(asarray(each), axis) for each in parts], axis)


def split(x: Value, cuts: Any, axis: int = 0) -> list[Value]:
    size = x.shape[axis]
    if not sizes.varies(size, *(cuts if isinstance(cuts, Sequence) else [])):
        parts = jnp.split(padded(x), cuts, axis)
        axis %= x.ndim
        return [ranged(y, [*x.shape[:axis], y.shape[axis], *x.shape[axis + 1 :]]) for y in parts]
    if not isinstance(cuts, Sequence):
        sizes.require(size % cuts == 0)
        cuts = [size // cuts * at for at in range(1, cuts)]
    before = [slice(None)] * (axis % x.ndim)
    return [index(x, (*before, slice(*pair))) for pair in pairwise([0, *cuts, size])]


def tile(x: Value, repeats: Sequence[Dim]) -> Value:
    if not any_ranged(x) and not sizes.varies(*repeats):
        return jnp.tile(x, repeats)
    pairs = list(zip(repeats, x.shape, strict=True))
    spread = expand_dims(x, tuple(range(0, 2 * x.ndim, 2)))
    copies = broadcast_to(spread, [size for pair in pairs for size in pair])
    return reshape(copies, [count * size for count, size in pairs])


def _axes(x: Value, axis: Any) -> list[int]:
    every = range(x.ndim)
    return list(every) if axis is None else [every[at] for at in np.ravel(axis)]


def _reduction(
    function: Callable[..., Value], identity: Callable[[Any], Any]
) -> Callable[..., Value]:
    def apply(x: Value, axis: Any = None, *, keepdims: bool = False, **options: Any) -> Value:
        if not isinstance(x, Ranged):
            return function(x, axis, keepdims=keepdims, **options)
        axes = _axes(x, axis)
        is_by_row = axes == [x.ndim - 1] and not sizes.varies(x.shape[-1])  # as a layer norm is
        array = (announced if is_by_row else filled)(x, identity(x.dtype), axes)
        y = function(array, axis, keepdims=keepdims, **options)
        kept = ((at, size) for at, size in enumerate(x.shape) if keepdims or at not in axes)
        return ranged(y, [1 if at in axes else size for at, size in kept])

    return apply


sum, prod = _reduction(jnp.sum, lambda _: 0), _reduction(jnp.prod, lambda _: 1)
any, all = _reduction(jnp.any, lambda _: 0), _reduction(jnp.all, lambda _: 1)
max, min = _reduction(jnp.max, lowest), _reduction(jnp.min, highest)
argmax, argmin = _reduction(jnp.argmax, lowest), _reduction(jnp.argmin, highest)


def mean(x: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    count = math.prod(x.shape[at] for at in _axes(x, axis))
    if not sizes.varies(count):
        return _reduction(jnp.mean, lambda _: 0)(x, axis, keepdims=keepdims)
    return sum(x, axis, keepdims=keepdims) / count


def softmax(x: Value, axis: Any = -1) -> Value:
    return ranged(jax.nn.softmax(filled(x, -np.inf, _axes(x, axis)), axis), x.shape)


def _running(function: Callable[..., Value], x: Value, axis: int, dtype: Any) -> Value:
    """A parallel scan may combine elements in any order, so the padding must be harmless."""
    return ranged(function(filled(x, 1, [axis]), axis=axis, dtype=dtype), x.shape)


cumsum, cumprod = partial(_running, jnp.cumsum), partial(_running, jnp.cumprod)


def along(function: Callable[[Value], Value], x: Value, *axes: int) -> Value:
    """Applies a function that mixes elements only along these axes, and keeps the rank."""
    if sizes.varies(*(x.shape[axis] for axis in axes)):
        raise NeedsExact(sizes.sources(x.shape[axis] for axis in axes))
    y = function(padded(x))
    pairs = zip(axes_of(x), y.shape, strict=True)
    return ranged(y, [size if sizes.varies(size) else now for (size, _), now in pairs])
