"""Checks a graph, and finds its signature and the operators in it that cannot run."""

import graphlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from pjrtctx._formats.onnx.skeleton import MAX_NESTING
from pjrtctx._graph import functions, messages, operators, passes
from pjrtctx._graph.element_types import DTYPES, FLOAT32, STRING
from pjrtctx._graph.graph import OWN, Graph, Node
from pjrtctx._graph.messages import domain_of, element_name, opsets_of
from pjrtctx._types.errors import LoadError
from pjrtctx._types.spec import Shape, TensorSpec

MAX_NODES = 1_000_000  # once functions are inlined


class Declared(NamedTuple):
    """An input's or an output's type in ONNX's own words. A size without a name is ""."""

    type: str
    shape: Shape
    denotations: tuple[str, ...]


class About(NamedTuple):
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int


class Description(NamedTuple):
    """What loading needs to know of a graph."""

    inputs: tuple[TensorSpec, ...]  # whose dtype is `object` for text, a sequence or a map
    outputs: tuple[TensorSpec, ...]
    declared: Mapping[str, Declared]  # also for the inputs that have an initializer
    overridable: tuple[str, ...]  # those inputs, unless the file is from when all had to be listed
    metadata: Mapping[str, str]
    about: About
    initializers: tuple[TensorSpec, ...]  # and the Constant nodes that were taken out as tensors
    tensor_names: tuple[str, ...]
    operations: Mapping[str, int]
    producer: str
    obstacle: str | None  # why it cannot run


def describe(model: Any, tensor_count: int) -> tuple[Description, Graph, passes.Constants]:
    try:
        _check_nesting(model)
        graph, reader = messages.read(model)
        return _describe(model, graph, reader, tensor_count), graph, reader.constants
    except (UnicodeError, TypeError) as error:  # protobuf gives bytes for text that is not UTF-8
        raise LoadError(f"it is a damaged ONNX file: {error}") from None


def _describe(model: Any, graph: Graph, reader: messages.Reader, tensor_count: int) -> Description:
    message, problems, objections = model.graph, reader.problems, dict[Any, str | None]()
    for node in graph.walk():
        if (key := (node.form[:3], *map(bool, node.inputs), *node.attributes)) not in objections:
            objections[key] = _objection(node)
        if reason := objections[key]:
            problems.setdefault(reason, []).append(node.label)
    stored = {each.name: each for each in message.initializer}
    fed = {each.name for each in graph.inputs}
    inputs = [each for each in message.input if each.name in fed]
    for value in (*inputs, *message.output):
        if reason := _type_objection(value.type):
            problems.setdefault(reason, []).append(f"the input or output {value.name!r}")
    names = {stub.number: name for stub, name in reader.stubs.items()}
    if max(names, default=-1) >= tensor_count:
        raise LoadError("it is damaged: a tensor's data is missing")
    specs = {name: TensorSpec(name, *stub[1:]) for stub, name in reader.stubs.items()}
    specs |= {
        name: TensorSpec(name, tuple(each.dims), DTYPES[each.data_type])
        for name, each in stored.items()
        if each.data_type in DTYPES
    }
    version = opsets_of(model).get("")
    return Description(
        inputs=tuple(map(_spec, inputs)),
        outputs=tuple(map(_spec, outputs := _typed_outputs(model))),
        declared={each.name: _declared(each) for each in (*outputs, *message.input)},
        overridable=tuple(
            each.name for each in message.input if each.name in stored and model.ir_version > 3
        ),
        metadata={each.key: each.value for each in model.metadata_props},
        about=About(
            model.producer_name,
            message.name,
            model.domain,
            model.doc_string,
            message.doc_string,
            model.model_version,
        ),
        initializers=tuple(specs.values()),
        tensor_names=tuple(names.get(index, "") for index in range(tensor_count)),
        operations=reader.counts,
        producer=f"{model.producer_name} {model.producer_version}, opset {version}".strip(" ,"),
        obstacle=_listed(problems),
    )


def _graphs(graph: Any, depth: int = 0) -> Iterator[Any]:
    if depth > MAX_NESTING:
        raise LoadError(f"its subgraphs are nested more than {MAX_NESTING} deep")
    yield graph
    for node in graph.node:
        for inner in (each.g for each in node.attribute if each.HasField("g")):
            yield from _graphs(inner, depth + 1)


