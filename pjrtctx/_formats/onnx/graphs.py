"""Small questions about ONNX's messages."""

import graphlib
from collections.abc import Iterator
from typing import Any

import onnx

from pjrtctx._types.errors import LoadError

OWN = "pjrtctx"  # the domain of the operators that our passes write


def label(node: Any) -> str:
    name = node.name or next(iter(node.output), "")
    return f"the {node.op_type} node {name!r}"


def domain_of(message: Any) -> str:
    return "" if message.domain == "ai.onnx" else str(message.domain)


def opsets_of(owner: Any) -> dict[str, int]:
    versions = {domain_of(each): each.version for each in owner.opset_import}
    return {OWN: versions.get("", 1), "com.microsoft": 1, **versions}


def attributes_of(node: Any) -> dict[str, Any]:
    return {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}


def makes(node: Any) -> list[str]:
    return [name for name in node.output if name]


def tensors_in(owner: Any) -> Iterator[Any]:
    """Yields every tensor of a model, a function or a graph."""
    for part in [owner.graph, *owner.functions] if hasattr(owner, "graph") else [owner]:
        yield from getattr(part, "initializer", ())
        for attribute in (each for node in part.node for each in node.attribute):
            if attribute.HasField("t"):
                yield attribute.t
            elif attribute.HasField("g"):
                yield from tensors_in(attribute.g)


def subgraphs(node: Any) -> list[Any]:
    return [each.g for each in node.attribute if each.HasField("g")]


def tensor_index(tensor: Any) -> int | None:
    """Returns the number in a stub that skeleton.py made, or None for any other tensor."""
    numbers = (each.value for each in tensor.external_data if each.key == "index")
    return next((int(each) for each in numbers if each.isdecimal()), None)


def in_order(graph: Any) -> list[Any]:
    """Returns the nodes, each after those that it reads. Not every exporter sorts them."""
    nodes = list(graph.node)
    makers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    needs = {
        index: {makers[name] for name in reads(node) if name in makers}
        for index, node in enumerate(nodes)
    }
    if all(max(earlier, default=-1) < index for index, earlier in needs.items()):
        return nodes
    try:
        return [nodes[index] for index in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        raise LoadError(f"its graph has a cycle through {label(nodes[error.args[1][0]])}") from None


def reads(node: Any) -> list[str]:
    """Returns a node's inputs, and the values that its subgraphs take from around them."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = {each.name for each in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in reads(inner)]
        names += sorted({*read, *(each.name for each in graph.output)} - own)
    return names
