"""Random operators. Their first input is a key, which the host draws anew for each run."""

import math
from collections.abc import Sequence

import numpy as np
from jax.extend.random import threefry2x32_p

from pjrtctx._formats.onnx.graphs import OWN
from pjrtctx._formats.onnx.operators.casts import dtype_of
from pjrtctx._formats.onnx.operators.table import operator
from pjrtctx._formats.onnx.ranges import jnp, lax
from pjrtctx._formats.onnx.ranges.arrays import padded, ranged
from pjrtctx._formats.onnx.ranges.sizes import Dim
from pjrtctx._formats.onnx.values import Value


def _fractions(key: Value, shape: Sequence[Dim]) -> Value:
    """Draws from (0, 1). Each number depends on its real place, so padding changes no sequence."""
    places = jnp.zeros((), np.int64)
    for size, index in zip(shape, jnp.indices(shape), strict=True):
        places = places * size + index
    flat = padded(places)
    words = (jnp.broadcast_to(each, flat.shape) for each in (key[0], key[1], flat >> 32, flat))
    bits, _ = threefry2x32_p.bind(*(each.astype(np.uint32) for each in words))
    return ranged(((bits >> 9).astype(np.float32) + 0.5) * 2.0**-23, places.shape)


@operator("RandomUniform", OWN)
def uniform(
    key: Value,
    *,
    shape: Sequence[Dim],
    dtype: int = 1,
    low: float = 0,
    high: float = 1,
    seed: float = 0,
) -> Value:
    return (_fractions(key, shape) * (high - low) + low).astype(dtype_of(dtype))


@operator("RandomNormal", OWN)
def normal(
    key: Value,
    *,
    shape: Sequence[Dim],
    dtype: int = 1,
    mean: float = 0,
    scale: float = 1,
    seed: float = 0,
) -> Value:
    standard = lax.erf_inv(2 * _fractions(key, shape) - 1) * math.sqrt(2)
    return (standard * scale + mean).astype(dtype_of(dtype))


@operator("RandomUniformLike", OWN)
def uniform_like(key: Value, x: Value, *, dtype: int = 0, **others: float) -> Value:
    y = uniform(key, shape=x.shape, dtype=dtype or 1, **others)
    return y if dtype else y.astype(x.dtype)


@operator("RandomNormalLike", OWN)
def normal_like(key: Value, x: Value, *, dtype: int = 0, **others: float) -> Value:
    y = normal(key, shape=x.shape, dtype=dtype or 1, **others)
    return y if dtype else y.astype(x.dtype)


@operator("Bernoulli", OWN)
def bernoulli(key: Value, chances: Value, *, dtype: int = 0, seed: float = 0) -> Value:
    hits = _fractions(key, chances.shape) < chances
    return hits.astype(dtype_of(dtype) if dtype else chances.dtype)


@operator("Multinomial", OWN)
def multinomial(
    key: Value, logits: Value, *, dtype: int = 6, sample_size: int = 1, seed: float = 0
) -> Value:
    totals = jnp.cumsum(jnp.softmax(logits), axis=1, dtype=logits.dtype)
    draws = _fractions(key, [logits.shape[0], sample_size]) * totals[:, -1:]
    return (draws[:, :, None] > totals[:, None]).sum(-1).astype(dtype_of(dtype))


@operator("TrainingDropout", OWN)
def dropout(
    key: Value, x: Value, ratio: Value, is_training: Value, *, seed: int = 0
) -> tuple[Value, Value]:
    ratio = jnp.where(is_training.reshape(()), 0.5 if ratio is None else ratio.reshape(()), 0)
    is_kept = _fractions(key, x.shape) >= ratio
    return jnp.where(is_kept, x / (1 - ratio).astype(x.dtype), 0), is_kept
