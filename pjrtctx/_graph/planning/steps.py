"""The steps that a graph is cut into."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from pjrtctx._graph.graph import OWN, Graph, Model, Stub, names
from pjrtctx._graph.operators import EXACT_SIZES
from pjrtctx._graph.planning import schedule
from pjrtctx._graph.planning.request import Part


class Append(NamedTuple):
    """An output that is an input with more rows, as a decoder's cache is."""

    input: int
    output: int
    axis: int


@dataclass(frozen=True)
class Step:
    """A "stage" can be compiled or interpreted, and a "host" step is always interpreted.

    A "control" step is one node, whose subgraphs run as plans of their own.
    """

    kind: Literal["stage", "host", "control"]
    reason: str  # why it is not part of the step before
    graph: Graph  # whose inputs say which of them are keys
    model: Model

    @cached_property
    def name(self) -> str:
        nodes = self.graph.nodes
        return nodes[0].label if len(nodes) == 1 else f"{len(nodes)} nodes"

    @cached_property
    def inputs(self) -> list[str]:
        return names(self.graph.inputs)

    @cached_property
    def outputs(self) -> list[str]:
        return names(self.graph.outputs)

    @cached_property
    def keys(self) -> list[int]:
        """The inputs whose values decide shapes."""
        return [at for at, each in enumerate(self.graph.inputs) if each.is_key]

    @cached_property
    def arrays(self) -> list[int]:
        """The other inputs, which a program takes."""
        return [at for at, each in enumerate(self.graph.inputs) if not each.is_key]

    @cached_property
    def appends(self) -> list[Append]:
        return [
            Append(self.inputs.index(past), self.outputs.index(present), axis)
            for past, present, axis in self._caches()
            if past in self.inputs and self.outputs.count(present) == 1
        ]

    @cached_property
    def weights(self) -> dict[int, bool]:
        """The number of each of its weights, and whether a trace needs its values."""
        nodes, stored = self.graph.nodes, self.model.constants
        stubs = {n: x for n in self.graph.free if isinstance(x := stored.get(n), Stub)}
        deciding = [name for node in nodes for name in schedule.known_operands(node)]
        wished = schedule.origins((name for node in nodes for name in schedule.wishes(node)), nodes)
        known = schedule.origins(deciding, nodes).union(
            n
            for n in wished & stubs.keys()
            if math.prod(stubs[n].shape) <= schedule.MAX_KNOWN_WEIGHT
        )
        found = {stub.number: name in known for name, stub in stubs.items()}
        attributes = (each for node in self.graph.walk() for each in node.attributes.values())
        found |= {each.number: True for each in attributes if isinstance(each, Stub)}
        return dict(sorted(found.items()))

    def exact_nodes(self) -> list[str]:
        """Returns the nodes that have no rule for a size that varies."""
        return [node.label for node in self.graph.nodes if node.kind in EXACT_SIZES]

    def part(self) -> Part:
        types = tuple(
            each.dtype.name if each.dtype is not None else "" for each in self.graph.outputs
        )
        numbers = tuple(node.number for node in self.graph.nodes)
        return Part(numbers, tuple(self.inputs), tuple(self.outputs), types)

    def _caches(self) -> Iterator[tuple[str, str, int]]:
        for node in self.graph.nodes:
            slides = node.attributes.get("sliding_window_cache")  # and so never grows
            if node.kind == "GroupQueryAttention" and not slides:
                yield from zip(node.inputs[3:5], node.outputs[1:3], (2, 2), strict=False)
            elif node.kind == "Append" and node.domain == OWN:
                yield node.inputs[0], node.outputs[0], node.attributes["axis"]
