"""Operators that ONNX has withdrawn, and that ONNX Runtime still runs for old files."""

from collections.abc import Sequence

import numpy as np

from pjrtctx._graph.interface import jnp
from pjrtctx._graph.operators.normalization import per_channel
from pjrtctx._graph.operators.shapes import take_slice
from pjrtctx._graph.operators.table import elementwise, movement, operator
from pjrtctx._graph.values import Value

movement("DynamicSlice")(take_slice)


@elementwise("Affine")
def affine(x: Value, *, alpha: float = 1, beta: float = 0) -> Value:
    return x * alpha + beta


@elementwise("Scale")
def scaled(x: Value, *, scale: float = 1) -> Value:
    return x * scale


@elementwise("ScaledTanh")
def scaled_tanh(x: Value, *, alpha: float = 1, beta: float = 1) -> Value:
    return alpha * jnp.tanh(beta * x)


@elementwise("ParametricSoftplus")
def parametric_softplus(x: Value, *, alpha: float = 1, beta: float = 1) -> Value:
    return alpha * jnp.logaddexp(beta * x, 0)


@operator("ImageScaler")
def image_scaler(x: Value, *, scale: float = 1, bias: Sequence[float] = (0,)) -> Value:
    return x * scale + per_channel(np.array(bias, x.dtype), x.ndim)


@movement("Crop")
def crop(x: Value, *, border: Sequence[int], scale: Sequence[int] = ()) -> Value:
    left, top, right, bottom = border
    ends = (top + scale[0], left + scale[1]) if scale else (x.shape[2] - bottom, x.shape[3] - right)
    if not (top <= ends[0] <= x.shape[2] and left <= ends[1] <= x.shape[3]):
        raise ValueError("it crops more than its input has")
    return jnp.index(x, (..., slice(top, ends[0]), slice(left, ends[1])))


@operator("MeanVarianceNormalization")
def mean_variance_norm(
    x: Value,
    *,
    axes: Sequence[int] = (0, 2, 3),
    epsilon: float = 1e-9,
    across_channels: int = 0,
    normalize_variance: int = 1,
) -> Value:
    """The last two attributes are those of the opsets before 9."""
    axes = tuple(range(x.ndim) if across_channels else axes)
    centred = x - x.mean(axes, keepdims=True)
    deviation = jnp.sqrt((centred * centred).mean(axes, keepdims=True))
    return centred / (deviation + epsilon) if normalize_variance else centred
