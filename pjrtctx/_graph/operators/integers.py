"""Products of bytes less their zero points, summed in int32, in the form that suits the target.

Our CPU kernels recognise the plain form. An accelerator has matrix kernels only for signed bytes,
and no exact convolution of whole numbers at all.
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from pjrtctx._graph.interface import jnp
from pjrtctx._graph.operators.table import MICROSOFT, Context, operator
from pjrtctx._graph.operators.windows import Window, convolution
from pjrtctx._graph.values import Packable, Value, is_known
from pjrtctx._kernels.native import HAS_QUADS

EXACT_TERMS = 256  # products of bytes whose sum float32 holds exactly
FEW_CHANNELS = 16  # below which a convolution is faster in float32 than in pairs


def _zero_point(zero: Value, rank: int, axis: int) -> Value:
    """Returns a zero point in int32, in a shape that broadcasts. None stands for zero."""
    if zero is None or (is_known(zero) and not zero.any()):
        return None
    if zero.ndim <= 1:
        zero = zero.reshape(() if zero.size == 1 else (-1, *[1] * (rank - 1 - axis % rank)))
    return zero.astype(np.int32)


def _signed(x: Value, zero: Value) -> tuple[Value, Value]:
    if x.dtype == np.int8:
        return x, zero
    return jnp.centred(x, np.int32(128)).astype(np.int8), (
        np.int32(0) if zero is None else zero
    ) - 128


def _of_signed_bytes(a: Value, b: Value, a_zero: Value, b_zero: Value) -> Value:
    """Multiplies (a - a_zero)(b - b_zero) out, so that the large product is of bytes."""
    (a, a_zero), (b, b_zero) = _signed(a, a_zero), _signed(b, b_zero)
    y = jnp.matmul(a, b, preferred_element_type=np.int32)
    if b_zero is not None:
        y -= b_zero * jnp.sum(a, -1, keepdims=True, dtype=np.int32)
    if a_zero is not None:
        y -= a_zero * jnp.centred(b, b_zero).sum(-2, keepdims=True, dtype=np.int32)
    return y


@operator("MatMulInteger")
@operator("MatMulInteger16", MICROSOFT)
def integer_matmul(
    a: Value, b: Packable, a_zero: Value = None, b_zero: Value = None, *, context: Context
) -> Value:
    a_zero, b_zero = _zero_point(a_zero, a.ndim, -2), _zero_point(b_zero, b.ndim, -1)
    are_bytes = {a.dtype.name, b.dtype.name} <= {"int8", "uint8"}
    if context.on_cpu or not are_bytes or min(a.ndim, b.ndim) < 2:
        return jnp.matmul(jnp.centred(a, a_zero), jnp.centred(b, b_zero))
    return _of_signed_bytes(a, b, a_zero, b_zero)


@operator("ConvInteger")
def integer_convolution(
    x: Value,
    w: Packable,
    x_zero: Value = None,
    w_zero: Value = None,
    *,
    context: Context,
    **geometry: Any,
) -> Value:
    return convolution_sums(x, w, x_zero, w_zero, context=context, **geometry).astype(np.int32)


def convolution_sums(
    x: Value, w: Packable, x_zero: Value, w_zero: Value, *, context: Context, **geometry: Any
) -> Value:
    """Returns the exact sums, in int32 or in float32."""
    x_zero, w_zero = _zero_point(x_zero, x.ndim, 1), _zero_point(w_zero, w.ndim, 0)
    if not context.on_cpu:
        return _by_patches(x, w, x_zero, w_zero, **geometry)
    if (group := geometry.get("group", 1)) > 1 and math.prod(w.shape[1:]) > EXACT_TERMS:
        # Our integer kernel has no groups, and XLA is fifty times slower.
        has_zeros = w_zero is not None and w_zero.ndim
        zeros = jnp.split(w_zero, group) if has_zeros else [w_zero] * group
        parts = zip(jnp.split(x, group, 1), jnp.split(w, group), zeros, strict=True)
        geometry["group"] = 1
        return jnp.concatenate(
            [
                convolution(jnp.centred(a, x_zero), jnp.centred(b, z), **geometry)
                for a, b, z in parts
            ],
            1,
        )
    is_thin = w.shape[1] < FEW_CHANNELS and not (
        HAS_QUADS and w_zero is None and w.dtype == np.int8
    )
    if math.prod(w.shape[1:]) <= EXACT_TERMS and (group > 1 or is_thin):
        taps = context.once(lambda w: w.astype(np.float32), w)
        taps = taps if w_zero is None else taps - w_zero.astype(np.float32)
        return convolution(jnp.centred(x, x_zero, np.dtype(np.float32)), taps, **geometry)
    return convolution(jnp.centred(x, x_zero), jnp.centred(w, w_zero), **geometry)


def _by_patches(
    x: Value,
    w: Value,
    x_zero: Value,
    w_zero: Value,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    **geometry: Any,
) -> Value:
    """Lays each window's taps side by side, which makes the convolution a matrix product."""
    window, fill = Window(x.shape[2:], w.shape[2:], **geometry), 0 if x_zero is None else x_zero
    image = jnp.pad(jnp.moveaxis(x, 1, -1), [(0, 0), *window.padding, (0, 0)], constant_values=fill)
    rooms = [size - span + 1 for size, span in zip(image.shape[1:], window.spans, strict=False)]
    if any(room < 1 for room in rooms):
        raise ValueError(f"its input of {list(x.shape[2:])} is smaller than its kernel")
    cuts = [
        [slice(tap * dilation, tap * dilation + room, stride) for tap in range(taps)]
        for taps, dilation, room, stride in zip(
            window.kernel, window.dilations, rooms, window.strides, strict=True
        )
    ]
    patches = jnp.stack([jnp.index(image, (slice(None), *cut)) for cut in product(*cuts)], -1)
    pixels, spread = patches.shape[:-2], [1] * (x.ndim - 2)
    patches = jnp.moveaxis(patches.reshape(*pixels, group, math.prod(w.shape[1:])), -2, 0)
    matrices = jnp.reshape(w, (group, *spread, len(w) // group, -1)).mT
    w_zero = w_zero if w_zero is None or not w_zero.ndim else w_zero.reshape(group, *spread, 1, -1)
    y = jnp.moveaxis(_of_signed_bytes(patches, matrices, x_zero, w_zero), 0, -2)
    return jnp.moveaxis(y.reshape(*pixels, len(w)), -1, 1)
