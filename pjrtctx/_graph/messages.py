"""Turns ONNX's messages into a `Graph`, in which functions are inlined and names are unique."""

import graphlib
import importlib.util
from collections import Counter
from collections.abc import Mapping
from functools import cache, cached_property
from importlib.machinery import PathFinder
from typing import Any

import numpy as np

from pjrtctx._graph.element_types import DTYPES, STRING
from pjrtctx._graph.graph import MAP, OPTIONAL, SEQUENCE, TEXT, Graph, Info, Node, Stub
from pjrtctx._types.dtypes import BY_DTYPE, Array
from pjrtctx._types.errors import LoadError
from pjrtctx._types.spec import ANY_RANK

Scope = dict[str, str]  # the unique name for each of the file's

_CONSTANTS = {"float": np.float32, "int": np.int64, "string": object}
_FIELDS = {1: "float_data", 6: "int32_data", 7: "int64_data", 11: "double_data"}


@cache
def classes() -> Any:
    """Returns onnx's module of messages. The whole package takes five times as long to import."""
    package: Any = importlib.util.find_spec("onnx")
    spec: Any = PathFinder.find_spec("onnx_ml_pb2", package.submodule_search_locations)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def element_name(number: int) -> str:
    """Returns ONNX's own name for a type, such as "float"."""
    names = {n: name for name, n in classes().TensorProto.DataType.items()}
    return str(names.get(number, number)).lower()


def domain_of(message: Any) -> str:
    return "" if message.domain == "ai.onnx" else str(message.domain)


def opsets_of(owner: Any) -> dict[str, int]:
    return {domain_of(each): each.version for each in owner.opset_import}


class Listed(list[Any]):
    """An attribute's list, which becomes an array only once however often that is asked for."""

    @cached_property
    def _array(self) -> Array:
        return np.array(self[:])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype)


