"""Reductions, running totals and sorting."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from pjrtctx._graph.interface import jnp, lax, ranges
from pjrtctx._graph.operators.table import Context, operator
from pjrtctx._graph.values import Known, Value, integers
from pjrtctx._graph.varying import sizes
from pjrtctx._graph.varying.sizes import Dim
from pjrtctx._kernels.plain import NUMBERS


def _real(x: Value) -> Value:
    return x.astype(np.float64) if x.dtype.kind in "iu" else x


def _mean(x: Value, **how: Any) -> Value:
    """The mean of nothing is 0, as in ONNX Runtime."""
    total = jnp.sum(x, **how)
    axes = range(x.ndim) if how["axis"] is None else how["axis"]
    count = sizes.maximum(math.prod(x.shape[axis] for axis in axes), 1)
    return (total - jnp.fmod(total, count)) // count if x.dtype.kind in "iu" else total / count


def log_sum_exp(x: Value, axis: Any, keepdims: bool) -> Value:
    """Terms near 1 are summed apart, so that they cannot round the others away."""
    x = jnp.asarray(_real(x))
    top = jnp.max(x, axis, keepdims=True, initial=-np.inf)
    terms = jnp.exp(jnp.where(x == top, 0, x - top))
    # XLA may round `x` in another way for each sum, so the split must not hang on an equality.
    small = jnp.minimum(terms, 1 - terms)
    rest, large = (jnp.sum(each, axis, keepdims=True) for each in (small, terms - small))
    total = top + jnp.log1p(rest + (large - 1))
    return total if keepdims else total.squeeze(axis)


# Each takes the array, and NumPy's `axis` and `keepdims`.
_REDUCTIONS: dict[str, Callable[..., Value]] = {
    "ReduceSum": lambda x, **how: jnp.sum(x, **how),
    "ReduceSumSquare": lambda x, **how: jnp.sum(jnp.fusing(x) * x, **how),
    "ReduceL1": lambda x, **how: jnp.sum(abs(x), **how),
    "ReduceL2": lambda x, **how: jnp.sqrt(jnp.sum(jnp.fusing(_real(x)) * _real(x), **how)),
    "ReduceLogSum": lambda x, **how: jnp.log(jnp.sum(_real(x), **how)),
    "ReduceLogSumExp": lambda x, **how: log_sum_exp(x, **how),
    "ReduceMean": _mean,
    "ReduceProd": lambda x, **how: jnp.prod(x, **how),
    "ReduceMax": lambda x, **how: jnp.max(x, initial=jnp.lowest(x.dtype), **how),
    "ReduceMin": lambda x, **how: jnp.min(x, initial=jnp.highest(x.dtype), **how),
}


def _reduction(function: Callable[..., Value]) -> Callable[..., Value]:
    def apply(
        x: Value, axes: Known = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Value:
        listed = () if axes is None else tuple({axis % x.ndim for axis in integers(axes)})
        axis = listed if listed or noop_with_empty_axes else None
        how = {"axis": axis, "keepdims": bool(keepdims)}
        if x.dtype.kind not in "iu" or x.dtype.itemsize == 8:
            return jnp.asarray(function(x, **how), x.dtype)
        limits = np.iinfo(x.dtype)  # at which ONNX Runtime saturates
        if function in (_REDUCTIONS["ReduceMax"], _REDUCTIONS["ReduceMin"]):
            return function(x, **how)
        wide = function(x.astype(np.int64), **how)
        return jnp.clip(wide, limits.min, limits.max).astype(x.dtype)

    return apply


def require_elements(count: Dim, results: Dim, context: Context) -> None:
    """Refuses to make any results from no elements, for a reduction that has no identity."""
    if sizes.is_counted(count) or sizes.is_counted(results):
        holds = (sizes.value(count) > 0) | (sizes.value(results) == 0)
    else:
        holds = np.bool_(count > 0 or results == 0)
    context.require(holds, "it reduces an axis that has no elements")


def _position_of(function: str) -> Callable[..., Value]:
    def apply(
        x: Value,
        *,
        axis: int = 0,
        keepdims: int = 1,
        select_last_index: int = 0,
        context: Context,
    ) -> Value:
        others = [size for at, size in enumerate(x.shape) if at != axis % x.ndim]
        if sizes.is_same(x.shape[axis], 0) and any(sizes.is_same(size, 0) for size in others):
            return x.sum(axis, keepdims=bool(keepdims)).astype(np.int64)  # which is empty too
        require_elements(x.shape[axis], math.prod(others), context)
        find = partial(getattr(jnp, function), axis=axis, keepdims=bool(keepdims))
        found = x.shape[axis] - 1 - find(jnp.flip(x, axis)) if select_last_index else find(x)
        return found.astype(np.int64)

    return apply


def _running(function: str, first: int) -> Callable[..., Value]:
    def apply(
        x: Value, axis: Known, *, exclusive: int = 0, reverse: int = 0, context: Context
    ) -> Value:
        at = axis.item() % x.ndim
        x = jnp.flip(x, at) if reverse else x
        if exclusive:
            x = jnp.moveaxis(x, at, 0)
            x = jnp.moveaxis(jnp.concatenate([jnp.full_like(x[:1], first), x[:-1]]), 0, at)
        if function == "cumsum" and context.has_kernel_for(x, *NUMBERS):
            x = ranges.ranged(lax.kernel("running_sum", ranges.padded(x), axis=at), x.shape)
        else:
            x = getattr(jnp, function)(x, axis=at, dtype=x.dtype)
        return jnp.flip(x, at) if reverse else x

    return apply


for _name, _function in _REDUCTIONS.items():
    operator(_name)(_reduction(_function))
operator("ArgMax")(_position_of("argmax"))
operator("ArgMin")(_position_of("argmin"))
operator("CumSum")(_running("cumsum", 0))
operator("CumProd")(_running("cumprod", 1))


@operator("TopK")
def top_k(
    x: Value, k: Known, *, axis: int = -1, largest: int = 1, sorted: int = 1, context: Context
) -> tuple[Value, Value]:
    x, count = jnp.swapaxes(x, axis, -1), integers(k)[0]
    most, extent = sizes.bound(count), ranges.padded(x).shape[-1]
    # Sorting a row is quicker than a heap that holds much of it.
    is_few = 0 < most <= min(max(extent // 16, 64), extent) and 0 <= count <= x.shape[-1]
    if is_few and context.has_kernel_for(x, *NUMBERS):
        last = (
            jnp.lowest(x.dtype)
            if largest
            else np.nan
            if x.dtype.kind == "f"
            else jnp.highest(x.dtype)
        )
        places = lax.kernel("top", ranges.filled(x, last, [-1]), k=most, largest=largest)
        places = ranges.ranged(places, [*x.shape[:-1], count])
    else:
        last = jnp.lowest(x.dtype) if x.dtype.kind in "iu" else np.copysign(np.nan, -1)
        places = lax.top_k(_keys(x, largest), count, last).astype(np.int64)
    values = jnp.take_along_axis(x, places, -1, mode="clip")
    return jnp.swapaxes(values, -1, axis), jnp.swapaxes(places, -1, axis)


def _keys(x: Value, largest: int) -> Value:
    """XLA would put -0 below 0, and order NaNs by their sign. NaN counts as the largest."""
    if x.dtype.kind in "iu":
        return x if largest else jnp.invert(x)
    keys = jnp.where(x == 0, 0, x if largest else -x)
    return jnp.where(x != x, np.copysign(np.nan, largest - 0.5).astype(x.dtype), keys)
