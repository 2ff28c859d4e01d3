"""Libraries that import onnxruntime give the same results under `python -m pjrtctx.onnx`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import whole_only

pytestmark = pytest.mark.libraries


def run(*arguments):
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def flattened(value):
    items = value.values() if isinstance(value, dict) else value
    return [y for x in items for y in flattened(x)] if isinstance(value, dict | list) else [value]


def assert_is_the_same(name, folder):
    job = Path(__file__).with_name("jobs.py"), name, folder
    (is_ours, ours), (is_real_ours, theirs) = (
        json.loads(run(*before, *job).splitlines()[-1]) for before in (("-m", "pjrtctx.onnx"), ())
    )
    assert (is_ours, is_real_ours) == (True, False)
    assert flattened(theirs)
    assert flattened(ours) == pytest.approx(flattened(theirs), abs=5e-3)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "name", ["fastembed", "magika", "rapidocr", "piper", "faster_whisper", "onnx_asr"]
)
def test_a_job(name, tmp_path):
    assert_is_the_same(name, tmp_path)


@whole_only
def test_optimum_generates_the_same_tokens(tmp_path):
    model = "--model", "distilbert/distilgpt2", "--task", "text-generation-with-past"
    run("-m", "optimum.commands.optimum_cli", "export", "onnx", *model, tmp_path)
    assert_is_the_same("optimum", tmp_path)
