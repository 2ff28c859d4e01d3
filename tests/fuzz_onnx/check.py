"""Compares a graph's results with ONNX Runtime's, and shrinks a graph whose results differ."""

import os
import warnings
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from onnx.reference import ReferenceEvaluator
from oracles import onnx_runtime

from fuzz_onnx.graph import in_order, serialize
from fuzz_onnx.ways import WAYS
from pjrtctx import Error

TOLERANCES = {"float32": 2e-4, "float16": 2e-2}  # of the largest result
LEAST = 1e-3  # what counts as the largest, where all results cancel to nearly nothing


class Case(NamedTuple):
    model: bytes
    feeds: list


def case(opset, results, inputs=()):
    return Case(*serialize(opset, results, inputs))


def difference(platform, folder, tried):
    """Returns what is wrong with our results for a `Case`, or None."""
    (path := Path(folder, "model.onnx")).unlink(missing_ok=True)
    path.write_bytes(tried.model)
    poison = ("inputs", "all")[len(tried.model) % 2]
    expected = onnx_runtime(tried.model, tried.feeds)
    for way in WAYS if platform.target == "cpu" else WAYS[:1]:
        try:
            with patch.dict(os.environ, PJRTCTX_POISON_PADDING=poison):
                ours = way(platform, path, tried.feeds)
        except Error as error:
            return f"refused: {way.__name__}, {str(error)[:300]}"
        for result, feed, wanted in zip(ours, cycle(tried.feeds), cycle(expected)):
            actual = list(result) if isinstance(result, tuple) else [result]
            complaint = _compare(actual, wanted)
            if complaint and not _is_excused(tried, feed, actual, wanted):
                shapes = [each.shape for each in feed.values()]
                return f"wrong: {way.__name__}, at {shapes}, {complaint}"
    return None


def _compare(actual, wanted, slack=None):
    for index, (a, b) in enumerate(zip(actual, wanted, strict=True)):
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return f"{a.dtype}{list(a.shape)} should be {b.dtype}{list(b.shape)}"
        allowed = TOLERANCES.get(b.dtype.name, 0) * np.abs(b.astype(float)).max(initial=LEAST)
        is_close = abs(a.astype(float) - b) <= allowed + (slack[index] if slack else 0)
        if not is_close.all():
            return f"{a[~is_close][:4]} should be {b[~is_close][:4]} ({(~is_close).sum()} in all)"
    return None


def _is_excused(tried, feed, actual, wanted):
    """Whether the specification's reference sides with us, or rounding explains the difference."""
    with warnings.catch_warnings(action="ignore"), suppress(Exception):  # it lacks some operators
        reference = ReferenceEvaluator(tried.model).run(None, feed)
        if not _compare(actual, list(map(np.asarray, reference))):
            return True
    random = np.random.default_rng(0)

    def nudged(x):
        if x.dtype.kind != "f":
            return x
        return np.asarray(x * (1 + random.normal(0, np.finfo(x.dtype).eps, x.shape)), x.dtype)

    if any(kind in tried.model for kind in (b"Floor", b"Ceil", b"Round", b"Quantize", b"TopK")):
        return False  # a nudge would move their results by a whole step, and excuse anything
    (moved,) = onnx_runtime(tried.model, [{name: nudged(x) for name, x in feed.items()}])
    slack = [
        8 * abs(a.astype(float) - b).max(initial=0) for a, b in zip(moved, wanted, strict=True)
    ]
    return not _compare(actual, wanted, slack)


def shrink(opset, results, still_fails):
    """Finds the first tensor that is wrong, and then feeds as much as it can of what makes it."""
    for tensor in in_order(results):
        if tensor.node and still_fails(case(opset, [tensor])):
            results = [tensor]
            break
    inputs = []
    for tensor in reversed(in_order(results)):
        is_needed = tensor.node and tensor not in results and tensor in in_order(results, inputs)
        if is_needed and still_fails(case(opset, results, [*inputs, tensor])):
            inputs.append(tensor)
    return case(opset, results, inputs)
