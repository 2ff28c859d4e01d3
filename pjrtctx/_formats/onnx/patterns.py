"""Finds operations that exporters spell out, and that are better done whole."""

from collections import defaultdict
from typing import Any

import onnx

from pjrtctx._formats.onnx.graphs import OWN, attributes_of, domain_of, makes, reads


class Links:
    """Which node makes each value of a graph, and which nodes read it."""

    def __init__(self, nodes: list[Any], graph: Any) -> None:
        self.makers = {name: node for node in nodes for name in makes(node)}
        self.readers = defaultdict[str, list[Any]](list)
        for node in nodes:
            for name in reads(node):
                self.readers[name].append(node)
        self.inputs = {each.name: each for each in graph.input}
        self.outputs = {each.name for each in graph.output}
        self.tensors = {each.name: each for each in graph.initializer}

    def maker(self, name: str, *kinds: str) -> Any:
        node = self.makers.get(name)
        return node if node and node.op_type in kinds and not domain_of(node) else None


def raised(nodes: list[Any], model: Any) -> list[Any]:
    """Returns the nodes, with the last of each pattern replaced. The others become unused."""
    links = Links(nodes, model.graph)
    rules = {"Log": _log_sum_exp, "Concat": _append}
    return [
        (not domain_of(node) and node.op_type in rules and rules[node.op_type](node, links)) or node
        for node in nodes
    ]


def _log_sum_exp(node: Any, links: Links) -> Any:
    """Computes Log(ReduceSum(Exp(x))) in one step, since the sum would round small terms away."""
    total = links.maker(node.input[0], "ReduceSum")
    if not (exponential := total and links.maker(total.input[0], "Exp")):
        return None
    inputs = [*exponential.input, *total.input[1:]]
    fields = {"name": node.name, "output": node.output, "attribute": total.attribute}
    return onnx.NodeProto(op_type="ReduceLogSumExp", input=inputs, **fields)


def _append(node: Any, links: Links) -> Any:
    """Finds a cache: an input that is returned with more rows, and that nothing else reads."""
    past = links.inputs.get(node.input[0])
    if len(node.input) != 2 or past is None or node.output[0] not in links.outputs:
        return None
    sizes, axis = past.type.tensor_type.shape.dim, attributes_of(node)["axis"]
    if len(sizes) < 3 or not 0 < abs(axis) < len(sizes) or sizes[axis].dim_value > 0:
        return None
    if sum(each.op_type != "Shape" for each in links.readers[past.name]) > 1:
        return None
    return onnx.helper.make_node(
        "Append", node.input, node.output, node.name, domain=OWN, axis=axis % len(sizes)
    )
