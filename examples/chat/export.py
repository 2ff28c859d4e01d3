"""Exports SmolLM2-135M-Instruct from JAX. Usage: export.py FOLDER [float32|bfloat16|int8]

One program reads any number of tokens into a cache of a fixed size, and returns the most likely
next token. Prefill and decode are two shapes of it, so they share one copy of the weights.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file

import pjrtctx.export

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS, KEY_HEADS, HEAD_SIZE, CONTEXT, EPSILON, THETA = 30, 3, 64, 512, 1e-5, 100_000
EMBEDDING = "model.embed_tokens"

Weights = dict[str, jax.Array]
Cache = list[tuple[jax.Array, ...]]  # each layer's keys and values


def matrix(weights: Weights, name: str, rows: jax.Array | slice = slice(None)) -> jax.Array:
    """The arithmetic is in float32, whichever type the weights are stored in."""
    wide = weights[f"{name}.weight"][rows].astype(np.float32)
    return wide * weights[f"{name}.scale"][rows] if f"{name}.scale" in weights else wide


def norm(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + EPSILON) * matrix(weights, name)


def rotate(x: jax.Array, positions: jax.Array) -> jax.Array:
    angles = positions[:, None] * THETA ** -np.linspace(0, 1, HEAD_SIZE // 2, False, dtype="f")
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def forward(
    weights: Weights, tokens: jax.Array, start: jax.Array, cache: Cache
) -> tuple[jax.Array, Cache]:
    count = tokens.shape[0]
    positions = start + jnp.arange(count)
    visible = jnp.arange(CONTEXT) <= positions[:, None]
    x, updated = matrix(weights, EMBEDDING, tokens), []
    for index, past in enumerate(cache):
        layer = f"model.layers.{index}"
        y = norm(weights, f"{layer}.input_layernorm", x)
        query, key, value = (
            (y @ matrix(weights, f"{layer}.self_attn.{name}_proj").T)
            .reshape(count, -1, HEAD_SIZE)
            .swapaxes(0, 1)
            for name in "qkv"
        )
        keys, values = (
            jax.lax.dynamic_update_slice(old, new, (0, start, 0))
            for old, new in zip(past, (rotate(key, positions), value), strict=True)
        )
        updated.append((keys, values))
        query = rotate(query, positions).reshape(KEY_HEADS, -1, count, HEAD_SIZE)
        scores = jnp.einsum("hgqd,hkd->hgqk", query, keys) / HEAD_SIZE**0.5
        shares = jax.nn.softmax(jnp.where(visible, scores, -np.inf))
        attended = jnp.einsum("hgqk,hkd->hgqd", shares, values).transpose(2, 0, 1, 3)
        x += attended.reshape(x.shape) @ matrix(weights, f"{layer}.self_attn.o_proj").T
        y = norm(weights, f"{layer}.post_attention_layernorm", x)
        gate, up = (y @ matrix(weights, f"{layer}.mlp.{name}_proj").T for name in ("gate", "up"))
        x += (jax.nn.silu(gate) * up) @ matrix(weights, f"{layer}.mlp.down_proj").T
    logits = norm(weights, "model.norm", x[-1:]) @ matrix(weights, EMBEDDING).T
    return logits.argmax(axis=-1), updated


def read_weights(dtype: str) -> dict[str, np.ndarray]:
    """With int8, each row of a matrix has a scale of its own."""
    weights = {}
    for name, array in load_file(hf_hub_download(REPOSITORY, "model.safetensors")).items():
        array = array.astype(np.float32)
        if array.ndim == 2 and dtype == "int8":
            weights[name.replace(".weight", ".scale")] = scale = (
                abs(array).max(1, keepdims=True) / 127
            )
            array = np.rint(array / scale)
        weights[name] = array.astype(dtype) if array.ndim == 2 else array
    return weights


def export(folder: Path, dtype: str = "bfloat16") -> None:
    weights = read_weights(dtype)
    count = jax.export.symbolic_shape("count", constraints=[f"count <= {CONTEXT}"])
    cache = [(jax.ShapeDtypeStruct((KEY_HEADS, CONTEXT, HEAD_SIZE), np.float32),) * 2] * LAYERS
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "model.safetensors")
    inputs = jax.ShapeDtypeStruct(count, np.int32), np.int32(0), cache
    pjrtctx.export.save(
        jax.jit(forward, donate_argnames="cache"), folder / "model", weights, *inputs
    )


if __name__ == "__main__":
    export(Path(sys.argv[1]), *sys.argv[2:])
