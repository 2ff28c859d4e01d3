"""Fourier transforms and mel filters."""

import math
from functools import partial
from typing import Any

import numpy as np

from pjrtctx._graph.element_types import DTYPES
from pjrtctx._graph.interface import jnp, lax
from pjrtctx._graph.operators.indexing import take
from pjrtctx._graph.operators.normalization import widened
from pjrtctx._graph.operators.table import (
    Context,
    operator,
)
from pjrtctx._graph.values import Known, Value, integers
from pjrtctx._graph.varying import sizes


def _complex(x: Value) -> Value:
    x = widened(x)
    return x[..., 0] if x.shape[-1] == 1 else lax.complex(x[..., 0], x[..., 1])


def _in_pairs(y: Value, dtype: Any) -> Value:
    return jnp.stack([y.real, y.imag], axis=-1).astype(dtype)


@operator("DFT")
def fourier_transform(
    x: Value,
    length: Known = None,
    axis: Known = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    context: Context,
) -> Value:
    axis = (1 if context.opset < 20 else -2) if axis is None else integers(axis)[0]
    wide = x.astype(np.float64) if context.has_float64 else x  # so that zeros stay zeros
    name = "i" * inverse + "r" * onesided + "fft"
    size, axis = None if length is None else int(length.item()), axis % x.ndim
    y = jnp.along(partial(getattr(jnp.fft, name), n=size, axis=axis), _complex(wide), axis)
    return y[..., None].astype(x.dtype) if inverse and onesided else _in_pairs(y, x.dtype)


@operator("STFT")
def short_time_transform(
    x: Value, step: Known, window: Value = None, length: Known = None, *, onesided: int = 1
) -> Value:
    signal = _complex(x if x.ndim == 3 else x[..., None])
    size = len(window) if length is None else int(length.item())
    count = sizes.clamped((signal.shape[1] - size) // int(step.item()) + 1, 0)
    frames = take(signal, jnp.arange(count)[:, None] * int(step.item()) + jnp.arange(size), 1)
    y = jnp.along(jnp.fft.fft, frames if window is None else frames * window, -1)
    # ONNX Runtime leaves rounding residue where XLA gives exactly 0. Without it, the atan2 that
    # exporters write divides 0 by 0, and gives a negative real number the phase -π instead of π.
    residue = abs(y).max(-1, keepdims=True) * 2.0**-40
    y = jnp.where((y.imag == 0) & (y.real < 0), y + 1j * residue, jnp.where(y == 0, residue, y))
    return _in_pairs(y[..., : size // 2 + 1] if onesided else y, x.dtype)


@operator("MelWeightMatrix")
def mel_weights(
    bands: Known, length: Known, rate: Known, low: Known, high: Known, *, output_datatype: int = 1
) -> Value:
    lowest, highest = (2595 * math.log10(1 + each.item() / 700) for each in (low, high))
    mels = lowest + np.arange(bands.item() + 2) * (highest - lowest) / (bands.item() + 2)
    edges = (length.item() + 1) * 700 * (10 ** (mels / 2595) - 1) // rate.item()
    left, centre, right, bins = (
        edges[:-2],
        edges[1:-1],
        edges[2:],
        np.arange(length.item() // 2 + 1)[:, None],
    )
    rising, falling = (
        (bins - left) / np.maximum(centre - left, 1),
        (right - bins) / np.maximum(right - centre, 1),
    )
    weights = np.where(bins == centre, 1, np.maximum(np.where(bins < centre, rising, falling), 0))
    return weights.astype(DTYPES[output_datatype])
