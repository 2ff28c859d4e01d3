"""A token and a long prompt of SmolLM2 from ONNX, with a donated cache of Buffers.

Usage: tokens.py EXPORTS. onnxruntime-genai and llama.cpp join in if they are installed.
"""

import os
import runpy
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import floor
import llama_cpp
import numpy as np
import workloads
from timing import EXAMPLES, keep_to_programs, onnx_runtime, race, report

import pjrtctx

THREADS, PROMPT = len(os.sched_getaffinity(0)), 1000
WEIGHTS = 134_500_000  # that a token reads
# The type in which we hold each file's weights, and the bytes of one, with its share of a scale.
WIDTHS = {"smol": ("bfloat16", 2), "smol4": ("int4", 1 / 2 + 2 / 32)}


def stepper(run, inputs, cache):
    """Returns a function that adds some tokens to the cache."""
    state = {"length": 0, **cache}

    def step(count=1):
        start, state["length"] = state["length"], state["length"] + count
        state["input_ids"] = np.full((1, count), 1000)
        state["attention_mask"] = np.ones((1, start + count), np.int64)
        state["position_ids"] = np.arange(start, start + count)[None]
        results = run({name: state[name] for name in inputs})
        state.update({name: results[name.replace("past_key_values", "present")] for name in cache})
        np.asarray(results["logits"])

    return step


def generator(folder):
    """Does what `stepper` does, through onnxruntime-genai."""
    import onnxruntime_genai as genai

    model = genai.Model(str(folder))

    def start():
        (options := genai.GeneratorParams(model)).set_search_options(max_length=2048)
        state = genai.Generator(model, options)
        return lambda count=1: state.append_tokens(np.full(count, 1000, np.int32))

    return start


def compare(path, weight_bytes, gguf):
    session = workloads.session(onnx_runtime(), path)
    inputs, outputs = (
        [each.name for each in side] for side in (session.get_inputs(), session.get_outputs())
    )
    cache, cpu = workloads.empty_cache(session), pjrtctx.Context().platform("cpu")
    model = cpu.load(path, donate=map(inputs.index, cache))
    runs = {
        "pjrtctx": lambda feed: model(**feed),
        "ONNX Runtime": lambda feed: dict(zip(outputs, session.run(None, feed), strict=True)),
    }
    starts = {name: lambda run=run: stepper(run, inputs, cache) for name, run in runs.items()}
    if find_spec("onnxruntime_genai") and path.with_name("genai_config.json").exists():
        starts["onnxruntime-genai"] = generator(path.parent)
    for past in (100, 900):
        steps = {name: start() for name, start in starts.items()}
        for step in steps.values():
            step(past)
        times = race(steps, 24, rounds=4)
        if gguf:
            times["llama.cpp"] = llama_cpp.seconds_per_token(gguf, THREADS, 96, past)
        times["reading the weights"] = floor.seconds_to_read(int(WEIGHTS * weight_bytes))
        report(f"{path.parent.name}, a token after {past}", times)
    prompts = {name: lambda start=start: start()(PROMPT) for name, start in starts.items()}
    times = race(prompts, 1, rounds=3)
    if gguf:
        times["llama.cpp"] = llama_cpp.seconds_for_prompt(gguf, THREADS, PROMPT)
    report(f"{path.parent.name}, a prompt of {PROMPT}", times)


def written(path, width):
    exporter = runpy.run_path(str(EXAMPLES / "chat/export.py"))
    llama_cpp.write(path, exporter["REPOSITORY"], exporter["read_weights"]("float32"), width)
    return path


keep_to_programs()
for name, (width, size) in WIDTHS.items():
    if (file := Path(*sys.argv[1:] or ["exports"], name, "model.onnx")).exists():
        with tempfile.TemporaryDirectory() as scratch:
            gguf = llama_cpp.IS_INSTALLED and written(Path(scratch, "model.gguf"), width)
            compare(file, size, gguf)
