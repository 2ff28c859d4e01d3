"""Speaks English with a Piper voice. Usage: speak.py OUTPUT.wav [PHONEMES]

`espeak-ng -q --ipa "some text"` prints the phonemes of a text.
"""

import json
import sys
import wave
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from pjrtctx import Context

REPOSITORY, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
GREETING = "həlˈoʊ wˈɜːld."  # noqa: RUF001 (these are phonetic letters)

output, phonemes = (*sys.argv[1:], GREETING)[:2]
settings = json.loads(Path(hf_hub_download(REPOSITORY, f"{VOICE}.json")).read_bytes())
numbers = settings["phoneme_id_map"]
spaced = "_".join(["^", *(each for each in phonemes if each in numbers), "$"])
ids = np.int64([[number for each in spaced for number in numbers[each]]])
scales = np.float32([settings["inference"][n] for n in ("noise_scale", "length_scale", "noise_w")])

model = Context().auto_platform().load(f"hf://{REPOSITORY}/{VOICE}")
audio = model.run(ids, np.int64([ids.size]), scales).ravel()
with wave.open(output, "wb") as file:
    file.setparams((1, 2, rate := settings["audio"]["sample_rate"], len(audio), "NONE", ""))
    file.writeframes((audio.clip(-1, 1) * 32767).astype("<i2"))
print(f"Wrote {len(audio) / rate:.1f} seconds of speech to {output}.")
