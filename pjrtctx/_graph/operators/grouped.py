"""ONNX Runtime's GroupQueryAttention, and the forms that its cache can have.

Queries, keys and values have the axes [batch, heads, length, size].
"""

from typing import NamedTuple

import numpy as np

from pjrtctx._graph.interface import jnp, lax, ranges
from pjrtctx._graph.operators.attention import attend, split_heads
from pjrtctx._graph.operators.normalization import rms_norm
from pjrtctx._graph.operators.packed import unpacked
from pjrtctx._graph.operators.rotary import angles, rotated
from pjrtctx._graph.operators.shapes import append
from pjrtctx._graph.operators.table import MICROSOFT, Context, operator, refuse, require_shape
from pjrtctx._graph.values import Known, Value
from pjrtctx._graph.varying import sizes
from pjrtctx._graph.varying.sizes import Dim


class _Coding(NamedTuple):
    """How a cache holds its numbers. Without a scale they are floats."""

    scale: Value
    bits: int

    @classmethod
    def of(cls, past: Value, scale: Value, kind: str, bits: int, heads: int) -> "_Coding":
        if kind == "NONE":
            refuse(scale_of_a_cache_that_is_not_quantized=scale)
            return cls(None, 0)
        if scale is None or past is None or past.dtype != {8: np.int8, 4: np.uint8}.get(bits):
            raise ValueError("a quantized cache needs a scale, and 8 bits in int8 or 4 in uint8")
        return cls(scale.reshape(heads if kind == "PER_CHANNEL" else 1, 1, -1), bits)

    def encoded(self, x: Value, past: Value) -> Value:
        if self.scale is None:
            return x if past is None else jnp.asarray(x, past.dtype)
        middle, inverse = 2 ** (self.bits - 1), jnp.where(self.scale == 0, 1, 1 / self.scale)
        codes = jnp.clip(jnp.rint(x * inverse), -middle, middle - 1)
        if self.bits == 4:
            codes = (codes[..., ::2] + middle) + 16 * (codes[..., 1::2] + middle)
        return codes.astype(past.dtype)

    def decoded(self, x: Value) -> Value:
        if self.scale is None:
            return x
        codes = x.astype(np.float32) if self.bits == 8 else unpacked(x, 4).astype(np.float32) - 8
        return codes * self.scale


def _appended(past: Value, new: Value, starts: Value, total: Dim) -> Value:
    """Writes into a cache whose row `n` holds token `n`, which grows if it must."""
    past, length = new[:, :, :0] if past is None else past, new.shape[2]
    is_extended = past.shape[2] < total
    if sizes.is_same(length, 0):  # it borrows another layer's cache
        refuse(borrowed_cache_that_lacks_tokens=int(is_extended))
        return past
    if past.shape[2] + length == total:
        past = append(past, jnp.full_like(new, 0), axis=2)
    elif is_extended:
        past = jnp.pad(past, [(0, 0), (0, 0), (0, total - past.shape[2]), (0, 0)])
    return jnp.written(past, new, starts[:, 0], total - length, is_own=is_extended)


def _oldest(count: Value, room: Dim, window: int) -> Value:
    """Returns the token in the first row of a sliding cache that has been given `count`.

    When such a cache is full, it drops as many tokens at once as its window allows.
    """
    if not 0 < window <= room:
        raise ValueError(f"its window of {window} does not fit its cache of {room} tokens")
    step = sizes.value(room - window + 1)
    return (jnp.maximum(count - sizes.value(room), 0) + step - 1) // step * step


def _slid(staged: Value, dropped: Value, room: Dim) -> Value:
    items, heads, rows = jnp.indices([*staged.shape[:2], room])
    last = sizes.value(staged.shape[2] - 1)
    return jnp.index(staged, (items, heads, jnp.minimum(rows + dropped[:, None], last)))


def _heads(q: Value, k: Value, v: Value, count: int, shared: int) -> list[Value]:
    if k is None:
        cuts = [count, count + shared]
        return list(jnp.split(split_heads(q, count + 2 * shared), cuts, axis=1))
    if k.shape[1] != q.shape[1]:
        refuse(keys_of_another_length_than_its_queries=int(k.shape[1] != 0))
        k, v = (jnp.zeros((q.shape[0], 0, x.shape[2]), x.dtype) for x in (k, v))
    return [split_heads(q, count), split_heads(k, shared), split_heads(v, shared)]


def _check_fit(q: Value, k: Value, v: Value, ends: Value, shared: int) -> None:
    """The kernel takes these shapes and types on trust."""
    batch, heads, _, size = q.shape
    require_shape("seqlens_k", ends, [batch, 1])
    require_shape("key cache", k, [batch, shared, k.shape[2], size])
    require_shape("value cache", v, [batch, shared, k.shape[2], v.shape[3]])
    if heads % shared:
        raise ValueError("its num_heads is not a multiple of its kv_num_heads")
    if k.dtype != v.dtype or (k.dtype != q.dtype and k.dtype.name not in ("float16", "bfloat16")):
        raise ValueError(f"its caches of {k.dtype} and {v.dtype} do not suit queries of {q.dtype}")


