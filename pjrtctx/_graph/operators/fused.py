"""The fused operators that ONNX Runtime's optimisers write, apart from attention."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from pjrtctx._graph.interface import jnp, lax
from pjrtctx._graph.operators import arithmetic
from pjrtctx._graph.operators.indexing import look_up
from pjrtctx._graph.operators.linear import gemm
from pjrtctx._graph.operators.normalization import group_norm, layer_norm, rms_norm
from pjrtctx._graph.operators.quantization import dequantize
from pjrtctx._graph.operators.table import (
    MICROSOFT,
    TABLE,
    Context,
    elementwise,
    operator,
    require_fit,
    require_shape,
)
from pjrtctx._graph.operators.windows import convolution
from pjrtctx._graph.values import Packable, Value


def _activated(x: Value, name: str, parameters: Sequence[float | None]) -> Value:
    if not name:
        return x
    if name == "Clip":
        return arithmetic.clip(x, *parameters)
    keys = ("alpha", "gamma" if name == "Selu" else "beta")
    given = {key: each for key, each in zip(keys, parameters, strict=False) if each is not None}
    return TABLE["", name].function(x, **given)


@operator("FusedConv", MICROSOFT)
def fused_convolution(
    x: Value,
    w: Packable,
    bias: Value = None,
    residual: Value = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **geometry: Any,
) -> Value:
    y = convolution(x, w, bias, **geometry)
    return _activated(y if residual is None else y + residual, activation, activation_params)


@operator("NhwcConv NhwcFusedConv", MICROSOFT)
def channels_last_convolution(
    x: Value, w: Packable, bias: Value = None, **attributes: Any
) -> Value:
    return jnp.moveaxis(
        fused_convolution(jnp.moveaxis(x, -1, 1), jnp.moveaxis(w, -1, 1), bias, **attributes), 1, -1
    )


@operator("FusedGemm", MICROSOFT)
def fused_gemm(
    a: Value,
    b: Packable,
    c: Value = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Value:
    given = activation_alpha, activation_gamma if activation == "Selu" else activation_beta
    return _activated(gemm(a, b, c, **attributes), activation, given)


@operator("FusedMatMul TransposeMatMul", MICROSOFT)
def fused_matmul(
    a: Value,
    b: Packable,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, moves_batch: int, is_transposed: int) -> Value:
        x = jnp.moveaxis(x, 0, -2) if moves_batch else x
        return x.mT if is_transposed and x.ndim > 1 else x

    y = jnp.matmul(arranged(a, transBatchA, transA), arranged(b, transBatchB, transB))
    return y if alpha == 1 else y * alpha


@operator("BiasGelu", MICROSOFT)
def bias_gelu(x: Value, bias: Value) -> Value:
    require_shape("bias", bias, x.shape[-1:])
    return arithmetic.gelu(x + bias)


@operator("FastGelu", MICROSOFT)
def fast_gelu(x: Value, bias: Value = None) -> Value:
    require_shape("bias", bias, x.shape[-1:])
    return arithmetic.gelu(x if bias is None else x + bias, approximate="tanh")


@operator("GemmFastGelu", MICROSOFT)
def gemm_fast_gelu(x: Value, w: Packable, bias: Value = None) -> Value:
    return fast_gelu(jnp.matmul(x, w), bias)


@elementwise("QuickGelu", MICROSOFT)
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return x * lax.logistic(x if alpha == 1 else x * alpha)


@operator("BiasSplitGelu", MICROSOFT)
def bias_split_gelu(x: Value, bias: Value) -> Value:
    value, gate = jnp.split(x + bias, 2, axis=-1)
    return value * arithmetic.gelu(gate)


@operator("BiasAdd", MICROSOFT)
def bias_add(x: Value, bias: Value, skip: Value) -> Value:
    return x + bias + skip


@operator("GroupNorm", MICROSOFT)
def activated_group_norm(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    groups: int,
    activation: int,
    epsilon: float = 1e-5,
    channels_last: int = 1,
) -> Value:
    axis = -1 if channels_last else 1
    y = group_norm(jnp.moveaxis(x, axis, 1), scale, bias, num_groups=groups, epsilon=epsilon)
    return jnp.moveaxis(quick_gelu(y, alpha=1) if activation else y, 1, axis).astype(x.dtype)


@operator("SkipGroupNorm", MICROSOFT)
def skip_group_norm(
    x: Value, scale: Value, shift: Value, skip: Value, bias: Value = None, **attributes: Any
) -> tuple[Value, Value]:
    axis = -1 if attributes.get("channels_last", 1) else 1
    skip = jnp.moveaxis(skip[:, None, None], -1, axis) if skip.ndim == 2 else skip
    total = x + skip if bias is None else x + skip + jnp.moveaxis(bias[None, None, None], -1, axis)
    return activated_group_norm(total, scale, shift, **attributes), total


def _with_skip(x: Value, skip: Value, scale: Value, bias: Value) -> Value:
    require_fit("skip", skip, x.shape)
    require_shape("skip", skip, skip.shape[:-1] + x.shape[-1:])
    require_shape("scale", scale, x.shape[-1:])
    require_shape("bias", bias, x.shape[-1:])
    return (x if bias is None else x + bias) + skip


@operator("SkipLayerNormalization", MICROSOFT)
def skip_layer_norm(
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value = None,
    bias: Value = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, ...]:
    total = _with_skip(x, skip, scale, bias)
    return *layer_norm(total, scale, shift, epsilon=epsilon), total


@operator("SkipSimplifiedLayerNormalization", MICROSOFT)
def skip_rms_norm(
    x: Value, skip: Value, scale: Value, bias: Value = None, *, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    total = _with_skip(x, skip, scale, bias)
    y, factor = rms_norm(total, scale, epsilon=epsilon)
    return y, lambda: jnp.full_like(factor(), 0), factor, total


@operator("EmbedLayerNormalization", MICROSOFT)
def embed_layer_norm(
    ids: Value,
    segments: Value,
    word_table: Packable,
    position_table: Value,
    segment_table: Value,
    scale: Value,
    shift: Value,
    mask: Value = None,
    positions: Value = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
    context: Context,
) -> tuple[Value, ...]:
    positions = jnp.indices(ids.shape)[1][0] if positions is None else positions
    pairs = (word_table, ids), (position_table, positions), (segment_table, segments)
    total = reduce(
        jnp.add, (look_up(table, rows, context) for table, rows in pairs if rows is not None)
    )
    lengths = (
        jnp.zeros(ids.shape[0], np.int32)
        if mask is None
        else (mask == 1).sum(axis=1, dtype=np.int32)
    )
    return layer_norm(total, scale, shift, epsilon=epsilon)[0], lengths, total


@operator("QEmbedLayerNormalization", MICROSOFT)
def quantized_embed_layer_norm(
    ids: Value, segments: Value, *others: Value, epsilon: float = 1e-12, context: Context
) -> tuple[Value, ...]:
    parts = zip(others[:5], others[6:11], others[11:], strict=True)
    words, positions, kinds, scale, shift = (
        None if each[0] is None else dequantize(*each) for each in parts
    )
    return embed_layer_norm(
        ids,
        segments,
        words,
        positions,
        kinds,
        scale,
        shift,
        others[5],
        epsilon=epsilon,
        context=context,
    )
