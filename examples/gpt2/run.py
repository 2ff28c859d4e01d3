"""Continues a text with GPT-2, greedily. Usage: run.py FOLDER [TEXT]"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from pjrtctx import Context, Model, Platform

REPOSITORY = "openai-community/gpt2"
CONTEXT = 128


def load(platform: Platform, folder: Path) -> tuple[Model, Model]:
    """Both programs name the same file, so they share one copy of the weights."""
    weights = hf_hub_download(REPOSITORY, "model.safetensors")
    return tuple(platform.load(folder / name, weights=weights) for name in ("prefill", "decode"))


def generate(prefill: Model, decode: Model, prompt: list[int], count: int) -> Iterator[int]:
    token, cache = prefill(np.array(prompt, np.int32))
    for position in range(len(prompt), min(len(prompt) + count, CONTEXT)):
        yield token.item()
        token, cache = decode(token, position, cache)  # which updates the cache in place


if __name__ == "__main__":
    text = " ".join(sys.argv[2:]) or "The best way to learn a new language is"
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    with Context() as ctx:
        models = load(ctx.auto_platform(), Path(sys.argv[1]))
        print(text, end="")
        for token in generate(*models, list(tokenizer.encode(text).ids), count=40):
            print(tokenizer.decode([token]), end="", flush=True)
    print()
