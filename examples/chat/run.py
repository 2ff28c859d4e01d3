"""Chats with SmolLM2, printing each token as it comes. Usage: run.py FOLDER_OR_ONNX_FILE

The folder comes from export.py, and the file from optimum or from ONNX Runtime's model builder.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from pjrtctx import Context, Platform

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHUNK = 16  # a prompt is read in pieces of this length and then singly, so two shapes serve all
END_OF_TURN = 2


class Conversation:
    def __init__(self, platform: Platform, folder: Path) -> None:
        self.model = platform.load(folder / "model", weights=folder / "model.safetensors")
        self.model.specialize(count=[1, CHUNK])
        _, _, *arrays = self.model.inputs
        zeros = [np.zeros(spec.shape, spec.dtype) for spec in arrays]
        self.cache = platform.put(list(zip(zeros[::2], zeros[1::2], strict=True)))
        self.length, self.room = 0, zeros[0].shape[1]

    def read(self, tokens: list[int]) -> int:
        """Adds tokens to the cache, which is updated in place, and returns the next one."""
        while tokens:
            count = CHUNK if len(tokens) >= CHUNK else 1
            following, self.cache = self.model(np.int32(tokens[:count]), self.length, self.cache)
            tokens, self.length = tokens[count:], self.length + count
        return following.item()

    def reply(self, tokens: list[int]) -> Iterator[int]:
        while self.length + len(tokens) <= self.room:
            if (tokens := [self.read(tokens)]) == [END_OF_TURN]:
                return
            yield tokens[0]
        sys.exit("\nThe conversation has filled the cache.")


class OnnxConversation(Conversation):
    def __init__(self, platform: Platform, path: Path) -> None:
        inputs = platform.load(path).inputs
        past = [at for at, spec in enumerate(inputs) if spec.name.startswith("past")]
        self.model, self.length, self.room = platform.load(path, donate=past), 0, 8192
        self.cache = {inputs[at].name: np.zeros((1, 3, 0, 64), inputs[at].dtype) for at in past}

    def read(self, tokens: list[int]) -> int:
        start, self.length = self.length, self.length + len(tokens)
        feed = {
            "input_ids": np.int64([tokens]),
            "attention_mask": np.ones((1, self.length), np.int64),
            "position_ids": np.arange(start, self.length)[None],
            **self.cache,
        }
        results = self.model(**{spec.name: feed[spec.name] for spec in self.model.inputs})
        self.cache = {n: results[n.replace("past_key_values", "present")] for n in self.cache}
        return int(np.asarray(results["logits"])[0, -1].argmax())


if __name__ == "__main__":
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    kind = Conversation if (path := Path(sys.argv[1])).is_dir() else OnnxConversation
    conversation = kind(Context().auto_platform(), path)
    before = "<|im_start|>system\nYou are a helpful assistant."
    print("> ", end="", flush=True)
    for line in sys.stdin:
        turn = "<|im_end|>\n<|im_start|>".join([before, f"user\n{line.strip()}", "assistant\n"])
        reply, shown, before = [], 0, ""
        for token in conversation.reply(list(tokenizer.encode(turn).ids)):
            reply.append(token)
            text = tokenizer.decode(reply).rstrip("\ufffd")  # a character may take several tokens
            print(text[shown:], end="", flush=True)
            shown = len(text)
        print("\n> ", end="", flush=True)
