"""Quantised operators, of the default domain and of ONNX Runtime.

They are written in the two forms that the CPU kernels recognise: a product of bytes less their zero
points in int32, and a float weight that is `(q - zero) * scale`.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import add, mul
from typing import Any

import ml_dtypes
import numpy as np

from pjrtctx._graph.graph import OWN
from pjrtctx._graph.interface import jnp, lax, ranges
from pjrtctx._graph.operators import arithmetic
from pjrtctx._graph.operators.casts import convert, dtype_of
from pjrtctx._graph.operators.integers import convolution_sums, integer_matmul
from pjrtctx._graph.operators.linear import gemm
from pjrtctx._graph.operators.normalization import per_channel, widened
from pjrtctx._graph.operators.recurrent import lstm
from pjrtctx._graph.operators.table import (
    MICROSOFT,
    Context,
    operator,
    require_fit,
    require_shape,
)
from pjrtctx._graph.operators.windows import (
    Window,
    averages,
    convolution,
    global_average_pool,
)
from pjrtctx._graph.values import Packable, Value, is_known

LARGEST = np.finfo(np.float32).max


def _spread(parameter: Value, shape: Sequence[int], axis: int, block_size: int = 0) -> Value:
    """Returns a scale or a zero point in a shape that broadcasts against the tensor's."""
    if block_size and parameter.ndim == len(shape):
        return lax.slice_in_dim(
            jnp.repeat(parameter, block_size, axis), 0, shape[axis], axis=axis % len(shape)
        )
    if parameter.size == 1:
        return parameter.reshape(())
    return parameter.reshape(-1, *[1] * (len(shape) - 1 - axis % len(shape)))


