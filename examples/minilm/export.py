"""Exports all-MiniLM-L6-v2, a six-layer BERT, from JAX. Usage: export.py FILE

The weights are an argument, named as in the published checkpoint, so the file holds none.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
LAYERS, HEADS, POSITIONS, EPSILON = 6, 12, 512, 1e-12

Weights = dict[str, jax.Array]


def linear(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]


def layer_norm(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    centred = x - x.mean(axis=-1, keepdims=True)
    normal = centred * jax.lax.rsqrt((centred**2).mean(axis=-1, keepdims=True) + EPSILON)
    return normal * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]


def attention(weights: Weights, name: str, x: jax.Array, mask: jax.Array) -> jax.Array:
    query, key, value = (
        linear(weights, f"{name}.self.{part}", x).reshape(*x.shape[:2], HEADS, -1)
        for part in ("query", "key", "value")
    )
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[-1] ** 0.5
    shares = jax.nn.softmax(jnp.where(mask[:, None, None, :] > 0, scores, -1e30))
    mixed = jnp.einsum("bhqk,bkhd->bqhd", shares, value).reshape(x.shape)
    return linear(weights, f"{name}.output.dense", mixed)


def embed(weights: Weights, token_ids: jax.Array, mask: jax.Array) -> jax.Array:
    """A unit vector for each row of tokens."""
    x = weights["embeddings.word_embeddings.weight"][token_ids]
    x += weights["embeddings.position_embeddings.weight"][: token_ids.shape[1]]
    x += weights["embeddings.token_type_embeddings.weight"][0]
    x = layer_norm(weights, "embeddings", x)
    for layer in (f"encoder.layer.{index}" for index in range(LAYERS)):
        x += attention(weights, f"{layer}.attention", x, mask)
        x = layer_norm(weights, f"{layer}.attention.output", x)
        hidden = jax.nn.gelu(linear(weights, f"{layer}.intermediate.dense", x), approximate=False)
        x += linear(weights, f"{layer}.output.dense", hidden)
        x = layer_norm(weights, f"{layer}.output", x)
    pooled = (x * mask[..., None]).sum(axis=1)
    return pooled / jnp.linalg.norm(pooled, axis=-1, keepdims=True)


def read_weights() -> dict[str, np.ndarray]:
    checkpoint = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    return {name: array for name, array in checkpoint.items() if array.dtype == np.float32}


def export(path: Path, batch: int | str = "batch", tokens: int | str = "tokens") -> None:
    """A size that is given as a name may differ from call to call."""
    limits = [f"{tokens} <= {POSITIONS}"] if isinstance(tokens, str) else []
    ids = jax.ShapeDtypeStruct(
        jax.export.symbolic_shape(f"{batch}, {tokens}", constraints=limits), np.int32
    )
    exporter = jax.export.export(jax.jit(embed), platforms=["cpu", "cuda", "rocm", "tpu"])
    path.write_bytes(exporter(read_weights(), ids, ids).serialize())


if __name__ == "__main__":
    export(Path(sys.argv[1]))
