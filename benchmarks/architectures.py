"""Puts small models of many architectures through a stream of varying sizes, beside ONNX Runtime.

It needs PyTorch and transformers. The weights are random, and the exporter is PyTorch's own.
"""

import argparse
import os
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from timing import onnx_runtime

import pjrtctx.onnx

LAYERS = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = LAYERS | {"intermediate_size": 512, "vocab_size": 1000}
DECODER = TEXT | {"num_key_value_heads": 2, "use_cache": False, "pad_token_id": 0}
STAGES = {"hidden_sizes": [32, 64, 96, 128], "depths": [1, 1, 1, 1]}
ARCHITECTURES = {
    "albert": ("text", TEXT),
    "convbert": ("text", TEXT | {"embedding_size": 128}),
    "deberta-v2": ("text", TEXT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
    "mpnet": ("text", TEXT),
    "roformer": ("text", TEXT),
    "gpt_neox": ("text", TEXT | {"use_cache": False}),
    "qwen3": ("text", DECODER | {"head_dim": 32}),
    "convnextv2": ("picture", STAGES),
    "mobilenet_v2": (
        "picture",
        {"depth_multiplier": 0.5, "tf_padding": False, "initializer_range": 0.2},
    ),
    "poolformer": ("picture", STAGES),
    "segformer": ("picture", STAGES | {"num_attention_heads": [1, 2, 4, 8]}),
    "swin": ("picture", {"embed_dim": 32, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4}),
    "hubert": ("sound", TEXT | {"conv_dim": [64] * 7}),
}


def feed(kind, random):
    batch = random.integers(1, 4)
    if kind == "text":
        ids = random.integers(5, 1000, (batch, random.integers(4, 257)))
        return {"input_ids": ids, "attention_mask": 0 * ids + 1}
    if kind == "picture":
        shape = batch, 3, *32 * random.integers(2, 9, 2)
        return {"pixel_values": random.standard_normal(shape, np.float32)}
    return {
        "input_values": random.standard_normal((batch, random.integers(4000, 48000)), np.float32)
    }


def export(name, path):
    import torch
    from transformers import AutoConfig, AutoModel

    kind, settings = ARCHITECTURES[name]
    example = feed(kind, np.random.default_rng(1))
    torch.manual_seed(0)

    class FirstOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            config = AutoConfig.for_model(name, **settings)
            self.inner = AutoModel.from_config(config, attn_implementation="eager")

        def forward(self, *inputs):
            return self.inner(**dict(zip(example, inputs, strict=True)))[0]

    axes = {0: "batch", 2: "height", 3: "width"} if kind == "picture" else {0: "batch", 1: "length"}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            FirstOutput().eval(),
            tuple(map(torch.from_numpy, example.values())),
            path,
            input_names=list(example),
            dynamic_axes=dict.fromkeys(example, axes),
            dynamo=False,
        )


def stream(name, path, seconds):
    """Returns our time over ONNX Runtime's for 100 calls, once `seconds` of calls have gone by."""
    ours, theirs = (each.InferenceSession(path) for each in (pjrtctx.onnx, onnx_runtime()))
    random, kind, start = np.random.default_rng(0), ARCHITECTURES[name][0], time.perf_counter()
    slowest = max(timed(ours, [feed(kind, random)]) for _ in range(2))
    while time.perf_counter() - start < seconds:
        slowest = max(slowest, timed(ours, [feed(kind, random)]))
    feeds = [feed(kind, random) for _ in range(100)]
    ratio = timed(ours, feeds) / timed(theirs, feeds)
    pairs = [(ours.run(None, each)[0], theirs.run(None, each)[0]) for each in feeds[:10]]
    gap = max(abs(a - b).max() / abs(b).max() for a, b in pairs)
    print(
        f"{name}: {ratio:.2f}; the slowest call took {slowest:.2f} s; differs by {gap:.0e}",
        flush=True,
    )
    return ratio


def timed(session, feeds):
    start = time.perf_counter()
    for each in feeds:
        session.run(None, each)
    return time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(ARCHITECTURES)}")
    parser.add_argument("--seconds", type=float, default=20)
    options, ratios = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PJRTCTX_CACHE_DIR"] = folder
        for each in options.names or ARCHITECTURES:
            export(each, Path(folder, "model.onnx"))
            ratios.append(stream(each, Path(folder, "model.onnx"), options.seconds))
    print(f"geometric mean: {np.exp(np.log(ratios).mean()):.2f}")
