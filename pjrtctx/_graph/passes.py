"""The passes on a graph that do not depend on sizes. Both executors run what they leave."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pjrtctx._graph import patterns, quantized
from pjrtctx._graph.graph import OWN, Graph, Info, Model, Node, Stub, names
from pjrtctx._types.dtypes import Array

Constants = dict[str, Array | Stub]

RANDOM = {
    *("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike"),
    *("RandomUniform", "RandomUniformLike", "TrainingDropout"),
}
_CLASSIFIERS = ("LinearClassifier", "SVMClassifier", "TreeEnsembleClassifier")


def prepared(graph: Graph, constants: Constants) -> Model:
    """Returns the model with no node that it can do without. The nodes are edited in place."""
    firsts: dict[Any, str] = {}
    same = {name: firsts.setdefault(_identity(value), name) for name, value in constants.items()}
    graph = _tidied(graph, constants, same, {each.name: each for each in graph.inputs})
    for number, node in enumerate(graph.walk()):
        node.number = number
    return Model(graph, {name: constants[name] for name in graph.free})


def is_random(node: Node) -> bool:
    return node.kind in RANDOM and node.domain in ("", OWN)


def _identity(value: Array | Stub) -> Any:
    if isinstance(value, Stub):
        return value.number
    return value.dtype, value.shape, tuple(value.flat) if value.dtype.hasobject else value.tobytes()


def _tidied(
    graph: Graph, constants: Constants, same: dict[str, str], declared: Mapping[str, Info]
) -> Graph:
    """Removes what repeats an earlier node, as most arithmetic on shapes does.

    `same` has the earlier name for each value that has been removed.
    """
    seen: dict[Any, list[str]] = {}
    kept = []
    for original in graph.nodes:
        original.inputs = [same.get(name, name) for name in original.inputs]
        for node in _expanded(original, constants):
            twin = node.outputs
            for name in node.graphs:
                node.attributes[name] = _tidied(node.attributes[name], constants, same, declared)
            if node.kind == "Identity" and not node.domain and all(node.inputs):
                twin = node.inputs
            elif node.kind != "RandomKey" and not node.graphs:
                twin = seen.setdefault((node.form, *node.inputs), twin)
            if twin is node.outputs:
                kept.append(node)
            else:
                same.update(zip(node.outputs, twin, strict=False))
    outputs = [each._replace(name=same.get(each.name, each.name)) for each in graph.outputs]
    nodes = patterns.raised(_needed(kept, outputs), declared, names(outputs))
    nodes = quantized.raised(nodes, constants, names(outputs))
    return Graph(_needed(nodes, outputs), graph.inputs, outputs, graph.message)


def _expanded(node: Node, constants: Constants) -> Iterator[Node]:
    """Yields what stands for a node, with the parts that need the host as nodes of their own."""
    if node.kind == "Dropout" and not node.domain and _may_train(node, constants):
        node.kind, node.domain = "TrainingDropout", OWN
    if is_random(node) and node.outputs:
        key, seed = f"{node.outputs[0]}/pjrtctx", {"seed": node.attributes.get("seed")}
        yield Node("RandomKey", [], [key], seed, OWN, label=node.label)
        node.inputs, node.domain = [key, *node.inputs], OWN
    if node.kind in _CLASSIFIERS and (texts := node.attributes.pop("classlabels_strings", None)):
        result, places, labels = (node.outputs[0] + end for end in ("", "/pjrtctx", "/labels"))
        constants[labels] = np.array(texts, object)
        numbers = "classlabels_int64s" if node.kind.startswith("Tree") else "classlabels_ints"
        node.attributes[numbers], node.outputs[0] = list(range(len(texts))), places
        yield node
        node = Node("Gather", [labels, places], [result], label=node.label)
    yield node


def _may_train(node: Node, constants: Constants) -> bool:
    if not any(node.inputs[2:]):
        return False
    mode = constants.get(node.inputs[2])
    return not isinstance(mode, np.ndarray) or bool(mode.any())


def _needed(nodes: Sequence[Node], outputs: Sequence[Info]) -> list[Node]:
    wanted, kept = set(names(outputs)), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(node.reads())
            kept.append(node)
    return kept[::-1]