def _check_nesting(model: Any) -> None:
    """Refuses what would take too long or too deep a stack to inline."""
    bodies: dict[Any, Any] = {None: model.graph}
    bodies |= {(domain_of(each), each.name, each.overload): each for each in model.functions}
    calls = {
        key: [(domain_of(n), n.op_type, n.overload) for part in _graphs(body) for n in part.node]
        for key, body in bodies.items()
    }
    sizes: dict[Any, int] = {}
    depths: dict[Any, int] = {}
    try:
        for key in graphlib.TopologicalSorter(calls).static_order():
            sizes[key] = 1 + sum(sizes[callee] for callee in calls.get(key, ()))
            depths[key] = 1 + max((depths[callee] for callee in calls.get(key, ())), default=-2)
    except graphlib.CycleError as error:
        names = " calls ".join(name for _, name, _ in error.args[1])
        raise LoadError(f"its functions form a cycle: {names}") from None
    if depths[None] > MAX_NESTING:
        raise LoadError(f"its functions are nested more than {MAX_NESTING} deep")
    if sizes[None] > MAX_NODES:
        raise LoadError(f"with its functions inlined, it has over {MAX_NODES} nodes")


def _objection(node: Node) -> str | None:
    domain, name = node.domain, node.kind
    if domain == "com.microsoft.nchwc":
        return (
            "it was saved by ONNX Runtime's optimiser for one kind of processor, with "
            "com.microsoft.nchwc operators. Use the original file that it was made from"
        )
    if not node.opset:
        return f"the model does not import the domain {domain!r}"
    if node.opset > operators.NEWEST_OPSET:
        return f"pjrtctx knows opsets up to {operators.NEWEST_OPSET}, not {node.opset}"
    if name == "Constant":
        return "a Constant must have one value"
    if domain != OWN:
        if passes.is_random(node):
            return None
        if operator := operators.TABLE.get((domain, name)):
            return operator.objection(node)
        if functions.is_standard_function(node):
            return None
    return f"{domain}{'.' * bool(domain)}{name} is not supported"


def _type_objection(type: Any) -> str | None:
    if type.HasField("sparse_tensor_type"):
        return "inputs and outputs cannot be sparse tensors"
    if (number := type.tensor_type.elem_type) and number not in DTYPES and number != STRING:
        return f"PJRT has no arrays of {element_name(number).upper()}"
    return None


def _declared(value: Any) -> Declared:
    def named(type: Any) -> str:
        match type.WhichOneof("value"):
            case "sequence_type":
                return f"seq({named(type.sequence_type.elem_type)})"
            case "optional_type":
                return f"optional({named(type.optional_type.elem_type)})"
            case "map_type":
                key, item = type.map_type.key_type, type.map_type.value_type
                return f"map({element_name(key)},{named(item)})"
        return f"tensor({element_name(type.tensor_type.elem_type or 1)})"

    shape = (
        size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else size.dim_param
        for size in value.type.tensor_type.shape.dim
    )
    return Declared(
        named(value.type),
        tuple(shape),
        tuple(n.denotation for n in value.type.tensor_type.shape.dim),
    )


def _listed(problems: Mapping[str, list[str]]) -> str | None:
    lines = [
        f"{reason}: {places[0]}" + (f" and {len(places) - 1} more" if places[1:] else "")
        for reason, places in problems.items()
    ]
    return "\n  ".join(["it has parts that pjrtctx cannot run:", *lines]) if lines else None


def _typed_outputs(model: Any) -> list[Any]:
    tensors = (each.type for each in model.graph.output if not messages.info(each, "").kind)
    if not all(each.tensor_type.HasField("shape") for each in tensors):
        import onnx

        errors = onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError
        with suppress(*errors):
            model = onnx.shape_inference.infer_shapes(model.SerializeToString())
    return list(model.graph.output)


def _spec(value: Any) -> TensorSpec:
    name, kind, dtype, shape, _ = messages.info(value, value.name)
    return TensorSpec(
        name, shape, np.dtype(object) if kind else FLOAT32 if dtype is None else dtype
    )
