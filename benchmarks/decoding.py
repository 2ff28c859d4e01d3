"""The time in which SmolLM2-135M decodes a token, beside that of reading its weights once."""

import os
import runpy
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from timing import EXAMPLES, race, report

import pjrtctx

THREADS = len(os.sched_getaffinity(0))


def decode(dtype: str, folder: Path) -> None:
    runpy.run_path(str(EXAMPLES / "chat/export.py"))["export"](folder, dtype)
    words = np.ones((folder / "model.safetensors").stat().st_size // 4, np.int32)
    with pjrtctx.Context() as context, ThreadPoolExecutor(THREADS) as pool:
        script = runpy.run_path(str(EXAMPLES / "chat/run.py"))
        conversation = script["Conversation"](context.auto_platform(), folder)
        work = {
            "pjrtctx": lambda: conversation.read([100]),
            "reading the weights": lambda: list(pool.map(np.max, np.array_split(words, THREADS))),
        }
        report(f"one token in {dtype}", race(work, calls=5))


if __name__ == "__main__":
    for name in ("float32", "bfloat16", "int8"):
        with tempfile.TemporaryDirectory() as scratch:
            decode(name, Path(scratch))
