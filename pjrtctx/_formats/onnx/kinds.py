"""Finds the values that XLA has no type for, and the nodes that must therefore run on the host."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from pjrtctx._formats.onnx.graphs import attributes_of, reads, subgraphs
from pjrtctx._formats.onnx.passes import is_random

# A tensor of numbers has the kind "".
TEXT, SEQUENCE, OPTIONAL, MAP = "text", "sequence", "optional", "map"
HOST_ONLY = (
    *("CastMap", "CategoryMapper", "DictVectorizer", "ImageDecoder", "RandomKey", "RegexFullMatch"),
    *("StringConcat", "StringNormalizer", "StringSplit", "TfIdfVectorizer", "Tokenizer", "ZipMap"),
    "MurmurHash3",
)
_RESULTS = {
    **dict.fromkeys(("StringConcat", "StringNormalizer", "StringSplit", "Tokenizer"), TEXT),
    **dict.fromkeys(("SequenceEmpty", "SequenceConstruct", "SequenceInsert"), SEQUENCE),
    **dict.fromkeys(("SequenceErase", "SplitToSequence"), SEQUENCE),
    **dict.fromkeys(("Shape", "Size", "Equal", "RegexFullMatch", "TfIdfVectorizer"), ""),
    **dict.fromkeys(("OneHotEncoder", "DictVectorizer", "OptionalHasElement", "MurmurHash3"), ""),
    "ZipMap": MAP,
}


def kind_of(type: Any) -> str:
    which = type.WhichOneof("value")
    if which == "optional_type":
        return kind_of(type.optional_type.elem_type) or OPTIONAL
    if which in ("sequence_type", "map_type"):
        return SEQUENCE if which == "sequence_type" else MAP
    return TEXT if type.tensor_type.elem_type == onnx.TensorProto.STRING else ""


def type_for(kind: str) -> Any:
    """Returns a type that says no more than the kind."""
    if kind == TEXT:
        return onnx.helper.make_tensor_type_proto(onnx.TensorProto.STRING, None)
    return onnx.TypeProto(**({f"{kind}_type": {}} if kind else {}))


def find(graph: Any, given: Mapping[str, str]) -> dict[str, str]:
    """Returns the kind of each value in a graph. `given` has those of any graph around it."""
    kinds = {each.name: kind_of(each.type) for each in graph.input} | dict(given)
    for tensor in graph.initializer:
        kinds[tensor.name] = TEXT if tensor.data_type == onnx.TensorProto.STRING else ""
    for node in graph.node:
        results = _results(node, kinds)
        kinds.update(dict.fromkeys(node.output, "") | dict(zip(node.output, results, strict=False)))
    return kinds


def needs_host(node: Any, kinds: Mapping[str, str], foreign: Sequence[str]) -> bool:
    """`foreign` has the kinds that a stage may not hold."""
    if node.op_type in HOST_ONLY:
        return True
    for graph in subgraphs(node):
        inner = _inside(node, graph, kinds)
        if any(is_random(each) or needs_host(each, inner, foreign) for each in graph.node):
            return True
    return any(kinds.get(name) in foreign for name in (*reads(node), *node.output))


def _inside(node: Any, graph: Any, kinds: Mapping[str, str]) -> dict[str, str]:
    states = zip(graph.input[2:], node.input[2:], strict=False) if node.op_type == "Loop" else ()
    return find(graph, {**kinds, **{own.name: kinds.get(name, "") for own, name in states}})


def _results(node: Any, kinds: Mapping[str, str]) -> list[str]:
    name, inputs = node.op_type, [kinds.get(each, "") for each in node.input]
    if name == "SequenceMap":
        return [SEQUENCE] * len(node.output)
    if graphs := subgraphs(node):
        inner = [(_inside(node, each, kinds), each.output[name == "Loop" :]) for each in graphs]
        found = ([own.get(each.name, "") for each in outputs] for own, outputs in inner)
        return list(map(max, zip(*found, strict=False)))
    if name in _RESULTS:
        return [_RESULTS[name]]
    if name in ("Cast", "CastMap", "CategoryMapper", "Constant", "LabelEncoder"):
        return [TEXT * _gives_text(name, attributes_of(node), inputs)]
    if name == "Optional":
        return [(inputs[0] if inputs else kind_of(attributes_of(node)["type"])) or OPTIONAL]
    if name in ("Identity", "OptionalGetElement"):
        return ["" if name != "Identity" and inputs[0] == OPTIONAL else inputs[0]]
    if name == "CastLike":
        return inputs[1:]
    return [TEXT * (TEXT in inputs)] * (len(node.output) if name == "Split" else 1)


def _gives_text(name: str, attributes: Mapping[str, Any], inputs: Sequence[str]) -> bool:
    if name == "CategoryMapper" or "classes_strings" in attributes:  # which map either way
        return inputs[0] != TEXT
    tensor = attributes.get("values_tensor", attributes.get("value"))
    return (
        onnx.TensorProto.STRING in (attributes.get("to"), getattr(tensor, "data_type", None))
        or attributes.get("cast_to") == b"TO_STRING"
        or bool(attributes.keys() & {"values_strings", "value_string", "value_strings"})
    )
