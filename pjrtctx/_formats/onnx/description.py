"""Checks a graph, and finds its signature and the operators in it that cannot run."""

import graphlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from pjrtctx._formats.onnx import functions, kinds, operators, passes
from pjrtctx._formats.onnx.element_types import DTYPES, FLOAT32
from pjrtctx._formats.onnx.graphs import OWN, in_order, label, opsets_of, subgraphs, tensor_index
from pjrtctx._formats.onnx.skeleton import MAX_NESTING
from pjrtctx._formats.onnx.source import About, Declared, Description
from pjrtctx._types.errors import LoadError
from pjrtctx._types.spec import ANY_RANK, TensorSpec

MAX_NODES = 1_000_000  # once functions are inlined


def parse(skeleton: bytes) -> Any:
    try:
        model = onnx.ModelProto.FromString(skeleton)
    except DecodeError as error:
        raise LoadError(f"it is a truncated or damaged ONNX file: {error}") from None
    if not model.graph.output or not model.opset_import:
        raise LoadError("it is a truncated or damaged ONNX file: it has no outputs or no opset")
    return model


def describe(skeleton: bytes, tensor_count: int) -> list[Description]:
    model = parse(skeleton)
    try:
        return [_describe(model, tensor_count)]
    except (UnicodeError, TypeError) as error:  # protobuf gives bytes for text that is not UTF-8
        raise LoadError(f"it is a damaged ONNX file: {error}") from None


def with_initializers(skeleton: bytes, values: Mapping[str, str]) -> list[bytes]:
    """Replaces small initializers by arrays of the same type, which are given in hexadecimal."""
    model = parse(skeleton)
    for tensor in model.graph.initializer:
        if tensor.name in values:
            array = np.frombuffer(bytes.fromhex(values[tensor.name]), DTYPES[tensor.data_type])
            tensor.CopyFrom(onnx.numpy_helper.from_array(array.reshape(tensor.dims), tensor.name))
    return [model.SerializeToString()]


def with_inputs(skeleton: bytes, names: tuple[str, ...]) -> list[bytes]:
    """Lets these inputs be fed in place of their initializers, or else as [1] and not a scalar."""
    model = parse(skeleton)
    stored = [each.name for each in model.graph.initializer]
    for each in model.graph.input:
        if each.name in names and each.name not in stored:
            each.type.tensor_type.shape.dim.add(dim_value=1)
    for at in reversed(range(len(stored))):
        if stored[at] in names:
            del model.graph.initializer[at]
    return [model.SerializeToString()]


def _describe(model: Any, tensor_count: int) -> Description:
    graph, local = model.graph, functions.local_functions(model)
    _check_functions(model, local)
    _check_names(graph, set())
    counts, problems = Counter[str](), defaultdict[str, list[str]](list)
    tensors: dict[str, Any] = {}
    for owner, holder in ((model, graph), *((each, each) for each in local.values())):
        opsets = opsets_of(model) | opsets_of(owner)
        for part in _graphs(holder):
            tensors |= dict(_stubs(part))
            for node in part.node:
                counts[node.op_type] += 1
                if reason := _objection(node, opsets, local):
                    problems[reason].append(label(node))
    stored = {each.name: each for each in graph.initializer}
    defaults = {*stored, *(each.values.name for each in graph.sparse_initializer)}
    inputs = [each for each in graph.input if each.name not in defaults]
    for value in (*inputs, *graph.output):
        if reason := _type_objection(value.type):
            problems[reason].append(f"the input or output {value.name!r}")
    names = {tensor_index(tensor): name for name, tensor in tensors.items()}
    if any(index is None or index >= tensor_count for index in names):
        raise LoadError("it is damaged: a tensor's data is missing")
    version = opsets_of(model).get("")
    return Description(
        inputs=tuple(map(spec_of, inputs)),
        outputs=tuple(map(spec_of, outputs := _typed_outputs(model))),
        declared={each.name: _declared(each) for each in (*outputs, *graph.input)},
        overridable=tuple(x.name for x in graph.input if x.name in stored and model.ir_version > 3),
        metadata={each.key: each.value for each in model.metadata_props},
        about=About(
            model.producer_name,
            graph.name,
            model.domain,
            model.doc_string,
            graph.doc_string,
            model.model_version,
        ),
        initializers=tuple(
            TensorSpec(name, tuple(each.dims), DTYPES[each.data_type])
            for name, each in (tensors | stored).items()
            if each.data_type in DTYPES
        ),
        tensor_names=tuple(names.get(index, "") for index in range(tensor_count)),
        operations=counts,
        producer=f"{model.producer_name} {model.producer_version}, opset {version}".strip(" ,"),
        obstacle=_listed(problems),
    )


