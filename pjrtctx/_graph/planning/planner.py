"""Cuts a graph into the steps of a plan, from the graph alone."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from pjrtctx._graph.graph import OPTIONAL, SEQUENCE, Graph, Info, Model, Node, names
from pjrtctx._graph.planning import schedule
from pjrtctx._graph.planning.schedule import Schedule
from pjrtctx._graph.planning.steps import Step


def steps(
    graph: Graph, model: Model, kinds: Mapping[str, str], on_cpu: bool, apart: Collection[int] = ()
) -> list[Step]:
    """`graph` is the model's own or a part of it. The nodes that `apart` numbers stand alone."""
    # A sequence costs nothing inside a stage, but it cannot enter or leave one.
    for holds_sequences in (True, False)[bool(apart) :]:
        plan = Schedule(graph, model, kinds, on_cpu, apart, holds_sequences)
        found = _Planner(graph, model, plan).steps()
        ends = (n for step in found if step.kind == "stage" for n in (*step.inputs, *step.outputs))
        if not any(kinds.get(name) in (SEQUENCE, OPTIONAL) for name in ends):
            break
    return found


class _Planner:
    def __init__(self, graph: Graph, model: Model, plan: Schedule) -> None:
        self._graph, self._model, self._plan = graph, model, plan
        self._declared = {each.name: each for each in (*graph.outputs, *graph.inputs)}

    def steps(self) -> list[Step]:
        """Works backwards, since a step returns only what later steps read."""
        graph, plan, steps = self._graph, self._plan, list[Step]()
        inputs, outputs = names(graph.inputs), names(graph.outputs)
        is_whole = not plan.alone and max(plan.turns.values(), default=0) <= 1
        if is_whole and not any(name in plan.kinds for name in (*inputs, *outputs)):
            return [self._step("stage", "", graph.nodes, outputs, inputs)]
        wanted = dict.fromkeys(outputs)
        for turn in range(max([*plan.turns.values(), 1]), -1, -1):
            for step in self._stage(turn, wanted) if turn % 2 else self._alone(turn, wanted):
                steps.insert(0, step)
                wanted |= dict.fromkeys(step.inputs)
        if constants := [name for name in wanted if name in self._model.constants]:
            steps.insert(0, self._step("host", "the graph returns constants", [], constants))
        return steps

    def _stage(self, turn: int, wanted: Collection[str]) -> Iterator[Step]:
        plan, needed = self._plan, set[str]()
        pending = (outputs := [name for name in wanted if plan.turns[name] == turn]).copy()
        while pending:
            name = pending.pop()
            is_own = plan.turns[name] == turn or plan.is_copied(name)
            if is_own and name in plan.makers and not (name in needed or name in plan.cuts[turn]):
                needed.add(name)
                pending += plan.makers[name].reads()
        if outputs:
            nodes = [node for node in self._graph.nodes if not needed.isdisjoint(node.outputs)]
            reason = plan.reasons.get(turn, "it follows a step that stands alone" * (turn > 1))
            yield self._step("stage", reason, nodes, outputs)

    def _alone(self, turn: int, wanted: Collection[str]) -> Iterator[Step]:
        """Yields the last first. Neighbours that only the interpreter can run make one step."""
        for (kind, reason), run in groupby(self._plan.alone[turn][::-1], lambda each: each[1:]):
            nodes = [each.node for each in run]
            for part in [nodes[::-1]] if kind == "host" else ([each] for each in nodes):
                made = [name for node in part for name in node.makes()]
                made = [name for name in made if name in wanted or kind == "control"]
                yield self._step(kind, reason, part, made)

    def _step(
        self,
        kind: Any,
        reason: str,
        nodes: Sequence[Node],
        outputs: Sequence[str],
        inputs: Sequence[str] | None = None,
    ) -> Step:
        ends = list(map(self._info, outputs))
        if inputs is None:
            inputs = [n for n in Graph(nodes, (), ends).free if n not in self._model.constants]
        levels = self._plan.levels
        wished = (name for node in nodes if node.graphs for name in schedule.wishes(node))
        known = [name for node in nodes for name in schedule.known_operands(node)]
        known += [name for name in wished if levels.get(name) == schedule.SIZES]
        keys = schedule.origins(known, nodes) if kind == "stage" else ()
        starts = [self._info(name)._replace(is_key=name in keys) for name in inputs]
        return Step(kind, reason, Graph(nodes, starts, ends), self._model)

    def _info(self, name: str) -> Info:
        return self._declared.get(name) or Info(name)
