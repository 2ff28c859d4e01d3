"""Exports GPT-2 from JAX as two programs over one set of weights. Usage: export.py FOLDER

`prefill` reads a prompt of any length, and `decode` one more token. Both return the most likely
next token and the key-value cache.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import pjrtctx.export

REPOSITORY = "openai-community/gpt2"
LAYERS, HEADS, WIDTH, CONTEXT, EPSILON = 12, 12, 768, 128, 1e-5

Weights = dict[str, jax.Array]
Cache = list[tuple[jax.Array, ...]]  # each layer's keys and values


def linear(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def layer_norm(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    normal = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + EPSILON)
    return normal * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def forward(
    weights: Weights, tokens: jax.Array, start: jax.Array | int, cache: Cache
) -> tuple[jax.Array, Cache]:
    positions = start + jnp.arange(tokens.shape[0])
    visible = jnp.arange(CONTEXT) <= positions[:, None]
    x, updated = weights["wte.weight"][tokens] + weights["wpe.weight"][positions], []
    for index, past in enumerate(cache):
        layer = f"h.{index}"
        mixed = linear(weights, f"{layer}.attn.c_attn", layer_norm(weights, f"{layer}.ln_1", x))
        query, *new = (
            t.reshape(-1, HEADS, WIDTH // HEADS).swapaxes(0, 1) for t in jnp.split(mixed, 3, -1)
        )
        keys, values = (
            jax.lax.dynamic_update_slice(old, part, (0, start, 0))
            for old, part in zip(past, new, strict=True)
        )
        updated.append((keys, values))
        scores = jnp.einsum("hqd,hkd->hqk", query, keys) / query.shape[-1] ** 0.5
        shares = jax.nn.softmax(jnp.where(visible, scores, -1e30))
        attended = jnp.einsum("hqk,hkd->qhd", shares, values).reshape(x.shape)
        x += linear(weights, f"{layer}.attn.c_proj", attended)
        hidden = linear(weights, f"{layer}.mlp.c_fc", layer_norm(weights, f"{layer}.ln_2", x))
        x += linear(weights, f"{layer}.mlp.c_proj", jax.nn.gelu(hidden))
    logits = layer_norm(weights, "ln_f", x[-1:]) @ weights["wte.weight"].T
    return logits.argmax(axis=-1), updated


def prefill(weights: Weights, tokens: jax.Array) -> tuple[jax.Array, Cache]:
    empty = jnp.zeros((HEADS, CONTEXT, WIDTH // HEADS))
    return forward(weights, tokens, 0, [(empty, empty)] * LAYERS)


decode = jax.jit(forward, donate_argnames="cache")


def read_weights() -> dict[str, np.ndarray]:
    checkpoint = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    return {name: array for name, array in checkpoint.items() if not name.endswith(".attn.bias")}


def export(folder: Path) -> None:
    weights, token = read_weights(), np.zeros(1, np.int32)
    length = jax.export.symbolic_shape("length", constraints=[f"length <= {CONTEXT}"])
    _, cache = jax.eval_shape(prefill, weights, token)
    folder.mkdir(parents=True, exist_ok=True)
    pjrtctx.export.save(
        prefill, folder / "prefill", weights, jax.ShapeDtypeStruct(length, np.int32)
    )
    pjrtctx.export.save(decode, folder / "decode", weights, token, np.int32(0), cache)


if __name__ == "__main__":
    export(Path(sys.argv[1]))
