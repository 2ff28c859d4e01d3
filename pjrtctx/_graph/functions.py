"""The operators that ONNX defines by others. Only a model that has one imports the onnx package."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pjrtctx._graph import messages, passes
from pjrtctx._graph.graph import Graph, Info, Model, Node
from pjrtctx._graph.values import Value


def is_standard_function(node: Node) -> bool:
    import onnx

    if not onnx.defs.has(node.kind, node.opset, node.domain):
        return False
    schema: Any = onnx.defs.get_schema(node.kind, node.opset, node.domain)
    return bool(schema.has_function or schema.has_context_dependent_function)


def definition(node: Node, inputs: Sequence[Value]) -> bytes:
    """Returns the specification's function for inputs of these types and shapes."""
    import onnx

    schema: Any = onnx.defs.get_schema(node.kind, node.opset, node.domain)
    if schema.has_context_dependent_function:
        message = onnx.helper.make_node(node.kind, node.inputs, node.outputs, domain=node.domain)
        for name, value in node.attributes.items():
            value = onnx.numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
            value = value.message if isinstance(value, Graph) else value
            kind = schema.attributes[name].type if name in schema.attributes else None
            message.attribute.append(onnx.helper.make_attribute(name, value, attr_type=kind))
        version = _nearest(schema.context_dependent_function_opset_versions, node.opset)
        types = [_type_of(each).SerializeToString() for each in inputs]
        find = schema.get_context_dependent_function_with_opset_version
        serialized = find(version, message.SerializeToString(), types)
    else:
        version = _nearest(schema.function_opset_versions, node.opset)
        serialized = schema.get_function_with_opset_version(version)
    if not serialized:
        raise ValueError("ONNX does not define it for these inputs and attributes")
    return bytes(serialized)


def standard_body(node: Node, serialized: bytes) -> Model:
    """Returns a definition's graph, for the inputs and outputs that the node does not leave out."""
    import onnx

    schema: Any = onnx.defs.get_schema(node.kind, node.opset, node.domain)
    call = replace(node, inputs=_renamed(node.inputs, "in"), outputs=_renamed(node.outputs, "out"))
    body = onnx.FunctionProto.FromString(serialized)
    for name, attribute in schema.attributes.items():
        if attribute.default_value.type:
            body.attribute_proto.add().CopyFrom(attribute.default_value)
            body.attribute_proto[-1].name = name
    reader = messages.Reader(caller=node.label)
    nodes = reader.inlined(body, call, {node.domain: node.opset})
    ends = ([Info(name) for name in each if name] for each in (call.inputs, call.outputs))
    return passes.prepared(Graph(nodes, *ends), reader.constants)


def _renamed(names: Sequence[str], prefix: str) -> list[str]:
    return [name and f"{prefix}{at}" for at, name in enumerate(names)]


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((each for each in versions if each <= opset), default=min(versions))


def _type_of(value: Value) -> Any:
    import onnx

    if value is None:
        return onnx.TypeProto()
    if isinstance(value, list):
        return onnx.helper.make_sequence_type_proto(_type_of(next(iter(value), None)))
    element = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
    shape = [size if isinstance(size, int) else None for size in value.shape]
    return onnx.helper.make_tensor_type_proto(element, shape)
