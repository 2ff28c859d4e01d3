"""One token of SmolLM2 from ONNX, with a donated cache of Buffers. Usage: tokens.py EXPORTS"""

import sys
from pathlib import Path

import numpy as np
import workloads
from timing import keep_to_programs, onnx_runtime, race, report

import pjrtctx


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


def compare(path, past):
    session = workloads.session(onnx_runtime(), path)
    inputs, outputs = (
        [each.name for each in side] for side in (session.get_inputs(), session.get_outputs())
    )
    cache = workloads.empty_cache(session)
    keep_to_programs()
    model = pjrtctx.Context().platform("cpu").load(path, donate=map(inputs.index, cache))
    runs = {
        "pjrtctx": lambda feed: model(**feed),
        "ONNX Runtime": lambda feed: dict(zip(outputs, session.run(None, feed), strict=True)),
    }
    steps = {name: stepper(run, inputs, cache) for name, run in runs.items()}
    for step in steps.values():
        step(past)
    report(f"{path.parent.name}, after {past} tokens", race(steps, 8, rounds=7))


for name in ("smol", "smol4"):
    if (file := Path(*sys.argv[1:] or ["exports"], name, "model.onnx")).exists():
        for length in (100, 900):
            compare(file, length)
