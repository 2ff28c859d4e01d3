"""Reductions, softmax and normalisation, which go to the kernels wherever memory allows."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from pjrtctx._graph.element_types import FLOAT32
from pjrtctx._graph.interpreted.deferred import deferring, from_kernel
from pjrtctx._graph.interpreted.epilogues import (
    MAX_REMEMBERED,
    NO_STEPS,
    encoded,
    inverse,
    launcher,
    memory_order,
)
from pjrtctx._graph.interpreted.packing import dense
from pjrtctx._kernels.expressions import bits
from pjrtctx._kernels.native import INSTRUCTION_SET, struct
from pjrtctx._types.dtypes import Array

LEAST_REDUCED = 4096  # elements, below which NumPy is quicker
LONG_SUM = 1024  # terms, from which NumPy's running sum in float32 would lose digits


def axes_of(x: Any, axis: Any) -> tuple[int, ...]:
    every = range(x.ndim)
    if axis is None:
        return tuple(every)
    return (every[axis],) if isinstance(axis, int) else tuple(every[at] for at in axis)


@lru_cache(MAX_REMEMBERED)
def _fields(rows: int, columns: int, length: int = 0, **others: int | str) -> bytes:
    sizes = {"rows": rows, "columns": columns, "length": length}
    return encoded(struct("reduce", **sizes, height=1, width=length or rows, **others))


def _reduction(ufunc: Any, combination: str) -> Callable[..., Any]:
    def reduce(x: Any, axis: Any = None, *, keepdims: bool = False, **options: Any) -> Any:
        x, axes = np.asarray(x), axes_of(x, axis)
        if x.dtype == FLOAT32 and x.size >= LEAST_REDUCED and "dtype" not in options:
            if (y := _by_kernel(x, axes, combination)) is not None:
                y = y if keepdims else y.squeeze(axes)
                return ufunc(y, FLOAT32.type(options["initial"])) if options else y
            if ufunc is np.add and math.prod(x.shape[at] for at in axes) >= LONG_SUM:
                return x.sum(axes, np.float64, keepdims=keepdims).astype(FLOAT32)
        return ufunc.reduce(x, axes, keepdims=keepdims, **options)

    return reduce


def _by_kernel(x: Array, axes: tuple[int, ...], combination: str) -> Array | None:
    """The reduced axes must lie side by side in memory."""
    order = memory_order(x)
    moved = x.transpose(order)
    places = [at for at, axis in enumerate(order) if axis in axes and x.shape[axis] > 1]
    if not INSTRUCTION_SET or not places or not moved.flags.c_contiguous:
        return None
    rows, columns = math.prod(moved.shape[: places[0]]), math.prod(moved.shape[places[-1] + 1 :])
    length = math.prod(x.shape[axis] for axis in axes)
    if rows * length * columns != x.size:
        return None
    out = np.empty([1 if axis in axes else x.shape[axis] for axis in order], FLOAT32)
    fields = _fields(rows, columns, length, combination=combination)
    launcher("reduce", fields, moved)(out, NO_STEPS, ())
    return out.transpose(inverse(order))


total, largest = _reduction(np.add, "SUM"), _reduction(np.maximum, "LARGEST")
smallest = _reduction(np.minimum, "SMALLEST")


def mean(x: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return total(x, axis, keepdims=keepdims) / math.prod(x.shape[at] for at in axes_of(x, axis))


def _suits_kernels(x: Any) -> bool:
    return bool(INSTRUCTION_SET and x.dtype == FLOAT32 and x.size)


def softmax(x: Any, axis: Any = -1) -> Any:
    x, axes = np.asarray(x), axes_of(x, axis)
    if _suits_kernels(x) and len(axes) == 1:
        columns, others = x.shape[axes[0]], [at for at in range(x.ndim) if at not in axes]
        if not (moved := x.transpose(order := [*others, *axes])).flags.c_contiguous:
            order = [*(at for at in memory_order(x) if at not in axes), *axes]
            moved = dense(x.transpose(order))
        launch = launcher("softmax", _fields(x.size // columns, columns), moved)
        return from_kernel(launch, x.shape, () if order == sorted(order) else order)
    terms = np.exp(x - largest(x, axes, keepdims=True, initial=-np.inf))
    return terms / total(terms, axes, keepdims=True)


def standardized(x: Any, first: int, epsilon: float, is_centred: bool) -> Any:
    """Normalises over the axes from `first` on. Returns None if the kernel cannot."""
    if not _suits_kernels(x):
        return None
    columns, x = math.prod(x.shape[first:]), dense(np.asarray(x))
    fields = _fields(x.size // columns, columns, is_centred=is_centred, epsilon=bits(epsilon))
    launch = launcher("normalize", fields, x)
    if first == x.ndim - 1:
        return from_kernel(launch, x.shape)
    launch(out := np.empty(x.shape, FLOAT32), NO_STEPS, ())  # whose columns are several axes
    return deferring(out)
