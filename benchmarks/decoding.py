"""The time in which SmolLM2-135M decodes a token, beside that of reading its weights once."""

import os
import runpy
import statistics
import tempfile
from pathlib import Path

import floor
import llama_cpp
from timing import EXAMPLES, race, report

import pjrtctx

THREADS = len(os.sched_getaffinity(0))
ROUNDS, TOKENS = 9, 16


def decode(dtype: str, folder: Path) -> None:
    exporter, runner = (runpy.run_path(str(EXAMPLES / f"chat/{n}.py")) for n in ("export", "run"))
    exporter["export"](folder, dtype)
    if llama_cpp.IS_INSTALLED:
        weights = exporter["read_weights"]("float32")
        llama_cpp.write(folder / "model.gguf", exporter["REPOSITORY"], weights, dtype)
    with pjrtctx.Context() as context:
        conversation = runner["Conversation"](context.auto_platform(), folder)
        work = {"pjrtctx": lambda: conversation.read([100])}
        rounds = []
        for _ in range(ROUNDS):
            rounds.append(times := race(work, calls=TOKENS, rounds=1))
            if llama_cpp.IS_INSTALLED:
                times["llama.cpp"] = llama_cpp.seconds_per_token(
                    folder / "model.gguf", THREADS, TOKENS
                )
    medians = {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
    size = (folder / "model.safetensors").stat().st_size
    medians["reading the file's weights"] = floor.seconds_to_read(size)
    report(f"one token in {dtype}", medians)


if __name__ == "__main__":
    for name in ("float32", "bfloat16", "int8"):
        with tempfile.TemporaryDirectory() as scratch:
            decode(name, Path(scratch))
