"""`jax.numpy` over NumPy and our kernels. A name that is not defined here is NumPy's own."""

from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from pjrtctx._graph.interpreted import deferred, rows
from pjrtctx._graph.interpreted.deferred import Deferred
from pjrtctx._graph.interpreted.moves import append as append
from pjrtctx._graph.interpreted.moves import concatenate as concatenate
from pjrtctx._graph.interpreted.moves import index as index
from pjrtctx._graph.interpreted.moves import pad as pad
from pjrtctx._graph.interpreted.moves import reshape as reshape
from pjrtctx._graph.interpreted.moves import scatter as scatter
from pjrtctx._graph.interpreted.moves import split as split
from pjrtctx._graph.interpreted.moves import take as take
from pjrtctx._graph.interpreted.moves import take_along_axis as take_along_axis
from pjrtctx._graph.interpreted.moves import written as written
from pjrtctx._graph.interpreted.packing import dense as dense
from pjrtctx._graph.interpreted.products import Centred
from pjrtctx._graph.interpreted.products import einsum as einsum
from pjrtctx._graph.interpreted.products import matmul as matmul
from pjrtctx._graph.interpreted.stored import Stored
from pjrtctx._types.dtypes import Array

sum, max, min, mean, softmax = rows.total, rows.largest, rows.smallest, rows.mean, rows.softmax
finfo, where, centred, fusing = ml_dtypes.finfo, deferred.chosen, Centred, deferred.deferring


def __getattr__(name: str) -> Any:
    return globals().setdefault(name, getattr(np, name))


def lowest(dtype: Any) -> Any:
    return False if dtype.kind == "b" else np.iinfo(dtype).min if dtype.kind in "iu" else -np.inf


def highest(dtype: Any) -> Any:
    return True if dtype.kind == "b" else np.iinfo(dtype).max if dtype.kind in "iu" else np.inf


def asarray(x: Any, dtype: Any = None) -> Any:
    if isinstance(x, Deferred | Stored):
        return x if dtype is None else x.astype(dtype)
    return np.asarray(x, dtype)


def arange(size: int, dtype: Any = None) -> Array:
    return np.arange(size, dtype=dtype)


def indices(shape: Sequence[int]) -> list[Array]:
    return list(np.indices(shape, sparse=True))


def clip(x: Any, low: Any, high: Any) -> Any:
    return np.minimum(np.maximum(x, low), high)


def power(x: Any, y: Any) -> Any:
    """For one exponent of a half, NumPy takes a root, which differs at -inf and at -0."""
    result = np.power(x := np.asarray(x), y)
    is_root = np.size(y) == 1 and np.asarray(y).item() == 0.5
    return np.where(x == -np.inf, -x, result + 0) if is_root else result


def logaddexp(a: Any, b: Any) -> Any:
    """NumPy's own has no vector instructions."""
    return np.maximum(a, b) + np.log1p(np.exp(-abs(a - b)))


def along(function: Callable[[Array], Array], x: Any, *axes: int) -> Array:
    return function(np.asarray(x))
