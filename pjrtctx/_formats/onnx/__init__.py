"""Reads ONNX files. What runs their graphs is in `_graph`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from pjrtctx._files import hub
from pjrtctx._files.paths import HEAD_BYTES, foreign
from pjrtctx._formats.model_file import ModelFile, Request
from pjrtctx._formats.onnx import skeleton, variants
from pjrtctx._formats.onnx.source import OnnxSource
from pjrtctx._types.errors import LoadError
from pjrtctx._types.signature import Leaf
from pjrtctx._types.spec import Name, TensorSpec, describe
from pjrtctx._weights.tensor import Checkpoint, Tensor

FORMAT = "ONNX"


def recognizes(path: Path, head: bytes) -> bool:
    """There is no magic number, but the IR version mostly comes first, then a known field."""
    is_usual = re.match(rb"\x08[\x02-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]", head)
    return bool(
        is_usual or (path.suffix == ".onnx" and re.match(rb"[\x12\x1a\x22\x28\x32\x3a\x42]", head))
    )


def read(path: Path, request: Request) -> ModelFile:
    folder, absent = request.data_folder or path.parent, []

    def can_wait(name: str, file: str) -> bool:
        """Data on the Hub is downloaded only for a graph that can run."""
        if is_absent := name not in request.supplied and hub.is_absent(folder, file):
            absent.append(file)
        return is_absent or name in request.supplied

    found = interpret(*skeleton.split(path, folder, can_wait))
    if absent and not found.obstacle:
        return interpret(*skeleton.split(path, folder, lambda name, _: name in request.supplied))
    return found


def from_bytes(data: bytes, request: Request) -> ModelFile:
    if not recognizes(Path("model.onnx"), data[:HEAD_BYTES]):
        raise LoadError(f"it is {foreign(data[:HEAD_BYTES])}, and not an ONNX model")
    folder, supplied = request.data_folder, request.supplied
    return interpret(*skeleton.split_bytes(data, folder, lambda name, _: name in supplied))


def interpret(graph: bytes, tensors: Sequence[Tensor]) -> ModelFile:
    """Returns the ModelFile for a skeleton and the tensors that were taken out of it."""
    source = OnnxSource(graph, len(tensors))
    found = source.description
    inputs, outputs = (tuple(map(_leaf, s, range(len(s)))) for s in (found.inputs, found.outputs))
    file = ModelFile(
        format=FORMAT,
        producer=found.producer,
        source=source,
        args=inputs,
        names=tuple(each.name for each in found.inputs),
        result=outputs[0] if len(outputs) == 1 else outputs,
        output_names=tuple(each.name for each in found.outputs),
        constants=dict(enumerate(tensors, len(inputs))),
        constant_names=dict(enumerate(found.tensor_names, len(inputs))),
        obstacle=found.obstacle,
    )
    return replace(file, override=partial(_override, source, tensors))


def _leaf(spec: TensorSpec, position: int) -> Leaf:
    return Leaf(
        tuple(Name(n) if isinstance(n, str) else n for n in spec.shape), spec.dtype, position
    )


def _override(
    source: OnnxSource, tensors: Sequence[Tensor], checkpoint: Checkpoint
) -> ModelFile | None:
    """Returns the model with these in the place of its initializers, or None if none is named."""
    found = source.description
    wanted = {spec.name: spec for spec in found.initializers if spec.name in checkpoint}
    given = {name: checkpoint[name]() for name in wanted}
    if problems := [
        f"{name} must be {describe(*wanted[name][1:])}, not {describe(tensor.shape, tensor.dtype)}"
        for name, tensor in given.items()
        if (tensor.shape, tensor.dtype) != wanted[name][1:]
    ]:
        raise LoadError("\n  ".join(["the weights do not fit the model:", *problems[:20]]))
    if not given:
        return None
    tensors = [given.get(name, old) for name, old in zip(found.tensor_names, tensors, strict=True)]
    graph = source.skeleton
    if small := given.keys() - found.tensor_names:
        graph = variants.with_initializers(graph, {name: given[name].read() for name in small})
    return interpret(graph, tensors)
