"""Cuts a graph into the steps of a plan, from the graph alone. A helper process runs this."""

import base64
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import onnx

from pjrtctx._formats.onnx import description, kinds, operators, passes, schedule
from pjrtctx._formats.onnx.graphs import (
    OWN,
    attributes_of,
    label,
    makes,
    reads,
    subgraphs,
    tensor_index,
    tensors_in,
)
from pjrtctx._formats.onnx.schedule import Schedule
from pjrtctx._formats.onnx.steps import APART, ON_HOST, TOGETHER, Append, Outline, Step
from pjrtctx._types.errors import CompileError
from pjrtctx._types.spec import ANY_RANK

_LISTS = (kinds.SEQUENCE, kinds.OPTIONAL)


def outline(skeleton: bytes, way: int) -> list[Outline]:
    model = passes.prepared(description.parse(skeleton))
    graph = model.graph
    inputs, outputs = (tuple(each.name for each in side) for side in (graph.input, graph.output))
    # A sequence costs nothing inside a stage, but it cannot enter or leave one.
    for holds_sequences in (True, False)[way > TOGETHER :]:
        planner = _Planner(model, way, holds_sequences)
        steps = planner.steps(outputs)
        ends = (n for step in steps if step.kind == "stage" for n in (*step.inputs, *step.outputs))
        if not any(planner.schedule.kinds.get(name) in _LISTS for name in ends):
            break
    return [Outline(inputs, outputs, tuple(steps))]


class _Planner:
    def __init__(self, model: Any, way: int, holds_sequences: bool) -> None:
        self._model, self._way, graph = model, way, model.graph
        self.schedule = Schedule(graph, way, holds_sequences)
        self._nodes = list(graph.node)
        self._inputs = {each.name: each for each in graph.input}
        self._declared = {each.name: each for each in (*graph.output, *graph.input)}
        self._tensors = {each.name: each for each in graph.initializer}
        self._sparse = {each.values.name: each for each in graph.sparse_initializer}

    def steps(self, outputs: Sequence[str]) -> list[Step]:
        """Works backwards, since a stage returns only what later steps read."""
        plan, steps, wanted = self.schedule, list[Step](), dict.fromkeys(outputs)
        is_whole = not plan.alone and max(plan.turns.values(), default=0) <= 1
        if is_whole and not any(plan.kinds.get(name) for name in (*self._inputs, *outputs)):
            return [self._stage(1, outputs, list(self._inputs))]
        for turn in range(max([*plan.turns.values(), 1]), -1, -1):
            if turn % 2:
                made = [name for name in wanted if plan.turns[name] == turn]
                made += [name for name in wanted if turn == 1 and name in self._sparse]
                found = [self._stage(turn, made)] if made else []
            else:
                found = [self._alone(node) for node in plan.alone[turn]]
            steps[:0] = found
            wanted |= dict.fromkeys(name for step in found for name in step.inputs)
        return [*(self._constant(name) for name in wanted if name in self._tensors), *steps]

    def _stage(self, turn: int, outputs: Sequence[str], inputs: Sequence[str] = ()) -> Step:
        plan, needed = self.schedule, set[str]()
        pending = list(outputs)
        while pending:
            name = pending.pop()
            is_own = plan.turns[name] == turn or plan.is_copied(name)
            if is_own and name in plan.makers and name not in needed | plan.cuts[turn]:
                needed.add(name)
                pending += reads(plan.makers[name])
        nodes = [node for node in self._nodes if needed.intersection(node.output)]
        reason = plan.reasons.get(turn, "it follows a step on the host" * (turn > 1))
        return self._compiled(nodes, inputs, outputs, reason, self._way + 1)

    def _compiled(
        self, nodes: list[Any], inputs: Sequence[str], outputs: Sequence[str], reason: str, way: int
    ) -> Step:
        free = _free(nodes, outputs)
        inputs = inputs or [name for name in free if not self._is_stored(name)]
        levels = self.schedule.levels
        wished = (name for node in nodes for name in schedule.wishes(node))
        known = [name for node in nodes for name in schedule.known_operands(node)]
        known += [name for name in wished if levels.get(name) == schedule.SIZES]
        known = list(schedule.origins(known, nodes))
        model = self._extracted(nodes, inputs, outputs, free)
        for each in model.graph.input:
            each.doc_string = schedule.KEY * (each.name in known)
        tables = [self._tensors[name] for name in known if name in self._tensors]
        tables += tensors_in(onnx.GraphProto(node=[n for n in nodes if n.domain == "ai.onnx.ml"]))
        return Step(
            "stage",
            f"{len(nodes)} nodes" if len(nodes) != 1 else label(nodes[0]),
            reason,
            tuple(inputs),
            tuple(outputs),
            (_text(model),),
            weights=_numbers(tensors_in(model)),
            keys=tuple(at for at, name in enumerate(inputs) if name in known),
            known_weights=_numbers(tables),
            shapes=tuple(
                description.spec_of(self._inputs[name]).shape if name in self._inputs else ANY_RANK
                for name in inputs
            ),
            appends=tuple(_appends(nodes, inputs, outputs)),
            fallback=way if way <= ON_HOST and any(map(_may_be_unsteady, nodes)) else None,
            exact_nodes=tuple(label(n) for n in nodes if n.op_type in operators.EXACT_SIZES),
        )

    def _alone(self, node: Any) -> Step:
        kind, graphs, needs_host = node.op_type, subgraphs(node), self.schedule.needs_host(node)
        if kind == "Loop" and self._way == APART and not needs_host:
            reason = "a loop is compiled by itself"
            return self._compiled([node], (), makes(node), reason, ON_HOST)
        reason = "it handles text, a sequence, a map or a random seed"
        outputs, attributes = tuple(node.output), attributes_of(node)
        if not graphs:
            model = self._extracted(
                [node], [n for n in dict.fromkeys(node.input) if n], makes(node)
            )
            plain = json.dumps(attributes, default=_plain)
            ends, weights = (tuple(node.input), outputs), _numbers(tensors_in(model))
            return Step("host", label(node), reason, *ends, (_text(model),), weights, kind, plain)
        if kind not in ("If", "Loop", "SequenceMap"):
            raise CompileError(f"cannot translate {label(node)}: its body needs the host")
        if kind == "If":
            graphs = [attributes["then_branch"], attributes["else_branch"]]
        given = [*node.input, "", ""][: max(len(node.input), 2 * (kind == "Loop"))]
        free = [name for each in graphs for name in _free(each.node, _names(each.output), each)]
        captured = [name for name in dict.fromkeys(free) if not self._is_stored(name)]
        return Step(
            kind,
            label(node),
            reason if needs_host else "its shapes or its path depend on data",
            (*given, *captured),
            outputs,
            tuple(_text(self._lifted(each, node, captured, free)) for each in graphs),
            attributes=json.dumps(_body_types(graphs[0])),
            captured=len(captured),
        )

    def _constant(self, name: str) -> Step:
        tensor, reason = self._tensors[name], "a step on the host reads it"
        value, weights = json.dumps({"value": tensor}, default=_plain), _numbers([tensor])
        return Step("host", repr(name), reason, (), (name,), (), weights, "Constant", value)

    def _is_stored(self, name: str) -> bool:
        return name in self._tensors or name in self._sparse

    def _extracted(
        self,
        nodes: Iterable[Any],
        inputs: Sequence[str],
        outputs: Sequence[str],
        stored: Iterable[str] = (),
    ) -> Any:
        """Returns a model of these nodes, with the initializers among `stored`."""
        whole, stored = self._model, list(dict.fromkeys(stored))
        graph = onnx.GraphProto(
            node=nodes,
            input=map(self._typed, inputs),
            output=map(self._typed, outputs),
            initializer=[self._tensors[name] for name in stored if name in self._tensors],
            sparse_initializer=[self._sparse[name] for name in stored if name in self._sparse],
        )
        fields = {"opset_import": whole.opset_import, "functions": whole.functions}
        return onnx.ModelProto(ir_version=whole.ir_version, graph=graph, **fields)

    def _typed(self, name: str) -> Any:
        if name in self._declared:
            return onnx.ValueInfoProto(name=name, type=self._declared[name].type)
        return onnx.ValueInfoProto(
            name=name, type=kinds.type_for(self.schedule.kinds.get(name, ""))
        )

    def _lifted(self, body: Any, node: Any, captured: Sequence[str], free: Sequence[str]) -> Any:
        """Returns a subgraph as a model, which takes what it captures after its own inputs."""
        model = self._extracted(body.node, captured, (), free)
        graph = model.graph
        for at, each in enumerate(body.input):
            graph.input.insert(at, each)
            given = node.input[at] if node.op_type == "Loop" and 2 <= at < len(node.input) else ""
            if kind := self.schedule.kinds.get(given):
                graph.input[at].type.CopyFrom(kinds.type_for(kind))
        graph.output.extend(body.output)
        graph.initializer.extend(body.initializer)
        graph.sparse_initializer.extend(body.sparse_initializer)
        return model


