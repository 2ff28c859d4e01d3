"""Runs a model's ONNX file in ONNX Runtime too, to compare the results and the times."""

import os
import sys
import time
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from pjrtctx._formats import onnx
from pjrtctx._model.model import Model
from pjrtctx._tools import comparison
from pjrtctx._types.errors import ArgumentError, ExecutionError
from pjrtctx._types.tree import dotted, leaves

ROUNDS = 5
PAUSE_SECONDS = 0.05  # in which the other runtime's threads stop spinning


def require(model: Model) -> None:
    if model._runner.loader.binding.file.format != onnx.FORMAT:
        raise ArgumentError("only an ONNX file can be compared with ONNX Runtime")
    if hasattr(sys.modules.get("onnxruntime"), "_is_pjrtctx"):
        raise ArgumentError(
            "the comparison needs the real ONNX Runtime, which pjrtctx has replaced"
        )
    if not find_spec("onnxruntime"):
        raise ArgumentError("the comparison needs ONNX Runtime. Run `pip install onnxruntime`")


def compare(model: Model, feed: Mapping[str, Any], calls: int) -> dict[str, Any]:
    """The two take turns, for about `calls` calls each. The times are medians."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    runtime, loader = import_module("onnxruntime"), model._runner.loader
    require(model)  # again, since under the launcher that import gives pjrtctx
    options = runtime.SessionOptions()
    options.log_severity_level = 3
    if (threads := loader.backend.threads or "").isdecimal():
        options.intra_op_num_threads = int(threads)
    wanted = f"{model.device.target.upper()}ExecutionProvider", "CPUExecutionProvider"
    providers = [
        each for each in dict.fromkeys(wanted) if each in runtime.get_available_providers()
    ]
    try:
        session = runtime.InferenceSession(str(loader.binding.path), options, providers=providers)
        theirs = session.run(None, dict(feed))
    except Exception as error:  # its classes have no common base
        raise ExecutionError(f"ONNX Runtime cannot run the model: {error}") from error
    ours = model.run(**feed)
    ours = ours if isinstance(ours, tuple) else (ours,)
    rows = comparison.compare(_named(model, ours), _named(model, theirs))["differences"]
    worst: dict[str, Any] = max(
        rows, key=lambda row: row.get("max_absolute_error", np.inf), default={}
    )
    runs = lambda: model.run(**feed), lambda: session.run(None, feed)
    turns = [[_times(run, -(-calls // ROUNDS)) for run in runs] for _ in range(ROUNDS)]
    own, other = np.median(turns, axis=(0, 2)) * 1e3
    return {
        "version": runtime.__version__,
        "provider": session.get_providers()[0],
        "largest_difference": worst.get("max_absolute_error", worst.get("problem", 0.0)),
        "in_output": worst.get("name"),
        "our_ms": float(own),
        "its_ms": float(other),
        "time_ratio": float(own / other),
    }


def _named(model: Model, results: Any) -> dict[str, Any]:
    """Sequences and maps count by their parts."""
    return {
        dotted(spec.name, *path): np.asarray(part)
        for spec, result in zip(model.outputs, results, strict=True)
        for path, part in leaves(result)
    }


def _times(run: Callable[[], object], count: int) -> list[float]:
    time.sleep(PAUSE_SECONDS)
    marks = [time.perf_counter()]
    for _ in range(count):
        run()
        marks.append(time.perf_counter())
    return list(np.diff(marks))
