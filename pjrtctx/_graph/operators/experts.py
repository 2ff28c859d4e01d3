"""Mixtures of experts. An expert that no token has chosen is skipped."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from pjrtctx._graph.interface import jnp, lax
from pjrtctx._graph.operators import arithmetic
from pjrtctx._graph.operators.packed import unpacked
from pjrtctx._graph.operators.table import MICROSOFT, operator, refuse
from pjrtctx._graph.values import Packable, Value

_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "relu": arithmetic.relu,
    "gelu": partial(arithmetic.gelu, approximate="tanh"),
    "silu": lambda x: x * lax.logistic(x),
    "identity": lambda x: x,
}


def _mixture(
    x: Value,
    router: Value,
    layers: Sequence[Sequence[Value]],
    matrix: Callable[..., Value],
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    activation_type: str = "relu",
    activation_alpha: float = 1,
    activation_beta: float = 0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = np.inf,
    **unsupported: Any,
) -> Value:
    """Each of `layers` has a bias, and then what `matrix` makes one expert's weight of."""
    refuse(**unsupported)
    rows, chances = x.reshape(-1, x.shape[-1]), jnp.softmax(router)
    best = lax.top_k(chances, k, -np.inf)
    shares = jnp.where((best[..., None] == np.arange(router.shape[1])).any(1), chances, 0)
    shares = shares / shares.sum(1, keepdims=True) if normalize_routing_weights else shares

    def linear(x: Value, bias: Value, *weight: Value) -> Value:
        y = jnp.matmul(x, matrix(*weight).T)
        return y if bias is None else y + bias

    def expert(first: Sequence[Value], second: Sequence[Value], third: Sequence[Value]) -> Value:
        hidden, other = linear(rows, *first), None if third[1] is None else linear(rows, *third)
        if activation_type != "swiglu":
            hidden = _ACTIVATIONS[activation_type](hidden)
            return linear(hidden if other is None else hidden * other, *second)
        if other is None:
            halves = jnp.split(hidden, 2, 1)
            hidden, other = halves if swiglu_fusion == 2 else (hidden[:, ::2], hidden[:, 1::2])
        gate, other = (
            jnp.minimum(hidden, swiglu_limit),
            jnp.clip(other, -swiglu_limit, swiglu_limit),
        )
        return linear(
            gate * lax.logistic(activation_alpha * gate) * (other + activation_beta), *second
        )

    def add_expert(total: Value, own: Any) -> tuple[Value, None]:
        share = own[0][:, None]

        def added() -> Value:
            return jnp.where(share > 0, total + share * expert(*own[1]), total)

        return lax.cond((share > 0).any(), added, lambda: total), None

    return lax.scan(add_expert, jnp.full_like(rows, 0), (shares.T, layers))[0].reshape(x.shape)


@operator("MoE", MICROSOFT)
def mixture(
    x: Value,
    router: Value,
    w1: Packable,
    b1: Value,
    w2: Packable,
    b2: Value = None,
    w3: Packable = None,
    b3: Value = None,
    **attributes: Any,
) -> Value:
    return _mixture(x, router, [(b1, w1), (b2, w2), (b3, w3)], jnp.asarray, **attributes)


@operator("QMoE", MICROSOFT)
def quantized_mixture(
    x: Value,
    router: Value,
    *given: Value,
    expert_weight_bits: int = 4,
    block_size: int = 0,
    quant_type: str = "int",
    accuracy_level: int = 0,
    weights_prepacked: int = -1,
    **attributes: Any,
) -> Value:
    refuse(quant_type=quant_type.removeprefix("int"), prepacking=int(weights_prepacked > 0))
    refuse(input_past_the_zero_points=len(given[12:]))
    given = (*given, *[None] * 12)

    def matrix(q: Value, scales: Value, zeros: Value) -> Value:
        q = unpacked(q, expert_weight_bits).astype(np.float32)
        if zeros is None:
            zeros = np.float32(2 ** (expert_weight_bits - 1))
        else:
            zeros = unpacked(zeros, expert_weight_bits)[..., : scales.shape[-1], None]
        blocks = q.reshape(len(q), scales.size // len(q), -1)
        zeros = jnp.reshape(zeros, (len(q), -1, 1)) if zeros.ndim else zeros
        return ((blocks - zeros.astype(np.float32)) * scales.reshape(len(q), -1, 1)).reshape(
            q.shape
        )

    layers = [(given[3 * n + 2], given[3 * n], given[3 * n + 1], given[9 + n]) for n in range(3)]
    attributes["normalize_routing_weights"] = 1  # as ONNX Runtime's CPU does, whatever it says
    return _mixture(x, router, layers, matrix, **attributes)
