"""ONNX Runtime's layers that carry a state of one size from token to token, and their gates."""

from typing import Any

import numpy as np

from pjrtctx._graph.interface import jnp, lax
from pjrtctx._graph.operators.arithmetic import softplus
from pjrtctx._graph.operators.attention import repeated, split_heads
from pjrtctx._graph.operators.normalization import rms_norm, widened
from pjrtctx._graph.operators.table import MICROSOFT, operator, refuse, require_shape
from pjrtctx._graph.values import Value


def _activated(x: Value, name: str, *allowed: str) -> Value:
    if name not in ("silu", "swish", *allowed):
        raise ValueError(f"its activation {name!r} is not supported")
    return x if name == "none" else lax.logistic(x) if name == "sigmoid" else x * lax.logistic(x)


@operator("LinearAttention", MICROSOFT)
def linear_attention(
    q: Value,
    k: Value,
    v: Value,
    past: Value = None,
    decay: Value = None,
    beta: Value = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    update_rule: str = "gated_delta",
    scale: float = 0,
    state_window: int = 0,
    chunk_size: int = 64,  # a hint that cannot change the result
) -> tuple[Value, Value]:
    if update_rule not in ("linear", "gated", "delta", "gated_delta"):
        raise ValueError(f"its update_rule {update_rule!r} is not supported")
    is_gated, is_delta = "gated" in update_rule, "delta" in update_rule
    if (is_gated and decay is None) or (is_delta and beta is None):
        raise ValueError(f"it lacks the decay or the beta that {update_rule} needs")
    (batch, length, _), size, heads = q.shape, q.shape[2] // q_num_heads, kv_num_heads
    queries = repeated(split_heads(widened(q), q_num_heads), max(q_num_heads, heads))
    queries = queries.reshape(batch, heads, max(q_num_heads // heads, 1), length, size)
    keys = repeated(split_heads(widened(k), k.shape[2] // size), heads)
    values = split_heads(widened(v), heads)
    shape = batch, heads, size, values.shape[3]
    require_shape("past_state", past, (state_window, *shape) if state_window else shape)
    state = jnp.zeros(shape, keys.dtype) if past is None else widened(past)
    state = state[-1] if state_window and past is not None else state

    def step(states: list[Value], token: Any) -> tuple[list[Value], Value]:
        (query, key, value, kept, rate), state = token, states[-1]
        state = state if kept is None else state * kept[..., None]
        value = value[:, :, None]
        if rate is not None:
            value = rate[..., None] * (value - jnp.matmul(key[:, :, None], state))
        state = jnp.asarray(state + key[..., None] * value)
        return [*states[1:], state], jnp.matmul(query, state)

    factors = jnp.exp(split_heads(widened(decay), heads)) if is_gated else None
    rates = split_heads(widened(beta), beta.shape[2]) if is_delta else None
    inputs = queries, keys, values, factors, rates
    tokens = [None if x is None else jnp.moveaxis(x, -2, 0) for x in inputs]
    states, y = lax.scan(step, [state] * (state_window or 1), tokens)
    y = y.swapaxes(0, 1).reshape(batch, length, max(q_num_heads, heads) * shape[3])
    present = _window(states, length) if state_window else states[0]
    y = y * (scale or size**-0.5)
    return jnp.asarray(y, q.dtype), jnp.asarray(present, (q if past is None else past).dtype)


def _window(states: list[Value], length: Any) -> Value:
    """Stacks the states after the last few tokens, with zeros for those before this call."""
    is_new = jnp.less(np.arange(len(states))[::-1], length)
    return jnp.where(is_new.reshape(-1, *[1] * states[0].ndim), jnp.stack(states), 0)


@operator("CausalConvWithState", MICROSOFT)
def causal_convolution(
    x: Value,
    w: Value,
    bias: Value = None,
    past: Value = None,
    *,
    activation: str = "none",
    dilation: int = 1,
    channels_last: int = 0,
    state_window: int = 0,
    ndim: int = 1,
    state_channels_last: int = -1,
    **for_cuda: Any,
) -> tuple[Value, Value]:
    refuse(ndim=ndim - 1, state_channels_last=state_channels_last + 1, **for_cuda)
    axis, taps = 1 if channels_last else 2, w.shape[2]
    length, kept = x.shape[axis], (taps - 1) * dilation
    shape = *x.shape[:axis], kept, *x.shape[axis + 1 :]
    require_shape("past_state", past, (state_window, *shape) if state_window else shape)
    past = jnp.zeros(shape, x.dtype) if past is None else past[-1] if state_window else past
    whole, channels = jnp.concatenate([past, x], axis), x.shape[2:] if channels_last else (-1, 1)

    def part(start: Any, size: Any) -> Value:
        return jnp.index(whole, (*[slice(None)] * axis, slice(start, start + size)))

    y = sum(part(n * dilation, length) * w[:, 0, n].reshape(channels) for n in range(taps))
    y = y if bias is None else y + bias.reshape(channels)
    states = [part(max(length - back, 0), kept) for back in reversed(range(state_window or 1))]
    return _activated(y, activation, "none"), _window(states, length) if state_window else states[0]


@operator("LinearAttentionGate", MICROSOFT)
def linear_attention_gate(
    a: Value, bias: Value, scale: Value, b: Value = None
) -> tuple[Value, ...]:
    decay = jnp.asarray(scale * softplus(widened(a) + bias), a.dtype)
    return (decay,) if b is None else (decay, lax.logistic(b))


@operator("GatedRMSNorm", MICROSOFT)
def gated_rms_norm(
    x: Value, scale: Value, gate: Value, *, epsilon: float = 1e-5, activation: str = "silu"
) -> Value:
    require_shape("gate", gate, x.shape)
    groups = x.reshape(*x.shape[:-1], x.shape[-1] // len(scale), len(scale))
    normal = rms_norm(groups, scale, epsilon=epsilon)[0].reshape(x.shape)
    return normal * _activated(gate, activation, "sigmoid")


@operator("GatedAdd", MICROSOFT)
def gated_add(x: Value, y: Value, gate: Value, gate_weight: Value = None) -> Value:
    refuse(gate_weight=gate_weight)
    require_shape("gate", gate, [*x.shape[:-1], 1])
    return x + y * gate
