"""Matrix products. NumPy's BLAS is never used, because its threads spin."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from string import ascii_letters
from typing import Any

import numpy as np

from pjrtctx._graph.element_types import FLOAT32
from pjrtctx._graph.interpreted import packing
from pjrtctx._graph.interpreted.deferred import INT32, converted, from_kernel
from pjrtctx._graph.interpreted.epilogues import MAX_REMEMBERED, NO_STEPS, encoded, kernel, launcher
from pjrtctx._graph.interpreted.packing import Form, dense
from pjrtctx._kernels import parameters
from pjrtctx._kernels.native import HAS_QUADS, INSTRUCTION_SET, struct
from pjrtctx._types.dtypes import Array

EXACT_TERMS = 256  # products of bytes whose sum float32 holds exactly
LEAST_DOUBLES = 2**13  # multiplications of float64, below which NumPy is quicker


@dataclass(frozen=True)
class Centred:
    """Whole numbers less their zero points. The kernels subtract those themselves."""

    stored: Any
    zero: Array | None
    dtype: Any = INT32

    shape = property(lambda self: self.stored.shape)
    ndim = property(lambda self: self.stored.ndim)
    is_of_bytes = property(lambda self: self.stored.dtype.itemsize == 1)

    def unsigned(self) -> tuple[Array, Array] | None:
        """Returns uint8 and the one int32 to take from them, if there is only one."""
        zero = np.zeros((), INT32) if self.zero is None else np.asarray(self.zero)
        if zero.size > 1 or not self.is_of_bytes:
            return None
        stored = np.asarray(self.stored)
        is_signed = stored.dtype == np.int8
        return (
            (stored.view(np.uint8) ^ 128, np.asarray(zero + 128)) if is_signed else (stored, zero)
        )

    def astype(self, dtype: Any) -> Array:
        wide: Array = converted(np.asarray(self.stored), dtype)
        return wide if self.zero is None else wide - self.zero.astype(dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self.astype(dtype or self.dtype)


def matmul(a: Any, b: Any, preferred_element_type: Any = None) -> Any:
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(f"it cannot multiply {list(a.shape)} by {list(b.shape)}")
    if a.ndim == 1 or b.ndim == 1:
        left = np.asarray(a)[None] if a.ndim == 1 else a
        y = np.asarray(matmul(left, np.asarray(b)[:, None] if b.ndim == 1 else b))
        return y.squeeze((-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1))
    if INSTRUCTION_SET and 0 not in a.shape and 0 not in b.shape:
        if a.dtype == b.dtype == FLOAT32:
            return _of_floats(np.asarray(a), b)
        if a.dtype == b.dtype == np.float64 and a.shape[-2] * b.size >= LEAST_DOUBLES:
            return _of_doubles(np.asarray(a), np.asarray(b))
        if isinstance(a, Centred) and isinstance(b, Centred) and a.is_of_bytes and b.is_of_bytes:
            return _of_bytes(a, b)
    return np.einsum("...ij,...jk->...ik", np.asarray(a), np.asarray(b))


def _of_floats(a: Array, b: Any) -> Any:
    if b.ndim == 2:
        return _times(dense(a), a.shape[-1], b.shape[1], packing.floats(b, 1, a.size // len(b)))
    (m, k), n = a.shape[-2:], b.shape[-1]
    batch = a.shape[:-2]
    if batch != b.shape[:-2]:
        batch = np.broadcast_shapes(batch, b.shape[:-2])
        a, b = np.broadcast_to(a, (*batch, m, k)), np.broadcast_to(b, (*batch, k, n))
    form, operands = packing.floats(np.asarray(b), items := math.prod(batch), m)
    launch = launcher("matmul", _fields(items, m, n, k, form), dense(a), *operands)
    return from_kernel(launch, (*batch, m, n))


def _of_doubles(a: Array, b: Array) -> Any:
    if b.ndim == 2:
        return kernel("multiply_doubles", a.reshape(-1, len(b)), b).reshape(*a.shape[:-1], -1)
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return kernel("multiply_doubles", *(np.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b)))


def _times(a: Array, words: int, n: int, right: packing.Right, dtype: Any = FLOAT32) -> Any:
    fields = _fields(1, a.size // a.shape[-1], n, words, right[0])
    return from_kernel(launcher("matmul", fields, a, *right[1]), (*a.shape[:-1], n), (), dtype)


@lru_cache(MAX_REMEMBERED)
def _fields(items: int, m: int, n: int, k: int, form: Form) -> bytes:
    return encoded(struct("matmul", **parameters.product(items, m, n, k), **form._asdict()))


def in_words(x: Array) -> Array:
    """Pads the last axis of narrow numbers with zeros, to a whole number of four bytes."""
    return dense(packing.pad_to_multiple(x, x.ndim - 1, 4 // x.itemsize))


def _of_bytes(a: Centred, b: Centred) -> Any:
    k, n = b.shape[-2:]
    if b.ndim > 2 or getattr(b.zero, "shape", ()) not in ((), (n,)):
        left, right = a.astype(FLOAT32), b.astype(FLOAT32)
        parts = (slice(at, at + EXACT_TERMS) for at in range(0, k, EXACT_TERMS))
        sums = (np.asarray(matmul(left[..., each], right[..., each, :]), INT32) for each in parts)
        return reduce(np.add, sums)
    if not HAS_QUADS or not (unsigned := a.unsigned()):
        pairs = in_words(a.astype(np.int16))
        return _times(pairs, -(-k // 2), n, packing.integers(b.stored, b.zero, k, 2), INT32)
    (quads, zero), (form, operands) = unsigned, packing.integers(b.stored, b.zero, k, 4)
    return _times(in_words(quads), -(-k // 4), n, (form, (*operands, zero)), INT32)


def block_matmul(a: Any, b: Any, scales: Any, zeros: Any, rounds: bool) -> Any:
    """Multiplies by weights that are quantised in blocks."""
    right = packing.blocks(b, scales, zeros, a.shape[-1], rounds)
    return _times(dense(np.asarray(a)), a.shape[-1], len(b), right)


def block_matmuls(
    b: Any, scales: Any, zeros: Any, count: int, k: int, rounds: bool
) -> Callable[[Any, Any], Any]:
    """Returns a function that multiplies by one of the `count` matrices that `b` holds."""
    form, operands = packing.blocks(b, scales, zeros, k, rounds)

    def product(a: Any, at: Any) -> Any:
        own = (x.reshape(count, -1)[at] if x.ndim > 1 else x for x in operands)
        return _times(dense(np.asarray(a)), k, len(b) // count, (form, tuple(own)))

    return product


def limited_attention(q: Any, k: Any, v: Any, limits: Array, sinks: Array) -> Array:
    """Each query sees the keys from its first limit up to its second. See attention.h."""
    operands = [dense(np.asarray(each)) for each in (q, k, v, limits, sinks)]
    fields = _attention_fields(q.shape, k.shape, v.shape[3], packing.type_of(k))
    out = np.empty((*q.shape[:3], v.shape[3]), FLOAT32)
    launcher("attention", fields, *operands)(out, NO_STEPS, ())
    return out


@lru_cache(MAX_REMEMBERED)
def _attention_fields(queries: Sequence[int], keys: Sequence[int], size: int, kind: str) -> bytes:
    fields = parameters.limited_attention(queries, keys, size)
    return encoded(struct("attention", **fields, type=kind))


def einsum(equation: str, *operands: Any) -> Any:
    """Takes the operands two at a time, as batches of matrices."""
    arrays = list(map(np.asarray, operands))
    terms, result = letters(equation, [each.ndim for each in arrays])
    if any(each.dtype != FLOAT32 or not each.size for each in arrays):
        return np.einsum(f"{','.join(terms)}->{result}", *arrays)
    x, own = arrays[0], terms[0]
    for at in range(1, len(arrays)):
        x, own = _contracted(x, own, arrays[at], terms[at], "".join(terms[at + 1 :]) + result)
    return np.einsum(f"{own}->{result}", x)


def _contracted(a: Array, left: str, b: Array, right: str, later: str) -> tuple[Array, str]:
    shared = [each for each in dict.fromkeys(left) if each in right]
    batch, inner = ("".join(n for n in shared if (n in later) == stays) for stays in (True, False))
    rows, columns = (
        "".join(n for n in dict.fromkeys(own) if n in later and n not in shared)
        for own in (left, right)
    )
    a = np.einsum(f"{left}->{batch}{rows}{inner}", a)
    b = np.einsum(f"{right}->{batch}{inner}{columns}", b)
    first, middle = len(batch), len(batch) + len(inner)
    depth = np.broadcast_shapes(a.shape[first + len(rows) :], b.shape[first:middle])
    heights, widths = a.shape[first : first + len(rows)], b.shape[middle:]
    a = np.broadcast_to(a, (*a.shape[:first], *heights, *depth))
    b = np.broadcast_to(b, (*b.shape[:first], *depth, *widths))
    k = math.prod(depth)
    y = np.asarray(matmul(a.reshape(*a.shape[:first], -1, k), b.reshape(*b.shape[:first], k, -1)))
    return y.reshape((*y.shape[:first], *heights, *widths)), batch + rows + columns


def letters(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """Returns a letter for each axis of each operand, and of the result."""
    given, arrow, result = equation.partition("->")
    if not arrow:
        result = "..." + "".join(sorted(n for n in ascii_letters if given.count(n) == 1))
    terms = given.split(",")
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    spare = "".join(letter for letter in ascii_letters if letter not in equation)[: max(hidden)]
    terms = [t.replace("...", spare[len(spare) - n :]) for t, n in zip(terms, hidden, strict=True)]
    return terms, result.replace("...", spare)
