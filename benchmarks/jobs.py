"""Times whole jobs from the start of a process, beside ONNX Runtime on the same inputs.

The decoders and detectors need the exported files that docs/performance.md describes, in --exports.
"""

import argparse
import os
import runpy
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import zoo

EXPORT = "minilm-jax"
JOBS = {
    "minilm": lambda exports: ("embeddings", zoo.minilm()),
    "minilm-int8": lambda exports: ("embeddings", zoo.minilm("model_quantized")),
    "ocr": lambda exports: ("ocr", zoo.ocr("detection"), zoo.ocr("recognition")),
    "smollm2": lambda exports: ("decoder", exports / "smol/model.onnx"),
    "smollm2-inexact": lambda exports: ("decoder", inexact(exports / "smol/model.onnx")),
    "smollm2-int4": lambda exports: ("decoder", exports / "smol4/model.onnx"),
    "t5": lambda exports: ("merged_decoder", exports / "t5"),
    "faster-rcnn": lambda exports: ("detector", exports / "faster_rcnn.onnx"),
    "ssd": lambda exports: ("detector", exports / "ssd.onnx"),
    "piper": lambda exports: ("piper", zoo.piper()),
    "kokoro": lambda exports: ("kokoro", zoo.kokoro()),
}


def inexact(path):
    """Returns a copy of a model whose matrices need all of their 32 bits."""
    if path.exists() and not path.with_stem("inexact").exists():
        model = onnx.load(path)
        for each in (each for each in model.graph.initializer if len(each.dims) == 2):
            each.raw_data = (onnx.numpy_helper.to_array(each) * np.float32(1.0001)).tobytes()
        onnx.save(model, path.with_stem("inexact"))
    return path.with_stem("inexact")


def timed(runtime, job, paths, folder):
    """Returns the seconds, the peak bytes and the results of a new process."""
    script, output = Path(__file__).with_name("workloads.py"), Path(folder, "results.npy")
    command = [sys.executable, script, runtime, job, output, *paths]
    start = time.perf_counter()
    peak = subprocess.check_output(command, env=os.environ | {"PJRTCTX_CACHE_DIR": folder})
    return time.perf_counter() - start, int(peak), np.load(output)


def compare(name, exports, rounds):
    """Returns our time over ONNX Runtime's, with an empty cache and with a warm one."""
    job, *paths = JOBS[name](exports)
    if not all(path.exists() for path in paths):
        print(f"{name}: {paths[0]} is missing")
        return None
    with tempfile.TemporaryDirectory() as folder:
        cold = timed("pjrtctx.onnx", job, paths, folder)[0]
        runs = [
            [timed(runtime, job, paths, folder) for runtime in ("pjrtctx.onnx", "onnxruntime")]
            for _ in range(rounds)
        ]
    ours, theirs = (
        sorted(each, key=lambda run: run[0])[(rounds - 1) // 2] for each in zip(*runs, strict=True)
    )
    gap = abs(ours[2] - theirs[2]).max() if ours[2].shape == theirs[2].shape else np.inf
    print(
        f"{name}: {cold / theirs[0]:.2f} cold and {ours[0] / theirs[0]:.2f} warm, "
        f"of ONNX Runtime's {theirs[0]:.1f} s; {ours[1] / theirs[1]:.2f} of its peak memory; "
        f"results differ by {gap / abs(theirs[2]).max():.1e} of the largest",
        flush=True,
    )
    return cold / theirs[0], ours[0] / theirs[0]


def compare_export(rounds):
    """Times MiniLM's JAX export beside JAX itself, and beside our own time for the ONNX file."""
    script = runpy.run_path(str(Path(__file__).parents[1] / "examples/minilm/export.py"))
    with tempfile.TemporaryDirectory() as folder:
        script["export"](path := Path(folder, "minilm"))
        files = path, zoo.from_hub(script["REPOSITORY"], "model.safetensors")
        ours = partial(timed, "pjrtctx", "exported_embeddings", files, folder)
        from_onnx = partial(timed, "pjrtctx.onnx", "embeddings", [zoo.minilm()], folder)
        (cold, _, results), _ = ours(), from_onnx()
        warm, onnx = np.median([[ours()[0], from_onnx()[0]] for _ in range(rounds)], axis=0)
        theirs, _, expected = timed("jax", "exported_embeddings", files, folder)
    print(
        f"{EXPORT}: {cold / theirs:.3f} cold, of JAX's {theirs:.0f} s; {warm / onnx:.2f} warm, of "
        f"our {onnx:.1f} s for the ONNX file; results differ by {abs(results - expected).max():.1e}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "jobs", nargs="*", metavar="job", help=f"any of {', '.join([*JOBS, EXPORT])}"
    )
    parser.add_argument("--exports", type=Path, default=Path("exports"))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    chosen = options.jobs or [*JOBS, EXPORT]
    ratios = [compare(each, options.exports, options.rounds) for each in chosen if each != EXPORT]
    if ratios := list(filter(None, ratios)):
        print("geometric mean: {:.2f} cold and {:.2f} warm".format(*np.exp(np.log(ratios).mean(0))))
    if EXPORT in chosen:
        compare_export(options.rounds)
