"""Small random models of each family, as ONNX Runtime's model builder wrote them."""

import os
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from support import REPOSITORY, floats

from pjrtctx.onnx import InferenceSession

FOLDER = Path(os.environ.get("FAMILIES", REPOSITORY / "tests/data/families"))
NAMES = sorted(str(each.parent.relative_to(FOLDER)) for each in FOLDER.rglob("model.onnx"))
WINDOW = 8


def without_rounding(path):
    """A row that rounds the other way near a tie could send a token to another expert."""
    model = onnx.load(path)
    for each in (each for node in model.graph.node for each in node.attribute):
        if each.name == "accuracy_level":
            each.i = 0
    return model.SerializeToString()


def empty_state(spec):
    """A sliding cache has all its rows from the start, and any other has none."""
    sizes = {"batch_size": 1, "past_sequence_length": 0, "kv_cache_dim": 32}
    shape = [n if isinstance(n, int) else sizes.get(n, WINDOW + 3) for n in spec.shape]
    return np.zeros(shape, np.float32)


def inputs(specs, past, length):
    positions = np.arange(past, past + length)[None]
    known = {"input_ids": positions * 37 % 250 + 3, "inputs_embeds": floats(1, length, 64)}
    known["attention_mask"] = np.ones((1, past + length), np.int64)
    for spec in specs:
        if spec.name == "position_ids":
            known[spec.name] = np.stack([positions] * 3) if len(spec.shape) == 3 else positions
    return {spec.name: known[spec.name] for spec in specs if spec.name in known}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", NAMES)
def test_a_family_decodes_as_in_onnx_runtime(accelerator_or_cpu, executor, name):
    provider = f"{accelerator_or_cpu.target.upper()}ExecutionProvider", {"use_tf32": 0}
    model = without_rounding(FOLDER / name / "model.onnx")
    ours, peer = InferenceSession(model, providers=[provider]), onnxruntime.InferenceSession(model)
    specs, past = peer.get_inputs(), 0
    empty = {spec.name: empty_state(spec) for spec in specs if spec.name.startswith("past")}
    key = {name.partition(".")[2]: name for name in empty}
    names = [key[spec.name.partition(".")[2]] for spec in peer.get_outputs()[1:]]
    states = {ours: empty, peer: empty}
    for length in (13, 1, 1, 1, 1, 1, 4, 1):
        logits = []
        for session in states:
            scores, *present = session.run(None, inputs(specs, past, length) | states[session])
            states[session] = dict(zip(names, present, strict=True))
            logits.append(scores)
        np.testing.assert_allclose(*logits, atol=1e-4 * abs(logits[1]).max())
        past += length


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", NAMES)
def test_a_family_decodes_without_our_kernels(cpu, as_for_cuda, monkeypatch, name):
    monkeypatch.setenv("PJRTCTX_EXECUTOR", "compiled")
    monkeypatch.setattr("pjrtctx._runtime.compiler.INSTRUCTION_SET", None)
    test_a_family_decodes_as_in_onnx_runtime(cpu, "compiled", name)
