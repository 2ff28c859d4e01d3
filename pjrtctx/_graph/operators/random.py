"""Random operators. Their first input is a key, which the host draws anew for each run."""

import math
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np

from pjrtctx._graph.graph import OWN
from pjrtctx._graph.interface import jnp, lax, ranges
from pjrtctx._graph.operators.casts import dtype_of
from pjrtctx._graph.operators.table import Context, operator
from pjrtctx._graph.values import Value
from pjrtctx._graph.varying.sizes import Dim

_seeds: list[Iterator[int]] = []


def set_seed(number: int) -> None:
    """Sets where the models that are loaded from now on get their seeds."""
    _seeds[:] = [count(number % 2**64 << 32)]


def next_seed() -> int | None:
    return next(_seeds[0]) if _seeds else None


@operator("RandomKey", OWN)
def random_key(*, seed: float | None, entropy: int | None, context: Context) -> Value:
    def generator() -> Any:
        shared = None if entropy is None else [entropy, context.node.number]
        return np.random.default_rng(shared if seed is None else int(np.float64(seed).view("u8")))

    return context.once(generator).integers(2**32, size=2, dtype=np.uint32)


def _fractions(key: Value, shape: Sequence[Dim]) -> list[Value]:
    """Draws twice from (0, 1). Each number depends on its real place, and not on any padding."""
    places = jnp.zeros((), np.int64)
    for size, index in zip(shape, jnp.indices(shape), strict=True):
        places = places * size + index
    flat = ranges.padded(places)
    words = (jnp.broadcast_to(each, flat.shape) for each in (key[0], key[1], flat >> 32, flat))
    draws = lax.threefry(*(each.astype(np.uint32) for each in words))
    fractions = (((bits >> 9).astype(np.float32) + 0.5) * 2.0**-23 for bits in draws)
    return [ranges.ranged(each, places.shape) for each in fractions]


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
    return (_fractions(key, shape)[0] * (high - low) + low).astype(dtype_of(dtype))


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
    size, turn = _fractions(key, shape)  # for Box and Muller's method
    standard = jnp.sqrt(-2 * jnp.log(size)) * jnp.cos(2 * math.pi * turn)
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
    hits = _fractions(key, chances.shape)[0] < chances
    return hits.astype(dtype_of(dtype) if dtype else chances.dtype)


@operator("Multinomial", OWN)
def multinomial(
    key: Value, logits: Value, *, dtype: int = 6, sample_size: int = 1, seed: float = 0
) -> Value:
    totals = jnp.cumsum(jnp.softmax(logits), axis=1, dtype=logits.dtype)
    draws = _fractions(key, [logits.shape[0], sample_size])[0] * totals[:, -1:]
    return (draws[:, :, None] > totals[:, None]).sum(-1).astype(dtype_of(dtype))


@operator("TrainingDropout", OWN)
def dropout(
    key: Value, x: Value, ratio: Value, is_training: Value, *, seed: int = 0
) -> tuple[Value, Value]:
    ratio = jnp.where(is_training.reshape(()), 0.5 if ratio is None else ratio.reshape(()), 0)
    is_kept = _fractions(key, x.shape)[0] >= ratio
    return jnp.where(is_kept, x / (1 - ratio).astype(x.dtype), 0), is_kept
