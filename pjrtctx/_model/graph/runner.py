"""The route of every call to an ONNX model."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, cast

import numpy as np

from pjrtctx._drivers.buffer import Buffer
from pjrtctx._formats.onnx.source import OnnxSource
from pjrtctx._model import symbols
from pjrtctx._model.binding import Shapes
from pjrtctx._model.buckets import Buckets
from pjrtctx._model.graph import containers
from pjrtctx._model.graph.library import Abstract
from pjrtctx._model.graph.plan import Plan
from pjrtctx._model.graph.run import Run
from pjrtctx._model.graph.setting import Policy, Setting
from pjrtctx._model.graph.stage import Stage
from pjrtctx._model.loader import Loaded, Loader
from pjrtctx._model.runner import Runner, decline
from pjrtctx._process import collector
from pjrtctx._runtime import arguments
from pjrtctx._types.errors import ArgumentError, CompileError
from pjrtctx._types.spec import TensorSpec


class GraphRunner(Runner):
    @collector.paused()
    def __init__(self, loader: Loader, buckets: Buckets, is_deterministic: bool = False) -> None:
        super().__init__(loader, buckets)
        self.source = cast(OnnxSource, loader.binding.file.source)
        setting = self._setting = Setting(loader, self.source, buckets, is_deterministic)
        self.plan = Plan(setting, setting.model.graph, loader.binding.donated)
        varies = symbols.any_in(self.specs) or any(spec.dtype.hasobject for spec in self.specs)
        varies = varies or any(each.step.keys for each in self.plan.steps)
        loader.hold_weights()
        if not varies and self.plan.only_stage() and setting.policy is not Policy.QUICKEST:
            # If it may, a call finds out whether the interpreter can run what does not compile.
            with suppress(*[CompileError] * (setting.policy is Policy.WAITING)):
                self.prepare(tuple(spec._sizes for spec in self.specs))

    def call(self, values: Sequence[Any], on_device: bool) -> tuple[Any, ...]:
        self.loader.backend.client.check_open()
        inputs = list(map(self._checked, values, self.specs))
        with Run(not on_device, self._setting.threads) as run:
            results = self.plan(inputs, run)
            self._use(self.plan.only_stage())
            run.check()
            if not on_device:
                return run.arrays(results, inputs)
        return tuple(map(self._on_device, results))

    def prepare(self, shapes: Shapes, keep: bool = False) -> list[Loaded]:
        inputs = [Abstract(shape, s.dtype) for shape, s in zip(shapes, self.specs, strict=True)]
        programs = self.plan.prepare(inputs, keep)[0]
        keys = [s.step.inputs[at] for s in self.plan.steps[:1] for at in s.step.keys]
        if keys and not programs and self._setting.policy is not Policy.INTERPRETED:
            raise ArgumentError(
                f"the value of {keys[0]!r} decides a shape, so the model is compiled by a call"
            )
        self._use(self.plan.only_stage())
        return programs

    def put(self, values: Sequence[Any]) -> Sequence[Buffer]:
        return list(map(self._on_device, map(self._checked, values, self.specs)))

    def programs(self) -> list[Loaded]:
        return [
            each.loaded for stage in self.plan.stages() for each in stage.library.programs.all()
        ]

    def catch_up(self) -> bool:
        for stage in self.plan.stages():
            stage.catch_up()
        return self._setting.policy is Policy.QUICKEST

    def native_code(self) -> dict[str, bytes]:
        native = super().native_code()
        for library in (stage.library for stage in self.plan.stages()):
            native.update(library.catalogue.for_bundle([x.request for x in library.programs.all()]))
        return native

    def _use(self, stage: Stage | None) -> None:
        self.start, self.run = (stage and stage.shortcuts) or (decline, decline)

    def _checked(self, value: Any, spec: TensorSpec) -> Any:
        if spec.dtype.hasobject:
            return containers.given(value, self.source.description.declared[spec.name].type, spec)
        return arguments.checked(value, spec, self.loader.device)

    def _on_device(self, value: Any) -> Any:
        """Text, sequences and maps stay on the host."""
        if isinstance(value, np.ndarray) and value.dtype != object:
            return self.loader.backend.put(value, self.loader.device, "a result")
        return copy.deepcopy(value) if isinstance(value, list | np.ndarray) else value
