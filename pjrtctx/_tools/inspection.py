"""What a model's file holds, and whether it can run here."""

import math
import os
from collections.abc import Iterable, Iterator
from typing import Any

from pjrtctx._compiler.spec import Survey
from pjrtctx._files.paths import MODEL, to_read
from pjrtctx._formats.model_file import ModelFile, Request
from pjrtctx._formats.onnx.source import OnnxSource
from pjrtctx._graph.planning import kinds, planner
from pjrtctx._model.binding import Binding
from pjrtctx._model.loader import misfit, program_count
from pjrtctx._model.plans.setting import MODULE, Policy, policy_for
from pjrtctx._model.platform import Platform
from pjrtctx._runtime.linker import Linker
from pjrtctx._runtime.source import StableHloSource
from pjrtctx._types.errors import Error
from pjrtctx._types.options import CompileOptions
from pjrtctx._types.spec import TensorSpec
from pjrtctx._types.tree import dotted, leaves
from pjrtctx._weights.upload import check_room


def inspect(
    platform: Platform,
    path: str | os.PathLike[str],
    *,
    weights: Any = None,
    function: str | None = None,
) -> dict[str, Any]:
    """Describes a model's file, and says whether it can run. Nothing is compiled or uploaded.

    Args:
        platform: The platform that would run it.
        path: The model, as for `Platform.load`.
        weights: The weights that it would be loaded with.
        function: The function to describe, from a file that has several.

    Returns:
        A report that can be written as JSON. It has the `format`, `inputs`, `outputs`, `weights`
        and `operations`, and `can_run` with a list of `obstacles`. `taps` are the custom calls that
        have no handler and return nothing. The `plan` lists the model's steps, each with how it
        `runs`, the reason for its cut, and the operations in it that need exact sizes. For a
        bundle, `native_code_fits` says whether this platform can use its compiled code, and
        `native_code_misfit` says why not. `weights_bytes_saved` is what the CPU saves by holding
        float32 weights in 16 bits, where that changes none of them.

    Raises:
        LoadError: The file cannot be read, or the weights do not fit it.
    """
    backend = platform._backend
    request = Request(platform.target, backend.cache, function)
    binding = Binding(to_read(path, MODEL), request, weights)
    file, holders = binding.file, binding.likely_weights()
    survey = file.source.survey()
    needed = [
        TensorSpec(dotted(*at) or each.name, leaf.shape, leaf.dtype)
        for each in holders
        for at, leaf in leaves(each.tree)
    ]
    needed += [TensorSpec(n, *file.constants[at][:2]) for at, n in file.constant_names.items()]
    unresolved = Linker(backend).unresolved(survey.calls)
    obstacles = list(_obstacles(platform, binding, survey, unresolved))
    return {
        "format": file.format,
        "producer": file.producer,
        "stablehlo_version": survey.stablehlo_version,
        "platforms": list(file.platforms),
        "inputs": _specs(s for p in binding.parameters if p not in holders for s, _ in p.leaves()),
        "outputs": _specs(file.outputs()),
        "weights": _specs(needed),
        "weights_bytes": sum(
            math.prod(n for n in s.shape if isinstance(n, int)) * s.dtype.itemsize for s in needed
        ),
        "weights_bytes_saved": _saved_bytes(platform, binding),
        "weights_found": len(binding.free) < len(binding.parameters) or bool(file.constant_names),
        "buckets": {name: list(sizes) for name, sizes in file.buckets.items()},
        "device_count": file.device_count,
        "executables": program_count(file.native),
        **_fit(platform, file),
        "custom_calls": list(survey.calls),
        "taps": [name for name in unresolved if name in survey.taps],
        "operations": dict(sorted(survey.operations.items(), key=lambda item: -item[1])),
        "plan": [] if file.obstacle else _plan(binding, platform.target, unresolved),
        "platform": platform.target,
        "can_run": not obstacles,
        "obstacles": obstacles,
    }


def _saved_bytes(platform: Platform, binding: Binding) -> int:
    spec = platform._compiler(None, None, None, None).spec()
    if binding.file.device_count > 1 or spec.instruction_set is None:
        return 0
    matrices = {each for each in binding.weights.values() if binding.is_matrix(each)}
    return sum(each.nbytes - each.narrowed().nbytes for each in matrices)


def _fit(platform: Platform, file: ModelFile) -> dict[str, Any]:
    why = None
    if program_count(file.native):
        try:
            options = (CompileOptions(matmul_precision=each) for each in (None, "default"))
            why = min(misfit(file, platform._compiler(None, None, None, each)) for each in options)
        except Error as error:  # such as too few devices
            why = str(error)
    return {"native_code_fits": None if why is None else not why, "native_code_misfit": why or None}


def _plan(binding: Binding, target: str, callbacks: list[str]) -> list[dict[str, Any]]:
    if isinstance(source := binding.file.source, StableHloSource):
        exact = list(source.exact_operations()) if binding.is_symbolic else []
        exact = [name for name in exact if name.removeprefix("@") not in callbacks]
        exact += ["sharding"] * (binding.is_symbolic and binding.file.device_count > 1)
        about = {"kind": "stage", "name": MODULE, "runs": Policy.COMPILED.value, "reason": ""}
        return [about | {"exact_sizes": exact}]
    assert isinstance(source, OnnxSource)
    model, policy = source.model, policy_for(target)
    return [
        {
            "kind": step.kind,
            "name": step.name,
            "runs": (policy if step.kind == "stage" else Policy.INTERPRETED).value,
            "reason": step.reason,
            "exact_sizes": step.exact_nodes(),
        }
        for step in planner.steps(model.graph, model, kinds.find(model), target == "cpu")
    ]


def _obstacles(
    platform: Platform, binding: Binding, survey: Survey, unresolved: list[str]
) -> Iterator[str]:
    backend = platform._backend
    try:
        binding.require(platform.target)
        for name in unresolved:
            if name not in survey.taps:
                yield f"{name!r} needs a callback or a handler"
        tensors = {at: weight.values() for at, weight in binding.weights.items()}
        check_room(backend, tensors, backend.devices_for(binding.file.device_count))
    except Error as error:
        yield str(error)


def _specs(specs: Iterable[TensorSpec]) -> list[dict[str, Any]]:
    return [{"name": s.name, "dtype": s.dtype.name, "shape": list(s.shape)} for s in specs]
