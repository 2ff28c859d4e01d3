"""Finds operations that exporters spell out, and that are better done whole."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from pjrtctx._graph.graph import OWN, Info, Node


class _Links:
    """Which node makes each value of a graph, and how many nodes read it."""

    def __init__(
        self, nodes: Sequence[Node], inputs: Mapping[str, Info], outputs: Sequence[str]
    ) -> None:
        self._nodes, self.inputs, self.outputs = nodes, inputs, outputs

    @cached_property
    def _makers(self) -> dict[str, Node]:
        return {name: node for node in self._nodes for name in node.makes()}

    @cached_property
    def readers(self) -> Counter[str]:
        """Reading a value's shape does not count."""
        return Counter(name for n in self._nodes if n.kind != "Shape" for name in n.reads())

    def maker(self, name: str, kind: str) -> Node | None:
        node = self._makers.get(name)
        return node if node and node.kind == kind and not node.domain else None


def raised(nodes: Sequence[Node], inputs: Mapping[str, Info], outputs: Sequence[str]) -> list[Node]:
    """Returns the nodes, with the last of each pattern replaced. The others become unused."""
    links, rules = _Links(nodes, inputs, outputs), {"Log": _log_sum_exp, "Concat": _append}
    return [
        (node.kind in rules and not node.domain and rules[node.kind](node, links)) or node
        for node in nodes
    ]


def _log_sum_exp(node: Node, links: _Links) -> Node | None:
    """Computes Log(ReduceSum(Exp(x))) in one step, since the sum would round small terms away."""
    total = links.maker(node.inputs[0], "ReduceSum")
    if not total or not (exponential := links.maker(total.inputs[0], "Exp")):
        return None
    inputs = [*exponential.inputs, *total.inputs[1:]]
    return replace(total, kind="ReduceLogSumExp", inputs=inputs, outputs=node.outputs)


def _append(node: Node, links: _Links) -> Node | None:
    """Finds a cache: an input that is returned with more rows, and that nothing else reads."""
    past = links.inputs.get(node.inputs[0]) if len(node.inputs) == 2 else None
    if past is None or past.kind or node.outputs[0] not in links.outputs:
        return None
    rank, axis = len(past.shape), node.attributes["axis"]
    if rank < 3 or not 0 < abs(axis) < rank or links.readers[past.name] > 1:
        return None
    is_fixed = isinstance(size := past.shape[axis], int) and size > 0
    if is_fixed:
        return None
    return replace(node, kind="Append", domain=OWN, attributes={"axis": axis % rank})
