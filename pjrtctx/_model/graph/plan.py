"""A graph's steps, which run one after another. Only a step that needs a value waits for it."""

import json
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from pjrtctx._formats.onnx import host
from pjrtctx._formats.onnx.source import OnnxSource
from pjrtctx._formats.onnx.steps import TOGETHER, UNSTEADY, Step
from pjrtctx._model.graph.program import Run
from pjrtctx._model.graph.stage import Stage
from pjrtctx._model.loader import Loaded, Loader
from pjrtctx._types.errors import CompileError, ExecutionError, LoadError

Bounds = Mapping[str, Sequence[int]]


class Plan:
    def __init__(
        self,
        loader: Loader,
        source: OnnxSource,
        bounds: Bounds,
        donated: Collection[int] = (),
        way: int = TOGETHER,
    ) -> None:
        self._inputs, self._outputs, steps = source.outline(way)
        last_use = {name: at for at, step in enumerate(steps) for name in step.inputs}
        last_use |= dict.fromkeys(self._outputs, len(steps))
        given_up = {self._inputs[at] for at in donated}
        self._ends = [
            [n for n in step.inputs if n and last_use[n] == at] for at, step in enumerate(steps)
        ]
        self.steps: list[_Step] = []
        for step, ends in zip(steps, self._ends, strict=True):
            own = [at for at, name in enumerate(step.inputs) if name in given_up and name in ends]
            self.steps.append(_KINDS[step.kind](loader, source, step, bounds, own))

    def __call__(self, inputs: Sequence[Any], run: Run, is_last: bool = True) -> list[Any]:
        """With `is_last`, nothing else follows in this run."""
        values = dict(zip(self._inputs, inputs, strict=True))
        for each, ends in zip(self.steps, self._ends, strict=True):
            given = [values[name] if name else None for name in each.step.inputs]
            for name in ends:
                values.pop(name, None)
            with run.timing(each.step):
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

    def stages(self) -> Iterator[Stage]:
        return (stage for each in self.steps for stage in each.stages())

    def caches(self) -> dict[str, str]:
        """Returns the output for each input that a run only adds rows to, even if it fails."""
        step = self.steps[0].step if len(self.steps) == 1 else None
        if step is None or step.fallback is not None:
            return {}
        return {step.inputs[each.input]: step.outputs[each.output] for each in step.appends}

    def only_stage(self) -> Stage | None:
        """Returns the stage, if the plan is one that takes the model's own arguments."""
        first = self.steps[0] if len(self.steps) == 1 else None
        if not isinstance(first, _Compiled) or first.fallback:
            return None
        is_whole = (first.step.inputs, first.step.outputs) == (self._inputs, self._outputs)
        return first.stage if is_whole else None


class _Step:
    def __init__(
        self, loader: Loader, source: OnnxSource, step: Step, bounds: Bounds, donated: Sequence[int]
    ) -> None:
        self._loader, self.step, self._bounds, self._donated = loader, step, bounds, donated
        self._graphs = list(map(source.part, step.graphs))
        self._plans: dict[int, Plan] = {}
        self._set_up()

    def _set_up(self) -> None:
        pass

    def __call__(self, inputs: list[Any], run: Run, is_last: bool) -> Sequence[Any]:
        raise NotImplementedError

    def prepare(self, inputs: list[Any], keep: bool) -> tuple[list[Loaded], Sequence[Any]]:
        return [], []

    def stages(self) -> Iterator[Stage]:
        return (stage for plan in list(self._plans.values()) for stage in plan.stages())

    def _plan(self, index: int = 0, donated: Sequence[int] = (), way: int = TOGETHER) -> Plan:
        """A graph is cut when it first runs, since a branch may never be taken."""
        if index not in self._plans:
            plan = Plan(self._loader, self._graphs[index], self._bounds, donated, way)
            self._plans.setdefault(index, plan)
        return self._plans[index]


