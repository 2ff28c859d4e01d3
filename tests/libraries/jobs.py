"""A real job in each of some libraries that import onnxruntime. `jobs.py NAME FOLDER` does one."""

import json
import sys
from pathlib import Path

import numpy as np

SENTENCES = ["Compilers make programs faster.", "The quick brown fox jumps over the lazy dog."]


def hub(repository, file):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(repository, file)


def piper(folder):
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    files = (hub("rhasspy/piper-voices", name + suffix) for suffix in ("", ".json"))
    chunks = PiperVoice.load(*files).synthesize(
        " ".join(SENTENCES), SynthesisConfig(noise_scale=0, noise_w_scale=0)
    )
    return np.concatenate([each.audio_float_array for each in chunks])[::50].tolist()


def fastembed(folder):
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    for file in ("config", "tokenizer", "tokenizer_config", "special_tokens_map"):
        hub(name, f"{file}.json")
    files = str(Path(hub(name, "onnx/model.onnx")).parents[1])
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), dim=384)
    model = TextEmbedding(name, cache_dir=folder, specific_model_path=files)
    return [each.tolist() for each in model.embed(SENTENCES, batch_size=1)]


def magika(folder):
    from magika import Magika

    texts = Path(__file__).read_bytes(), json.dumps(dict.fromkeys(SENTENCES * 9)).encode()
    return [[str(each.output.label), each.score] for each in map(Magika().identify_bytes, texts)]


def rapidocr(folder):
    from PIL import Image, ImageDraw
    from rapidocr_onnxruntime import RapidOCR

    page = Image.new("RGB", (640, 160), "white")
    ImageDraw.Draw(page).text((20, 30), "\n".join(SENTENCES), "black", font_size=28, spacing=20)
    return [[text, score] for _, text, score in RapidOCR()(np.asarray(page))[0]]


def faster_whisper(folder):
    from faster_whisper.vad import get_speech_timestamps, get_vad_model

    time = np.arange(48000) / 16000
    vowel = sum(
        np.sin(2 * np.pi * n * (120 + 20 * np.sin(5 * time)) * time) / n for n in range(1, 20)
    )
    audio = (vowel * np.maximum(np.sin(9 * time), 0) / 4).astype("f")
    return [get_speech_timestamps(audio), get_vad_model()(audio[: 512 * 90]).ravel().tolist()]


def onnx_asr(folder):
    """This runs the models that are in its wheel, which come before the recogniser."""
    from onnx_asr.preprocessors.preprocessor import OnnxPreprocessor
    from onnx_asr.preprocessors.resampler import Resampler

    audio = np.random.default_rng(0).normal(0, 0.1, (2, 8000)).astype("f")
    audio, lengths = Resampler(16000, {})(audio, np.array([8000, 6000]), 8000)
    features = (OnnxPreprocessor(name, {})(audio, lengths)[0] for name in ("nemo80", "whisper80"))
    return [each[:, ::9, :90:9].tolist() for each in features]


def optimum(folder):
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    prompts = tokenizer(SENTENCES, return_tensors="pt", padding=True)
    return [
        ORTModelForCausalLM.from_pretrained(folder, use_io_binding=binds)
        .generate(**prompts, max_new_tokens=12, num_beams=beams)
        .tolist()
        for binds, beams in ((False, 1), (True, 2))
    ]


if __name__ == "__main__":
    name, folder = sys.argv[1:]
    result = globals()[name](folder)
    print(json.dumps(["pjrtctx" in sys.modules["onnxruntime"].InferenceSession.__module__, result]))
