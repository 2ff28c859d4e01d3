"""What starting costs. Each figure comes from new processes, taking turns with the peer's."""

import argparse
import compileall
import itertools
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import workloads
import zoo
from huggingface_hub import hf_hub_download
from timing import EXAMPLES, onnx_runtime, python, race, report

import pjrtctx

ROUNDS = 15

IMPORT = """
import time
start = time.perf_counter()
import {}
print(time.perf_counter() - start)
"""

# Everything that auto_platform does before it loads the CPU plugin.
DECIDE = """
import time, pjrtctx
start = time.perf_counter()
pjrtctx.Context().report(probe=False)
print(time.perf_counter() - start)
"""


OUR_FIRST_RESULT = """
import sys, numpy as np, pjrtctx
model, weights, cache = sys.argv[1:]
model = pjrtctx.Context(cache=cache).auto_platform().load(model, weights=weights)
model.run(*np.ones((2, 1, 16), np.int32))
"""

JAX_FIRST_RESULT = """
import sys, numpy as np, jax
from safetensors.numpy import load_file
model, weights, cache = sys.argv[1:]
jax.config.update("jax_compilation_cache_dir", cache)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
model = jax.export.deserialize(bytearray(open(model, "rb").read()))
weights = {name: array for name, array in load_file(weights).items() if array.dtype == np.float32}
np.asarray(jax.jit(model.call)(weights, *np.ones((2, 1, 16), np.int32)))
"""


FROM_ONNX = """
import importlib, sys, numpy as np, workloads
session = workloads.session(importlib.import_module(sys.argv[1]), sys.argv[2])
session.run(None, dict(np.load(sys.argv[3])))
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmRSS")))
"""


def onnx_models(folder: Path, exports: Path) -> Iterator[tuple[str, Path, dict]]:
    def picture(*shape: int) -> np.ndarray:
        return np.zeros((1, 3, *shape), "f")

    yield "MiniLM", zoo.minilm(), zoo.tokens(1, 16)
    yield "MiniLM in int8", zoo.minilm("model_quantized"), zoo.tokens(1, 16)
    yield "OCR detection", zoo.ocr("detection"), {"x": picture(640, 640)}
    yield "OCR recognition", zoo.ocr("recognition"), {"x": picture(48, 320)}
    (folder / "detector.onnx").write_bytes(zoo.detector())
    yield "the detector", folder / "detector.onnx", {"images": picture(640, 640)}
    for name, path in (("SmolLM2", "smol/model.onnx"), ("SmolLM2 in int4", "smol4/model.onnx")):
        if (exports / path).exists():
            session, ids = onnx_runtime().InferenceSession(exports / path), np.arange(64)[None]
            feed = {"input_ids": ids, "attention_mask": 0 * ids + 1, "position_ids": ids}
            feed |= workloads.empty_cache(session)
            yield name, exports / path, {x.name: feed[x.name] for x in session.get_inputs()}


def first_results_from_onnx(folder: Path, exports: Path) -> None:
    """Prints our time and our resident memory, each over ONNX Runtime's."""

    def start(runtime: str, path: Path, cache: str) -> tuple[float, int]:
        variables = {"PJRTCTX_CACHE_DIR": str(folder / cache), "ORT_DISABLE_TELEMETRY": "1"}
        command = [sys.executable, "-c", FROM_ONNX, runtime, path, folder / "feed.npz"]
        began = time.perf_counter()
        kilobytes = subprocess.check_output(
            command, env=os.environ | variables, cwd=Path(__file__).parent
        )
        return time.perf_counter() - began, int(kilobytes)

    ratios = {}
    for name, path, feed in onnx_models(folder, exports):
        np.savez(folder / "feed.npz", **feed)
        runtimes = "pjrtctx.onnx", "pjrtctx.onnx", "onnxruntime"
        rounds = [[start(each, path, f"{name}{n}") for each in runtimes] for n in range(3)]
        cold, warm, theirs = np.median(rounds, axis=0)
        ratios[name] = [*(cold / theirs), *(warm / theirs)]
    ratios["geometric mean"] = np.exp(np.log(list(ratios.values())).mean(0))
    for name, row in ratios.items():
        print(
            "{}: cold {:.2f} in time and {:.2f} in memory; warm {:.2f} and {:.2f}".format(
                name, *row
            )
        )


def first_result(folder: Path) -> None:
    minilm = runpy.run_path(str(EXAMPLES / "minilm/export.py"))
    minilm["export"](folder / "minilm", batch=1, tokens=16)
    files = folder / "minilm", hf_hub_download(minilm["REPOSITORY"], "model.safetensors")
    programs, numbers = {"pjrtctx": OUR_FIRST_RESULT, "JAX": JAX_FIRST_RESULT}, itertools.count()
    for state, cache in (("warm", lambda: "warm"), ("cold", lambda: str(next(numbers)))):

        def start(code: str, cache: Callable[[], str] = cache) -> None:
            python(code, *files, folder / cache())

        times = race({name: partial(start, code) for name, code in programs.items()}, 1, rounds=7)
        report(f"from process start to MiniLM's first result, {state}", times)


def self_timed(programs: dict[str, str]) -> dict[str, float]:
    rounds = [[float(python(code)) for code in programs.values()] for _ in range(ROUNDS)]
    return dict(zip(programs, map(statistics.median, zip(*rounds, strict=True)), strict=True))


if __name__ == "__main__":
    compileall.compile_dir(Path(pjrtctx.__file__).parent, quiet=1)  # as installing would
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--exports", type=Path, default=Path("exports"), help="as for jobs.py")
    parser.add_argument("--onnx-only", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if not options.onnx_only:
            report(
                "import", self_timed({n: IMPORT.format(n) for n in ("pjrtctx", "numpy, ml_dtypes")})
            )
            report("deciding among the targets", self_timed({"pjrtctx": DECIDE}))
            first_result(Path(scratch))
        first_results_from_onnx(Path(scratch), options.exports.absolute())
