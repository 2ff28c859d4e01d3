"""Decides when each node of a graph runs, and so where the graph is cut.

Stages have odd turns. The nodes that are steps by themselves have the even turns between them, and
the graph's inputs have turn 0.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pjrtctx._formats.onnx import kinds, operators
from pjrtctx._formats.onnx.graphs import domain_of, label, makes, reads, subgraphs
from pjrtctx._formats.onnx.steps import APART, ON_HOST, TOGETHER

MAX_KNOWN_WEIGHT = 2**14  # elements
MAX_SETTING = 8  # elements; a small input of whole numbers may stand for sizes or choices
KEY = "key"  # as an input's description, this marks it as such a setting

# What a value depends on. Only the first can be known while a stage is translated.
SIZES, WEIGHTS, DATA = range(3)

COUNTING = ("Compress", "NonMaxSuppression", "NonZero", "Unique")
# These cost too much to run at the bound of a count, which is usually far above the count itself.
_COSTLY = {
    *[
        "Conv",
        "ConvTranspose",
        "Einsum",
        "Gemm",
        "GRU",
        "If",
        "Loop",
        "LSTM",
        "MatMul",
        "NonMaxSuppression",
    ],
    *["Resize", "RNN", "RoiAlign", "Scan", "TopK"],
}
_SETTING_TYPES = (6, 7, 9)  # int32, int64 and bool


def is_measure(node: Any) -> bool:
    return node.op_type in ("Shape", "Size")


class Schedule:
    """Attributes:
    turns: When each value is made.
    alone: The nodes that are steps by themselves, by turn.
    cuts: For each stage's turn, the values that it must read, since they decide shapes.
    reasons: Why each stage cannot be part of the one before.
    """

    def __init__(self, graph: Any, way: int, holds_sequences: bool) -> None:
        self.kinds = kinds.find(graph, {})
        self.makers = {name: node for node in graph.node for name in makes(node)}
        self.turns = defaultdict[str, int](int)
        self.alone = defaultdict[int, list[Any]](list)
        self.cuts = defaultdict[int, set[str]](set)
        self.reasons: dict[int, str] = {}
        self.levels = {each.name: SIZES if _is_setting(each) else DATA for each in graph.input}
        for tensor in graph.initializer:
            self.levels[tensor.name] = WEIGHTS * (math.prod(tensor.dims) > MAX_KNOWN_WEIGHT)
        self._way, self._inputs = way, {each.name for each in graph.input}
        self._foreign = [kinds.TEXT, kinds.MAP]
        self._foreign += [] if holds_sequences else [kinds.SEQUENCE, kinds.OPTIONAL]
        self._late = _worth_reading(graph.node, way)
        self._copied = {name for name in self.levels if name not in self._inputs}
        for node in graph.node:
            self._place(node)

    def is_copied(self, name: str) -> bool:
        """Returns whether each stage that needs this value works it out for itself."""
        return name in self._copied

    def needs_host(self, node: Any) -> bool:
        return kinds.needs_host(node, self.kinds, self._foreign)

    def _stands_alone(self, node: Any) -> bool:
        if node.op_type == "If" and (self._way >= APART or node.input[0] in self._inputs):
            return True
        return (node.op_type == "Loop" and self._way >= APART) or self.needs_host(node)

    def _place(self, node: Any) -> None:
        names = list(reads(node))
        ready = {name: self.turns[name] + (name in self._late) for name in names}
        level = max((self.levels.get(name, SIZES) for name in names), default=SIZES)
        if self._stands_alone(node):
            turn, level = (max(ready.values(), default=0) + 1) // 2 * 2, DATA
            self.alone[turn].append(node)
        else:
            cuts = {name for name in known_operands(node) if self.levels.get(name, SIZES) > SIZES}
            cuts = {name for name in cuts if name in self.makers or name in self._inputs}
            ready |= {name: self.turns[name] + self.turns[name] % 2 for name in cuts}
            turn = max(ready.values(), default=0) | 1
            self.cuts[turn] |= cuts
            self._explain(node, turn, cuts, names)
            is_given = all(self.is_copied(n) or not ready[n] % 2 for n in names)
            level = SIZES if is_measure(node) else level
            if level < DATA and (is_given or not is_measure(node)) and not cuts:
                self._copied.update(makes(node))
            elif node.op_type in COUNTING:
                level = DATA
        for name in makes(node):
            self.turns[name], self.levels[name] = turn, level

    def _explain(self, node: Any, turn: int, cuts: set[str], names: Sequence[str]) -> None:
        for name in names:
            if self.turns[name] == turn - 2 and name in cuts:
                self.reasons.setdefault(turn, f"{name!r} decides a shape in {label(node)}")
            elif self.turns[name] == turn - 2 and name in self._late:
                self.reasons.setdefault(turn, f"it needs the count of {label(self.makers[name])}")


def known_operands(node: Any) -> list[str]:
    """Returns the inputs whose values the node must have while it is translated."""
    if node.op_type == "Loop" and len(subgraphs(node)[0].output) > max(len(node.input) - 1, 1):
        positions: Sequence[int] = [0]  # its scan outputs need room
    else:
        positions = operators.known_inputs(domain_of(node), node.op_type)
    return [name for at, name in enumerate(node.input) if name and at in positions]


def wishes(node: Any) -> Iterator[str]:
    """Yields the values without which a branch or a loop may not fit inside a stage."""
    if node.op_type == "If":
        yield node.input[0]
    for graph in subgraphs(node):
        wanted = (n for each in graph.node for n in (*known_operands(each), *wishes(each)))
        yield from origins(wanted, graph.node) & set(reads(node))


def origins(names: Iterable[str], nodes: Sequence[Any]) -> set[str]:
    """Returns the values from outside these nodes whose contents the named values depend on."""
    makers = {name: node for node in nodes for name in makes(node)}
    seen, pending = set(), list(names)
    while pending:
        if (name := pending.pop()) not in seen:
            seen.add(name)
            if name in makers and not is_measure(makers[name]):
                pending += reads(makers[name])
    return seen - makers.keys()


def _is_setting(value: Any) -> bool:
    tensor = value.type.tensor_type
    size = math.prod(each.dim_value for each in tensor.shape.dim)
    is_small = tensor.HasField("shape") and 0 < size <= MAX_SETTING
    return value.doc_string == KEY or (is_small and tensor.elem_type in _SETTING_TYPES)


def _worth_reading(nodes: Sequence[Any], way: int) -> set[str]:
    """Returns the results whose count the host reads before anything goes on with them."""
    counted: dict[str, set[int]] = {}
    chosen = set[int]()
    for at, node in enumerate(nodes):
        names = node.input[:1] if node.op_type.startswith("Scatter") else reads(node)
        behind = set[int]().union(*(counted.get(name, ()) for name in names))
        if node.op_type in _COSTLY:
            chosen |= behind
        if node.op_type in COUNTING:
            behind |= {at}
            chosen |= {at} if TOGETHER < way <= ON_HOST else set()
        counted.update(dict.fromkeys(makes(node), behind))
    return {name for at in chosen for name in makes(nodes[at])}