def _numbers(tensors: Iterable[Any]) -> tuple[int, ...]:
    """Returns the numbers of those tensors that were taken out of the skeleton."""
    return tuple(sorted({index for index in map(tensor_index, tensors) if index is not None}))


def _names(values: Iterable[Any]) -> list[str]:
    return [each.name for each in values]


def _free(nodes: Sequence[Any], outputs: Sequence[str], body: Any = None) -> list[str]:
    """Returns the values that some nodes take from outside, in the order of their first use."""
    own = {name for node in nodes for name in node.output}
    if body is not None:
        own.update(_names([*body.input, *body.initializer]))
        own.update(each.values.name for each in body.sparse_initializer)
    read = [*(name for node in nodes for name in reads(node)), *outputs]
    return [name for name in dict.fromkeys(read) if name not in own]


def _text(model: Any) -> str:
    return base64.b64encode(model.SerializeToString(deterministic=True)).decode()


def _plain(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        if (index := tensor_index(value)) is not None:
            return {"number of a weight": index}
        array = onnx.numpy_helper.to_array(value)
        return {"dtype": array.dtype.name, "shape": array.shape, "items": array.ravel().tolist()}
    return value.decode() if isinstance(value, bytes) else None


def _body_types(body: Any) -> dict[str, Any]:
    """A loop needs the ranks of its index and its condition, and shapes for empty scan outputs."""
    outputs = map(description.spec_of, body.output)
    return {
        "ranks": [len(each.type.tensor_type.shape.dim) for each in body.input[:2]],
        "outputs": [(each.dtype.name, each.shape) for each in outputs],
    }


def _appends(
    nodes: Sequence[Any], inputs: Sequence[str], outputs: Sequence[str]
) -> Iterator[Append]:
    for node in nodes:
        pairs: Iterable[tuple[str, str]] = ()
        if node.op_type == "GroupQueryAttention":
            pairs, axis = zip(node.input[3:5], node.output[1:3], strict=False), 2
        elif (node.domain, node.op_type) == (OWN, "Append"):
            pairs, axis = [(node.input[0], node.output[0])], attributes_of(node)["axis"]
        for past, present in pairs:
            if past in inputs and outputs.count(present) == 1:
                yield Append(inputs.index(past), outputs.index(present), axis)


def _may_be_unsteady(node: Any) -> bool:
    kind = node.op_type
    return bool(subgraphs(node)) or kind in schedule.COUNTING or "Sequence" in kind
