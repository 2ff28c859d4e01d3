"""Walks a graph, and calls the function of each operator on known or traced values."""

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import onnx

from pjrtctx._compiler.spec import CompileSpec
from pjrtctx._formats.onnx import functions, operators, precision
from pjrtctx._formats.onnx.element_types import DTYPES
from pjrtctx._formats.onnx.graphs import in_order, label, opsets_of, tensor_index
from pjrtctx._formats.onnx.operators.table import MICROSOFT, Operator
from pjrtctx._formats.onnx.ranges import jnp, sizes, symbolic
from pjrtctx._formats.onnx.ranges.arrays import Ranged, padded, poisoned
from pjrtctx._formats.onnx.ranges.ledger import Ledger, NeedsExact
from pjrtctx._formats.onnx.ranges.sizes import Dim, Size
from pjrtctx._formats.onnx.ranges.symbolic import Symbolic
from pjrtctx._formats.onnx.repeats import Repeats
from pjrtctx._formats.onnx.values import PASSED, Unknown, Value, is_known
from pjrtctx._types.errors import CompileError, Error

MAX_FOLDED = 2**16  # elements; anything larger is computed by the program, and not stored in it


@dataclass(frozen=True)
class Scope:
    values: ChainMap[str, Value]
    opsets: Mapping[str, int]
    attributes: Mapping[str, Any]  # of the node that called the function that this is part of
    caller: str | None = None  # the standard operator that this is part of, for messages