class Reader:
    """Attributes:
    constants: Those of every graph that has been read, by their unique names.
    stubs: The name that the file has for each tensor that was taken out of it.
    counts: How many nodes there are of each kind.
    problems: For each reason why a tensor cannot be used, those tensors.
    """

    def __init__(self, functions: Any = (), caller: str = "") -> None:
        """`caller` is the label for every node, if they all stand for one standard operator."""
        self._functions = {(domain_of(f), f.name, f.overload): f for f in functions}
        self._caller, self._taken = caller, {""}
        self.constants: dict[str, Array | Stub] = {}
        self.stubs: dict[Stub, str] = {}
        self.counts = Counter[str]()
        self.problems: dict[str, list[str]] = {}

    def graph(
        self, message: Any, outer: Scope, opsets: Mapping[str, int], given: Mapping[str, Any]
    ) -> Graph:
        """`given` has the attributes of the node that called the function that this is part of."""
        stored = {each.name: each for each in message.initializer}
        sparse = {each.values.name: each for each in message.sparse_initializer}
        # An input of the main graph that has an initializer is a weight. A body's is always fed.
        fed = [x for x in message.input if outer or not (x.name in stored or x.name in sparse)]
        scope = {"": "", **outer}
        inputs = [info(each, self._define(each.name, scope)) for each in fed]
        for name in sorted(stored.keys() - {each.name for each in fed}):
            self.constants[self._define(name, scope)] = self._tensor(stored[name], name)
        for name, each in sparse.items():
            self.constants[self._define(name, scope)] = self._sparse(each)
        nodes = self.nodes(message.node, scope, opsets, given)
        if missing := [each.name for each in message.output if each.name not in scope]:
            raise LoadError(f"nothing defines the output {missing[0]!r}")
        outputs = [info(each, scope[each.name]) for each in message.output]
        return Graph(_in_order(nodes), inputs, outputs, message if outer else None)

    def nodes(
        self, messages: Any, scope: Scope, opsets: Mapping[str, int], given: Mapping[str, Any]
    ) -> list[Node]:
        messages = list(messages)  # of which not every exporter sorts
        every = [[self._define(name, scope) for name in each.output] for each in messages]
        nodes = []
        for message, outputs in zip(messages, every, strict=True):
            kind, domain = message.op_type, domain_of(message)
            label = self._caller or f"the {kind} node {message.name or [*outputs, ''][0]!r}"
            try:
                inputs = [scope[name] for name in message.input]
            except KeyError as error:
                raise LoadError(f"{label} reads {error}, which nothing defines") from None
            node = Node(kind, inputs, outputs, {}, domain, opsets.get(domain, 0), label)
            for each in message.attribute:
                self._attribute(node, each, scope, opsets, given)
            self.counts[kind] += 1
            if self._functions and (body := self._functions.get((domain, kind, message.overload))):
                nodes += self.inlined(body, node, opsets)
            elif kind == "Constant" and not domain and (value := _constant(node)) is not None:
                self.constants[outputs[0]] = value
            else:
                nodes.append(node)
        return nodes

    def inlined(self, function: Any, call: Node, opsets: Mapping[str, int]) -> list[Node]:
        defaults = Node("", [], [""])
        for each in function.attribute_proto:
            self._attribute(defaults, each, {"": ""}, opsets, {})
        scope = dict.fromkeys(["", *function.input], "")
        scope.update(zip(function.input, call.inputs, strict=False))
        self._taken.update(call.inputs, call.outputs)
        given, opsets = defaults.attributes | call.attributes, {**opsets, **opsets_of(function)}
        nodes = self.nodes(function.node, scope, opsets, given)
        pairs = zip(function.output, call.outputs, strict=False)
        ends = ((scope.get(own, ""), outer) for own, outer in pairs if outer)
        return nodes + [Node("Identity", [a], [b], opset=1, label=call.label) for a, b in ends]

    def _define(self, name: str, scope: Scope) -> str:
        unique = name
        while name and unique in self._taken:
            unique = f"{unique}#{len(self._taken)}"
        self._taken.add(unique)
        scope[name] = unique
        return unique

    def _attribute(
        self,
        node: Node,
        message: Any,
        scope: Scope,
        opsets: Mapping[str, int],
        given: Mapping[str, Any],
    ) -> None:
        if reference := message.ref_attr_name:
            if (value := given.get(reference)) is None:
                return
            node.settings += repr(value.tolist() if hasattr(value, "flat") else value).encode()
            node.settings += str(getattr(value, "dtype", "")).encode()
        elif message.type == message.GRAPH:
            value = self.graph(message.g, scope, opsets, given)
        else:
            value = self._value(message, node)
        node.attributes[message.name] = value
        if isinstance(value, Graph):
            node.graphs += (message.name,)
        elif node.kind != "Constant":
            node.settings += message.SerializeToString()

    def _value(self, message: Any, node: Node) -> Any:
        match message.type:
            case message.INT:
                return message.i
            case message.INTS:
                return Listed(message.ints)
            case message.TENSOR:
                return self._tensor(message.t, [*node.outputs, ""][0])
            case message.FLOAT:
                return message.f
            case message.FLOATS:
                return Listed(message.floats)
            case message.STRING:
                return message.s.decode()
            case message.STRINGS:
                return Listed(map(bytes.decode, message.strings))
            case message.SPARSE_TENSOR:
                return self._sparse(message.sparse_tensor)
            case message.TYPE_PROTO:
                return _kind_of(message.tp)
        raise LoadError(f"{node.label} has the attribute {message.name!r}, of an unknown type")

    def _tensor(self, tensor: Any, name: str) -> Any:
        number, shape = tensor.data_type, tuple(tensor.dims)
        if number not in DTYPES and number != STRING:
            reason = f"PJRT has no arrays of {element_name(number).upper()}"
            self.problems.setdefault(reason, []).append(f"the tensor {name!r}")
            return np.zeros(0)
        if tensor.data_location:
            places = [each.value for each in tensor.external_data if each.key == "index"]
            if number == STRING or not (places and places[0].isdecimal()):
                raise LoadError(f"the tensor {name!r} has external data in an unusual place")
            self.stubs[stub := Stub(int(places[0]), shape, DTYPES[number])] = name
            return stub
        try:
            return _elements(tensor).reshape(shape)
        except (ValueError, TypeError) as error:
            raise LoadError(f"the tensor {name!r} is damaged: {error}") from None

    def _sparse(self, sparse: Any) -> Array:
        name = sparse.values.name
        values, places = self._tensor(sparse.values, name), self._tensor(sparse.indices, name)
        try:
            dense = np.zeros(sparse.dims, values.dtype)
            where = np.unravel_index(places, dense.shape) if places.ndim == 1 else tuple(places.T)
            dense[where] = values
        except (ValueError, TypeError, IndexError, AttributeError, MemoryError) as error:
            raise LoadError(f"the sparse tensor {name!r} is damaged: {error}") from None
        return dense