@operator("GroupQueryAttention", MICROSOFT)
def group_query_attention(
    q: Value,
    k: Value,
    v: Value,
    past_k: Value,
    past_v: Value,
    last_positions: Value,
    total_length: Known,
    cos: Value = None,
    sin: Value = None,
    position_ids: Value = None,
    bias: Value = None,
    sinks: Value = None,
    k_scale: Value = None,
    v_scale: Value = None,
    q_norm: Value = None,
    k_norm: Value = None,
    query_seqlens: Value = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_output: int = 0,
    causal: int = 1,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float = 0,
    k_norm_epsilon: float = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 8,
    sliding_window_cache: int = 0,
    context: Context,
) -> tuple[Value, ...]:
    sinks = np.zeros(1, np.float32) if sinks is None and smooth_softmax > 0 else sinks
    refuse(
        query_seqlens=query_seqlens,
        qk_output_with_sinks=int(qk_output == 2 and sinks is not None),
        qk_output_with_a_sliding_cache=qk_output and sliding_window_cache,
    )
    q, k, v = _heads(q, k, v, num_heads, kv_num_heads)
    length, total, is_borrowed = q.shape[2], total_length.item(), sizes.is_same(k.shape[2], 0)
    refuse(borrowed_sliding_cache=is_borrowed and sliding_window_cache)
    ends = jnp.reshape(last_positions, (-1, 1)) + 1
    # A first prompt starts at 0, and may be padded at its end.
    starts = ends * 0 if length == total else ends - length
    context.require((starts >= 0) & (ends <= total), "seqlens_k does not fit the sequence lengths")
    starts = jnp.where(starts < 0, total - length, starts)  # a failed run must spoil no row
    positions = places = starts + jnp.arange(length, np.int32)
    if position_ids is not None:  # of which a first prompt uses only the first
        places = position_ids[:1, :1] + jnp.arange(length) if length == total else position_ids
    turns = angles(places, cos, sin, context) if do_rotary else None

    def prepared(x: Value, weight: Value, epsilon: float) -> Value:
        x = x if weight is None else rms_norm(x, weight, epsilon=epsilon or qk_norm_epsilon)[0]
        return rotated(x, *turns, rotary_interleaved) if turns else x

    q = prepared(q, q_norm, q_norm_epsilon)
    k = k if is_borrowed else prepared(k, k_norm, k_norm_epsilon)
    count = total  # of the keys to attend to
    if sliding_window_cache:  # from here on, positions count from its first row
        room = past_k.shape[2]
        first, later = (_oldest(each, room, local_window_size) for each in (starts, ends))
        count = room + length
        starts, ends, positions = starts - first, ends - first, positions - first
        if bias is not None:
            items, heads, rows, columns = jnp.indices([*bias.shape[:3], count])
            columns = jnp.minimum(first[:, None, None] + columns, sizes.value(total - 1))
            bias = jnp.index(bias, (items, heads, rows, columns))

    def updated(past: Value, new: Value, scale: Value, kind: str) -> tuple[Value, Value]:
        """Returns the new cache, and the rows to attend to."""
        coding = _Coding.of(past, scale, kind, kv_cache_bit_width, kv_num_heads)
        whole = _appended(past, coding.encoded(new, past), starts, count)
        present = _slid(whole, later - first, room) if sliding_window_cache else whole
        return present, coding.decoded(whole)

    present_k, k = updated(past_k, k, k_scale, k_quant_type)
    present_v, v = updated(past_v, v, v_scale, v_quant_type)
    _check_fit(q, k, v, ends, kv_num_heads)
    highs = positions + 1 if causal else ends + 0 * positions
    lows = positions + 1 - local_window_size if local_window_size >= 0 else 0 * positions
    is_plain = bias is None and not softcap and not qk_output and ranges.padded(q).size
    if is_plain and context.has_kernels and q.dtype == np.float32:
        limits = jnp.stack([lows, highs], -1).astype(np.int32)
        sinks = jnp.full(num_heads, -np.inf if sinks is None else sinks, np.float32)
        queries = (q * (scale or q.shape[3] ** -0.5)).swapaxes(1, 2)
        y = lax.limited_attention(queries, k, v, limits, sinks)
        return y.reshape(*y.shape[:2], num_heads * y.shape[3]), present_k, present_v
    shown: list[Value] = []

    def adjust(scores: Value) -> Value:
        scores = softcap * jnp.tanh(scores / softcap) if softcap else scores
        scores = scores if bias is None else scores + jnp.index(bias, (..., slice(count)))
        keys = jnp.arange(scores.shape[3])
        is_seen = keys < highs[:, None, :, None]
        is_seen = is_seen & (keys >= lows[:, None, :, None]) if local_window_size >= 0 else is_seen
        shown.append(jnp.where(is_seen, scores, 0) if qk_output == 1 else None)
        scores = jnp.where(is_seen, scores, -np.inf)
        shown.append(jnp.softmax(scores) if qk_output == 2 else None)
        if sinks is None:
            return scores
        extra = jnp.broadcast_to(sinks[:, None, None], (*scores.shape[:3], 1))
        return jnp.concatenate([scores, extra], -1, dtype=scores.dtype)

    q = q if context.on_cpu else q.astype(k.dtype)  # so that cuDNN can take the cache
    k, v = (ranges.ranged(ranges.padded(x), [*x.shape[:2], count, x.shape[3]]) for x in (k, v))
    results = attend(q, k, v, scale, adjust), present_k, present_v
    return (*results, shown[qk_output - 1]) if qk_output else results
