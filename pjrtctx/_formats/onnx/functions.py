"""The bodies of functions: a model's own, and the operators that ONNX defines by others."""

from collections.abc import Sequence
from typing import Any

import onnx

from pjrtctx._formats.onnx.graphs import domain_of

Key = tuple[str, str, str]


def key_of(node: Any) -> Key:
    return domain_of(node), node.op_type, node.overload


def local_functions(model: Any) -> dict[Key, Any]:
    return {(domain_of(each), each.name, each.overload): each for each in model.functions}


def is_standard_function(node: Any, opset: int) -> bool:
    if not onnx.defs.has(node.op_type, opset, domain_of(node)):
        return False
    schema: Any = onnx.defs.get_schema(node.op_type, opset, domain_of(node))
    return bool(schema.has_function or schema.has_context_dependent_function)


def standard_body(node: Any, opset: int, inputs: Sequence[Any]) -> Any:
    """Returns the FunctionProto that the specification gives for a node with these inputs."""
    schema: Any = onnx.defs.get_schema(node.op_type, opset, domain_of(node))
    if schema.has_context_dependent_function:
        version = _nearest(schema.context_dependent_function_opset_versions, opset)
        types = [_type_of(each).SerializeToString() for each in inputs]
        find = schema.get_context_dependent_function_with_opset_version
        serialized = find(version, node.SerializeToString(), types)
    else:
        version = _nearest(schema.function_opset_versions, opset)
        serialized = schema.get_function_with_opset_version(version)
    if not serialized:
        raise ValueError("ONNX does not define it for these inputs and attributes")
    body = onnx.FunctionProto.FromString(serialized)
    for name, attribute in schema.attributes.items():
        if attribute.default_value.type:
            body.attribute_proto.add().CopyFrom(attribute.default_value)
            body.attribute_proto[-1].name = name
    return body


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((each for each in versions if each <= opset), default=min(versions))


def _type_of(value: Any) -> Any:
    if value is None:
        return onnx.TypeProto()
    if isinstance(value, list):
        return onnx.helper.make_sequence_type_proto(_type_of(next(iter(value), None)))
    element = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
    shape = [size if isinstance(size, int) else None for size in value.shape]
    return onnx.helper.make_tensor_type_proto(element, shape)
