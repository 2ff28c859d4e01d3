"""ONNX Runtime's rotary embeddings."""

from collections.abc import Sequence

import numpy as np

from pjrtctx._graph.interface import jnp
from pjrtctx._graph.operators.attention import split_heads
from pjrtctx._graph.operators.indexing import look_up, take
from pjrtctx._graph.operators.table import MICROSOFT, Context, operator, refuse, require_shape
from pjrtctx._graph.values import Value


def angles(positions: Value, cos: Value, sin: Value, context: Context) -> tuple[Value, Value]:
    return look_up(cos, positions, context), take(sin, positions, 0)


def rotated(x: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    """`x` has the axes [batch, heads, length, size], and the angles have [batch, length, pairs]."""
    half, cos, sin = cos.shape[2], cos[:, None], sin[:, None]
    if interleaved:
        a, b = jnp.moveaxis(x[..., : 2 * half].reshape(*x.shape[:-1], half, 2), -1, 0)
    else:
        a, b = x[..., :half], x[..., half : 2 * half]
    turned = jnp.stack([a * cos - b * sin, b * cos + a * sin], axis=-1 if interleaved else -2)
    return jnp.concatenate([turned.reshape(*x.shape[:-1], 2 * half), x[..., 2 * half :]], axis=-1)


def _by_head(x: Value, count: int, cos: Value) -> Value:
    return x if x.ndim == 4 else split_heads(x, count or x.shape[2] // (2 * cos.shape[1]))


def _like(x: Value, heads: Value) -> Value:
    return heads if x.ndim == 4 else heads.swapaxes(1, 2).reshape(x.shape)


@operator("RotaryEmbedding", MICROSOFT)
def rotary_embedding(
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
    is_packed_batching: int = 0,
    context: Context,
) -> Value:
    refuse(is_packed_batching=is_packed_batching)  # and ONNX Runtime makes no use of `scale`
    heads = _by_head(x, num_heads, cos)
    if positions.size == 1:
        positions = positions.reshape(1, 1) + jnp.arange(heads.shape[2])
    half = (rotary_embedding_dim or heads.shape[3]) // 2
    turns = angles(positions, cos[:, :half], sin[:, :half], context)
    return _like(x, rotated(heads, *turns, interleaved))


@operator("MRotaryEmbedding", MICROSOFT)
def multimodal_rotary_embedding(
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    mrope_section: Sequence[int],
    mrope_layout: int = 0,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
    is_packed_batching: int = 0,
    context: Context,
) -> Value:
    """A token has a time, a row and a column, and each pair turns by one of the three."""
    refuse(is_packed_batching=is_packed_batching, mrope_layout=int(mrope_layout not in (0, 1)))
    heads = _by_head(x, num_heads, cos)
    half = (rotary_embedding_dim or heads.shape[3]) // 2
    if len(mrope_section) != 3 or sum(mrope_section) != half:
        raise ValueError(f"its mrope_section must be three numbers that add up to {half}")
    require_shape("position_ids", positions, [3, heads.shape[0], heads.shape[2]])
    streams = np.repeat(np.arange(3), mrope_section)
    if mrope_layout:
        turn, stream = np.divmod(np.arange(half), 3)
        streams = np.where(turn < np.take(mrope_section, stream), stream, 0)
    cos, sin = (
        jnp.where(streams == 0, each[0], jnp.where(streams == 1, each[1], each[2])) * scale
        for each in angles(positions, cos[:, :half], sin[:, :half], context)
    )
    return _like(x, rotated(heads, cos, sin, interleaved))
