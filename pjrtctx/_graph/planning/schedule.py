"""Decides when each node of a graph runs, and so where the graph is cut.

Stages have odd turns. The nodes that are steps by themselves have the even turns between them, and
the graph's inputs have turn 0.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from pjrtctx._graph import operators
from pjrtctx._graph.graph import MAP, OPTIONAL, SEQUENCE, TEXT, Graph, Info, Model, Node, names
from pjrtctx._graph.planning.kinds import needs_host

MAX_KNOWN_WEIGHT = 2**14  # elements
MAX_SETTING = 8  # elements; a small input of whole numbers may stand for sizes or choices

# What a value depends on. Only the first can be known while a stage is translated.
SIZES, WEIGHTS, DATA = range(3)

MEASURING = ("Shape", "Size")
COUNTING = ("Compress", "NonMaxSuppression", "NonZero", "Unique")
# These cost too much to run at the bound of a count, which is usually far above the count itself.
_COSTLY = {
    *("Conv", "ConvTranspose", "Einsum", "Gemm", "GRU", "If", "Loop", "LSTM", "MatMul"),
    *("NonMaxSuppression", "Resize", "RNN", "RoiAlign", "Scan", "TopK"),
    *("DequantizedConv", "DequantizedGemm"),
}


class Alone(NamedTuple):
    node: Node
    kind: str  # of its step
    reason: str


class Schedule:
    """Attributes:
    turns: When each value is made.
    alone: The nodes that are steps by themselves, by turn.
    cuts: For each stage's turn, the values that it must read, since they decide shapes.
    reasons: Why each stage cannot be part of the one before.
    """

    def __init__(
        self,
        graph: Graph,
        model: Model,
        kinds: Mapping[str, str],
        on_cpu: bool,
        apart: Collection[int],
        holds_sequences: bool,
    ) -> None:
        self.kinds, self._on_cpu, self._apart = kinds, on_cpu, apart
        self.makers = {name: node for node in graph.nodes for name in node.makes()}
        self.turns = defaultdict[str, int](int)
        self.alone = defaultdict[int, list[Alone]](list)
        self.cuts = defaultdict[int, set[str]](set)
        self.reasons: dict[int, str] = {}
        self.levels = {each.name: SIZES if _is_setting(each) else DATA for each in graph.inputs}
        self._inputs, self._copied = set(names(graph.inputs)), set(model.constants)
        for name, value in model.constants.items():
            self.levels[name] = WEIGHTS * (math.prod(value.shape) > MAX_KNOWN_WEIGHT)
        self._foreign = [TEXT, MAP] if holds_sequences else [TEXT, MAP, SEQUENCE, OPTIONAL]
        self._is_one_node = len(graph.nodes) == 1
        self._late = set() if on_cpu else _worth_reading(graph.nodes)
        for node in graph.nodes:
            self._place(node)

    def is_copied(self, name: str) -> bool:
        """Returns whether each stage that needs this value works it out for itself."""
        return name in self._copied

    def _alone(self, node: Node) -> Alone | None:
        interpreted = "control" if node.graphs else "host"
        if needs_host(node, self.kinds, self._foreign):
            return Alone(node, interpreted, "it handles text, a sequence, a map or a random seed")
        if node.kind == "If" and node.inputs[0] in self._inputs:
            return Alone(node, interpreted, "an input chooses its path")
        if node.number in self._apart:
            # By itself, it has inputs of their real sizes, and may compile after all.
            kind = interpreted if self._is_one_node or node.kind == "If" else "stage"
            return Alone(node, kind, "its shapes or its path depend on data")
        # On the CPU, reading a count costs nothing, and what follows then has its real size.
        if node.kind in COUNTING and self._on_cpu and not all(map(self.is_copied, node.reads())):
            return Alone(node, "stage", "the size of its result depends on data")
        return None

    def _place(self, node: Node) -> None:
        read, turns, levels = node.reads(), self.turns, self.levels
        ready = [turns[name] + (name in self._late) for name in read]
        if alone := self._alone(node):
            turn, level = (max(ready, default=0) + 1) // 2 * 2, DATA
            self.alone[turn].append(alone)
        else:
            cuts = [name for name in known_operands(node) if levels[name] > SIZES]
            cuts = [name for name in cuts if name in self.makers or name in self._inputs]
            turn = max([0, *ready, *(turns[name] + turns[name] % 2 for name in cuts)]) | 1
            self.cuts[turn].update(cuts)
            if turn > 1:
                self._explain(node, turn, cuts, read)
            if node.kind in MEASURING:
                level, is_given = SIZES, self.is_copied(read[0]) or not ready[0] % 2
            else:
                level, is_given = max([SIZES, *map(levels.__getitem__, read)]), True
            if level < DATA and is_given and not cuts:
                self._copied.update(node.outputs)
            elif node.kind in COUNTING:
                level = DATA
        for name in node.makes():
            turns[name], levels[name] = turn, level

    def _explain(self, node: Node, turn: int, cuts: Sequence[str], read: Sequence[str]) -> None:
        for name in read:
            if self.turns[name] == turn - 2 and name in cuts:
                self.reasons.setdefault(turn, f"{name!r} decides a shape in {node.label}")
            elif self.turns[name] == turn - 2 and name in self._late:
                self.reasons.setdefault(turn, f"it needs the count of {self.makers[name].label}")


def known_operands(node: Node) -> list[str]:
    """Returns the inputs whose values the node must have while it is translated."""
    positions = operators.known_inputs(node.domain, node.kind)
    if node.kind == "Loop" and len(node.subgraphs()[0].outputs) > max(len(node.inputs) - 1, 1):
        positions = [0]  # its scan outputs need room
    return [node.inputs[at] for at in positions if at < len(node.inputs) and node.inputs[at]]


def wishes(node: Node) -> Iterator[str]:
    """Yields the values without which a branch or a loop may not fit inside a stage."""
    if node.kind == "If":
        yield node.inputs[0]
    for graph in node.subgraphs():
        wanted = (n for each in graph.nodes for n in (*known_operands(each), *wishes(each)))
        yield from origins(wanted, graph.nodes).intersection(graph.free)


def origins(wanted: Iterable[str], nodes: Sequence[Node]) -> set[str]:
    """Returns the values from outside these nodes whose contents the named values depend on."""
    makers = {name: node for node in nodes for name in node.outputs}
    seen, pending = set(), list(wanted)
    while pending:
        if (name := pending.pop()) not in seen:
            seen.add(name)
            if name in makers and makers[name].kind not in MEASURING:
                pending += makers[name].reads()
    return seen - makers.keys()


def _is_setting(value: Info) -> bool:
    size = math.prod(each if isinstance(each, int) else 0 for each in value.shape)
    is_whole = value.dtype is not None and value.dtype.name in ("int32", "int64", "bool")
    return value.is_key or (is_whole and 0 < size <= MAX_SETTING)


def _worth_reading(nodes: Sequence[Node]) -> set[str]:
    """Returns the results whose count the host reads before anything goes on with them."""
    counted: dict[str, set[int]] = {}
    chosen = set[int]()
    for at, node in enumerate(nodes):
        read = node.inputs[:1] if node.kind.startswith("Scatter") else node.reads()
        behind = set[int]().union(*(counted.get(name, ()) for name in read))
        if node.kind in _COSTLY:
            chosen |= behind
        counted.update(
            dict.fromkeys(node.makes(), behind | {at} if node.kind in COUNTING else behind)
        )
    return {name for at in chosen for name in nodes[at].makes()}
