"""The memory of four workers that were forked with MiniLM loaded, as under `gunicorn --preload`."""

import os
import tempfile

import zoo
from timing import python

WORKERS = """
import importlib, multiprocessing, os, sys, time
from pathlib import Path
import numpy as np

def pss(pid):
    return int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0]) / 1024

def serve(seed):
    random, end = np.random.default_rng(seed), time.monotonic() + float(sys.argv[3])
    while time.monotonic() < end:
        ids = random.integers(1000, 9000, (1, random.integers(4, 129)))
        session.run(None, dict(input_ids=ids, attention_mask=ids * 0 + 1, token_type_ids=ids * 0))
    served.wait()
    time.sleep(1000)

session = importlib.import_module(sys.argv[1]).InferenceSession(sys.argv[2])
context = multiprocessing.get_context("fork")
served = context.Barrier(5)
workers = [context.Process(target=serve, args=[n], daemon=True) for n in range(4)]
[each.start() for each in workers]
served.wait()
own = [os.getpid(), *(each.pid for each in workers)]
below = [x.read_text() for pid in own[1:] for x in Path(f"/proc/{pid}/task").glob("*/children")]
print(sum(map(pss, own)), sum(map(pss, " ".join(below).split())))
"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["PJRTCTX_CACHE_DIR"]:
        for name, seconds in (("A short run", 1), ("An empty cache", 25), ("A warm cache", 10)):
            (ours, helpers), (theirs, _) = (
                map(float, python(WORKERS, runtime, zoo.minilm(), time).split())
                for runtime, time in (("pjrtctx.onnx", seconds), ("onnxruntime", min(seconds, 4)))
            )
            print(
                f"{name}: {ours:.0f} MiB, ONNX Runtime {theirs:.0f} MiB "
                f"(ratio {ours / theirs:.2f}), and {helpers:.0f} MiB of helpers"
            )
