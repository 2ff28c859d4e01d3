"""Finds the values that XLA has no type for, and the nodes that only the interpreter can run."""

from collections.abc import Collection, Mapping

from pjrtctx._graph.element_types import STRING
from pjrtctx._graph.graph import MAP, OPTIONAL, SEQUENCE, TEXT, Graph, Model, Node

HOST_ONLY = {
    *("CastMap", "CategoryMapper", "DictVectorizer", "ImageDecoder", "RandomKey", "RegexFullMatch"),
    *("StringConcat", "StringNormalizer", "StringSplit", "TfIdfVectorizer", "Tokenizer", "ZipMap"),
    "MurmurHash3",
}
_RESULTS = {
    **dict.fromkeys(("StringConcat", "StringNormalizer", "StringSplit", "Tokenizer"), TEXT),
    **dict.fromkeys(("SequenceEmpty", "SequenceConstruct", "SequenceInsert"), SEQUENCE),
    **dict.fromkeys(("SequenceErase", "SplitToSequence"), SEQUENCE),
    **dict.fromkeys(("Shape", "Size", "Equal", "RegexFullMatch", "TfIdfVectorizer"), ""),
    **dict.fromkeys(("OneHotEncoder", "DictVectorizer", "OptionalHasElement", "MurmurHash3"), ""),
    "ZipMap": MAP,
}
_CHOOSING = ("Cast", "CastMap", "CategoryMapper", "LabelEncoder")


def find(model: Model) -> dict[str, str]:
    """Returns the kind of each value in a model that is not a tensor of numbers."""
    kinds = {name: TEXT for name, value in model.constants.items() if value.dtype.hasobject}
    _fill(model.graph, kinds)
    return kinds


def needs_host(node: Node, kinds: Mapping[str, str], foreign: Collection[str]) -> bool:
    """`foreign` has the kinds that a stage may not hold."""
    if node.kind in HOST_ONLY:
        return True
    if node.graphs and any(
        needs_host(each, kinds, foreign) for graph in node.subgraphs() for each in graph.nodes
    ):
        return True
    return bool(kinds) and any(kinds.get(n) in foreign for n in (*node.reads(), *node.outputs))


def _fill(graph: Graph, kinds: dict[str, str]) -> None:
    kinds.update((each.name, each.kind) for each in graph.inputs if each.kind)
    for node in graph.nodes:
        for inner in node.subgraphs() if node.graphs else ():
            states = zip(inner.inputs[2:], node.inputs[2:], strict=False)
            if node.kind == "Loop":
                kinds.update((own.name, kinds[name]) for own, name in states if name in kinds)
            _fill(inner, kinds)
        for name, kind in zip(node.outputs, _results(node, kinds), strict=False):
            if name and kind:
                kinds[name] = kind


def _results(node: Node, kinds: Mapping[str, str]) -> list[str]:
    name = node.kind
    if name == "SequenceMap":
        return [SEQUENCE] * len(node.outputs)
    if node.graphs:
        ends = (each.outputs[name == "Loop" :] for each in node.subgraphs())
        found = ([kinds.get(each.name, "") for each in outputs] for outputs in ends)
        return list(map(max, zip(*found, strict=False)))
    if name in _RESULTS:
        return [_RESULTS[name]]
    if name in _CHOOSING:
        return [TEXT * _gives_text(node, kinds)]
    if not kinds and name != "Optional":
        return []
    inputs = [kinds.get(each, "") for each in node.inputs]
    if name == "Optional":
        return [(inputs[0] if inputs else node.attributes.get("type")) or OPTIONAL]
    if name in ("Identity", "OptionalGetElement"):
        return ["" if name != "Identity" and inputs[0] == OPTIONAL else inputs[0]]
    if name == "CastLike":
        return inputs[1:]
    return [TEXT * (TEXT in inputs)] * (len(node.outputs) if name == "Split" else 1)


def _gives_text(node: Node, kinds: Mapping[str, str]) -> bool:
    given = node.attributes
    if node.kind == "CategoryMapper" or "classes_strings" in given:  # which map either way
        return kinds.get(node.inputs[0]) != TEXT
    return (
        given.get("to") == STRING
        or given.get("cast_to") == "TO_STRING"
        or "values_strings" in given
        or ("values_tensor" in given and given["values_tensor"].dtype.hasobject)
    )
