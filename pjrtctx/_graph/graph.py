"""A graph as plain Python objects. Each value has a name that is unique in the whole model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from pjrtctx._types.dtypes import Array, DType
from pjrtctx._types.spec import ANY_RANK, Shape

OWN = "pjrtctx"  # the domain of the operators that our passes write

# The kinds of value that XLA has no type for. A tensor of numbers has the kind "".
TEXT, SEQUENCE, OPTIONAL, MAP = "text", "sequence", "optional", "map"


class Info(NamedTuple):
    """What the file declares of an input or an output."""

    name: str
    kind: str = ""
    dtype: DType | None = None
    shape: Shape = ANY_RANK
    is_key: bool = False  # whether a plan has found that its value decides a shape


class Stub(NamedTuple):
    """A large tensor, which was taken out of the file and is a weight."""

    number: int
    shape: tuple[int, ...]
    dtype: DType


@dataclass(slots=True, eq=False)
class Node:
    """An input or an output that is left out has the name "". So has the default domain."""

    kind: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)
    domain: str = ""
    opset: int = 0
    label: str = ""  # for messages
    settings: bytes = b""  # the attributes as they are stored, which is quick to compare
    graphs: tuple[str, ...] = ()  # the names of the attributes that are graphs
    number: int = 0  # which is unique, once the passes have run

    @property
    def form(self) -> tuple[Any, ...]:
        """Nodes of one form give the same results for the same inputs."""
        return self.domain, self.kind, self.opset, self.settings, *map(bool, self.outputs)

    def subgraphs(self) -> list["Graph"]:
        return [self.attributes[name] for name in self.graphs]

    def makes(self) -> list[str]:
        return [name for name in self.outputs if name]

    def captures(self) -> list[str]:
        """Returns the values that its subgraphs take from around them."""
        return list(dict.fromkeys(name for graph in self.subgraphs() for name in graph.free))

    def reads(self) -> list[str]:
        read = [name for name in self.inputs if name]
        return read + self.captures() if self.graphs else read


@dataclass(frozen=True, eq=False)
class Graph:
    """Each node comes after those that it reads."""

    nodes: Sequence[Node]
    inputs: Sequence[Info]
    outputs: Sequence[Info]
    message: Any = None  # ONNX's own, from which it defines some operators

    @cached_property
    def free(self) -> list[str]:
        """The constants and outer values that it reads, in the order of their first use."""
        own = {name for node in self.nodes for name in node.outputs}.union(names(self.inputs))
        read = [name for node in self.nodes for name in node.reads()] + names(self.outputs)
        return [name for name in dict.fromkeys(read) if name not in own]

    def taking(self, outer: Sequence[Info]) -> "Graph":
        """Returns a subgraph that takes what it captures after its own inputs."""
        return Graph(self.nodes, [*self.inputs, *outer], self.outputs)

    def walk(self) -> list[Node]:
        """Returns its nodes, and those of its subgraphs."""
        inner = (each for node in self.nodes if node.graphs for each in node.subgraphs())
        return [*self.nodes, *(node for each in inner for node in each.walk())]


class Model(NamedTuple):
    graph: Graph
    constants: Mapping[str, Array | Stub]  # of all its graphs


def names(values: Sequence[Info]) -> list[str]:
    return [each.name for each in values]
