"""Edits a skeleton: gives it other inputs or initializers, its tensors, or inferred shapes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pjrtctx._graph.messages import parse
from pjrtctx._types.dtypes import Array
from pjrtctx._types.spec import Shape
from pjrtctx._weights.tensor import Tensor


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


def whole(skeleton: bytes, tensors: Sequence[Tensor]) -> Any:
    """Returns a ModelProto that has these tensors in the places of the skeleton's stubs."""
    import onnx

    def stubs(message: Any) -> Iterator[Any]:
        if isinstance(message, onnx.TensorProto):
            yield from [message] * (message.data_location == message.EXTERNAL)
            return
        for field, value in message.ListFields():
            children = [value] if hasattr(value, "ListFields") else value
            for child in children if field.message_type else ():
                yield from stubs(child)

    for stub in stubs(model := onnx.ModelProto.FromString(skeleton)):
        values = tensors[int(stub.external_data[0].value)].read()
        stub.CopyFrom(onnx.numpy_helper.from_array(values, stub.name))
    return model


def output_shapes(skeleton: bytes, inputs: Mapping[str, Sequence[Any]]) -> dict[str, Shape]:
    """Returns what ONNX can infer of the outputs from these inputs. An unknown size is ""."""
    import onnx

    model = onnx.ModelProto.FromString(skeleton)
    declared = (*model.graph.input, *model.graph.output, *model.graph.value_info)
    names = {size.dim_param for each in declared for size in each.type.tensor_type.shape.dim}
    for each in model.graph.input:
        for size, n in zip(
            each.type.tensor_type.shape.dim, inputs.get(each.name, ()), strict=False
        ):
            if isinstance(n, int):
                size.dim_value = n
    try:
        outputs = onnx.shape_inference.infer_shapes(model).graph.output
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return {}
    return {
        each.name: tuple(
            size.dim_value
            if size.HasField("dim_value") and size.dim_value >= 0
            else size.dim_param * (size.dim_param in names)
            for size in each.type.tensor_type.shape.dim
        )
        for each in outputs
    }