class _Compiled(_Step):
    """A stage, or the finer plan that it gives way to if one program cannot hold it."""

    def _set_up(self) -> None:
        self.stage = Stage(self._loader, self._graphs[0], self.step, self._bounds, self._donated)

    @property
    def fallback(self) -> Plan | None:
        is_needed = self.stage.catalogue.is_unsteady and self.step.fallback is not None
        return self._plan(0, self._donated, self.step.fallback or 0) if is_needed else None

    def __call__(self, inputs: list[Any], run: Run, is_last: bool) -> Sequence[Any]:
        if plan := self.fallback:
            return plan(inputs, run, is_last)
        try:
            return self.stage(inputs, run, is_last)
        except CompileError as error:
            self._give_way(error)
        return self(inputs, run, is_last)

    def prepare(self, inputs: list[Any], keep: bool) -> tuple[list[Loaded], Sequence[Any]]:
        if plan := self.fallback:
            return plan.prepare(inputs, keep)
        try:
            return self.stage.prepare(inputs, keep)
        except CompileError as error:
            self._give_way(error)
        return self.prepare(inputs, keep)

    def stages(self) -> Iterator[Stage]:
        yield self.stage
        yield from super().stages()

    def _give_way(self, error: CompileError) -> None:
        if error.code != UNSTEADY or self.step.fallback is None:
            raise error
        self.stage.catalogue.note_unsteady()


class _Host(_Step):
    def _set_up(self) -> None:
        binding = self._loader.binding
        weights = [binding.weights[len(binding.passed) + number] for number in self.step.weights]
        try:
            self._function = host.function(self.step, self._graphs, weights)
        except (ValueError, TypeError, LookupError) as error:
            raise LoadError(f"{self.step.name}: {error}") from error

    def __call__(self, inputs: list[Any], run: Run, is_last: bool) -> Sequence[Any]:
        given = list(map(run.read, inputs))
        try:
            return self._function(*given)
        except (ValueError, TypeError, LookupError, RuntimeError, OSError, ImportError) as error:
            raise ExecutionError(f"{self.step.name}: {error}") from error

    def prepare(self, inputs: list[Any], keep: bool) -> tuple[list[Loaded], Sequence[Any]]:
        if self.step.operator == "RandomKey":  # whose sequence must not move on
            return [], [np.zeros(2, np.uint32)]
        return [], [] if inputs else self._function()


class _If(_Step):
    def __call__(self, inputs: list[Any], run: Run, is_last: bool) -> Sequence[Any]:
        index = 0 if run.read(inputs[0]).item() else 1
        donated = [at - 1 for at in self._donated if at]
        return self._plan(index, donated)(inputs[1:], run, is_last)

    def prepare(self, inputs: list[Any], keep: bool) -> tuple[list[Loaded], Sequence[Any]]:
        programs, donated = [], [at - 1 for at in self._donated if at]
        for index in range(2):
            with suppress(CompileError):  # a branch need not be valid for every shape
                programs += self._plan(index, donated).prepare(inputs[1:], keep)[0]
        return programs, []


class _Loop(_Step):
    def __call__(self, inputs: list[Any], run: Run, is_last: bool) -> Sequence[Any]:
        count, types = len(inputs) - 2 - self.step.captured, json.loads(self.step.attributes)
        limit = math.inf if inputs[0] is None else run.read(inputs[0]).item()
        goes_on, states, rows = inputs[1], inputs[2 : 2 + count], list[Any]()
        index_shape, condition_shape = ([1] * rank for rank in types["ranks"])
        while len(rows) < limit and (goes_on is None or run.read(goes_on).item()):
            head = np.full(index_shape, len(rows), np.int64), np.ones(condition_shape, bool)
            goes_on, *results = self._plan()([*head, *states, *inputs[2 + count :]], run, False)
            run.check()
            states = results[:count]
            rows.append(list(map(run.read, results[count:])))
        if not rows:
            return *states, *(host.empty(*each) for each in types["outputs"][1 + count :])
        try:
            return *states, *map(np.stack, zip(*rows, strict=True))
        except ValueError:
            raise ExecutionError(f"{self.step.name}: a scan output changes its shape") from None


class _SequenceMap(_Step):
    def __call__(self, inputs: list[Any], run: Run, is_last: bool) -> Sequence[Any]:
        count = len(inputs) - self.step.captured
        if len({len(x) for x in inputs[:count] if isinstance(x, list)}) > 1:
            raise ExecutionError(f"{self.step.name}: its sequences differ in length")
        rows = []
        for at in range(len(inputs[0])):
            items = [x[at] if isinstance(x, list) else x for x in inputs[:count]]
            rows.append(list(map(run.read, self._plan()(items + inputs[count:], run, False))))
        return [[row[at] for row in rows] for at in range(len(self.step.outputs))]


_KINDS: dict[str, type[_Step]] = {
    "stage": _Compiled,
    "host": _Host,
    "If": _If,
    "Loop": _Loop,
    "SequenceMap": _SequenceMap,
}
