"""Traces a graph with JAX at the shapes of one call, and returns its StableHLO."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from pjrtctx._compiler.spec import MAX_KNOWN_INPUT, CompileSpec, Cut, Lowered, NeedsValues
from pjrtctx._formats.onnx import description
from pjrtctx._formats.onnx.source import OnnxSource
from pjrtctx._formats.onnx.translator import Translator
from pjrtctx._formats.onnx.values import Bounded, Unknown, Value
from pjrtctx._tracing import lowering
from pjrtctx._types.errors import CompileError
from pjrtctx._types.spec import TensorSpec

MAX_KNOWN_WEIGHTS = 2**14  # elements


def lower(source: OnnxSource, spec: CompileSpec) -> Lowered:
    found, model = source.description, description.parse(source.skeleton)
    named = zip(found.tensor_names, source.tensors, strict=True)
    arrays = [*found.inputs, *(TensorSpec(name, *tensor) for name, tensor in named)]
    if spec.shapes is not None:
        arrays = [a._replace(shape=shape) for a, shape in zip(arrays, spec.shapes, strict=True)]
    for is_eager in (False, True):
        try:
            return _trace(model, arrays, len(found.inputs), spec, is_eager)
        except Unknown as unknown:
            positions = [at for at in range(len(arrays)) if unknown.origins >> at & 1]
            if positions or is_eager:
                raise _what_to_know(unknown, positions, arrays, len(found.inputs)) from None
    raise AssertionError("the second attempt returns or raises")


def _what_to_know(
    unknown: Unknown, positions: list[int], arrays: Sequence[TensorSpec], input_count: int
) -> Exception:
    sizes = {at: math.prod(arrays[at]._sizes) for at in positions}
    inputs = [at for at in positions if at < input_count]
    weights = sum(size for at, size in sizes.items() if at >= input_count)
    if (
        positions
        and weights <= MAX_KNOWN_WEIGHTS
        and all(sizes[at] <= MAX_KNOWN_INPUT for at in inputs)
    ):
        names = ", ".join(repr(arrays[at].name) for at in inputs or positions)
        return NeedsValues(f"the value of {names} decides a shape in {unknown.node}", positions)
    return CompileError(
        f"cannot translate {unknown.node}: a shape depends on values that the model computes from "
        "its data, and XLA needs every shape in advance. Cut the model before that node with "
        "onnx.utils.extract_model, and do the rest in NumPy"
    )


def _trace(
    model: Any, arrays: Sequence[TensorSpec], input_count: int, spec: CompileSpec, is_eager: bool
) -> Lowered:
    cuts: list[Cut] = []
    checks: list[str] = []
    # Lowering for a TPU uses nothing but plain StableHLO, so it suits any other target.
    platform = spec.target if spec.target in ("cpu", "cuda", "rocm") else "tpu"

    def main(*traced: Value) -> list[Value]:
        values = list(traced)
        for at, text in spec.known:
            known = np.frombuffer(bytes.fromhex(text), arrays[at].dtype)
            values[at] = known.reshape(arrays[at]._sizes)
        translator = Translator(model, values[input_count:], is_eager, platform)
        results = translator.run({arrays[at].name: values[at] for at in range(input_count)})
        counts = []
        for at, result in enumerate(results):
            if result is None or isinstance(result, list):
                raise CompileError(f"the output {model.graph.output[at].name!r} is not a tensor")
            if isinstance(result, Bounded):
                cuts.append(Cut(at, result.axis))
                counts.append(result.count)
                results[at] = result.array
        checks.extend(translator.checks)
        return [*results, *counts, *([translator.status] if checks else [])]

    # float32 means float32 in ONNX, where accelerators would use less by default.
    precision = "default" if spec.matmul_precision or spec.target == "cpu" else "highest"
    with (
        lowering.without_back_ends(),
        jax.enable_x64(True),
        jax.disable_jit(False),
        jax.default_matmul_precision(precision),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        abstract = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in arrays]
        text = lowering.lower(jax.jit(main, keep_unused=True).trace(*abstract), platform)
    return Lowered(text, cuts=tuple(cuts), checks=tuple(checks))