def _elements(tensor: Any) -> Array:
    if (number := tensor.data_type) == STRING:
        return np.array([each.decode() for each in tensor.string_data], object)
    if BY_DTYPE[DTYPES[number]].bits >= 8 and tensor.HasField("raw_data"):
        return np.frombuffer(tensor.raw_data, DTYPES[number])
    if number in _FIELDS:
        return np.array(getattr(tensor, _FIELDS[number]), DTYPES[number])
    import onnx  # for the rarer encodings

    return np.asarray(onnx.numpy_helper.to_array(tensor))


def _constant(node: Node) -> Any:
    """Returns the value of a Constant node, or None if the node is malformed."""
    if len(node.attributes) != 1 or len(node.makes()) != 1:
        return None
    ((name, value),) = node.attributes.items()
    if isinstance(value, np.ndarray | Stub):
        return value
    dtype = _CONSTANTS.get(name.removeprefix("value_").removesuffix("s"))
    return dtype and np.array(value, dtype)


def _kind_of(type: Any) -> str:
    which = type.WhichOneof("value")
    if which == "optional_type":
        return _kind_of(type.optional_type.elem_type) or OPTIONAL
    if which in ("sequence_type", "map_type"):
        return SEQUENCE if which == "sequence_type" else MAP
    return TEXT if type.tensor_type.elem_type == STRING else ""


def info(value: Any, name: str) -> Info:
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
    shape = shape if tensor.HasField("shape") else ANY_RANK
    return Info(name, _kind_of(value.type), DTYPES.get(tensor.elem_type), shape)


def _in_order(nodes: list[Node]) -> list[Node]:
    makers = {name: at for at, node in enumerate(nodes) for name in node.makes()}
    needs = [[makers[name] for name in node.reads() if name in makers] for node in nodes]
    if all(each < at for at, earlier in enumerate(needs) for each in earlier):
        return nodes
    try:
        order = graphlib.TopologicalSorter(dict(enumerate(needs))).static_order()
        return [nodes[at] for at in order]
    except graphlib.CycleError as error:
        raise LoadError(f"its graph has a cycle through {nodes[error.args[1][0]].label}") from None


def parse(skeleton: bytes) -> Any:
    from google.protobuf.message import DecodeError

    try:
        model = classes().ModelProto.FromString(skeleton)
    except DecodeError as error:
        raise LoadError(f"it is a truncated or damaged ONNX file: {error}") from None
    if not model.graph.output or not model.opset_import:
        raise LoadError("it is a truncated or damaged ONNX file: it has no outputs or no opset")
    return model


def read(model: Any) -> tuple[Graph, Reader]:
    reader = Reader(model.functions)
    return reader.graph(model.graph, {}, {"com.microsoft": 1, **opsets_of(model)}, {}), reader
