"""Mixtures of experts. Each expert sees only the tokens that chose it, a tile at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from pjrtctx._graph.interface import jnp, lax, ranges
from pjrtctx._graph.operators import arithmetic
from pjrtctx._graph.operators.packed import unpacked
from pjrtctx._graph.operators.table import MICROSOFT, Context, operator, refuse, require_shape
from pjrtctx._graph.values import Packable, Value, is_known
from pjrtctx._kernels.native import PANEL_WIDTH
from pjrtctx._kernels.parameters import BLOCK_STEP

Layer = Callable[[Value, Value], Value]  # takes some rows and the number of an expert

LARGEST_TILE = 64  # rows

_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "relu": arithmetic.relu,
    "gelu": partial(arithmetic.gelu, approximate="tanh"),
    "silu": lambda x: x * lax.logistic(x),
    "identity": lambda x: x,
}


def _network(
    first: Layer,
    second: Layer,
    third: Layer | None,
    *,
    activation_type: str = "relu",
    activation_alpha: float = 1,
    activation_beta: float = 0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = np.inf,
    **unsupported: Any,
) -> Layer:
    refuse(activation_type=int(activation_type not in ("swiglu", *_ACTIVATIONS)), **unsupported)

    def network(rows: Value, expert: Value) -> Value:
        hidden, other = first(rows, expert), third and third(rows, expert)
        if activation_type != "swiglu":
            hidden = _ACTIVATIONS[activation_type](hidden)
            return second(hidden if other is None else hidden * other, expert)
        if other is None:
            halves = jnp.split(hidden, 2, 1)
            hidden, other = halves if swiglu_fusion == 2 else (hidden[:, ::2], hidden[:, 1::2])
        gate = jnp.minimum(hidden, swiglu_limit)
        other = jnp.clip(other, -swiglu_limit, swiglu_limit) + activation_beta
        return second(gate * lax.logistic(activation_alpha * gate) * other, expert)

    return network


def _dispatched(network: Layer, rows: Value, best: Value, experts: int) -> Value:
    """Returns what each of the `best` experts makes of each row, as [rows, choices, width]."""
    count, k = (choices := ranges.filled(best, experts)).shape  # padding chooses no expert
    if not count * k:
        return jnp.zeros((*best.shape, rows.shape[1]), rows.dtype)
    tile, array = min(-(-count * k // (2 * experts)), LARGEST_TILE), ranges.padded(rows)
    so_far = jnp.cumsum((choices[..., None] == np.arange(experts)).any(1), 0, np.int32)
    tiles = (so_far[-1] + tile - 1) // tile
    ends = jnp.cumsum(tiles, 0, np.int32)

    def work(number: Value) -> Value:
        def results() -> Value:
            expert = (ends <= number).sum()
            ranks = (number - ends[expert] + tiles[expert]) * tile + np.arange(tile)
            if is_known(column := so_far[:, expert]):
                places = np.searchsorted(column, ranks.astype(column.dtype), "right")
            else:  # a search would be a loop, which an accelerator does slowly
                places = (column <= ranks[:, None]).sum(1)
            return network(jnp.asarray(array)[jnp.minimum(places, count - 1)], expert)

        nothing = partial(jnp.zeros, (tile, rows.shape[1]), rows.dtype)
        return lax.cond(number < ends[-1], results, nothing)

    chosen = min(experts, count * k)
    every = lax.map(work, np.arange(chosen + (count * k - chosen) // tile))
    slots = (ends - tiles) * tile + so_far - 1
    slots = slots[np.arange(count)[:, None], jnp.minimum(choices, experts - 1)]
    found = every.reshape(-1, rows.shape[1])[jnp.maximum(slots, 0)]
    return ranges.ranged(found, [*best.shape, rows.shape[1]])


def _mixture(
    x: Value, router: Value, weights: Value, network: Layer, k: int, normalizes: bool
) -> Value:
    """`router` chooses the experts, and `weights` says how much each counts."""
    rows = x.reshape(-1, x.shape[-1])
    require_shape("router_weights", weights, [rows.shape[0], router.shape[1]])
    best = lax.top_k(router, k, -np.inf)
    shares = jnp.take_along_axis(weights, best, 1)
    if normalizes:
        total = shares.sum(1, keepdims=True)
        shares = shares / jnp.where(total == 0, 1, total)
    results = _dispatched(network, rows, best, router.shape[1])
    return (results * shares[..., None]).sum(1).reshape(x.shape)


def _biased(product: Layer, bias: Value) -> Layer:
    if bias is None:
        return product
    return lambda rows, expert: product(rows, expert) + jnp.index(bias, expert)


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
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    **attributes: Any,
) -> Value:
    def layer(w: Value, bias: Value) -> Layer:
        require_shape("weight", w, [router.shape[1], *w.shape[1:]])
        return _biased(lambda rows, expert: jnp.matmul(rows, jnp.index(w, expert).T), bias)

    third = None if w3 is None else layer(w3, b3)
    network = _network(layer(w1, b1), layer(w2, b2), third, **attributes)
    return _mixture(x, router, jnp.softmax(router), network, k, bool(normalize_routing_weights))


def _quantized(
    q: Value, scales: Value, zeros: Value, bits: int, rounds: bool, context: Context
) -> Layer:
    experts, n, length = q.shape
    count = scales.shape[2] if scales.ndim == 3 else 1

    def by_block(zeros: Value) -> Value:
        return unpacked(zeros, bits)[..., : scales.shape[-1]].reshape(experts * n, count)

    zeros = None if zeros is None else context.once(by_block, zeros)
    k, is_plain = length * 8 // bits, bits in (4, 8) and not n % PANEL_WIDTH
    if context.has_kernels and is_plain and not k % (BLOCK_STEP * count):
        stacked = q.reshape(experts * n, length), scales.reshape(experts * n, count), zeros
        layer: Layer = lax.block_matmuls(*stacked, experts, k, rounds)
        return layer

    def product(rows: Value, expert: Value) -> Value:
        codes = unpacked(jnp.index(q, expert), bits).astype(np.float32).reshape(n, count, -1)
        offsets = np.float32(2 ** (bits - 1))
        if zeros is not None:
            offsets = jnp.index(zeros.reshape(experts, n, count, 1), expert).astype(np.float32)
        matrix = (codes - offsets) * jnp.index(scales, expert).reshape(n, count, 1)
        return jnp.matmul(rows, matrix.reshape(n, k).T)

    return product


@operator("QMoE", MICROSOFT)
def quantized_mixture(
    x: Value,
    router: Value,
    w1: Packable,
    s1: Packable,
    b1: Value,
    w2: Packable,
    s2: Packable,
    b2: Value = None,
    w3: Packable = None,
    s3: Packable = None,
    b3: Value = None,
    z1: Value = None,
    z2: Value = None,
    z3: Value = None,
    router_weights: Value = None,
    *for_floats: Value,
    k: int = 1,
    normalize_routing_weights: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    block_size: int = 0,
    quant_type: str = "int",
    accuracy_level: int = 0,
    weights_prepacked: int = -1,
    context: Context,
    **attributes: Any,
) -> Value:
    refuse(quant_type=quant_type.removeprefix("int"), input_past_router_weights=len(for_floats))

    def layer(q: Value, scales: Value, bias: Value, zeros: Value, bits: int, depth: int) -> Layer:
        bits, n = bits or expert_weight_bits, scales.shape[1]
        # The model builder leaves the attribute out when it packs for CUDA, but swaps the axes.
        if weights_prepacked > 0 or tuple(q.shape) != (router.shape[1], n, depth * bits // 8):
            raise ValueError(
                "its weights do not have the plain layout, so they may have been prepacked for "
                "CUDA. Export it for the CPU, or with qmoe_weights_prepacked=0"
            )
        blocks = depth // block_size if block_size > 0 else 1
        require_shape("scale", scales, (len(q), n, blocks), *[(len(q), n)] * (blocks == 1))
        rounds = accuracy_level == 4 and block_size > 0
        return _biased(_quantized(q, scales, zeros, bits, rounds, context), bias)

    is_fused = w3 is None and attributes.get("activation_type") == "swiglu"
    width, inner = x.shape[-1], s1.shape[1] // (2 if is_fused else 1)
    network = _network(
        layer(w1, s1, b1, z1, fc1_expert_weight_bits, width),
        layer(w2, s2, b2, z2, fc2_expert_weight_bits, inner),
        None if w3 is None else layer(w3, s3, b3, z3, fc3_expert_weight_bits, width),
        **attributes,
    )
    # Without router_weights, ONNX Runtime's CPU normalizes whatever the attribute says.
    normalizes = router_weights is None or bool(normalize_routing_weights)
    weights = jnp.softmax(router) if router_weights is None else router_weights
    return _mixture(x, router, weights, network, k, normalizes)
