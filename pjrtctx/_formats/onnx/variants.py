"""Edits a skeleton, for a model whose inputs or initializers differ from those of its file."""

from collections.abc import Mapping, Sequence

from pjrtctx._graph.messages import parse
from pjrtctx._types.dtypes import Array


def with_initializers(skeleton: bytes, values: Mapping[str, Array]) -> bytes:
    """Replaces small initializers by arrays of the same type."""
    from onnx.numpy_helper import from_array

    model = parse(skeleton)
    for tensor in model.graph.initializer:
        if tensor.name in values:
            tensor.CopyFrom(from_array(values[tensor.name], tensor.name))
    return bytes(model.SerializeToString())


def with_inputs(skeleton: bytes, names: Sequence[str]) -> bytes:
    """Lets these inputs be fed in place of their initializers, or else as [1] and not a scalar."""
    model = parse(skeleton)
    stored = [each.name for each in model.graph.initializer]
    for each in model.graph.input:
        if each.name in names and each.name not in stored:
            each.type.tensor_type.shape.dim.add(dim_value=1)
    for at in reversed(range(len(stored))):
        if stored[at] in names:
            del model.graph.initializer[at]
    return bytes(model.SerializeToString())
