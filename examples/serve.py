"""Embeds sentences of any length for concurrent asyncio tasks, without stalls. Usage: serve.py"""

import asyncio

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from pjrtctx import Context

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "How do I bake bread?",
    "The train to the coast leaves from the second platform at a quarter past nine.",
    "Knead the dough, let it rise for an hour, and put the loaf into a hot oven.",
    "Cats sleep a lot.",
]

tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
tokenizer.padding = None
tokenizer = tokenizer.compile()
buckets = {"batch_size": [1], "sequence_length": [16, 32, 64, 128]}
model = Context().auto_platform().load(f"hf://{REPOSITORY}/onnx/model.onnx", buckets=buckets)
model.specialize()  # every compile happens here, before the first request


async def embed(sentence: str) -> np.ndarray:
    ids = np.int64([tokenizer.encode(sentence).ids])
    hidden = await model.run_async(
        input_ids=ids, attention_mask=np.ones_like(ids), token_type_ids=np.zeros_like(ids)
    )
    mean = hidden[0].mean(axis=0)
    return mean / np.linalg.norm(mean)


async def main() -> None:
    question, *answers = await asyncio.gather(*map(embed, SENTENCES))
    print(SENTENCES[0])
    for score, sentence in sorted(zip(answers @ question, SENTENCES[1:], strict=True))[::-1]:
        print(f"{score:6.2f}  {sentence}")


asyncio.run(main())