class Translator:
    """Translates one model once.

    Attributes:
        checks: The message for each check that the program makes as it runs.
        status: The lowest index of a check that has failed, or `PASSED`.
        work: The number of elements that the nodes produce.
    """

    def __init__(
        self,
        model: Any,
        tensors: Mapping[int, Value],
        ledger: Ledger,
        platform: str,
        is_eager: bool,
        poisons: bool,
        spec: CompileSpec,
    ) -> None:
        """With `is_eager`, JAX computes what NumPy cannot from known values, which is slow."""
        self._model, self._tensors, self._is_eager = model, tensors, is_eager
        self._functions, self._poisons = functions.local_functions(model), poisons
        self._lost: set[int] = set()  # the sizes that have gone into arithmetic with no rule
        self.ledger, self._repeats = ledger, Repeats()
        ledger.tells_kernels = spec.instruction_set is not None
        self.has_float64, self.on_cpu = platform != "tpu", platform == "cpu"
        self._has_tf32 = platform == "cuda"  # which has all the digits of a narrow float
        self.checks: list[str] = []
        self.status: Value = PASSED
        self.work: Dim = 0

    def run(self, inputs: Sequence[Value]) -> list[Value]:
        graph = self._model.graph
        named = dict(zip((each.name for each in graph.input), inputs, strict=True))
        try:
            results = self._graph(graph, Scope(ChainMap(named), opsets_of(self._model), {}))
        except Unknown as unknown:
            if not self._lost:
                raise
            raise NeedsExact(self._lost, unknown.node) from None
        return [symbolic.traced(each) for each in results]

    def _graph(self, graph: Any, scope: Scope) -> list[Value]:
        for tensor in getattr(graph, "initializer", ()):
            if tensor.name not in scope.values.maps[0]:
                scope.values[tensor.name] = self._tensor(tensor)
        for sparse in getattr(graph, "sparse_initializer", ()):
            scope.values[sparse.values.name] = self._sparse(sparse)
        for node in in_order(graph):
            name = scope.caller or label(node)
            inputs = [scope.values[each] if each else None for each in node.input]
            try:
                self._node(node, inputs, scope, name)
            except (Unknown, NeedsExact) as need:
                need.node = need.node or name
                raise
            except Error:
                raise
            except Exception as error:  # whatever NumPy or JAX has against the node's inputs
                if varying := _sources(inputs):  # exact sizes give a result, or a clearer error
                    raise NeedsExact(varying, name) from error
                reason = str(error).partition("\n")[0][:500] or type(error).__name__
                raise CompileError(f"cannot translate {name}: {reason}") from error
        types = (DTYPES.get(each.type.tensor_type.elem_type) for each in graph.output)
        results = (scope.values[each.name] for each in graph.output)
        return list(map(precision.narrowed, results, types))

    def _node(self, node: Any, inputs: list[Value], scope: Scope, name: str) -> None:
        results = self._in_float32(node, inputs, scope, name)
        if any(node.output[len(results) :]):
            raise ValueError(f"only its first {len(results)} outputs are supported")
        for output, result in zip(node.output, results, strict=False):
            if is_known(result):
                result = None if result is None else np.asarray(result)
            elif isinstance(held := precision.held(result), Ranged | jax.Array):
                self.work += padded(held).size if sizes.is_counted(held.size) else held.size
                if self._poisons and isinstance(result, precision.Widened):
                    result = replace(result, value=poisoned(held))
                elif self._poisons:
                    result = poisoned(result)
            scope.values[output] = result

    def _in_float32(
        self, node: Any, inputs: list[Value], scope: Scope, name: str
    ) -> Sequence[Value]:
        domain, kind, _ = key = functions.key_of(node)
        if (
            key in self._functions
            or kind == "Identity"
            or not any(map(precision.is_narrow, inputs))
        ):
            return self._apply(node, inputs, scope, name)
        operator = operators.TABLE.get((domain, kind))
        given = precision.operands(operator, kind, inputs, scope.opsets.get(domain, 0), self.on_cpu)
        with jax.default_matmul_precision("default") if self._has_tf32 else nullcontext():
            results = self._apply(node, given, scope, name)
        named = {each.name: each.i for each in node.attribute}
        stated = named.get("to") or named.get("output_dtype")
        if kind == "Cast" and DTYPES.get(stated or 0) == inputs[0].dtype:
            return inputs
        if stated or (operator and operator.is_structural):
            return results
        results = precision.labelled(results, inputs)
        if self.on_cpu or precision.stays_wide(operator, node, inputs):
            return results
        # A later result, such as a mean or a state, may be float32 by the operator's definition.
        return [*map(precision.narrowed, results[:1]), *results[1:]]

    def _apply(self, node: Any, inputs: list[Value], scope: Scope, name: str) -> Sequence[Value]:
        given = {
            each.name: scope.attributes.get(each.ref_attr_name) if each.ref_attr_name else each
            for each in node.attribute
        }
        given = {key: each for key, each in given.items() if each is not None}
        domain, kind, _ = key = functions.key_of(node)
        if key not in self._functions and (operator := operators.TABLE.get((domain, kind))):
            count = max((at + 1 for at, output in enumerate(node.output) if output), default=0)
            context = Context(self, name, scope.opsets[domain], count, len(node.output))
            attributes = {key: self._attribute(each, scope) for key, each in given.items()}
            if domain != MICROSOFT or all(map(is_known, inputs)):
                return self._operate(operator, inputs, attributes, context)
            what = kind, count, *(each.SerializeToString() for each in given.values() if each)
            return self._repeats.call(
                what,
                lambda *own: tuple(self._operate(operator, list(own), attributes, context)),
                inputs,
                context,
            )
        if (body := self._functions.get(key)) is None:
            resolved = onnx.helper.make_node(kind, node.input, node.output, domain=domain)
            for key_name, each in given.items():
                resolved.attribute.add().CopyFrom(each)
                resolved.attribute[-1].name = key_name
            body = functions.standard_body(resolved, scope.opsets[domain], inputs)
            scope = replace(scope, caller=name)
        values = dict.fromkeys(body.input) | dict(zip(body.input, inputs, strict=False))
        defaults = {each.name: each for each in body.attribute_proto}
        opsets = {**scope.opsets, **opsets_of(body)}
        wanted = onnx.GraphProto(node=body.node)
        self._graph(
            wanted, inner := Scope(ChainMap(values), opsets, defaults | given, scope.caller)
        )
        return [inner.values.get(each) for each in body.output]

    def _operate(
        self,
        operator: Operator,
        inputs: list[Value],
        attributes: dict[str, Any],
        context: "Context",
    ) -> Sequence[Value]:
        def call(*inputs: Value) -> tuple[Value, ...]:
            arrays = [each for each in inputs if each is not None]
            is_small = all(is_known(each) and each.size <= MAX_FOLDED for each in arrays)
            if is_small and operator.folds:
                with np.errstate(all="ignore"):
                    results = operator(inputs, attributes, context, np)
                if all(
                    each.size <= MAX_FOLDED if is_known(each) else not self._is_eager
                    for each in results
                ):
                    return results
            is_eager = is_small and self._is_eager and not operator.is_structural
            with jax.ensure_compile_time_eval() if is_eager else nullcontext():
                if all(map(is_known, arrays)) and not operator.is_structural:
                    inputs = tuple(
                        each if each is None or at in operator.known else jnp.asarray(each)
                        for at, each in enumerate(inputs)
                    )
                results = operator(inputs, attributes, context, jnp)
            return jax.tree.map(np.asarray, results) if is_eager else results

        for position in operator.known:
            context.known(inputs[position] if position < len(inputs) else None)
        if operator.is_structural or not any(isinstance(each, Symbolic) for each in inputs):
            return call(*inputs)
        if all(isinstance(each, Symbolic) or is_known(each) for each in inputs):
            if operator.name in symbolic.MOVED:
                if results := symbolic.moved(operator.name, inputs, call):
                    return results
            elif (result := symbolic.computed(operator.name, inputs, attributes)) is not None:
                return [result]
            self._lost |= _sources([x for at, x in enumerate(inputs) if at not in operator.known])
        return call(
            *(x if at in operator.known else symbolic.traced(x) for at, x in enumerate(inputs))
        )

    def _attribute(self, attribute: Any, scope: Scope) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.GraphProto):
            return Subgraph(value, lambda values: self._graph(value, _inside(scope, values)))
        if isinstance(value, onnx.TensorProto):
            return self._tensor(value)
        if isinstance(value, onnx.SparseTensorProto):
            return self._sparse(value)
        if attribute.type == onnx.AttributeProto.STRINGS:
            return [each.decode() for each in value]
        return value.decode() if isinstance(value, bytes) else value

    def _tensor(self, tensor: Any) -> Value:
        if tensor.data_type not in DTYPES:
            raise CompileError(f"the tensor {tensor.name!r} has an element type that PJRT lacks")
        if (index := tensor_index(tensor)) is not None:
            return self._tensors[index]
        if tensor.data_location:  # which onnx would look for in the current folder
            raise CompileError(f"the tensor {tensor.name!r} has external data in an unusual place")
        try:
            return onnx.numpy_helper.to_array(tensor)
        except (ValueError, TypeError) as error:
            raise CompileError(f"the tensor {tensor.name!r} is damaged: {error}") from None

    def _sparse(self, sparse: Any) -> Value:
        values, places = self._tensor(sparse.values), self._tensor(sparse.indices)
        dense = np.zeros(sparse.dims, values.dtype)
        dense[np.unravel_index(places, dense.shape) if places.ndim == 1 else tuple(places.T)] = (
            values
        )
        return dense


