"""ONNX Runtime's GroupQueryAttention, and the forms that its cache can have.

Queries, keys and values have the axes [batch, heads, length, size].
"""

from typing import NamedTuple

import numpy as np

from pjrtctx._graph.interface import jnp, ranges
from pjrtctx._graph.operators.attention import attend, split_heads
from pjrtctx._graph.operators.normalization import rms_norm
from pjrtctx._graph.operators.packed import unpacked
from pjrtctx._graph.operators.rotary import angles, rotated
from pjrtctx._graph.operators.shapes import append
from pjrtctx._graph.operators.table import MICROSOFT, Context, operator, refuse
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


class _Growing:
    """A cache whose row `n` holds token `n`."""

    def __init__(self, starts: Value, total: Dim) -> None:
        self._starts, self._total = starts, total

    def tokens(self) -> Value:
        """Returns the position of each key that `updated` gives to read."""
        return jnp.arange(self._total)

    def updated(self, past: Value, new: Value) -> tuple[Value, Value]:
        """Returns the new cache, and the rows to attend to."""
        past, length, total = new[:, :, :0] if past is None else past, new.shape[2], self._total
        is_extended = past.shape[2] < total
        if sizes.is_same(length, 0):  # it borrows another layer's cache
            refuse(borrowed_cache_that_lacks_tokens=int(is_extended))
        else:
            if past.shape[2] + length == total:
                past = append(past, jnp.full_like(new, 0), axis=2)
            elif is_extended:
                past = jnp.pad(past, [(0, 0), (0, 0), (0, total - past.shape[2]), (0, 0)])
            past = jnp.written(past, new, self._starts[:, 0], total - length, is_own=is_extended)
        return past, ranges.ranged(ranges.padded(past), [*past.shape[:2], total, past.shape[3]])

    def columns(self, bias: Value) -> Value:
        return jnp.index(bias, (..., slice(self._total)))


class _Sliding:
    """A cache of one size, whose first rows hold the latest tokens in order.

    When it is full, it drops as many tokens at once as the window allows.
    """

    def __init__(self, starts: Value, ends: Value, length: Dim, room: Dim, window: int) -> None:
        if not 0 < window <= room:
            raise ValueError(f"its window of {window} does not fit its cache of {room} tokens")
        step, rows = sizes.value(room - window + 1), jnp.arange(room, np.int32)

        def oldest(count: Value) -> Value:
            return (jnp.maximum(count - sizes.value(room), 0) + step - 1) // step * step

        old, new = oldest(starts) + rows, starts + jnp.arange(length, np.int32)
        self._tokens = jnp.concatenate([jnp.where(old < starts, old, -1), new], axis=1)
        kept = oldest(ends) + rows
        found = jnp.where(kept < starts, kept - oldest(starts), kept - starts + sizes.value(room))
        self._sources = jnp.where(kept < ends, found, rows)

    def tokens(self) -> Value:
        return self._tokens[:, None, None]

    def updated(self, past: Value, new: Value) -> tuple[Value, Value]:
        both = jnp.concatenate([past, new], axis=2)
        items, heads, _ = jnp.indices(past.shape[:3])
        return jnp.index(both, (items, heads, self._sources[:, None])), both

    def columns(self, bias: Value) -> Value:
        items, heads, rows, _ = jnp.indices(bias.shape)
        last = sizes.value(bias.shape[3] - 1)
        return jnp.index(bias, (items, heads, rows, jnp.clip(self.tokens(), 0, last)))


def _heads(q: Value, k: Value, v: Value, count: int, shared: int) -> list[Value]:
    if k is None:
        cuts = [count, count + shared]
        return list(jnp.split(split_heads(q, count + 2 * shared), cuts, axis=1))
    if k.shape[1] != q.shape[1]:
        refuse(keys_of_another_length_than_its_queries=int(k.shape[1] != 0))
        k, v = (jnp.zeros((q.shape[0], 0, x.shape[2]), x.dtype) for x in (k, v))
    return [split_heads(q, count), split_heads(k, shared), split_heads(v, shared)]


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
    cache: _Growing | _Sliding = _Growing(starts, total)
    if sliding_window_cache:
        cache = _Sliding(starts, ends, length, past_k.shape[2], local_window_size)

    def updated(past: Value, new: Value, scale: Value, kind: str) -> tuple[Value, Value]:
        coding = _Coding.of(past, scale, kind, kv_cache_bit_width, kv_num_heads)
        present, rows = cache.updated(past, coding.encoded(new, past))
        return present, coding.decoded(rows)

    present_k, k = updated(past_k, k, k_scale, k_quant_type)
    present_v, v = updated(past_v, v, v_scale, v_quant_type)
    tokens, queries, shown = cache.tokens(), positions[:, None, :, None], []
    is_seen = tokens <= queries if causal else tokens < ends[:, None, None]
    if local_window_size >= 0:
        is_seen = is_seen & (tokens > jnp.maximum(queries - local_window_size, -1))
    bias = None if bias is None else cache.columns(bias)
    # A sink is one more score. For a prompt it comes from a key, so that the kernel takes it all.
    is_sink_a_key = sinks is not None and not sizes.is_same(length, 1) and not qk_output
    if is_sink_a_key:
        k, v = (jnp.pad(x, [(0, 0), (0, 0), (1, 0), (0, 0)]) for x in (k, v))
        is_seen, bias = (
            None if x is None else jnp.pad(x, [(0, 0)] * 3 + [(1, 0)]) for x in (is_seen, bias)
        )

    def adjust(scores: Value) -> Value:
        scores = softcap * jnp.tanh(scores / softcap) if softcap else scores
        scores = scores if bias is None else scores + bias
        if is_sink_a_key:
            others = jnp.where(jnp.arange(scores.shape[3]) == 0, sinks[:, None, None], -np.inf)
            return jnp.where(is_seen, scores, others.astype(scores.dtype))
        shown.append(jnp.where(is_seen, scores, 0) if qk_output == 1 else None)
        scores = jnp.where(is_seen, scores, -np.inf)
        shown.append(jnp.softmax(scores) if qk_output == 2 else None)
        if sinks is None:
            return scores
        extra = jnp.broadcast_to(sinks[:, None, None], (*scores.shape[:3], 1))
        return jnp.concatenate([scores, extra], -1, dtype=scores.dtype)

    q = q if context.on_cpu else q.astype(k.dtype)  # so that cuDNN can take the cache
    results = attend(q, k, v, scale, adjust), present_k, present_v
    return (*results, shown[qk_output - 1]) if qk_output else results
