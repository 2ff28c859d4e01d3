"""`jax.lax` for arrays whose sizes vary. A name that is not defined here is JAX's own."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p

from pjrtctx._graph.traced import movement
from pjrtctx._graph.traced.arrays import (
    Ranged,
    Value,
    announced,
    any_ranged,
    axes_of,
    elementwise,
    filled,
    fitted,
    meet,
    padded,
    ranged,
)
from pjrtctx._graph.varying import sizes
from pjrtctx._graph.varying.sizes import Dim, Size
from pjrtctx._kernels import layouts, plain
from pjrtctx._kernels.parameters import BLOCK_MATMULS, LIMITED_ATTENTION

_ELEMENTWISE = """
    bitcast_convert_type complex div erf erf_inv integer_pow logistic rsqrt shift_left
    shift_right_arithmetic shift_right_logical
"""
globals().update({name: elementwise(getattr(lax, name)) for name in _ELEMENTWISE.split()})

_MOVES: Any = SimpleNamespace(
    shape=np.shape, reshape=jnp.reshape, transpose=jnp.transpose, pad_to_multiple=lambda x, *_: x
)

Padding = Sequence[tuple[Dim, Dim]]


def __getattr__(name: str) -> Any:
    return getattr(lax, name)


vmap, threefry = jax.vmap, threefry2x32_p.bind


def convert(x: Value, dtype: Any) -> Value:
    return x.astype(dtype)


def standardized(*operands: Any) -> None:
    """The compiler's passes find such work themselves, where the operator spells it out."""


def kernel(name: str, *operands: Value, **options: int) -> Value:
    """Leaves a call that `_compiler/kernels/plain.py` hands to a kernel. No operand is Ranged."""
    _, specs = plain.described(name, [(x.shape, x.dtype) for x in operands], **options)
    call = jax.ffi.ffi_call(plain.PREFIX + name, [jax.ShapeDtypeStruct(*each) for each in specs])
    results = call(*operands, **{key: np.int64(each) for key, each in options.items()})
    return results[0] if len(results) == 1 else results


def block_matmul(a: Value, b: Value, scales: Value, zeros: Value, rounds: bool) -> Value:
    """Leaves a call that `_compiler/kernels/blocks.py` hands to the kernel."""
    rows = announced(a, 0, []) if isinstance(a, Ranged) else a
    given = [scales] if zeros is None else [scales, zeros]
    result = jax.ShapeDtypeStruct((*rows.shape[:-1], len(b)), np.float32)
    call = jax.ffi.ffi_call(BLOCK_MATMULS[rounds], result)
    y = call(rows, b, *(jnp.asarray(each, np.float32) for each in given))
    return ranged(y, [*a.shape[:-1], len(b)])


