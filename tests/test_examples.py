import runpy
import shutil
import subprocess
import sys
import wave
from functools import partial

import numpy as np
import pytest
from support import REPOSITORY, floats, whole_only

EXAMPLES = REPOSITORY / "examples"


def example(name, *args, typed=""):
    command = [sys.executable, EXAMPLES / name, *args]
    return subprocess.check_output(command, input=typed, text=True)


def test_available_platforms():
    inventory = example("available_platforms.py")
    assert all(f" {target} " in inventory for target in ("cpu", "cuda", "rocm", "tpu", "neuron"))
    assert inventory.count("(selected)") == 1


def test_spiral(tmp_path):
    example("spiral/export.py", tmp_path)
    picture = "".join(example("spiral/run.py", tmp_path).splitlines()[-21:])
    # Half a turn takes one spiral onto the other.
    opposite = sum(a != b for a, b in zip(picture, reversed(picture), strict=True))
    assert opposite > 0.75 * len(picture)


def test_tokens(tmp_path):
    example("tokens/export.py", tmp_path / "loop")
    streamed, returned = example("tokens/run.py", tmp_path / "loop").splitlines()
    assert len(streamed) == 120
    assert returned == f"The model returned: {streamed}"


@pytest.mark.download
def test_minilm_matches_onnx_runtime(cpu, tmp_path):
    from huggingface_hub import hf_hub_download
    from oracles import onnxruntime

    example("minilm/export.py", tmp_path / "minilm")
    run = runpy.run_path(EXAMPLES / "minilm/run.py")
    weights = hf_hub_download(run["REPOSITORY"], "model.safetensors")
    ours = run["embed"](cpu.load(tmp_path / "minilm", weights=weights), run["SENTENCES"])

    ids, mask = (array.astype(np.int64) for array in run["tokenize"](run["SENTENCES"]))
    session = onnxruntime.InferenceSession(
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    )
    feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
    pooled = (session.run(None, feed)[0] * mask[..., None]).sum(axis=1)
    theirs = pooled / np.linalg.norm(pooled, axis=-1, keepdims=True)
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)

    command = [sys.executable, "-X", "importtime", EXAMPLES / "minilm/run.py", tmp_path / "minilm"]
    imports = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    assert "pjrtctx" in imports
    assert " jax\n" not in imports


@pytest.mark.download
def test_resnet_matches_jax_and_names_what_it_sees(cpu, tmp_path):
    from huggingface_hub import hf_hub_download
    from matplotlib import cbook
    from safetensors.numpy import load_file

    resnet = runpy.run_path(EXAMPLES / "resnet/export.py")
    resnet["export"](tmp_path / "resnet")
    weights, image = (
        hf_hub_download(resnet["REPOSITORY"], "model.safetensors"),
        floats(1, 3, 224, 224),
    )
    expected = resnet["classify"](load_file(weights), image)
    np.testing.assert_allclose(
        cpu.load(tmp_path / "resnet", weights=weights).run(image), expected, atol=1e-4
    )
    portrait = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    assert "military uniform" in example("resnet/run.py", tmp_path / "resnet", portrait)


@pytest.mark.download
@whole_only
def test_greedy_gpt2_gives_jaxs_tokens(cpu, tmp_path):
    import jax

    exporter, run = (runpy.run_path(EXAMPLES / f"gpt2/{name}.py") for name in ("export", "run"))
    exporter["export"](tmp_path)
    weights, prompt = jax.device_put(exporter["read_weights"]()), [464, 1266, 835, 284, 2193, 257]
    theirs = [partial(each, weights) for each in (jax.jit(exporter["prefill"]), exporter["decode"])]
    expected = list(run["generate"](*theirs, prompt, 30))
    assert list(run["generate"](*run["load"](cpu, tmp_path), prompt, 30)) == expected
    assert len(set(expected)) > 10


@pytest.mark.download
def test_serving_ranks_the_right_answer_first():
    assert "Knead the dough" in example("serve.py").splitlines()[1]


@pytest.mark.download
def test_chat(tmp_path):
    example("chat/export.py", tmp_path)
    assert "Paris" in example("chat/run.py", tmp_path, typed="What is the capital of France?\n")


@pytest.mark.download
@whole_only
def test_speech(tmp_path):
    example("speak.py", tmp_path / "a.wav")
    with wave.open(str(tmp_path / "a.wav")) as file:
        samples = np.frombuffer(file.readframes(10**6), "<i2")
    assert 0.5 < len(samples) / file.getframerate() < 3
    assert samples.std() > 500


@pytest.mark.frameworks
def test_training_converges_and_resumes_exactly(tmp_path):
    example("train/export.py", whole := tmp_path / "whole")
    halves = shutil.copytree(whole, tmp_path / "halves")
    log = example("train/run.py", whole, "400")
    assert log == example("train/run.py", halves, "200") + example("train/run.py", halves, "200")
    assert log.splitlines()[-1].startswith("step 400: loss 0.00")


@pytest.mark.frameworks
@whole_only
def test_detection_finds_the_person(tmp_path):
    from matplotlib import cbook
    from PIL import Image

    portrait = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    example("detect/export.py", tmp_path / "detr.onnx")
    assert "person" in example(
        "detect/run.py", tmp_path / "detr.onnx", portrait, tmp_path / "o.png"
    )
    assert (np.asarray(Image.open(tmp_path / "o.png")) == (255, 0, 0)).all(-1).sum() > 1000
