"""Elementwise arithmetic, comparisons and activations."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import ml_dtypes
import numpy as np

from pjrtctx._graph.interface import jnp, lax
from pjrtctx._graph.operators.table import (
    MICROSOFT,
    Context,
    elementwise,
    operator,
)
from pjrtctx._graph.values import Value, is_known

_LIKE_NUMPY = """
    Abs:abs Acos:arccos Acosh:arccosh Add:add And:logical_and Asin:arcsin Asinh:arcsinh Atan:arctan
    Atanh:arctanh BitwiseAnd:bitwise_and BitwiseNot:invert BitwiseOr:bitwise_or
    BitwiseXor:bitwise_xor Ceil:ceil Cos:cos Cosh:cosh Equal:equal Exp:exp Expm1:expm1 Floor:floor
    Greater:greater GreaterOrEqual:greater_equal IsNaN:isnan Less:less LessOrEqual:less_equal
    Log:log Log1p:log1p Mul:multiply Neg:negative Not:logical_not Or:logical_or
    Reciprocal:reciprocal Round:rint Sign:sign Sin:sin Sinh:sinh Sqrt:sqrt Sub:subtract Tan:tan
    Tanh:tanh Where:where Xor:logical_xor
"""


def _like_numpy(function: str) -> Callable[..., Value]:
    return lambda *inputs: getattr(jnp, function)(*inputs)


def _of_many(function: str) -> Callable[..., Value]:
    return lambda *inputs: reduce(getattr(jnp, function), inputs)


for _name, _function in (each.split(":") for each in _LIKE_NUMPY.split()):
    elementwise(_name)(_like_numpy(_function))
for _name, _function in (("Max", "maximum"), ("Min", "minimum"), ("Sum", "add")):
    elementwise(_name)(_of_many(_function))


@elementwise("Mean")
def mean(*inputs: Value) -> Value:
    return reduce(jnp.add, inputs) / len(inputs)


@elementwise("Div")
def divide(a: Value, b: Value, *, context: Context) -> Value:
    if a.dtype.kind not in "iu":
        return a / b
    context.require(b != 0, "an integer is divided by zero")
    return lax.div(*jnp.broadcast_arrays(a, b))


@elementwise("Mod")
def modulo(a: Value, b: Value, *, fmod: int = 0, context: Context) -> Value:
    if a.dtype.kind in "iu":
        context.require(b != 0, "an integer is divided by zero")
    if fmod or a.dtype.kind in "iu":
        return jnp.fmod(a, b) if fmod else jnp.mod(a, b)
    result = jnp.mod(a, b)
    return jnp.where(result == 0, jnp.copysign(result, b), result)


@elementwise("Pow")
def power(x: Value, y: Value) -> Value:
    if is_known(y) and y.size == 1 and y.ndim <= x.ndim and y.item() in (2, 3):
        return lax.integer_pow(x, int(y.item()))
    if x.dtype.kind in "iu" and y.dtype.kind in "iu":
        # A negative power of a whole number is a fraction, which truncates, unless that is 1 or -1.
        whole = jnp.power(x, jnp.where(y < 0, y % 2, y).astype(x.dtype))
        return jnp.where((y < 0) & (abs(x) != 1), 0, whole).astype(x.dtype)
    if x.dtype.kind in "iu":
        return lax.convert(jnp.power(x.astype(np.float64), y), x.dtype)
    if y.dtype.itemsize < x.dtype.itemsize or y.dtype == x.dtype:
        return jnp.power(x, y.astype(x.dtype))
    result = jnp.power(x, y.astype(x.dtype))  # in which a large exponent may have become even
    return jnp.where(y % 2 == 1, jnp.copysign(result, x), result)


@elementwise("BitShift")
def shift(x: Value, y: Value, *, direction: str) -> Value:
    right = lax.shift_right_arithmetic if x.dtype.kind == "i" else lax.shift_right_logical
    return {"LEFT": lax.shift_left, "RIGHT": right}[direction](*jnp.broadcast_arrays(x, y))


@elementwise("IsInf")
def is_infinite(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    return jnp.isinf(x) & jnp.where(x > 0, bool(detect_positive), bool(detect_negative))


@elementwise("Clip")
def clip(x: Value, min: Value = None, max: Value = None) -> Value:
    """A missing bound is the type's last finite number, and a bound of NaN has no effect."""
    limits = (ml_dtypes.iinfo if x.dtype.kind in "iu" else ml_dtypes.finfo)(x.dtype)

    def bound(given: Value, missing: Any, for_nan: float) -> Value:
        own: Any = jnp if hasattr(given, "dtype") and not is_known(given) else np
        given = own.asarray(missing if given is None else given, x.dtype).reshape(())
        return given if x.dtype.kind in "iu" else own.where(given != given, for_nan, given)

    low, high = bound(min, limits.min, -np.inf), bound(max, limits.max, np.inf)
    return jnp.asarray(jnp.minimum(jnp.maximum(x, low), high), x.dtype)


@elementwise("Erf")
def erf(x: Value) -> Value:
    return lax.erf(x)


@elementwise("Relu")
def relu(x: Value) -> Value:
    return jnp.maximum(x, 0)


@elementwise("Sigmoid")
def sigmoid(x: Value) -> Value:
    return lax.logistic(x)


@elementwise("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return jnp.where(x < 0, x * alpha, x)


@elementwise("PRelu")
def parametric_relu(x: Value, slope: Value) -> Value:
    return jnp.where(x < 0, x * slope, x)


@elementwise("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1) -> Value:
    return jnp.where(x > alpha, x, 0)


@elementwise("Elu")
def elu(x: Value, *, alpha: float = 1) -> Value:
    return jnp.where(x < 0, alpha * jnp.expm1(x), x)


@elementwise("Selu")
def selu(
    x: Value, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805
) -> Value:
    return gamma * elu(x, alpha=alpha)


@elementwise("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return jnp.minimum(jnp.maximum(x * alpha + beta, 0), 1)


@elementwise("HardSwish")
def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, alpha=1 / 6)


@elementwise("Softplus")
def softplus(x: Value) -> Value:
    return jnp.logaddexp(x, 0)


@elementwise("Softsign")
def softsign(x: Value) -> Value:
    return x / (1 + abs(x))


@elementwise("Gelu")
@elementwise("Gelu", MICROSOFT)
def gelu(x: Value, *, approximate: str = "none") -> Value:
    if approximate == "tanh":
        # This equals x * (1 + tanh(u)) / 2, but loses no digits where tanh is near -1.
        return x * lax.logistic(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
    return x * (lax.erf(x * math.sqrt(0.5)) + 1) * 0.5


@operator("Dropout")
def dropout(
    x: Value, ratio: Value = 0.5, training_mode: Value = None, *, seed: int = 0, context: Context
) -> tuple[Value, Value]:
    if training_mode is not None and context.known(training_mode):
        if not isinstance(ratio, float):
            ratio = context.known(ratio)
        if ratio is None or ratio:
            raise ValueError("it is in training mode, and would draw random numbers")
    return x, lambda: jnp.ones(x.shape, bool if context.opset >= 10 else x.dtype)