def block_matmuls(
    b: Value, scales: Value, zeros: Value, count: int, k: int, rounds: bool
) -> Callable[[Value, Value], Value]:
    """Packs all the matrices at once, because what a loop packs cannot be prepared in advance."""
    given = [jnp.asarray(each, np.float32) for each in (scales, zeros) if each is not None]
    whole = jnp.reshape(b, (len(b), -1, 4)), *given
    packed = [layouts.columns(_MOVES, each) for each in whole]
    stacks = [each.reshape(count, -1, *each.shape[1:]) for each in packed]

    def product(a: Value, at: Value) -> Value:
        result = jax.ShapeDtypeStruct((len(a), len(b) // count), np.float32)
        return jax.ffi.ffi_call(BLOCK_MATMULS[rounds], result)(a, *(x[at] for x in stacks))

    return product


def limited_attention(q: Value, k: Value, v: Value, limits: Value, sinks: Value) -> Value:
    """Leaves a call that `_compiler/kernels/attention.py` hands to the kernel."""
    items, rows = (
        meet(*(axes_of(x)[axis] for x in group))[1]
        for axis, group in enumerate([(q, k, v, limits), (q, limits)])
    )
    keys = min(padded(x).shape[2] for x in (k, v))
    k, v = (fitted(padded(x), (items, x.shape[1], keys, x.shape[3])) for x in (k, v))
    queries = ranged(fitted(padded(q), (items, rows, *q.shape[2:])), q.shape)
    result = jax.ShapeDtypeStruct((items, rows, q.shape[2], v.shape[3]), np.float32)
    limits = fitted(padded(limits), (items, rows, 2))
    y = jax.ffi.ffi_call(LIMITED_ATTENTION, result)(filled(queries, 0), k, v, limits, sinks)
    return ranged(y, [*q.shape[:3], v.shape[3]])


def windows(
    x: Value,
    fill: Any,
    spans: Sequence[Dim],
    strides: Sequence[int],
    padding: Padding,
    spread: Sequence[int],
    mask: Callable[..., Value] = announced,
) -> tuple[Value, list[tuple[int, int]], list[Dim]]:
    """Returns the padded array and the static padding for a window over the last axes.

    It also returns the real size of each of the result's last axes.
    """
    first, counts, masked = x.ndim - len(spans), [], []
    for at, (size, (before, after)) in enumerate(zip(x.shape[first:], padding, strict=True)):
        sizes.require(spread[at] == 1 or size > 0)
        length = before + (size - 1) * spread[at] + 1 + after
        counts.append(sizes.clamped((length - spans[at]) // strides[at] + 1, 0))
        # Even a window that stays inside may be computed together with one that does not.
        masked += [first + at] * (not sizes.is_same(spans[at], 1) or not sizes.is_same(after, 0))
    if sizes.varies(*(before for before, _ in padding)):
        added = [before if sizes.varies(before) else 0 for before, _ in padding]
        sizes.require(
            all(gap == 1 for n, gap in zip(added, spread, strict=True) if sizes.varies(n))
        )
        x = movement.pad(x, [(0, 0)] * first + [(n, 0) for n in added], constant_values=fill)
        padding = [(before - n, after) for n, (before, after) in zip(added, padding, strict=True)]
    return mask(x, fill, masked), [(n, sizes.bound(after)) for n, after in padding], counts


def conv_general_dilated(
    x: Value,
    w: Value,
    strides: Sequence[int],
    padding: Padding,
    spread: Sequence[int] | None,
    dilations: Sequence[int],
    feature_group_count: int,
) -> Value:
    array, static, counts = x, padding, None
    if isinstance(x, Ranged):
        spans = [(k - 1) * d + 1 for k, d in zip(w.shape[2:], dilations, strict=True)]
        x.shape[1].__index__()
        array, static, counts = windows(x, 0, spans, strides, padding, spread or [1] * len(spans))
    y = lax.conv_general_dilated(
        array, w, strides, static, spread, dilations, feature_group_count=feature_group_count
    )
    if counts is None:
        return y
    shape = [x.shape[0], y.shape[1], *counts]
    return ranged(y, shape)


def pool(
    x: Value,
    start: Any,
    combine: Callable[..., Value],
    kernel: Sequence[int],
    strides: Sequence[int],
    padding: Padding,
    dilations: Sequence[int],
) -> Value:
    """`reduce_window` over every axis but the first two."""
    array, static, counts = x, padding, None
    if isinstance(x, Ranged):
        spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
        array, static, counts = windows(x, start, spans, strides, padding, [1] * len(spans))
    y = lax.reduce_window(
        array,
        np.array(start, x.dtype),
        combine,
        (1, 1, *kernel),
        (1, 1, *strides),
        [(0, 0), (0, 0), *static],
        window_dilation=(1, 1, *dilations),
    )
    if counts is None:
        return y
    shape = [*x.shape[:2], *counts]
    return ranged(y, shape)


def top_k(keys: Value, k: Dim, last: Any) -> Value:
    """Returns the places of the largest keys. No key is less than `last`."""
    if not 0 <= k <= keys.shape[-1]:
        raise ValueError(f"it asks for {k} of {keys.shape[-1]} elements")
    array = filled(keys, last, [-1])
    places = lax.top_k(array, min(sizes.bound(k), array.shape[-1]))[1]
    return ranged(places, [*keys.shape[:-1], k])


def _as_they_were(values: Any, like: Any) -> Any:
    """Returns padded arrays that fit those of `like`, since XLA's control flow needs that."""

    def fit(x: Value, old: Value) -> Value:
        if not any_ranged(x, old):
            return x
        for axis in zip(axes_of(x), axes_of(old), strict=True):
            meet(*axis)
        return fitted(padded(x), padded(old).shape)

    return jax.tree.map(fit, values, like)


def _shaped(arrays: Any, like: Any) -> Any:
    return jax.tree.map(lambda x, old: ranged(x, old.shape) if any_ranged(old) else x, arrays, like)


def cond(condition: Value, *branches: Callable[[], Any]) -> Any:
    first: list[Any] = []

    def traced(branch: Callable[[], Any]) -> Any:
        first.append(results := branch())
        return _as_they_were(results, first[0])

    results = lax.cond(condition, *(lambda each=each: traced(each) for each in branches))
    return _shaped(results, first[0])


def while_loop(continues: Callable[[Any], Value], step: Callable[[Any], Any], start: Any) -> Any:
    end = lax.while_loop(
        lambda state: continues(_shaped(state, start)),
        lambda state: _as_they_were(step(_shaped(state, start)), start),
        jax.tree.map(padded, start),
    )
    return _shaped(end, start)


def scan(step: Callable[[Any, Any], Any], start: Any, xs: Any, reverse: bool = False) -> Any:
    """Takes only as many steps as the real length of `xs`."""
    length, extent = meet(*(axes_of(x)[0] for x in jax.tree.leaves(xs)))
    arrays = jax.tree.map(lambda x: fitted(padded(x), (extent, *padded(x).shape[1:])), xs)
    shapes: list[Any] = []

    def on_arrays(state: Any, rows: Any) -> Any:
        rows = jax.tree.map(lambda row, x: ranged(row, x.shape[1:]), rows, xs)
        state, ys = step(_shaped(state, start), rows)
        shapes[:] = [ys]
        return _as_they_were(state, start), jax.tree.map(padded, ys)

    state = jax.tree.map(padded, start)
    if isinstance(length, Size):
        state, ys = _scan_part(on_arrays, state, arrays, length.value, extent, reverse)
    else:
        state, ys = lax.scan(on_arrays, state, arrays, reverse=reverse, unroll=length == 1)
    stacked = jax.tree.map(lambda y, row: ranged(y, [length, *row.shape]), ys, shapes[0])
    return _shaped(state, start), stacked


def _scan_part(
    step: Callable[[Any, Any], Any], state: Any, xs: Any, length: Value, extent: int, reverse: bool
) -> Any:
    def rows(at: Value) -> Any:
        return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, at, keepdims=False), xs)

    def iterate(count: Value, carried: Any) -> Any:
        at = length - 1 - count if reverse else count
        state, ys = step(carried[0], rows(at))
        put = lax.dynamic_update_index_in_dim
        return state, jax.tree.map(lambda stack, y: put(stack, y, at, 0), carried[1], ys)

    _, first = jax.eval_shape(step, state, rows(np.int32(0)))
    stacks = jax.tree.map(lambda y: jnp.zeros((extent, *y.shape), y.dtype), first)
    return lax.fori_loop(np.int32(0), length, iterate, (state, stacks))
