"""Whole jobs, nearly all against ONNX Runtime's interface. Each returns what is to be compared.

Run as a script, this does one job with one runtime, and imports nothing that the job does not need.
"""

import os
import resource
import sys
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np

THREADS = len(os.sched_getaffinity(0))
PROMPTS, TOKENS = (12, 70, 200), 120


def session(ort, path):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 3
    return ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def requests():
    """300 requests, with batches of 1 to 4 and lengths of 4 to 256."""
    random = np.random.default_rng(0)
    for _ in range(300):
        yield random.integers(1000, 20000, (random.integers(1, 5), random.integers(4, 257)))


def exported_embeddings(runtime, path, weights):
    """The same requests to a JAX export, or to its function under `jit`."""
    if runtime.__name__ == "jax":
        import runpy

        script = runpy.run_path(str(Path(__file__).parents[1] / "examples/minilm/export.py"))
        run = partial(runtime.jit(script["embed"]), runtime.device_put(script["read_weights"]()))
    else:
        run = runtime.Context().platform("cpu").load(path, weights=weights).run
    return [np.asarray(run(ids.astype("i"), np.ones(ids.shape, "i")))[0] for ids in requests()]


def embeddings(ort, path):
    model, results = session(ort, path), []
    for ids in requests():
        feed = {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids}
        results.append(model.run(None, feed)[0].mean(1)[0])
    return results


def ocr(ort, detection, recognition):
    """25 pages of different sizes, each with two batches of lines of different widths."""
    detector, reader = session(ort, detection), session(ort, recognition)
    random, results = np.random.default_rng(0), []
    pixels = random.uniform(-1, 1, (6, 3, 960, 960)).astype("f")
    for _ in range(25):
        height, width = 32 * random.integers(10, 31, 2)
        results.append(detector.run(None, {"x": pixels[:1, :, :height, :width].copy()})[0].mean())
        for _ in range(2):
            lines = pixels[: random.integers(1, 7), :, :48, : random.integers(320, 900)].copy()
            results.append(reader.run(None, {"x": lines})[0].max(-1).mean())
    return results


def empty_cache(model, batch=1):
    def shape(each):
        return batch, each.shape[1], 0, each.shape[3] if isinstance(each.shape[3], int) else 64

    inputs = (each for each in model.get_inputs() if each.name.startswith("past_key_values"))
    return {x.name: np.zeros(shape(x), "f2" if "16" in x.type else "f4") for x in inputs}


def decoded(model, ids, count):
    """The usual greedy loop, with NumPy arrays."""
    cache, tokens, past = empty_cache(model, len(ids)), [], 0
    has_positions = "position_ids" in (each.name for each in model.get_inputs())
    names = [each.name.replace("present", "past_key_values") for each in model.get_outputs()[1:]]
    for _ in range(count):
        total = past + ids.shape[1]
        feed = {"input_ids": ids, "attention_mask": np.ones((len(ids), total), np.int64), **cache}
        if has_positions:
            feed["position_ids"] = np.arange(past, total) + 0 * ids
        logits, *present = model.run(None, feed)
        cache, past = dict(zip(names, present, strict=True)), total
        tokens.append(ids := logits[:, -1:].argmax(-1))
    return np.concatenate(tokens, 1)


def decoder(ort, path):
    """Three prompts of different lengths, with 120 tokens each."""
    model, random = session(ort, path), np.random.default_rng(0)
    return [decoded(model, random.integers(1000, 20000, (1, n)), TOKENS) for n in PROMPTS]


def merged_decoder(ort, folder):
    """The same for an encoder, and a decoder that branches on `use_cache_branch`."""
    encoder = session(ort, Path(folder, "encoder_model.onnx"))
    model, random = (
        session(ort, Path(folder, "decoder_model_merged.onnx")),
        np.random.default_rng(0),
    )
    names = [each.name.replace("present", "past_key_values") for each in model.get_outputs()[1:]]
    tokens = []
    for length in PROMPTS:
        text = random.integers(1000, 20000, (1, length))
        (states,) = encoder.run(None, {"input_ids": text, "attention_mask": 0 * text + 1})
        feed = {"encoder_hidden_states": states, "encoder_attention_mask": 0 * text + 1}
        feed |= {"input_ids": np.zeros((1, 1), np.int64), **empty_cache(model)}
        for step in range(TOKENS):
            logits, *present = model.run(None, feed | {"use_cache_branch": np.array([step > 0])})
            pairs = zip(names, present, strict=True)
            feed |= {name: array for name, array in pairs if not step or "decoder" in name}
            feed["input_ids"] = logits[:, -1:].argmax(-1)
            tokens.append(feed["input_ids"])
    return tokens


def sentences():
    random = np.random.default_rng(0)
    return [random.integers(14, 60, (1, length)) for length in random.integers(20, 120, 12)]


def piper(ort, path):
    """Twelve sentences of different lengths, without noise."""
    model, scales = session(ort, path), np.float32([0, 1, 0])
    feeds = (
        {"input": x, "input_lengths": np.array(x.shape[1:]), "scales": scales} for x in sentences()
    )
    return np.concatenate([model.run(None, feed)[0].ravel() for feed in feeds])


def kokoro(ort, path):
    """The same, with a made-up voice. Its samples are then chaotic, so lengths are compared."""
    model = session(ort, path)
    voice = {"style": np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype("f")}
    feeds = ({"input_ids": x, "speed": np.float32([1]), **voice} for x in sentences())
    return [model.run(None, feed)[0].size for feed in feeds]


def detector(ort, path):
    """40 pictures of different sizes. The best scores are compared."""
    model, random = session(ort, path), np.random.default_rng(0)
    pictures = (random.random((3, *random.integers(240, 640, 2)), "f") for _ in range(40))
    found = (model.run(None, {"image": each}) for each in pictures)
    scores = (next(y for y in each if y.ndim == 1 and y.dtype.kind == "f") for each in found)
    return [[len(each) / 100, *np.resize(each, 5)] for each in scores]


if __name__ == "__main__":
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    runtime, job, output, *paths = sys.argv[1:]
    np.save(output, np.array(globals()[job](import_module(runtime), *paths), float))
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
