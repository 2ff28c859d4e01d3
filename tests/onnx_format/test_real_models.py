"""Published models, against ONNX Runtime."""

import numpy as np
import pytest
import zoo
from oracles import onnxruntime
from support import floats, whole_only

from pjrtctx import LoadError

download = pytest.mark.download


@download
def test_minilm(agrees):
    masked = zoo.tokens(3, 40)
    masked["attention_mask"][1, 9:] = 0
    agrees(zoo.minilm(), zoo.tokens(1, 7), masked)


@download
def test_quantised_minilm_is_as_close_to_its_original_as_in_onnx_runtime(accelerator_or_cpu):
    ours = accelerator_or_cpu.load("hf://Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx")
    original, theirs = (
        onnxruntime.InferenceSession(zoo.minilm(n)) for n in ("model", "model_quantized")
    )
    for feed in (zoo.tokens(1, 16), zoo.tokens(4, 64)):
        (exact,), (peer,) = original.run(None, feed), theirs.run(None, feed)
        assert np.linalg.norm(ours.run(**feed) - exact) <= 1.1 * np.linalg.norm(peer - exact)


@download
def test_the_hub_has_folders_of_weights_and_says_what_is_missing(cpu):
    assert "pooler.dense.bias" in cpu.load_weights("hf://sentence-transformers/all-MiniLM-L6-v2")
    with pytest.raises(LoadError, match=r"cannot load hf://Xenova/all-MiniLM-L6-v2/absent\.onnx"):
        cpu.load("hf://Xenova/all-MiniLM-L6-v2/absent.onnx")


def page(height, width):
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (width, height), "white")
    for line, text in enumerate(["Hello from PJRT", "Order 66 ships today"]):
        ImageDraw.Draw(image).text((8, 8 + 50 * line), text, "black", font_size=28)
    return image


@download
@pytest.mark.parametrize(
    ("part", "shapes"),
    [
        ("detection", [(1, 128, 320), (2, 96, 160)]),
        ("recognition", [(1, 48, 320), (3, 48, 200)]),
        ("direction", [(1, 48, 192), (2, 48, 96)]),
    ],
)
def test_paddle_ocr(agrees, part, shapes):
    pixels = (np.float32([page(h, w)] * n).transpose(0, 3, 1, 2) / 127.5 - 1 for n, h, w in shapes)
    agrees(zoo.ocr(part), *({"x": np.ascontiguousarray(x)} for x in pixels))


@download
def test_the_voice_detector(agrees):
    feeds = (
        {"input": floats(n, length) / 9, "state": floats(2, n, 128) / 9, "sr": np.array(rate)}
        for n, length, rate in ((1, 576, 16000), (3, 576, 16000), (1, 288, 8000))
    )
    agrees(zoo.voice_detector(), *feeds)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("suppresses", [True, False])
def test_a_detector(agrees, tmp_path, suppresses):
    (tmp_path / "m").write_bytes(zoo.detector(160, suppresses))
    feeds = [{"images": floats(1, 3, 160, 160, seed=n) * n} for n in (0, 2)]
    model = agrees(tmp_path / "m", *feeds)
    assert len({len(model.run(**feed)) for feed in feeds}) == 1 + suppresses


@download
@whole_only
def test_piper_without_noise(agrees):
    texts = (np.random.default_rng(n).integers(14, 60, (1, n)) for n in (30, 50, 41))
    feeds = ({"input": x, "input_lengths": np.array(x.shape[1:])} for x in texts)
    agrees(zoo.piper(), *(x | {"scales": np.float32([0, 1, 0])} for x in feeds), tolerance=5e-3)


@download
@whole_only
def test_kokoro_has_the_spectrogram_that_it_has_in_onnx_runtime(accelerator_or_cpu):
    for pair in kokoro_beside_its_float_file(accelerator_or_cpu, "model"):
        ours, theirs = map(spectrogram, pair)
        in_order, backwards = (np.corrcoef(x.flat, theirs.flat)[0, 1] for x in (ours, ours[::-1]))
        assert in_order > 0.95 > backwards


@download
@whole_only
def test_quantised_kokoro_has_the_spectrum_of_its_float_file(accelerator_or_cpu):
    """Its durations differ from the float file's in ONNX Runtime too, so frames do not line up."""
    for pair in kokoro_beside_its_float_file(accelerator_or_cpu, "model_quantized"):
        ours, theirs = (abs(np.fft.rfft(audio.reshape(-1, 600))).mean(0) for audio in pair)
        assert np.corrcoef(ours, theirs)[0, 1] > 0.8


def kokoro_beside_its_float_file(platform, name):
    random, model = np.random.default_rng(0), platform.load(zoo.kokoro(name))
    voice = {"style": random.normal(0, 0.1, (1, 256)).astype("f"), "speed": np.float32([1])}
    session = onnxruntime.InferenceSession(zoo.kokoro())
    for length in (20, 27):
        feed = {"input_ids": random.integers(14, 60, (1, length)), **voice}
        yield model.run(**feed), session.run(None, feed)[0]


def spectrogram(audio):
    """Bands, because single bins follow rounding residue, even within ONNX Runtime."""
    power = abs(np.fft.rfft(audio.reshape(-1, 600) * np.hanning(600))[:, :300]) ** 2
    return np.log(power.reshape(-1, 30, 10).sum(-1) + 1e-6)
