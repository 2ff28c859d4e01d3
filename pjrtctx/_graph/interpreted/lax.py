"""`jax.lax` over NumPy and our kernels, as far as the operators use it."""

import builtins
import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from pjrtctx._graph.element_types import FLOAT32
from pjrtctx._graph.interpreted import deferred
from pjrtctx._graph.interpreted.epilogues import kernel as kernel
from pjrtctx._graph.interpreted.products import block_matmul as block_matmul
from pjrtctx._graph.interpreted.products import block_matmuls as block_matmuls
from pjrtctx._graph.interpreted.products import limited_attention as limited_attention
from pjrtctx._graph.interpreted.rows import standardized as standardized
from pjrtctx._graph.interpreted.windows import conv_general_dilated as conv_general_dilated
from pjrtctx._graph.interpreted.windows import pool as pool
from pjrtctx._kernels.native import INSTRUCTION_SET
from pjrtctx._types.dtypes import Array

add, max, shift_left = np.add, np.maximum, np.left_shift
shift_right_arithmetic = shift_right_logical = np.right_shift  # which the type decides


def _each(function: Callable[[float], float], x: Any) -> Array:
    return np.fromiter(builtins.map(function, x.ravel().tolist()), x.dtype).reshape(x.shape)


def logistic(x: Any) -> Any:
    is_fast = INSTRUCTION_SET and x.dtype == FLOAT32
    return deferred.applied("logistic", x) if is_fast else 1 / (1 + np.exp(-x))


def erf(x: Any) -> Any:
    is_fast = INSTRUCTION_SET and x.dtype == FLOAT32
    return deferred.applied("chlo.erf", x) if is_fast else _each(math.erf, x)


def erf_inv(x: Any) -> Array:
    from statistics import NormalDist

    quantile = NormalDist().inv_cdf

    def invert(y: float) -> float:
        if abs(y) < 1:
            return quantile((y + 1) / 2) / math.sqrt(2)
        return y * math.inf if abs(y) == 1 else math.nan

    return _each(invert, x)


def rsqrt(x: Any) -> Any:
    return 1 / np.sqrt(x)


def integer_pow(x: Any, power: int) -> Any:
    return reduce(np.multiply, [x] * power)


def div(a: Array, b: Array) -> Any:
    return (a - np.fmod(a, b)) // b


def round(x: Array) -> Any:
    return np.trunc(x + np.copysign(0.5, x))


def complex(real: Array, imaginary: Array) -> Any:
    return np.stack([real, imaginary], -1).view(np.result_type(real, np.complex64))[..., 0]


def bitcast_convert_type(x: Any, new_dtype: Any) -> Any:
    return np.asarray(x).view(new_dtype)


def convert(x: Any, dtype: Any) -> Any:
    """As in XLA, a float that a whole type cannot hold becomes the nearest that it can, or 0."""
    if type(x) is deferred.Deferred and x.dtype == FLOAT32 and dtype in deferred.BYTES:
        return x.astype(dtype)
    if dtype.kind in "iu" and "float" in x.dtype.name:
        wide, limits = (
            np.asarray(x, np.float64 if x.dtype.itemsize == 8 else FLOAT32),
            np.iinfo(dtype),
        )
        if wide.size and not limits.min <= float(wide.min()) <= float(wide.max()) <= limits.max:
            low, high = wide <= limits.min, wide >= limits.max
            whole = np.where(low | high | np.isnan(wide), 0, wide).astype(dtype)
            return np.where(
                low, dtype.type(limits.min), np.where(high, dtype.type(limits.max), whole)
            )
    return deferred.converted(
        x if np.can_cast(x.dtype, dtype, "unsafe") else x.astype(FLOAT32), dtype
    )


def slice_in_dim(x: Any, start: int, end: int, axis: int) -> Any:
    return x[(*[slice(None)] * axis, slice(start, end))]


def top_k(keys: Any, k: int, last: Any) -> Any:
    """Returns the places of the largest keys, the earlier first. NaNs go by their sign."""
    keys, size = np.asarray(keys), keys.shape[-1]
    if not 0 <= k <= size:
        raise ValueError(f"it asks for {k} of {size} elements")
    if keys.dtype.kind == "f":
        bits = keys.view(f"i{keys.itemsize}")
        keys = bits ^ (bits >> (8 * keys.itemsize - 1) & np.iinfo(bits.dtype).max)
    if keys.itemsize == 8 or keys.dtype == np.uint32 or not k:
        return np.argsort(~keys, kind="stable")[..., :k]
    both = (~keys).astype(np.int64) << 32 | np.arange(size)  # which has no ties
    return np.sort(np.partition(both, k - 1)[..., :k]) & 0xFFFFFFFF


def threefry(first_key: Array, second_key: Array, a: Array, b: Array) -> tuple[Array, Array]:
    """Threefry-2x32 with 20 rounds (Salmon and others, 2011), which is JAX's generator too."""
    keys = first_key, second_key, first_key ^ second_key ^ 0x1BD11BDA
    a, b = a + keys[0], b + keys[1]
    for turn in range(5):
        for bits in (17, 29, 16, 24) if turn % 2 else (13, 15, 26, 6):
            a = a + b
            b = (b << bits | b >> (32 - bits)) ^ a
        a, b = a + keys[(turn + 1) % 3], b + keys[(turn + 2) % 3] + (turn + 1)
    return a, b


def cond(condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    return if_true() if condition else if_false()


def while_loop(continues: Callable[[Any], Any], step: Callable[[Any], Any], state: Any) -> Any:
    while continues(state):
        state = step(state)
    return state


def fori_loop(start: int, end: int, step: Callable[[Any, Any], Any], state: Any) -> Any:
    return reduce(lambda state, at: step(at, state), range(start, end), state)


def _leafwise(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    if isinstance(first, list | tuple):
        return [_leafwise(function, *each) for each in zip(first, *others, strict=True)]
    return None if first is None else function(first, *others)


def scan(step: Callable[[Any, Any], Any], state: Any, xs: Any, reverse: bool = False) -> Any:
    lengths = set[int]()
    _leafwise(lambda x: lengths.add(len(x)), xs)
    if len(lengths) > 1:
        raise ValueError("the shapes of its inputs do not match")
    if not (length := lengths.pop()):  # a row of zeros then shows the shapes of the results
        _, ys = step(state, _leafwise(lambda x: np.zeros(x.shape[1:], x.dtype), xs))
        return state, _leafwise(lambda y: np.zeros((0, *y.shape), y.dtype), ys)
    rows: list[Any] = [None] * length
    for at in range(length)[:: -1 if reverse else 1]:
        state, ys = step(state, _leafwise(lambda x, at=at: x[at, ...], xs))
        rows[at] = _leafwise(np.asarray, ys)
    return state, _leafwise(lambda *each: np.stack(each), *rows)


def map(function: Callable[[Any], Any], xs: Any) -> Any:
    return scan(lambda _, row: (None, function(row)), None, xs)[1]


def vmap(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arrays: map(lambda row: function(*row), arrays)
