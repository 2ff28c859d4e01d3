"""Small questions about ONNX's messages."""

import graphlib
from collections.abc import Iterator
from typing import Any

from pjrtctx._types.errors import LoadError


def label(node: Any) -> str:
    name = node.name or next(iter(node.output), "")
    return f"the {node.op_type} node {name!r}"


def domain_of(message: Any) -> str:
    return "" if message.domain == "ai.onnx" else str(message.domain)


def opsets_of(owner: Any) -> dict[str, int]:
    return {domain_of(each): each.version for each in owner.opset_import}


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
        index: {makers[name] for name in _reads(node) if name in makers}
        for index, node in enumerate(nodes)
    }
    if all(max(earlier, default=-1) < index for index, earlier in needs.items()):
        return nodes
    try:
        return [nodes[index] for index in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        raise LoadError(f"its graph has a cycle through {label(nodes[error.args[1][0]])}") from None


def _reads(node: Any) -> Iterator[str]:
    yield from node.input
    for graph in subgraphs(node):
        own = {each.name for each in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in _reads(inner)]
        yield from {*read, *(each.name for each in graph.output)} - own


def fuse_log_sum_exp(nodes: list[Any]) -> list[Any]:
    """Computes Log(ReduceSum(Exp(x))) in one step, since the sum would round small terms away."""
    makers = {node.output[0]: node for node in nodes if node.output and not domain_of(node)}

    def maker(node: Any, kind: str) -> Any:
        found = makers.get(node.input[0]) if node and node.input else None
        return found if found and found.op_type == kind else None

    def fused(node: Any) -> Any:
        is_log = node.op_type == "Log" and not domain_of(node)
        if not (exponential := maker(total := maker(node if is_log else None, "ReduceSum"), "Exp")):
            return node
        inputs = [*exponential.input, *total.input[1:]]
        fields = {"name": node.name, "output": node.output, "attribute": total.attribute}
        return type(node)(op_type="ReduceLogSumExp", input=inputs, **fields)

    return list(map(fused, nodes))
