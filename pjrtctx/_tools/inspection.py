"""What a model's file holds, and whether it can run here."""

import math
import os
from collections.abc import Iterable, Iterator
from typing import Any

from pjrtctx._compiler.spec import Survey
from pjrtctx._errors import Error
from pjrtctx._files import as_path
from pjrtctx._model import parameters, reading
from pjrtctx._platform import Platform
from pjrtctx._runtime.compiler import Compiler
from pjrtctx._spec import TensorSpec
from pjrtctx._tree import dotted, leaves
from pjrtctx._weights.upload import Uploader


def inspect(
    platform: Platform, path: str | os.PathLike[str], *, weights: Any = None
) -> dict[str, Any]:
    """Compiles and uploads nothing. `taps` are the unresolved custom calls that return nothing."""
    backend = platform._backend
    read = reading.read(as_path(path, "the model"), weights, (), platform.target, backend.cache)
    file = read.file
    survey = file.source.contents(backend.cache, read.recipe.platform_index)
    holders = read.likely_weights
    needed = [
        TensorSpec(dotted(*at) or each.name, leaf.shape, leaf.dtype)
        for each in holders
        for at, leaf in leaves(each.tree)
    ]
    unresolved = Compiler(backend).unresolved(survey.calls)
    obstacles = list(_obstacles(platform, read, survey, unresolved))
    return {
        "format": file.format,
        "producer": file.producer,
        "stablehlo_version": survey.stablehlo_version,
        "platforms": list(file.platforms),
        "inputs": _specs(s for p in read.parameters if p not in holders for s, _ in p.leaves()),
        "outputs": _specs(spec for spec, _ in parameters.named_leaves("result", file.result)),
        "weights": _specs(needed),
        "weights_bytes": sum(
            math.prod(n for n in s.shape if isinstance(n, int)) * s.dtype.itemsize for s in needed
        ),
        "weights_found": len(read.free) < len(read.parameters),
        "device_count": read.device_count,
        "executables": len(file.source.native),
        "custom_calls": list(survey.calls),
        "taps": [name for name in unresolved if name in survey.taps],
        "operations": dict(sorted(survey.operations.items(), key=lambda item: -item[1])),
        "platform": platform.target,
        "can_run": not obstacles,
        "obstacles": obstacles,
    }


def _obstacles(
    platform: Platform, read: reading.Reading, survey: Survey, unresolved: list[str]
) -> Iterator[str]:
    backend = platform._backend
    try:
        read.require(platform.target)
        for name in unresolved:
            if name not in survey.taps:
                yield f"{name!r} needs a callback or a handler"
        Uploader(backend, read.tensors, Compiler(backend).devices(read.device_count))  # or refuses
    except Error as error:
        yield str(error)


def _specs(specs: Iterable[TensorSpec]) -> list[dict[str, Any]]:
    return [{"name": s.name, "dtype": s.dtype.name, "shape": list(s.shape)} for s in specs]
