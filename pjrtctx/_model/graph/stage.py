"""A compiled part of a graph. It finds the program for each call, and compiles what is missing."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from pjrtctx._formats.onnx.request import Choices, Operand, Request
from pjrtctx._formats.onnx.source import OnnxSource, StageSource
from pjrtctx._formats.onnx.steps import UNSTEADY, Step
from pjrtctx._model.graph import bounds
from pjrtctx._model.graph.bounds import Axis
from pjrtctx._model.graph.catalogue import Catalogue, Entry
from pjrtctx._model.graph.program import Program, Run, poison
from pjrtctx._model.loader import Job, Loaded, Loader, Programs
from pjrtctx._model.recompiles import PATIENCE, warn
from pjrtctx._runtime.executable import Launch, needed_bytes, summary
from pjrtctx._targets.system import logger
from pjrtctx._types.dtypes import DType
from pjrtctx._types.errors import CompileError, Error

MAX_SIZES = 64  # elements of an input whose values can count as sizes
MAX_RECENT = 512  # calls for which the choice of a program is remembered
FEW_SHAPES = 3  # a new process starts with an exact program while the cache has fewer
# What an element of padding costs, for each node that makes it. Our CPU kernels skip theirs.
CPU_SECONDS, ACCELERATOR_SECONDS = 3e-11, 1e-11
SAMPLING = 0.01  # seconds that padding may have cost, between two looks at what it did cost
MASKING = 0.1  # of a run's work, which an exact program saves even where there is no padding
LOADING = 0.1  # of the time that a compile takes


class Abstract(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType


class _Choice(NamedTuple):
    request: Request  # of the program, and not the program itself, which may be evicted
    terms: Sequence[Any]
    call: Request


class Stage:
    """Its keys are the inputs whose values decide shapes, and so help to choose the program.

    Attributes:
        shortcuts: Launchers for the shapes of the last call, if its program is exact.
    """

    def __init__(
        self,
        loader: Loader,
        graph: OnnxSource,
        step: Step,
        stated: Mapping[str, Sequence[int]],
        donated: Sequence[int],
    ) -> None:
        self._loader, self._graph, self._step, self._stated = loader, graph, step, stated
        self._arrays = [at for at in range(len(step.inputs)) if at not in step.keys]
        self._donated = [self._arrays.index(at) for at in donated if at in self._arrays]
        self.programs = Programs[Request, Program]()
        self.catalogue = Catalogue(loader, graph.digest, loader.compiler.key(graph.digest))
        self.shortcuts: tuple[Launch[Any], Launch[Any]] | None = None
        self._recent: dict[Any, _Choice] = {}
        self._waste = defaultdict[Any, float](float)
        self._refused: set[Any] = set()  # the ranges that are too large
        self._improving = threading.Lock()
        self._stalls, self._unexamined = 0, 0.0
        self._rate = CPU_SECONDS if loader.device.target == "cpu" else ACCELERATOR_SECONDS

    def __call__(self, inputs: Sequence[Any], run: Run, is_last: bool) -> list[Any]:
        step, inputs = self._step, list(inputs)
        for at in step.keys:  # whose owner may change them while a compile goes on
            inputs[at] = np.array(run.read(inputs[at]))
        arrays = [inputs[at] for at in self._arrays]
        key = *((x.shape, x.dtype) for x in inputs), *(inputs[at].tobytes() for at in step.keys)
        choice = self._recent.get(key)
        if choice is None or (program := self.programs.find(choice.request)) is None:
            program, choice = self._choose(self._call(inputs))
            if len(self._recent) >= MAX_RECENT:
                self._recent = {}
            self._recent[key] = choice
        if (launchers := program.shortcuts) and step.keys:
            keys = [inputs[at] for at in step.keys]
            launchers = self._given(keys, launchers[0]), self._given(keys, launchers[1])
        self.shortcuts = launchers  # in one step, because other threads read it
        results = program(arrays, choice.terms, self._donated, run, is_last)
        if most := program.work * self._rate:
            self._unexamined += most
            if self._unexamined >= SAMPLING:
                calls, self._unexamined = self._unexamined / most, 0
                for request, work in self._better(program, choice.call):
                    self._note_waste(request, work * self._rate * calls)
        return results

    def prepare(self, inputs: Sequence[Any], keep: bool) -> tuple[list[Loaded], list[Any]]:
        """Compiles for these very shapes, or for the stated bounds. Returns the outputs' too."""
        if any(isinstance(inputs[at], Abstract) for at in self._step.keys):
            return [], []
        call = self._call(inputs)
        axes = [Axis(axis.name) for axis in self._axes(call)]
        program = self._load(bounds.chosen(call, axes, (), self._stated), keep)
        self._recent, self.shortcuts = {}, None if self._step.keys else program.shortcuts
        terms = program.contract.evaluate(call.sizes) or ()
        outputs = zip(program.contract.outputs, program.loaded.info.signature.outputs, strict=False)
        return [program.loaded], [
            None if min(shape, default=0) < 0 else Abstract(tuple(terms[n] for n in shape), s.dtype)
            for shape, s in outputs
        ]

    def _given(self, keys: Sequence[Any], launch: Launch[Any]) -> Launch[Any]:
        """Returns a launcher that declines unless the inputs that decide shapes are these."""
        count, arrays = len(self._step.inputs), self._arrays
        wanted = [
            (at, (x.dtype, x.shape, x.tobytes()))
            for at, x in zip(self._step.keys, keys, strict=True)
        ]

        def launch_if_same(values: tuple[Any, ...]) -> Any:
            for at, key in wanted:
                x = values[at] if len(values) == count else None
                if type(x) is not np.ndarray or (x.dtype, x.shape, x.tobytes()) != key:
                    return None
            return launch(tuple([values[at] for at in arrays]))

        return launch_if_same

    def _call(self, inputs: Sequence[Any]) -> Request:
        operands, sizes = [], list[int]()
        for at, x in enumerate(inputs):
            if at not in self._step.keys:
                operands.append(_array(x.dtype, len(x.shape)))
                sizes += x.shape
            elif _holds_sizes(x):
                operands.append(Operand("sizes", x.dtype, x.shape, (x < 0).tobytes().hex()))
                sizes += (abs(int(each)) for each in x.flat)
            else:
                operands.append(Operand("literal", x.dtype, x.shape, x.tobytes().hex()))
        return bounds.exact(tuple(operands), tuple(sizes))

    def _axes(self, call: Request) -> list[Axis]:
        axes, caches = [], {(each.input, each.axis) for each in self._step.appends}
        for at, (operand, declared) in enumerate(
            zip(call.operands, self._step.shapes, strict=True)
        ):
            rank = len(operand.shape)
            if operand.role != "array":
                axes += [Axis()] * (math.prod(operand.shape) if operand.role == "sizes" else 0)
                continue
            for axis, size in enumerate(declared if len(declared) == rank else ["?"] * rank):
                name = size if isinstance(size, str) else None
                is_tokens = bool(name) and (rank, axis) == (2, 1) and operand.dtype.kind in "iub"
                axes.append(Axis(name, (at, axis) in caches, is_tokens))
        return axes

    def _choose(self, call: Request) -> tuple[Program, _Choice]:
        if program := self.programs.find(call):
            return program, _Choice(call, program.contract.evaluate(call.sizes) or (), call)
        ready = [p for p in self.programs.all() if p.request.operands == call.operands]
        for program in sorted(ready, key=attrgetter("work")):
            if (terms := program.entry.terms(call.sizes)) is not None:
                self.programs.find(program.request)  # which counts as a use
                return program, _Choice(program.request, terms, call)
        self._note_stall(program := self._load(self._wanted(call, is_first=not ready)))
        if program.entry.terms(call.sizes) is None:  # such as sizes that need over 32 bits
            self._load(call)
        return self._choose(call)

    def _known(self, call: Request) -> list[Entry]:
        return [each for each in self.catalogue.entries if each.request.operands == call.operands]

    def _wanted(self, call: Request, is_first: bool) -> Request:
        if entry := _tightest(known := self._known(call), call):
            return entry.request
        earlier = [each.request for each in known]
        # Many models see only one shape, and a few runs with other ones do not disprove that.
        if is_first and len(earlier) < FEW_SHAPES and not any(e.is_ranged for e in earlier):
            earlier = []
        return bounds.chosen(call, self._axes(call), earlier, self._stated)

    def _better(self, used: Program, call: Request) -> list[tuple[Request, float]]:
        """Returns other programs for a call, each with the work that it would save."""
        known = self._known(call)
        earlier = [each.request for each in known]
        tight = bounds.chosen(call, self._axes(call), earlier, self._stated, is_tight=True)
        requests = [each.request for each in [_tightest(known, call)] if each] + [tight]
        best = min(requests, key=lambda request: used.entry.work(request.bounds))
        savings = [(best, used.work - used.entry.work(best.bounds))]
        if not self._stated and not self._step.appends:
            savings.append((call, used.work * (1 + MASKING) - used.entry.work(call.sizes)))
        return [(request, saved) for request, saved in savings if saved > 0]

    def _note_waste(self, request: Request, seconds: float) -> None:
        """Gets a better program in the background, once its lack has cost as much as that does."""
        if len(self._waste) >= MAX_RECENT:
            self._waste.clear()
        key, entries = (request.operands, request.groups, request.bounds), self.catalogue.entries
        self._waste[key] += seconds
        cost = max((each.seconds for each in entries), default=math.inf)
        if self._waste[key] < cost * LOADING or self._loader.trusted:
            return
        is_known = any(each.request == request for each in entries)
        if (is_known or self._waste[key] >= cost) and self._improving.acquire(blocking=False):
            self._waste[key] = -math.inf
            with suppress(RuntimeError):  # no thread starts while Python exits
                threading.Thread(
                    target=self._improve, args=[request], name="pjrtctx-improve", daemon=True
                ).start()

    def _improve(self, request: Request) -> None:
        try:
            self._load(request)
            self._recent = {}
        except Error as error:
            logger.info("cannot compile a tighter program for %s: %s", self._step.name, error)
        finally:
            self._improving.release()

    def _note_stall(self, program: Program) -> None:
        is_literal = any(each.role == "literal" for each in program.request.operands)
        if program.contract.exact_because or is_literal:
            self._stalls += 1
            if self._stalls == PATIENCE:
                inputs = ", ".join(repr(self._step.inputs[at]) for at in self._step.keys)
                reason = f"the values of {inputs} decide its shapes"
                if node := program.contract.exact_because:
                    reason = f"{node} needs exact sizes"
                warn(
                    f"the model has been compiled {PATIENCE} times, and each compile stalls a "
                    f"call, because {reason}"
                )

    def _load(self, request: Request, keep: bool = False) -> Program:
        try:
            if (request.groups, request.bounds) not in self._refused:
                return self.programs.get(request, lambda: self._compiled(request), keep)
        except CompileError as error:
            if not request.is_ranged or error.code == UNSTEADY:
                raise
            logger.info("%s gets exact sizes: %s", self._step.name, error)
            if error.code == "RESOURCE_EXHAUSTED":
                self._refused.add((request.groups, request.bounds))
        return self._load(bounds.exact(request.operands, request.sizes), keep)

    def _compiled(self, request: Request) -> Program:
        start = time.perf_counter()
        program = Program(self._loader, request, self._loader.load(self._job(request)))
        memory = self._loader.device.memory
        if request.is_ranged and memory and needed_bytes(summary(program.loaded.program)) > memory:
            raise CompileError(
                "its bounds need more memory than the device has", "RESOURCE_EXHAUSTED"
            )
        self.catalogue.add(program.entry._replace(seconds=time.perf_counter() - start))
        return program

    def _job(self, request: Request) -> Job:
        step, binding = self._step, self._loader.binding
        names = [step.inputs[at] for at in self._arrays] + ["sizes"] * request.is_ranged
        weights = {at: len(binding.passed) + n for at, n in enumerate(step.weights, len(names))}
        # A cache that must be padded is copied anyway, and the program may then consume the copy.
        aliases = tuple(
            (self._arrays.index(each.input), each.output)
            for each in step.appends
            if each.input in self._arrays
            and (request.is_ranged or self._arrays.index(each.input) in self._donated)
        )
        choices = Choices(request, step.weights, self._weights, aliases, poison() == "all")
        return Job(
            StageSource(self._graph, choices),
            weights,
            dict(enumerate(names)) | {new: binding.names[old] for new, old in weights.items()},
            tuple(sorted({*self._donated, *(at for at, _ in aliases)})),
        )

    @cached_property
    def _weights(self) -> tuple[Operand, ...]:
        binding, known = self._loader.binding, self._step.known_weights
        weights = {n: binding.weights[len(binding.passed) + n] for n in self._step.weights}
        return tuple(
            Operand("literal", w.dtype, w.shape, w.values().read().tobytes().hex())
            if number in known
            else Operand("array", w.dtype, w.shape)
            for number, w in weights.items()
        )


@cache
def _array(dtype: DType, rank: int) -> Operand:
    return Operand("array", dtype, (0,) * rank)


def _holds_sizes(x: Any) -> bool:
    if x.size > MAX_SIZES or x.dtype not in (np.int32, np.int64, np.float32):
        return False
    return x.dtype.kind == "i" or bool(((x == np.floor(x)) & (abs(x) < 2**24)).all())


def _tightest(entries: Sequence[Entry], call: Request) -> Entry | None:
    fitting = [each for each in entries if each.terms(call.sizes) is not None]
    if len(fitting) < 2:
        return next(iter(fitting), None)
    return min(fitting, key=lambda each: (each.work(each.request.bounds), each.request.is_ranged))
