"""ONNX Runtime's attention operators. ONNX defines its own Attention as a function.

Queries, keys and values have the axes [batch, heads, length, size] unless a name says otherwise.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from pjrtctx._graph.interface import jnp
from pjrtctx._graph.operators.indexing import take
from pjrtctx._graph.operators.normalization import widened
from pjrtctx._graph.operators.quantization import matmul_to_float
from pjrtctx._graph.operators.shapes import append
from pjrtctx._graph.operators.table import (
    MICROSOFT,
    Context,
    operator,
    refuse,
)
from pjrtctx._graph.values import Known, Packable, Value
from pjrtctx._graph.varying import sizes
from pjrtctx._graph.varying.sizes import Dim


def split_heads(x: Value, heads: int) -> Value:
    return jnp.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)).swapaxes(1, 2)


def repeated(x: Value, heads: int) -> Value:
    """Repeats each head, until there are this many."""
    batch, own, *rest = x.shape
    return jnp.broadcast_to(x[:, :, None], (batch, own, heads // own, *rest)).reshape(
        batch, heads, *rest
    )


def attend(q: Value, k: Value, v: Value, scale: float, adjust: Callable[[Value], Value]) -> Value:
    """Returns [batch, length, heads * size]. Several heads of `q` may share one of `k` and `v`."""
    batch, heads, length, size = q.shape
    if sizes.varies(length):  # the heads of a group cannot then be laid end to end
        k, v = (repeated(x, heads) for x in (k, v))
    grouped = widened(q).reshape(batch, k.shape[1], heads // k.shape[1] * length, size)
    scores = jnp.matmul(grouped, widened(k).mT) * (scale or size**-0.5)
    shares = jnp.softmax(adjust(scores.reshape(batch, heads, length, -1)))[..., : k.shape[2]]
    y = jnp.matmul(shares.reshape(scores.shape), widened(v)).reshape(batch, heads, length, -1)
    return jnp.asarray(y.swapaxes(1, 2).reshape(batch, length, -1), q.dtype)


def _masked(
    scores: Value, mask: Value, bias: Value, past: int | None, filter_value: float
) -> Value:
    """If the attention is causal, `past` is the number of keys that come before the first query."""
    batch, _, length, total = scores.shape
    keys = jnp.arange(total)
    scores = scores if bias is None else scores + bias
    if mask is not None:
        if mask.ndim == 1 and mask.shape[0] in (batch, 2 * batch):  # the ends, and then the starts
            starts = jnp.index(mask, (slice(batch, None), None)) if mask.shape[0] > batch else 0
            mask = (keys < jnp.index(mask, (slice(batch), None))) & (keys >= starts)
        refuse(mask_of_this_shape=int(mask.ndim not in (2, 3)))
        mask = mask[:, None, None] if mask.ndim == 2 else mask[:, None]
        scores = scores + jnp.where(mask > 0, 0, filter_value).astype(scores.dtype)
    if past is not None and not sizes.is_same(length, 1):
        queries = jnp.arange(length)[:, None]
        # If there are more new keys than queries, the last query sees them all.
        is_seen = (jnp.arange(total) <= queries + past) | (queries == length - 1)
        scores = jnp.where(is_seen, scores, jnp.finfo(scores.dtype).min)
    return scores


def _self_attend(
    mixed: Value,
    mask: Value,
    past: Value,
    bias: Value,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    rotary_embedding_dim: int = 0,
) -> tuple[Value, Value]:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    parts = jnp.split(mixed, np.cumsum(qkv_hidden_sizes[:2]).tolist() or 3, axis=-1)
    q, k, v = (split_heads(each, num_heads) for each in parts)
    if past is not None:
        k, v = jnp.concatenate([past[0], k], axis=2), jnp.concatenate([past[1], v], axis=2)
    before = k.shape[2] - q.shape[2] if unidirectional else None
    y = attend(q, k, v, scale, lambda s: _masked(s, mask, bias, before, mask_filter_value))
    return y, lambda: jnp.stack([k, v]) if k.shape == v.shape else None


@operator("Attention", MICROSOFT)
def self_attention(
    x: Value,
    w: Packable,
    bias: Value = None,
    mask: Value = None,
    past: Value = None,
    attention_bias: Value = None,
    **attributes: Any,
) -> tuple[Value, Value]:
    mixed = jnp.matmul(x, w)
    return _self_attend(
        mixed if bias is None else mixed + bias, mask, past, attention_bias, **attributes
    )


@operator("QAttention", MICROSOFT)
def quantized_attention(
    x: Value,
    w: Packable,
    bias: Value,
    x_scale: Value,
    w_scale: Value,
    mask: Value = None,
    x_zero: Value = None,
    w_zero: Value = None,
    past: Value = None,
    *,
    context: Context,
    **attributes: Any,
) -> tuple[Value, Value]:
    return _self_attend(
        matmul_to_float(x, w, x_scale, w_scale, x_zero, w_zero, bias, context=context),
        mask,
        past,
        None,
        **attributes,
    )


@operator("MultiHeadAttention", MICROSOFT)
def multi_head_attention(
    q: Value,
    k: Value = None,
    v: Value = None,
    bias: Value = None,
    mask: Value = None,
    attention_bias: Value = None,
    past_k: Value = None,
    past_v: Value = None,
    used: Known = None,
    beams: Value = None,
    *,
    num_heads: int,
    scale: float = 0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000,
) -> tuple[Value, ...]:
    def unpack(x: Value) -> list[Value]:
        return [x[:, :, :, n].reshape(*x.shape[:2], -1) for n in range(x.shape[3])]

    q, k, v = unpack(q) if q.ndim == 5 else (q, *unpack(k)) if k.ndim == 5 else (q, k, v)
    biases = [0] * 3 if bias is None else jnp.split(bias, [q.shape[2], 2 * q.shape[2]])
    q, k, v = (
        x if x.ndim == 4 else split_heads(x + b, num_heads)
        for x, b in zip((q, k, v), biases, strict=True)
    )
    before = 0 if past_k is None else past_k.shape[2] if used is None else used.item()
    if past_k is not None and used is None:
        k, v = append(past_k, k, axis=2), append(past_v, v, axis=2)
    present = k, v
    if past_k is not None and used is not None:  # the past and the present share a buffer
        if not 0 <= before <= past_k.shape[2] - k.shape[2]:
            raise ValueError("its past_sequence_length does not fit its cache")
        starts, total = jnp.full(q.shape[:1], sizes.value(before)), before + k.shape[2]
        present = jnp.written(past_k, k, starts, before), jnp.written(past_v, v, starts, before)
        k, v = (
            _of_beams(jnp.index(x, (..., slice(total), slice(None))), beams, before)
            for x in present
        )
    adjust = partial(
        _masked,
        mask=mask,
        bias=attention_bias,
        past=before if unidirectional else None,
        filter_value=mask_filter_value,
    )

    def scores() -> Value:
        plain = jnp.matmul(widened(q), widened(k).mT) * (scale or q.shape[3] ** -0.5)
        return jnp.asarray(adjust(plain), q.dtype)

    return attend(q, k, v, scale, adjust), *present, scores


def _of_beams(x: Value, beams: Value, past: Dim) -> Value:
    """Takes each past row from the beam that `beams`, of [batch, beam, row], names for it."""
    if beams is None or beams.shape[1] == 1:
        return x
    items, heads, rows = jnp.indices(x.shape[:3])
    chosen = jnp.index(beams.reshape(x.shape[0], 1, -1), (..., slice(x.shape[2])))
    items = jnp.where(jnp.less(rows, past), items - items % beams.shape[1] + chosen, items)
    return jnp.index(x, (items, heads, rows))


@operator("RelativePositionBias", MICROSOFT)
def relative_position_bias(
    table: Value, queries: Known, keys: Known, *, max_distance: int, is_bidirectional: int = 0
) -> Value:
    """T5's bias. Half of the buckets are for one distance each, and the others grow wider."""
    gaps = jnp.arange(keys.item()) - jnp.arange(queries.item())[:, None]
    count = len(table) // (2 if is_bidirectional else 1)
    half, distances = count // 2, np.arange(max_distance + 1)
    with np.errstate(divide="ignore"):
        far = half + np.log(distances / half) / np.log(max_distance / half) * (count - half)
    buckets = np.where(distances < half, distances, np.minimum(far + 1e-6, count - 1)).astype(int)
    found = take(buckets, abs(gaps) if is_bidirectional else jnp.maximum(-gaps, 0), 0)
    return take(table, found + (gaps > 0) * count * is_bidirectional, 0).transpose(2, 0, 1)[None]
