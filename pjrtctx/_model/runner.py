"""The route of every call to a model, unless a launcher takes the call as it is."""

import copy
import operator
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from pjrtctx._drivers._native import release_free_memory
from pjrtctx._drivers.buffer import Buffer
from pjrtctx._formats.onnx.source import OnnxSource
from pjrtctx._model import symbols
from pjrtctx._model.binding import Shapes
from pjrtctx._model.buckets import Buckets
from pjrtctx._model.loader import Loaded, Loader
from pjrtctx._model.plans import containers
from pjrtctx._model.plans.library import Abstract
from pjrtctx._model.plans.plan import Plan
from pjrtctx._model.plans.run import Run
from pjrtctx._model.plans.setting import Policy, setting_for
from pjrtctx._process import collector, forking
from pjrtctx._runtime import arguments
from pjrtctx._runtime.executable import Executable, Launch, decline
from pjrtctx._types.errors import ArgumentError, CompileError
from pjrtctx._types.spec import TensorSpec

_unpacked = weakref.WeakSet[Plan]()


class Runner:
    """Each `values` has the arrays of `binding.passed`, as the caller gave them.

    Attributes:
        start: A launcher that may take the next call as it is, and so spare it `call`.
        run: The same, for NumPy results.
    """

    @forking.undisturbed
    @collector.paused()
    def __init__(self, loader: Loader, buckets: Any, is_deterministic: bool = False) -> None:
        """Without `buckets`, it has those of the file."""
        binding = loader.binding
        self.loader, self.specs = loader, tuple(binding.passed.values())
        self.buckets = Buckets(binding.file.buckets if buckets is None else buckets, binding)
        setting = self._setting = setting_for(loader, self.buckets, is_deterministic)
        self.plan = Plan(setting, setting.model.graph, binding.donated)
        self.start: Launch[Any] = decline
        self.run: Launch[Any] = decline
        self._only: Executable | None = None  # which checks any call's arguments by itself

        varies = symbols.any_in(self.specs) or any(spec.dtype.hasobject for spec in self.specs)
        varies = varies or any(each.step.keys for each in self.plan.steps)
        is_onnx = isinstance(binding.file.source, OnnxSource)
        if varies or is_onnx:
            loader.hold_weights()
        if setting.policy in (Policy.QUICKEST, Policy.INTERPRETED):
            _unpacked.add(self.plan)
        if not varies and self.plan.only_stage() and setting.policy is not Policy.QUICKEST:
            # If it may, a call finds out whether the interpreter can run what does not compile.
            with suppress(*[CompileError] * (setting.policy is Policy.WAITING)):
                programs = self.prepare(tuple(spec._sizes for spec in self.specs))
                self._only = None if is_onnx else getattr(programs[0], "executable", None)

    def call(self, values: Sequence[Any], on_device: bool) -> tuple[Any, ...]:
        if self._only:
            return self._only(*values) if on_device else self._only.run(*values)
        self.loader.backend.client.check_open()
        inputs = tuple(map(self._checked, values, self.specs))
        results: tuple[Any, ...] | None = None
        if any(map(operator.is_not, inputs, values)):  # such as a Python scalar, now converted
            results = (self.start if on_device else self.run)(inputs)
        return self._by_plan(inputs, on_device) if results is None else results

    @forking.undisturbed
    def prepare(self, shapes: Shapes, keep: bool = False) -> list[Loaded]:
        """Compiles what a call with these shapes needs, as far as the shapes alone tell."""
        inputs = [Abstract(shape, s.dtype) for shape, s in zip(shapes, self.specs, strict=True)]
        programs = self.plan.prepare(inputs, keep)[0]
        keys = [s.step.inputs[at] for s in self.plan.steps[:1] for at in s.step.keys]
        if keys and not programs and self._setting.policy is not Policy.INTERPRETED:
            raise ArgumentError(
                f"the value of {keys[0]!r} decides a shape, so the model is compiled by a call"
            )
        self._take_shortcuts()
        return programs

    def put(self, values: Sequence[Any]) -> Sequence[Buffer]:
        if self._only:
            return self._only.put(*values)
        inputs = list(map(self._checked, values, self.specs))
        if len(self.loader.devices) > 1:  # only the program knows how to split them
            return self.prepare(tuple(each.shape for each in inputs))[0].executable.put(*inputs)
        return list(map(self._on_device, inputs))

    def programs(self) -> list[Loaded]:
        """Returns the programs that are ready."""
        return [
            each.loaded for stage in self.plan.stages() for each in stage.library.programs.all()
        ]

    @forking.undisturbed
    def catch_up(self) -> bool:
        """Compiles now for the calls so far that had no program. Returns whether it may have."""
        for stage in self.plan.stages():
            stage.catch_up()
        return self._setting.policy is Policy.QUICKEST

    def native_code(self) -> dict[str, bytes]:
        native = self.loader.native_code(self.programs())
        for library in (stage.library for stage in self.plan.stages()):
            native.update(library.catalogue.for_bundle([x.request for x in library.programs.all()]))
        return native

    def _by_plan(self, inputs: Sequence[Any], on_device: bool) -> tuple[Any, ...]:
        with forking.undisturbed, Run(not on_device, self._setting.threads) as run:
            results = self.plan(inputs, run)
            self._take_shortcuts()
            run.check()
            if not on_device:
                return run.arrays(results, inputs)
        return tuple(map(self._on_device, results))

    def _take_shortcuts(self) -> None:
        stage = self.plan.only_stage()
        self.start, self.run = (stage and stage.shortcuts) or (decline, decline)

    def _checked(self, value: Any, spec: TensorSpec) -> Any:
        if spec.dtype.hasobject and isinstance(
            source := self.loader.binding.file.source, OnnxSource
        ):
            return containers.given(value, source.description.declared[spec.name].type, spec)
        if len(self.loader.devices) > 1 and isinstance(value, Buffer):
            return value
        return arguments.checked(value, spec, self.loader.device)

    def _on_device(self, value: Any) -> Any:
        """Text, sequences and maps stay on the host."""
        if isinstance(value, np.ndarray) and value.dtype != object:
            return self.loader.backend.put(value, self.loader.device, "a result")
        return copy.deepcopy(value) if isinstance(value, list | np.ndarray) else value


@forking.undisturbed
def _pack_for_children() -> None:
    """Workers share what was packed before the fork, and would each pack their own otherwise."""
    with suppress(KeyError):
        while True:
            _unpacked.pop().pack()
            release_free_memory()


forking.preparations.append(_pack_for_children)
