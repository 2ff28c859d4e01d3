"""A graph's steps, which run one after another. Only a step that needs a value waits for it."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from pjrtctx._graph.graph import Graph, names
from pjrtctx._graph.interpreted.interpreter import blamed, bound
from pjrtctx._graph.operators.table import Body
from pjrtctx._graph.planning import planner
from pjrtctx._graph.planning.schedule import COUNTING
from pjrtctx._graph.planning.steps import Step
from pjrtctx._model.loader import Loaded
from pjrtctx._model.plans.interpreting import Interpreted
from pjrtctx._model.plans.run import Run
from pjrtctx._model.plans.setting import Setting
from pjrtctx._model.plans.stage import Stage
from pjrtctx._types.errors import CompileError, Error


class Plan:
    def __init__(
        self,
        setting: Setting,
        graph: Graph,
        donated: Collection[int] = (),
        apart: Collection[int] = (),
    ) -> None:
        self._inputs, self._outputs = names(graph.inputs), names(graph.outputs)
        steps = planner.steps(graph, setting.model, setting.kinds, setting.on_cpu, apart)
        last_use = {name: at for at, step in enumerate(steps) for name in step.inputs}
        last_use |= dict.fromkeys(self._outputs, len(steps))
        given_up = {self._inputs[at] for at in donated}
        self._ends = [[n for n in s.inputs if last_use[n] == at] for at, s in enumerate(steps)]
        self.steps: list[Interpreted] = []
        for step, ends in zip(steps, self._ends, strict=True):
            own = [at for at, name in enumerate(step.inputs) if name in given_up and name in ends]
            if step.kind == "stage":
                self.steps.append(
                    Stage(setting, step, own, partial(Plan, setting, step.graph, own))
                )
            else:
                kind = _Control if step.kind == "control" else Interpreted
                self.steps.append(kind(setting, step, own))

    def __call__(self, inputs: Sequence[Any], run: Run, is_last: bool = True) -> list[Any]:
        """With `is_last`, nothing else follows in this run."""
        values = dict(zip(self._inputs, inputs, strict=True))
        for each, ends in zip(self.steps, self._ends, strict=True):
            given = [values[name] for name in each.step.inputs]
            for name in ends:
                values.pop(name, None)
            with run.timing(each):
                results = each(given, run, is_last and each is self.steps[-1])
            values.update(zip(each.step.outputs, results, strict=False))
        return [values[name] for name in self._outputs]

    def prepare(self, inputs: Sequence[Any], keep: bool) -> tuple[list[Loaded], list[Any]]:
        """Compiles for `Abstract` inputs. An output is None if its shape depends on values."""
        values, programs = dict(zip(self._inputs, inputs, strict=True)), []
        for each in self.steps:
            given = [values.get(name) for name in each.step.inputs]
            if all(value is not None for value in given):
                compiled, results = each.prepare(given, keep)
                programs += compiled
                values.update(zip(each.step.outputs, results, strict=False))
        return programs, [values.get(name) for name in self._outputs]

    def pack(self) -> None:
        for each in self.steps:
            each.pack()

    def stages(self) -> list[Stage]:
        return [stage for each in self.steps for stage in each.stages()]

    def caches(self) -> dict[str, str]:
        """Returns the output for each input that a run only adds rows to, even if it fails."""
        if (stage := self.only_stage()) is None:
            return {}
        step, kinds = stage.step, {node.kind for node in stage.step.graph.walk()}
        if kinds.intersection(
            ("If", "Loop", "Scan", "SplitToSequence", *COUNTING)
        ):  # it may be cut
            return {}
        return {step.inputs[each.input]: step.outputs[each.output] for each in step.appends}

    def only_stage(self) -> Stage | None:
        """Returns the stage, if the plan is one that takes the model's own arguments."""
        first = self.steps[0] if len(self.steps) == 1 else None
        if not isinstance(first, Stage) or first.finer:
            return None
        is_whole = (first.step.inputs, first.step.outputs) == (self._inputs, self._outputs)
        return first if is_whole else None


class _Control(Interpreted):
    """A branch or a loop that the host decides. What it only hands on stays on the device."""

    def __init__(self, setting: Setting, step: Step, donated: Sequence[int]) -> None:
        super().__init__(setting, step, donated)
        (self._node,), captures = step.graph.nodes, step.graph.nodes[0].captures()
        self._captured = [at for at, name in enumerate(step.inputs) if name in captures]
        self._plans: dict[str, Plan] = {}

    def __call__(self, inputs: list[Any], run: Run, is_last: bool) -> Sequence[Any]:
        node, constants = self._node, self._setting.constants
        captured, values = (
            [inputs[at] for at in self._captured],
            dict(zip(self.step.inputs, inputs, strict=True)),
        )

        def run_body(name: str, *own: Any) -> list[Any]:
            count, is_branch = len(node.attributes[name].inputs), node.kind == "If"
            results = self._plan(name)([*own[:count], *captured], run, is_last and is_branch)
            if not is_branch:  # a loop must not go on with what means nothing
                run.check()
            return results

        given = [
            values[name] if name in values else np.asarray(constants[name]) if name else None
            for name in node.inputs
        ]
        given = list(map(run.read, given)) if node.kind in ("If", "Scan") else given
        bodies = {
            name: Body(node.attributes[name], partial(run_body, name)) for name in node.graphs
        }
        run.check()
        with blamed(node.label):
            results = bound(node, constants, bodies=bodies)(*given)
        return [y for y, name in zip(results, node.outputs, strict=False) if name]

    def prepare(self, inputs: Sequence[Any], keep: bool) -> tuple[list[Loaded], Sequence[Any]]:
        programs = []
        for name in self._node.graphs if self._node.kind == "If" else ():
            with suppress(CompileError):  # a branch need not be valid for every shape
                programs += self._plan(name).prepare([inputs[at] for at in self._captured], keep)[0]
        return programs, []

    def pack(self) -> None:
        for name in self._node.graphs:
            with suppress(Error):
                self._plan(name).pack()

    def stages(self) -> list[Stage]:
        return [stage for plan in list(self._plans.values()) for stage in plan.stages()]

    def _plan(self, name: str) -> Plan:
        """A graph is cut when it first runs, since a branch may never be taken."""
        if name not in self._plans:
            outer = [self.step.graph.inputs[at] for at in self._captured]
            is_branch = self._node.kind == "If"
            donated = [
                n for n, at in enumerate(self._captured) if is_branch and at in self._donated
            ]
            plan = Plan(self._setting, self._node.attributes[name].taking(outer), donated)
            self._plans.setdefault(name, plan)
        return self._plans[name]
