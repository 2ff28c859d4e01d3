"""Conversions between element types."""

from typing import Any

import ml_dtypes
import numpy as np

from pjrtctx._graph.element_types import DTYPES, STRING
from pjrtctx._graph.interface import jnp, lax, ranges
from pjrtctx._graph.operators import text
from pjrtctx._graph.operators.table import (
    elementwise,
    structural,
)
from pjrtctx._graph.values import Value
from pjrtctx._graph.varying import symbolic

_SATURATING = [np.dtype(f"float8_{name}") for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")]


def dtype_of(number: int) -> Any:
    if number not in DTYPES and number != STRING:
        raise ValueError("PJRT has no arrays of 6-bit floats")
    return DTYPES.get(number, np.dtype(object))


def convert(x: Value, dtype: Any, saturate: int = 1, round_mode: str = "up") -> Value:
    if x.dtype == dtype:
        return x
    if dtype.hasobject or x.dtype.hasobject:
        return text.as_text(np.asarray(x)) if dtype.hasobject else text.as_numbers(x, dtype)
    x = jnp.asarray(x)
    if dtype == ml_dtypes.float8_e8m0fnu:
        return _to_power_of_two(x.astype(np.float32), saturate, round_mode)
    if dtype in _SATURATING and saturate:
        limit = float(ml_dtypes.finfo(dtype).max)
        x = jnp.clip(x.astype(np.float64 if x.dtype.itemsize == 8 else np.float32), -limit, limit)
    elif dtype.name in ("int2", "uint2", "int4", "uint4"):
        limits, whole = ml_dtypes.iinfo(dtype), lax.convert(x, np.dtype(np.int32))
        fits = (whole >= limits.min) & (whole <= limits.max)
        x = whole if "int" in x.dtype.name else jnp.where(fits, whole, 0)  # as ml_dtypes does
    return lax.convert(x, dtype)


def _to_power_of_two(x: Value, saturate: int, round_mode: str) -> Value:
    bits = lax.bitcast_convert_type(x, new_dtype=np.int32) & 0x7FFFFFFF
    exponent = (bits + {"up": 2**23 - 1, "nearest": 2**22, "down": 0}[round_mode]) >> 23
    exponent = jnp.minimum(exponent, 254) if saturate else jnp.where(bits == 0, 255, exponent)
    exponent = jnp.where(jnp.isnan(x), 255, exponent).astype(np.uint8)
    return lax.bitcast_convert_type(exponent, new_dtype=ml_dtypes.float8_e8m0fnu)


@elementwise("Cast")
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return convert(x, dtype_of(to), saturate, round_mode)


@structural("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return convert(symbolic.traced(x), like.dtype, saturate, round_mode)


@elementwise("BitCast")
def bit_cast(x: Value, *, to: int) -> Value:
    return ranges.ranged(jnp.asarray(ranges.padded(x)).view(dtype_of(to)), x.shape)
