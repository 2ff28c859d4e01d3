"""The passes on a graph that do not depend on sizes. They run when the graph is planned."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import helper, numpy_helper

from pjrtctx._formats.onnx import functions, patterns
from pjrtctx._formats.onnx.graphs import (
    OWN,
    attributes_of,
    domain_of,
    in_order,
    makes,
    reads,
    subgraphs,
)

RANDOM = {
    *[
        "Bernoulli",
        "Multinomial",
        "RandomNormal",
        "RandomNormalLike",
        "RandomUniform",
        "RandomUniformLike",
    ],
    "TrainingDropout",
}
_CLASSIFIERS = ("LinearClassifier", "SVMClassifier", "TreeEnsembleClassifier")


def prepared(model: Any) -> Any:
    """Returns the model with its nodes in order, and with no node that it can do without."""
    if model.functions and _fill_defaults(model):
        model = onnx.inliner.inline_local_functions(model)
    graph = model.graph
    stored = {each.name for each in graph.initializer}
    stored.update(each.values.name for each in graph.sparse_initializer)
    _assign(graph.input, [each for each in graph.input if each.name not in stored])
    nodes = [new for node in in_order(graph) for new in _expanded(node, graph)]
    nodes = _needed(_merged(nodes, graph), graph)
    _assign(graph.node, _needed(patterns.raised(nodes, model), graph))
    return model


def _fill_defaults(model: Any) -> bool:
    """Gives each call its function's default attributes, which onnx's inliner would ignore.

    Returns False if a default depends on the caller's caller. The translator then does the calls.
    """
    local, is_settled = functions.local_functions(model), True
    pending = [model.graph, *model.functions]
    while pending:
        for node in pending.pop().node:
            pending += subgraphs(node)
            given = {each.name: each for each in node.attribute}
            for default in getattr(local.get(functions.key_of(node)), "attribute_proto", ()):
                if default.name not in given:
                    node.attribute.append(default)
                elif given[default.name].ref_attr_name:
                    is_settled = False
    return is_settled


def _assign(field: Any, items: list[Any]) -> None:
    copies = [type(each).FromString(each.SerializeToString()) for each in items]
    del field[:]
    field.extend(copies)


def _expanded(node: Any, graph: Any) -> Iterator[Any]:
    """Yields what stands for a node, with the parts that need the host as nodes of their own."""
    kind, given = node.op_type, {each.name: each for each in node.attribute}
    is_standard, helper_name = not domain_of(node), f"{next(iter(node.output), '')}/pjrtctx"
    if kind == "Constant" and is_standard and len(given) == 1 and "sparse_value" not in given:
        value = helper.get_attribute_value(node.attribute[0])
        if not isinstance(value, onnx.TensorProto):
            dtype = {"f": np.float32, "i": np.int64, "s": object}[node.attribute[0].name[6]]
            value = numpy_helper.from_array(np.array(value, dtype))
        graph.initializer.add().CopyFrom(value)
        graph.initializer[-1].name = node.output[0]
        return
    if kind == "Dropout" and is_standard and any(node.input[2:]) and _may_train(node, graph):
        node.op_type, node.domain = "TrainingDropout", OWN
    if is_random(node) and helper_name not in node.input:
        seed = attributes_of(node).get("seed")
        yield helper.make_node("RandomKey", [], [helper_name], domain=OWN, seed=seed)
        node.input.insert(0, helper_name)
        node.domain = OWN
    if kind in _CLASSIFIERS and (texts := given.get("classlabels_strings")) and texts.strings:
        labels, result = f"{helper_name}/labels", node.output[0]
        graph.initializer.append(numpy_helper.from_array(np.array(texts.strings, object), labels))
        numbers = "classlabels_int64s" if kind.startswith("Tree") else "classlabels_ints"
        texts.CopyFrom(helper.make_attribute(numbers, range(len(texts.strings))))
        node.output[0] = helper_name
        yield node
        node = helper.make_node("Gather", [labels, helper_name], [result])
    yield node


def is_random(node: Any) -> bool:
    return node.op_type in RANDOM and domain_of(node) in ("", OWN)


def _may_train(node: Any, graph: Any) -> bool:
    modes = (each for each in graph.initializer if each.name == node.input[2])
    return all(each.data_location or numpy_helper.to_array(each).any() for each in modes)


def _merged(nodes: list[Any], graph: Any) -> list[Any]:
    """Removes what repeats an earlier node or tensor, as most arithmetic on shapes does."""
    captured = {name for node in nodes if subgraphs(node) for name in reads(node)}
    same: dict[str, str] = {}
    seen: dict[Any, Any] = {}
    for tensor in graph.initializer:
        name, tensor.name = tensor.name, ""
        first, tensor.name = seen.setdefault(tensor.SerializeToString(), name), name
        same[name] = first
    kept = []
    for node in nodes:
        node.input[:] = [same.get(name, name) for name in node.input]
        twin = node.output
        if node.op_type == "Identity" and not domain_of(node):
            twin = node.input
        elif node.op_type != "RandomKey" and not subgraphs(node):
            attributes = (each.SerializeToString() for each in node.attribute)
            key = node.domain, node.op_type, *node.input, *map(bool, node.output), *attributes
            twin = seen.setdefault(key, node).output
        if list(twin) == list(node.output) or captured.intersection(node.output):
            kept.append(node)
        else:
            same.update(zip(node.output, twin, strict=False))
    for output in graph.output:
        output.name = same.get(output.name, output.name)
    return kept


def _needed(nodes: list[Any], graph: Any) -> list[Any]:
    wanted, kept = {each.name for each in graph.output}, []
    for node in reversed(nodes):
        if wanted.intersection(makes(node)):
            wanted.update(reads(node))
            kept.append(node)
    return kept[::-1]