@dataclass(frozen=True)
class Subgraph:
    """An attribute that is a graph, as a function of its inputs."""

    graph: Any
    _run: Callable[[dict[str, Value]], list[Value]]

    def __call__(self, *inputs: Value) -> list[Value]:
        names = (each.name for each in self.graph.input)
        return self._run(dict(zip(names, inputs, strict=False)))


@dataclass(frozen=True)
class Context:
    """What an operator's function can ask about its node, and do beyond computing results."""

    translator: Translator
    name: str
    opset: int
    outputs: int  # up to the last one that has a name
    declared_outputs: int

    def known(self, value: Value) -> Any:
        if not is_known(value) and not isinstance(value, Symbolic):
            raise Unknown
        return value

    def count(self, value: Value, bound: int) -> Dim:
        """Returns the size of an axis that the program works out from its data."""
        ledger = self.translator.ledger
        return Size(ledger, {(ledger.count(value, bound),): 1}) if bound else 0

    def require(self, holds: Value, complaint: str) -> None:
        """Makes a run fail unless every element of `holds` is true."""
        if is_known(holds):
            if not holds.all():
                raise ValueError(complaint)
            return
        translator = self.translator
        failed = jnp.where(holds.all(), PASSED, np.int32(len(translator.checks)))
        translator.status = jnp.minimum(translator.status, failed)
        translator.checks.append(f"{self.name}: {complaint}")

    def nested(
        self, status: Value, function: Callable[..., Any], *inputs: Value
    ) -> tuple[Value, Any]:
        """Calls `function` inside a branch or a loop, from which the status must be carried out."""
        translator = self.translator
        outer, translator.status = translator.status, status
        try:
            results = function(*inputs)
            return jnp.asarray(translator.status), results
        finally:
            translator.status = outer


def _inside(scope: Scope, values: dict[str, Value]) -> Scope:
    return replace(scope, values=scope.values.new_child(values))


def _sources(values: Sequence[Value]) -> set[int]:
    """Returns the varying sizes that these values have or hold."""
    found: set[int] = set()
    for value in map(precision.held, values):
        if isinstance(value, list):
            found |= _sources(value)
        elif isinstance(value, Ranged | Symbolic):
            found |= sizes.sources(value.shape if isinstance(value, Ranged) else value.items.flat)
    return found
