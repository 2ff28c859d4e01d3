"""What starting costs. Each figure comes from new processes, taking turns with the peer's."""

import compileall
import itertools
import runpy
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import zoo
from huggingface_hub import hf_hub_download
from timing import EXAMPLES, python, race, report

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


OURS_FROM_ONNX = """
import sys, numpy as np, pjrtctx
model = pjrtctx.Context(cache=sys.argv[2]).auto_platform().load(sys.argv[1])
model.run(*np.ones((3, 1, 16), np.int64))
"""

ONNX_RUNTIME = """
import sys, numpy as np, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
session.run(None, {each.name: np.ones((1, 16), np.int64) for each in session.get_inputs()})
"""


def first_result_from_onnx(folder: Path) -> None:
    programs = {"pjrtctx": OURS_FROM_ONNX, "ONNX Runtime": ONNX_RUNTIME}
    starts = {n: partial(python, code, zoo.minilm(), folder) for n, code in programs.items()}
    report("the same from ONNX, warm", race(starts, 1, rounds=7))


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
    report("import", self_timed({n: IMPORT.format(n) for n in ("pjrtctx", "numpy, ml_dtypes")}))
    report("deciding among the targets", self_timed({"pjrtctx": DECIDE}))
    with tempfile.TemporaryDirectory() as scratch:
        first_result(Path(scratch))
        first_result_from_onnx(Path(scratch, "onnx"))
