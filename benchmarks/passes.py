"""Each JAX export in three floating-point types, with our passes on and off."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import contenders
import jax
import ml_dtypes
import models
import numpy as np
from timing import race, report

import pjrtctx
from pjrtctx import export

FUNCTIONS = {"minilm16": "embed", "minilm128": "embed", "resnet": "classify", "gpt2": "decode"}


def workload(name: str) -> tuple[Callable, dict, list]:
    """Returns a function, its weights and its other arguments."""
    if name == "matmul":
        w, x = (models.image(rows, 512) for rows in (8000, 1))
        return lambda weights, x: x @ weights["w"].T, {"w": w}, [x]
    script, checkpoint = models.example(name)
    return script[FUNCTIONS[name]], contenders.read_tensors(checkpoint), contenders.arguments(name)


def compare(name: str, dtype: type, file: Path) -> None:
    def cast(array: np.ndarray) -> np.ndarray:
        return array.astype(dtype) if array.dtype == np.float32 else array

    function, *operands = workload(name)
    weights, args = jax.tree.map(cast, operands)
    export.save(function, file, weights, *args)
    with pjrtctx.Context(cache=False) as context:
        platform, calls = context.auto_platform(), {}
        for label, optimize in (("passes on", True), ("passes off", False)):
            options = pjrtctx.CompileOptions(optimize=optimize)
            model = platform.load(file, weights=weights, options=options)
            calls[label] = contenders.stepping(model, platform.put(args))
        report(f"{name} in {dtype.__name__}", race(calls, calls=3, rounds=9))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("matmul", *FUNCTIONS):
            for dtype in (np.float32, ml_dtypes.bfloat16, np.float16):
                compare(name, dtype, Path(scratch, "model"))
