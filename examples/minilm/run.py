"""Compares sentences by meaning, without importing jax. Usage: run.py FILE [SENTENCE ...]"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer, Truncation

from pjrtctx import Context, Model

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "The cat is asleep on the sofa.",
    "A kitten naps on the couch.",
    "Interest rates rose again this quarter.",
    "The central bank made borrowing more expensive.",
]


def tokenize(sentences: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Returns token ids, padded to the longest sentence, and their mask."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    encodings = tokenizer.encode_batch(sentences, padding=Padding(), truncation=Truncation(512))
    ids, mask = np.array([(e.ids, e.attention_mask) for e in encodings], np.int32).swapaxes(0, 1)
    return ids, mask


def embed(model: Model, sentences: list[str]) -> np.ndarray:
    return model.run(*tokenize(sentences))


if __name__ == "__main__":
    path, *given = sys.argv[1:]
    sentences = given or SENTENCES
    with Context() as ctx:
        weights = hf_hub_download(REPOSITORY, "model.safetensors")
        embeddings = embed(ctx.auto_platform().load(path, weights=weights), sentences)
    for sentence, similarities in zip(sentences, embeddings @ embeddings.T, strict=True):
        print(*(f"{similarity:5.2f}" for similarity in similarities), sentence)
