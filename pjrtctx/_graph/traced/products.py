"""Rules for contractions. Both operands are masked, because zero times NaN is NaN."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from pjrtctx._graph.interpreted.products import letters
from pjrtctx._graph.traced.arrays import (
    Ranged,
    Value,
    announced,
    any_ranged,
    axes_of,
    broadcast_axes,
    filled,
    fitted_to,
    meet,
    ranged,
)


def matmul(a: Value, b: Value, **options: Any) -> Value:
    if not any_ranged(a, b):
        return jnp.matmul(a, b, **options)
    left, right, inner = axes_of(a), axes_of(b), -min(b.ndim, 2)
    depth, batch = meet(left[-1], right[inner]), broadcast_axes(left[:-2], right[:-2])
    rows, columns = left[-2:-1], right[-1:] if b.ndim > 1 else []
    x = announced(_met(a, [*batch, *rows, depth]), 0, [-1])
    y = filled(_met(b, [*batch, depth, *columns]), 0, [inner])
    return ranged(jnp.matmul(x, y, **options), [size for size, _ in (*batch, *rows, *columns)])


def _met(x: Value, axes: Sequence[tuple[Any, int]]) -> Value:
    """Returns an operand with the extents that it shares with the other."""
    array = fitted_to(x, axes)
    return Ranged(array, x.shape) if isinstance(x, Ranged) else x


def einsum(equation: str, *operands: Value) -> Value:
    if not any_ranged(*operands):
        return jnp.einsum(equation, *operands)
    terms, result = letters(equation, [each.ndim for each in operands])
    found: dict[str, list[Any]] = {}
    for term, x in zip(terms, operands, strict=True):
        for letter, axis in zip(term, axes_of(x), strict=True):
            found.setdefault(letter, []).append(axis)
    axes = {letter: meet(*every, broadcasts=True) for letter, every in found.items()}
    arrays = []
    for term, x in zip(terms, operands, strict=True):
        summed = [at for at, letter in enumerate(term) if letter not in result]
        for at in summed:  # a sum over an axis that is broadcast would count the padding
            meet(axes[term[at]], axes_of(x)[at])
        arrays.append(fitted_to(ranged(filled(x, 0, summed), x.shape), [axes[n] for n in term]))
    y = jnp.einsum(f"{','.join(terms)}->{result}", *arrays)
    return ranged(y, [axes[letter][0] for letter in result])
