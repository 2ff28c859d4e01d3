"""Walks a graph, and calls the function of each operator on known or traced values."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from pjrtctx._graph import functions, interface, precision
from pjrtctx._graph.graph import Graph, Model, Node, Stub, names
from pjrtctx._graph.operators import TABLE
from pjrtctx._graph.operators.table import MICROSOFT, STATIC, Body, Context, Operator
from pjrtctx._graph.traced import control, counts, jnp, lax, ranges  # noqa: F401 (two fill STATIC)
from pjrtctx._graph.traced.arrays import Ranged, padded, poisoned
from pjrtctx._graph.traced.context import Trace, TracedContext
from pjrtctx._graph.traced.repeats import Repeats
from pjrtctx._graph.values import Unknown, Value, is_known
from pjrtctx._graph.varying import sizes, symbolic
from pjrtctx._graph.varying.ledger import NeedsExact
from pjrtctx._graph.varying.sizes import Dim
from pjrtctx._graph.varying.symbolic import Symbolic
from pjrtctx._types.errors import CompileError, Error

MAX_FOLDED = 2**16  # elements; anything larger is computed by the program, and not stored in it

TRACED = interface.Implementation(jnp, lax, ranges)

Values = dict[str, Value]


class Translator:
    """Translates one stage once.

    Attributes:
        work: The number of elements that the nodes produce.
        latest: The node of the stage itself that is being translated.
    """

    def __init__(self, trace: Trace, weights: Mapping[int, Value], poisons: bool) -> None:
        self._trace, self._weights, self._poisons = trace, weights, poisons
        self._lost: set[int] = set()  # the sizes that have gone into arithmetic with no rule
        self._repeats, self._depth = Repeats(), 0
        self.work: Dim = 0
        self.latest: Node | None = None

    def run(self, model: Model, inputs: Sequence[Value]) -> list[Value]:
        try:
            return list(map(symbolic.traced, self._model(model, inputs)))
        except Unknown as unknown:
            if not self._lost:
                raise
            raise NeedsExact(self._lost, unknown.node) from None

    def _model(self, model: Model, inputs: Sequence[Value]) -> list[Value]:
        values = {name: self._resolved(model.constants[name]) for name in model.graph.free}
        return self._graph(model.graph, values, *inputs)

    def _resolved(self, value: Any) -> Value:
        return self._weights[value.number] if isinstance(value, Stub) else value

    def _graph(self, graph: Graph, values: Values, *inputs: Value) -> list[Value]:
        values.update(zip(names(graph.inputs), inputs, strict=False))
        for node in graph.nodes:
            given = [values[name] if name else None for name in node.inputs]
            self.latest, self._depth = self.latest if self._depth else node, self._depth + 1
            try:
                self._node(node, given, values)
            except (Unknown, NeedsExact) as need:
                need.node = need.node or node.label
                raise
            except Error:
                raise
            except Exception as error:  # whatever NumPy or JAX has against the node's inputs
                if varying := _sources(given):  # exact sizes give a result, or a clearer error
                    raise NeedsExact(varying, node.label) from error
                reason = str(error).partition("\n")[0][:500] or type(error).__name__
                raise CompileError(f"cannot translate {node.label}: {reason}") from error
            finally:
                self._depth -= 1
        return [precision.narrowed(values[each.name], each.dtype) for each in graph.outputs]

    def _node(self, node: Node, inputs: list[Value], values: Values) -> None:
        apply, platform = partial(self._apply, node, values), self._trace.platform
        if node.kind != "Identity" and any(map(precision.is_narrow, inputs)):
            operator = TABLE.get((node.domain, node.kind))
            # TF32 has all the digits of a narrow float.
            with jax.default_matmul_precision("default") if platform == "cuda" else nullcontext():
                results = precision.in_float32(operator, node, inputs, apply, platform == "cpu")
        else:
            results = apply(*inputs)
        for output, result in zip(node.outputs, results, strict=False):
            if is_known(result):
                result = None if result is None else np.asarray(result)
            elif isinstance(held := precision.held(result), Ranged | jax.Array):
                self.work += padded(held).size if sizes.is_counted(held.size) else held.size
                if self._poisons and isinstance(result, precision.Widened):
                    result = replace(result, value=poisoned(held))
                elif self._poisons:
                    result = poisoned(result)
            values[output] = result

    def _apply(self, node: Node, values: Values, *inputs: Value) -> Sequence[Value]:
        if (operator := TABLE.get((node.domain, node.kind))) is None:
            given = [x for x, name in zip(inputs, node.inputs, strict=True) if name]
            body = functions.standard_body(node, functions.definition(node, inputs))
            results = iter(self._model(body, given))
            return [next(results) if name else None for name in node.outputs]
        attributes = {
            name: Body(x, partial(self._graph, x, values))
            if name in node.graphs
            else self._resolved(x)
            for name, x in node.attributes.items()
        }
        context = TracedContext(node, node.opset, self._trace)
        operate = partial(self._operate, operator, attributes, context)
        if node.domain != MICROSOFT or all(map(is_known, inputs)):
            return operate(*inputs)
        return self._repeats.call(node.form, operate, inputs, context)

    def _operate(
        self, operator: Operator, attributes: dict[str, Any], context: TracedContext, *inputs: Value
    ) -> Sequence[Value]:
        call = partial(_folded_or_traced, operator, attributes, context)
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


def _folded_or_traced(
    operator: Operator, attributes: dict[str, Any], context: TracedContext, *inputs: Value
) -> Sequence[Value]:
    """What is small and known is interpreted, so that it stays known."""
    node = context.node
    if all(map(is_known, inputs)) and not operator.is_structural:
        if all(each is None or each.size <= MAX_FOLDED for each in inputs):
            with interface.using(interface.INTERPRETED), np.errstate(all="ignore"):
                results = operator.bound(attributes, Context(node, node.opset))(*inputs)
                if all(each is None or each.size <= MAX_FOLDED for each in results):
                    return [each if each is None else np.asarray(each) for each in results]
        inputs = tuple(
            each if each is None or at in operator.known else jnp.asarray(each)
            for at, each in enumerate(inputs)
        )
    return STATIC.get((node.domain, node.kind), operator).bound(attributes, context)(*inputs)


def _sources(values: Sequence[Value]) -> set[int]:
    """Returns the varying sizes that these values have or hold."""
    found: set[int] = set()
    for value in map(precision.held, values):
        if isinstance(value, list):
            found |= _sources(value)
        elif isinstance(value, Ranged | Symbolic):
            found |= sizes.sources(value.shape if isinstance(value, Ranged) else value.items.flat)
    return found