def _graphs(graph: Any, depth: int = 0) -> Iterator[Any]:
    if depth > MAX_NESTING:
        raise LoadError(f"its subgraphs are nested more than {MAX_NESTING} deep")
    yield graph
    for inner in (each for node in graph.node for each in subgraphs(node)):
        yield from _graphs(inner, depth + 1)


def _stubs(graph: Any) -> Iterator[tuple[str, Any]]:
    named = [(tensor.name, tensor) for tensor in getattr(graph, "initializer", ())]
    named += [(n.output[0], a.t) for n in graph.node if n.output for a in n.attribute]
    return ((name, each) for name, each in named if each.data_location and each.data_type in DTYPES)


def _check_names(graph: Any, outer: set[str]) -> None:
    stored = (*graph.input, *graph.initializer, *(each.values for each in graph.sparse_initializer))
    defined = {"", *outer, *(each.name for each in stored)}
    for node in in_order(graph):
        if missing := set(node.input) - defined:
            raise LoadError(f"{label(node)} reads {min(missing)!r}, which nothing defines")
        for inner in subgraphs(node):
            _check_names(inner, defined)
        defined.update(node.output)
    if missing := {each.name for each in graph.output} - defined:
        raise LoadError(f"nothing defines the output {min(missing)!r}")


def _check_functions(model: Any, local: Mapping[Any, Any]) -> None:
    calls = {
        key: [functions.key_of(node) for part in _graphs(body) for node in part.node]
        for key, body in {**local, None: model.graph}.items()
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


def _objection(node: Any, opsets: Mapping[str, int], local: Mapping[Any, Any]) -> str | None:
    domain, name, _ = key = functions.key_of(node)
    if key in local:
        return None
    if domain == "com.microsoft.nchwc":
        return (
            "it was saved by ONNX Runtime's optimiser for one kind of processor, with "
            "com.microsoft.nchwc operators. Use the original file that it was made from"
        )
    if domain not in opsets:
        return f"the model does not import the domain {domain!r}"
    if opsets[domain] > operators.NEWEST_OPSET:
        return f"pjrtctx knows opsets up to {operators.NEWEST_OPSET}, not {opsets[domain]}"
    if domain != OWN:
        if name in kinds.HOST_ONLY or passes.is_random(node):
            return None
        if operator := operators.TABLE.get((domain, name)):
            return operator.objection(node)
        if functions.is_standard_function(node, opsets[domain]):
            return None
    return f"{domain}{'.' * bool(domain)}{name} is not supported"


def _type_objection(type: Any) -> str | None:
    if type.HasField("sparse_tensor_type"):
        return "inputs and outputs cannot be sparse tensors"
    number = type.tensor_type.elem_type
    if number and number not in DTYPES and not kinds.kind_of(type):
        return f"PJRT has no arrays of {_element_name(number).upper()}"
    return None


def _element_name(number: int) -> str:
    names = {n: name for name, n in onnx.TensorProto.DataType.items()}
    return str(names.get(number, number)).lower()


def _declared(value: Any) -> Declared:
    def named(type: Any) -> str:
        match type.WhichOneof("value"):
            case "sequence_type":
                return f"seq({named(type.sequence_type.elem_type)})"
            case "optional_type":
                return f"optional({named(type.optional_type.elem_type)})"
            case "map_type":
                key, item = type.map_type.key_type, type.map_type.value_type
                return f"map({_element_name(key)},{named(item)})"
        return f"tensor({_element_name(type.tensor_type.elem_type or 1)})"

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
    tensors = (each.type for each in model.graph.output if not kinds.kind_of(each.type))
    if not all(each.tensor_type.HasField("shape") for each in tensors):
        with suppress(
            onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError
        ):
            model = onnx.shape_inference.infer_shapes(model)
    return list(model.graph.output)


def spec_of(value: Any) -> TensorSpec:
    """A size without a usable name gets one of its own, such as `x_0` for axis 0 of `x`."""
    tensor = value.type.tensor_type
    shape = tuple(
        size.dim_value
        if size.HasField("dim_value") and size.dim_value >= 0
        else size.dim_param
        if size.dim_param.strip("?-1 ") not in ("", "None", *ANY_RANK)
        else f"{value.name}_{axis}"
        for axis, size in enumerate(tensor.shape.dim)
    )
    dtype = np.dtype(object) if kinds.kind_of(value.type) else DTYPES.get(tensor.elem_type, FLOAT32)
    return TensorSpec(value.name, shape if tensor.HasField("shape") else ANY_RANK, dtype)