@operator("QuantizeLinear")
@operator("QuantizeLinear", MICROSOFT)
def quantize(
    x: Value,
    scale: Value,
    zero: Value = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = dtype_of(output_dtype or 2) if zero is None else zero.dtype
    exact = (
        dtype_of(precision)
        if precision
        else scale.dtype
        if scale.dtype.itemsize > 1
        else np.float32
    )
    y = jnp.asarray(x, exact)
    if not (is_known(scale) and scale.size == 1 and scale.item() == 1):
        y = y / _spread(scale, x.shape, axis, block_size).astype(exact)
    y = y.astype(np.float32)
    y = jnp.rint(y) if "int" in dtype.name else y
    if zero is not None and not ("int" in dtype.name and is_known(zero) and not zero.any()):
        y = y + _spread(zero, x.shape, axis, block_size).astype(np.float32)
    if "int" not in dtype.name:
        return convert(y, dtype, saturate)
    limits = ml_dtypes.iinfo(dtype)
    return jnp.clip(y, float(limits.min), float(limits.max)).astype(dtype)


@operator("DequantizeLinear")
@operator("DequantizeLinear", MICROSOFT)
def dequantize(
    x: Value,
    scale: Value,
    zero: Value = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    shape, dtype = x.shape, dtype_of(output_dtype) if output_dtype else scale.dtype
    spread: Callable[[Value], Value] = partial(
        _spread, shape=shape, axis=axis, block_size=block_size
    )
    if block_size and scale.ndim == x.ndim and not shape[axis] % block_size:
        axis %= x.ndim
        x = x.reshape(*shape[:axis], shape[axis] // block_size, block_size, *shape[axis + 1 :])
        spread = partial(jnp.expand_dims, axis=axis + 1)
    y = jnp.asarray(x).astype(np.float32)
    if zero is not None and not (is_known(zero) and not zero.astype(np.float32).any()):
        y = y - spread(zero).astype(np.float32)
    y = y * spread(scale).astype(np.float32)
    return jnp.asarray(y.reshape(shape) if y.ndim > len(shape) else y, dtype)


@operator("DynamicQuantizeLinear")
def dynamic_quantize(x: Value, *, context: Context) -> tuple[Value, Value, Value]:
    is_quick = context.has_kernel_for(x, np.float32) and not ranges.any_ranged(x)
    ends = lax.kernel("extremes", x) if is_quick else x
    low, high = jnp.min(ends, initial=0), jnp.max(ends, initial=0)
    scale = jnp.where(high == low, 1, (high - low) / 255)
    zero = jnp.rint(jnp.clip(-low / scale, 0, 255)).astype(np.uint8)
    return quantize(x, scale, zero), scale, zero


def _requantize(sums: Value, factor: Value, zero: Value) -> Value:
    return quantize(sums.astype(np.float32) * factor, np.float32(1), zero)


@operator("QLinearMatMul")
def quantized_matmul(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Packable,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
    *,
    context: Context,
) -> Value:
    a_scale = a_scale if a_scale.ndim > 1 else _spread(a_scale, a.shape, -2)
    if "int" not in a.dtype.name:
        return quantize(
            dequantize(a, a_scale, a_zero) @ dequantize(b, b_scale, b_zero, axis=-1),
            y_scale,
            y_zero,
        )
    factor = widened(a_scale) * widened(b_scale) / widened(y_scale)
    return _requantize(integer_matmul(a, b, a_zero, b_zero, context=context), factor, y_zero)


@operator("QLinearConv")
@operator("QLinearConv", MICROSOFT)
def quantized_convolution(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Packable,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value = None,
    *,
    channels_last: int = 0,
    context: Context,
    **geometry: Any,
) -> Value:
    sums = convolution_sums(
        jnp.moveaxis(x, -1, 1) if channels_last else x,
        w,
        x_zero,
        w_zero,
        context=context,
        **geometry,
    )
    sums = sums.astype(np.float32)
    sums = sums if bias is None else sums + per_channel(bias, x.ndim).astype(np.float32)
    y = _requantize(sums, _spread(x_scale * w_scale / y_scale, sums.shape, 1), y_zero)
    return jnp.moveaxis(y, 1, -1) if channels_last else y


def _of_dequantized(
    as_written: Callable[..., Value],
    sums: Callable[..., Value],
    rank: int,
    axis: int,
    context: Context,
    *inputs: Value,
) -> Value:
    """Multiplies what two DequantizeLinear give, adds a bias, and divides by a scale.

    The weight has its outputs along `axis`. The result has `rank` axes from those outputs on.
    """
    x, x_scale, x_zero, w, w_scale, w_zero, bias, divisor = inputs

    def affine(x_scale: Value, w_scale: Value, bias: Value, divisor: Value) -> tuple[Value, Value]:
        divisor = np.float32(1) if divisor is None else divisor.reshape(())
        factor = (x_scale.reshape(()) * w_scale / divisor).reshape(-1, *[1] * (rank - 1))
        factor = jnp.clip(factor, -LARGEST, LARGEST)  # so that a sum of 0 stays 0
        return factor, None if bias is None else per_channel(bias / divisor, rank + 1)

    if context.has_kernel_for(x, np.int8, np.uint8) and w.dtype in (np.int8, np.uint8):
        factor, offset = context.once(affine, x_scale, w_scale, bias, divisor)
        y = sums(x, w, x_zero, w_zero).astype(np.float32) * factor
        return y if offset is None else y + offset
    x_scale, w_scale = jnp.asarray(x_scale), jnp.asarray(w_scale)
    y = as_written(dequantize(x, x_scale, x_zero), dequantize(w, w_scale, w_zero, axis=axis), bias)
    return y if divisor is None else y / divisor.reshape(())


@operator("DequantizedConv", OWN)
def dequantized_convolution(
    x: Value,
    x_scale: Packable,
    x_zero: Value,
    w: Packable,
    w_scale: Packable,
    w_zero: Value = None,
    bias: Packable = None,
    divisor: Packable = None,
    *,
    context: Context,
    **geometry: Any,
) -> Value:
    require_shape("bias", bias, w.shape[:1])
    ways = partial(convolution, **geometry), partial(convolution_sums, context=context, **geometry)
    inputs = x, x_scale, x_zero, w, w_scale, w_zero, bias, divisor
    return _of_dequantized(*ways, w.ndim - 1, 0, context, *inputs)


@operator("DequantizedGemm", OWN)
def dequantized_gemm(
    a: Value,
    a_scale: Packable,
    a_zero: Value,
    b: Packable,
    b_scale: Packable,
    b_zero: Value = None,
    c: Packable = None,
    divisor: Packable = None,
    *,
    transB: int = 0,
    context: Context,
) -> Value:
    b = b.T if transB else b
    require_fit("bias", c, [*a.shape[:-1], b.shape[1]])
    inputs = a, a_scale, a_zero, b, b_scale, b_zero, c, divisor
    return _of_dequantized(gemm, partial(integer_matmul, context=context), 1, 1, context, *inputs)


@operator("MatMulIntegerToFloat", MICROSOFT)
def matmul_to_float(
    a: Value,
    b: Packable,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value = None,
    b_zero: Value = None,
    bias: Value = None,
    *,
    context: Context,
) -> Value:
    y = integer_matmul(a, b, a_zero, b_zero, context=context).astype(np.float32) * (
        a_scale * b_scale
    )
    return (y if bias is None else y + bias).astype(a_scale.dtype)


@operator("DynamicQuantizeMatMul", MICROSOFT)
def dynamic_matmul(
    a: Value,
    b: Packable,
    b_scale: Value,
    b_zero: Value = None,
    bias: Value = None,
    *,
    context: Context,
) -> Value:
    a, a_scale, a_zero = dynamic_quantize(a, context=context)
    return matmul_to_float(a, b, a_scale, b_scale, a_zero, b_zero, bias, context=context)


@operator("QGemm", MICROSOFT)
def quantized_gemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Packable,
    b_scale: Value,
    b_zero: Value,
    c: Value = None,
    y_scale: Value = None,
    y_zero: Value = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    context: Context,
) -> Value:
    sums = integer_matmul(
        a.T if transA else a, b.T if transB else b, a_zero, b_zero, context=context
    )
    y = (sums if c is None else sums + c).astype(np.float32) * (alpha * a_scale * b_scale)
    return y if y_scale is None else quantize(y, y_scale, y_zero)


@operator("DynamicQuantizeLSTM", MICROSOFT)
def quantized_lstm(
    x: Value,
    w: Packable,
    r: Packable,
    bias: Value,
    lengths: Value,
    h: Value,
    c: Value,
    peepholes: Value,
    w_scale: Packable,
    w_zero: Packable,
    r_scale: Packable,
    r_zero: Packable,
    *,
    context: Context,
    **attributes: Any,
) -> tuple[Value, ...]:
    """Only the weights are quantised here, which is closer to the original model."""

    def weight(q: Value, scale: Value, zero: Value) -> Value:
        return (
            (q.astype(np.float32) - zero.reshape(len(q), 1, -1)) * scale.reshape(len(q), 1, -1)
        ).mT

    weights = context.once(weight, w, w_scale, w_zero), context.once(weight, r, r_scale, r_zero)
    return lstm(x, *weights, bias, lengths, h, c, peepholes, context=context, **attributes)


def _in_floats(function: Callable[..., Value], count: int) -> Callable[..., Value]:
    """Makes an operator with a tensor, a scale and a zero point for each of `count` inputs."""

    def apply(*inputs: Value, channels_last: int = 0, **attributes: Any) -> Value:
        floats = [dequantize(*inputs[at : at + 3]) for at in range(0, 3 * count, 3)]
        if channels_last:
            y = jnp.moveaxis(function(jnp.moveaxis(floats[0], -1, 1), **attributes), 1, -1)
        else:
            y = function(*floats, **attributes)
        scale, zero = (*inputs[3 * count :], None)[:2]
        return quantize(y, scale, np.zeros((), inputs[0].dtype) if zero is None else zero)

    return apply


def _softmax(x: Value, *, opset: int, axis: int = -1) -> Value:
    return jnp.softmax(x, axis if opset >= 13 else tuple(range(axis % x.ndim, x.ndim)))


def _average_pool(x: Value, *, count_include_pad: int = 0, **geometry: Any) -> Value:
    """Unlike AveragePool, this also counts what `ceil_mode` lets hang over the padding."""
    if not count_include_pad:
        return averages(x, Window.of_pool(x, **geometry), counts_padding=False)
    window = Window.of_pool(x, **geometry)
    return window.pool(x, 0, lax.add) / math.prod(window.kernel)


def _mean(x: Value, *, axes: Sequence[int], keepdims: int = 1) -> Value:
    return x.mean(tuple(axes), keepdims=bool(keepdims))


for _name, _function, _count in (
    ("Add", add, 2),
    ("Mul", mul, 2),
    ("Sigmoid", arithmetic.sigmoid, 1),
    ("LeakyRelu", arithmetic.leaky_relu, 1),
    ("AveragePool", _average_pool, 1),
    ("GlobalAveragePool", global_average_pool, 1),
    ("Softmax", _softmax, 1),
    ("ReduceMean", _mean, 1),
):
    operator(f"QLinear{_name}", MICROSOFT)(_in_floats(_function, _count))


@operator("QLinearWhere", MICROSOFT)
def quantized_where(condition: Value, *inputs: Value) -> Value:
    return _in_floats(partial(jnp.where, condition), 2)(*inputs)


@operator("QLinearConcat", MICROSOFT)
def quantized_concatenate(scale: Value, zero: Value, *inputs: Value, axis: int) -> Value:
    return _in_floats(lambda *parts: jnp.concatenate(parts, axis), len(inputs) // 3)(
        *inputs, scale, zero
    )
