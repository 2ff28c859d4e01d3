"""Normalisations and softmax. Narrow floats are widened for means and variances."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from pjrtctx._graph.element_types import DTYPES
from pjrtctx._graph.interface import jnp, lax, ranges
from pjrtctx._graph.operators.reductions import log_sum_exp
from pjrtctx._graph.operators.table import (
    MICROSOFT,
    Context,
    operator,
    require_fit,
    require_shape,
)
from pjrtctx._graph.values import Value
from pjrtctx._graph.varying import sizes


def widened(x: Value) -> Value:
    return jnp.asarray(x, np.float32 if x.dtype.itemsize < 4 else x.dtype)


def per_channel(vector: Value, rank: int) -> Value:
    return vector.reshape(vector.shape + (1,) * (rank - 1 - vector.ndim))


def standardized(
    x: Value, first: int, epsilon: float, is_centred: bool = True
) -> tuple[Value, Callable[[], Value], Callable[[], Value]]:
    """Returns `x` with a variance of 1 over the axes from `first` on, and by default a mean of 0.

    It also returns functions that give the mean, and 1 over the deviation.
    """
    wide, axes = widened(x), tuple(range(first % x.ndim, x.ndim))

    def parts() -> tuple[Value, Value, Value]:
        mean = jnp.mean(wide, axes, keepdims=True) if is_centred else None
        centred = wide - mean if is_centred else wide
        return centred, mean, lax.rsqrt(jnp.mean(centred * centred, axes, keepdims=True) + epsilon)

    if (y := lax.standardized(wide, axes[0], epsilon, is_centred)) is not None:
        return y, lambda: parts()[1], lambda: parts()[2]
    centred, mean, factor = parts()
    return centred * factor, lambda: mean, lambda: factor


def _along_axis(function: Callable[..., Value]) -> Callable[..., Value]:
    def apply(x: Value, *, axis: int | None = None, context: Context) -> Value:
        if sizes.is_same(x.size, 0):
            return x
        if context.opset >= 13 or axis in (-1, x.ndim - 1):
            return jnp.asarray(function(x, -1 if axis is None else axis, context), x.dtype)
        rows = x.reshape(math.prod(x.shape[: 1 if axis is None else axis]), -1)
        return jnp.asarray(function(rows, -1, context).reshape(x.shape), x.dtype)

    return apply


def _log_softmax(x: Value, axis: int, context: Context) -> Value:
    if context.has_kernel_for(x := widened(x), np.float32):
        rows = jnp.swapaxes(x, axis, -1)
        y = lax.kernel("log_softmax", ranges.filled(rows, -np.inf, [-1]))
        return jnp.swapaxes(ranges.ranged(y, rows.shape), axis, -1)
    shifted = x - jnp.max(x, axis, keepdims=True)
    return shifted - log_sum_exp(shifted, axis, keepdims=True)


def _hardmax(x: Value, axis: int, context: Context) -> Value:
    return jnp.indices(x.shape)[axis] == jnp.argmax(x, axis, keepdims=True)


operator("Softmax")(_along_axis(lambda x, axis, _: jnp.softmax(x, axis)))
operator("LogSoftmax")(_along_axis(_log_softmax))
operator("Hardmax")(_along_axis(_hardmax))


def _moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    centred = x - x.mean(axes, keepdims=True)
    return x.mean(axes), (centred * centred).mean(axes)


@operator("BatchNormalization")
def batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> tuple[Value, ...]:
    for name, each in (("scale", scale), ("bias", bias), ("mean", mean), ("variance", variance)):
        require_shape(name, each, (x.shape[1:2] if spatial else x.shape[1:]) or [1])
    running: tuple[Value, ...] = ()
    if training_mode:
        axes = 0, *range(2, x.ndim)
        old, (mean, variance) = (mean, variance), _moments(x, axes)
        running = tuple(
            a * momentum + b * (1 - momentum) for a, b in zip(old, (mean, variance), strict=True)
        )
    factor = widened(scale) / jnp.sqrt(widened(variance) + epsilon)
    y = (x - per_channel(mean, x.ndim)) * per_channel(factor, x.ndim) + per_channel(bias, x.ndim)
    return jnp.asarray(y, x.dtype), *running


@operator("InstanceNormalization")
def instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    require_shape("scale", scale, x.shape[1:2])
    require_shape("bias", bias, x.shape[1:2])
    normal, _, _ = standardized(x, 2, epsilon)
    return normal * per_channel(scale, x.ndim) + per_channel(bias, x.ndim)


@operator("GroupNormalization")
def group_norm(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    require_shape("scale", scale, x.shape[1:2], [num_groups])
    require_shape("bias", bias, scale.shape)
    grouped = x.reshape(x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:])
    normal, _, _ = standardized(grouped, 2, epsilon)
    # Opset 18 has a scale for each group, and later ones have one for each channel.
    scale, bias = (jnp.repeat(each, x.shape[1] // len(each)) for each in (scale, bias))
    return normal.reshape(x.shape) * per_channel(scale, x.ndim) + per_channel(bias, x.ndim)


@operator("LayerNormalization")
def layer_norm(
    x: Value,
    scale: Value,
    bias: Value = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Value, Value, Value]:
    require_fit("scale", scale, x.shape)
    require_fit("bias", bias, x.shape)
    if 0 in x.shape[axis:]:
        raise ValueError("it normalises an axis that has no elements")
    normal, mean, factor = standardized(x, axis, epsilon)
    y = normal * scale if bias is None else normal * scale + bias
    return y, lambda: mean().astype(DTYPES[stash_type]), lambda: factor().astype(DTYPES[stash_type])


@operator("RMSNormalization SimplifiedLayerNormalization")
@operator("SimplifiedLayerNormalization", MICROSOFT)
def rms_norm(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Value, Value]:
    require_fit("scale", scale, x.shape)
    normal, _, factor = standardized(x, axis, epsilon, is_centred=False)
    return jnp.asarray(normal, scale.dtype) * scale, factor


@operator("LpNormalization")
def lp_norm(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    x = jnp.fusing(x)
    total = jnp.sum(abs(x) if p == 1 else x * x, axis, keepdims=True)
    norm = total if p == 1 else jnp.sqrt(total)
    return jnp.where(norm == 0, 0, x / norm)


@operator("LRN")
def local_response_norm(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1
) -> Value:
    squares = jnp.pad(
        widened(x) ** 2, [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)]
    )
    total = reduce(jnp.add, (squares[:, n : n + x.shape[1]] for n in range(size)))
    return (x / (bias + alpha / size * total) ** beta).astype(x.dtype)
