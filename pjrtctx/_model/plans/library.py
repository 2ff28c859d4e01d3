"""The programs of a stage: finds the one for a call, and compiles what it is asked for."""

import math
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from pjrtctx._graph.planning.request import AT_NODE, EXACT, Operand, Request
from pjrtctx._graph.planning.steps import Step
from pjrtctx._model.loader import Programs
from pjrtctx._model.plans import bounds
from pjrtctx._model.plans.bounds import Axis, Room
from pjrtctx._model.plans.catalogue import Catalogue, Entry
from pjrtctx._model.plans.program import Program, Rooms
from pjrtctx._model.plans.run import Run
from pjrtctx._model.plans.setting import Policy, Setting
from pjrtctx._model.plans.warning import warn
from pjrtctx._process import forking, helper, records
from pjrtctx._runtime.cache import digest
from pjrtctx._runtime.executable import Launch, needed_bytes, summary
from pjrtctx._targets.system import logger
from pjrtctx._types.dtypes import DType
from pjrtctx._types.errors import CompileError

PATIENCE = 10  # stalls for lack of a rule, after which a model warns
MOST_UNSEEN = 31  # calls in a row that may take the interpreter's shortcut, and so go untimed
MAX_SIZES = 64  # elements of an input whose values can count as sizes
FEW_SHAPES = 3  # a new process starts with an exact program while the cache has fewer
# A program is tried if its bounds need at most some times a call's work, and at most some elements.
NEAR = (math.inf, 2**25), (64, 2**29), (4, math.inf)


class Abstract(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType


class Fit(NamedTuple):
    """How a program serves a call. It has the request and not the program, which may be evicted."""

    request: Request
    entry: Entry
    terms: Sequence[Any]
    work: float


@dataclass(eq=False)
class Visit:
    """What is known of the calls that have one set of sizes. The times are in seconds."""

    call: Request
    found: tuple[int, Fit | None] = -1, None  # with the library's edition, since threads share it
    interpreted: float = 0  # the last such call
    outside: float = 0  # of our kernels, in all such calls since it last got a program
    compiled: float = 0
    instead: Any = None  # what runs it, if it cannot be compiled
    count: int = 0  # of the interpreted calls that were timed
    unseen: int = 0  # calls since the last of those, which took the interpreter's shortcut

    def may_repeat(self) -> bool:
        """Counts a call that takes the shortcut. Now and then one must be timed instead."""
        self.unseen += (may := self.unseen < MOST_UNSEEN)
        return may

    @property
    def fit(self) -> Fit | None:
        return self.found[1]

    @property
    def work(self) -> float:
        return fit.work if (fit := self.fit) else 1


class Library:
    """A stage's keys are the inputs whose values decide shapes, and so help to choose a program."""

    def __init__(self, setting: Setting, step: Step, donated: Sequence[int]) -> None:
        self._setting, self._loader, self.step = setting, setting.loader, step
        self._arrays = step.arrays
        self._donated = [self._arrays.index(at) for at in donated if at in self._arrays]
        self.programs = Programs[Request, Program]()
        self._refused: set[Any] = set()  # the ranges that are too large
        self._waits: dict[Any, forking.Lock] = {}
        self._pool: list[Rooms] = []
        self._edition = self._stalls = 0

    @cached_property
    def catalogue(self) -> Catalogue:
        return Catalogue(self._loader, digest(records.encode(self.step.part()).encode()).hex())

    @cached_property
    def is_supplied(self) -> bool:
        """Whether its programs come from elsewhere, so that it compiles only what it must."""
        is_image = self._loader.compiler.cache.is_read_only and self.catalogue.entries
        reasons = {
            "its bundle is trusted": self._loader.trusted,
            "the cache is read-only": is_image,
            "jax is not installed": not helper.can_compile(),
        }
        if reason := next(filter(reasons.get, reasons), None):
            count, name = len(self.catalogue.entries), self.step.name
            logger.info("%s keeps to its %d stored programs, because %s", name, count, reason)
        return bool(reason)

    def is_settled(self, call: Request) -> bool:
        """Returns whether the user has had a program compiled for this call, here or earlier."""
        is_quickest, known = self._setting.policy is Policy.QUICKEST, self._known(call)
        return is_quickest and any(x.is_stated and x.terms(call.sizes) is not None for x in known)

    def is_prompt(self, call: Request) -> bool:
        if not self.step.appends:
            return False
        pairs = zip(call.sizes, self._axes(call), strict=True)
        return min((size for size, axis in pairs if axis.is_tokens), default=1) > 1

    def for_tokens(self, prompt: Request) -> Request | None:
        """Returns the cache's program that will probably serve the tokens after a prompt."""
        known = [each for each in self._known(prompt) if not self.is_prompt(each.request)]
        roomy = (each for each in known if max(each.request.bounds) > max(prompt.sizes))
        best = min(roomy, key=lambda each: each.work(each.request.bounds), default=None)
        return best and best.request

    def call(self, inputs: Sequence[Any]) -> Request:
        operands, sizes, keys = [], list[int](), self.step.keys
        for at, x in enumerate(inputs):
            if at not in keys:
                operands.append(_array(x.dtype, len(x.shape)))
                sizes += x.shape
            elif _holds_sizes(x):
                operands.append(Operand("sizes", x.dtype, x.shape, (x < 0).tobytes().hex()))
                sizes += (abs(int(each)) for each in x.flat)
            else:
                operands.append(Operand("literal", x.dtype, x.shape, x.tobytes().hex()))
        return bounds.exact(tuple(operands), tuple(sizes))

    def program_for(self, visit: Visit) -> Program | None:
        """Returns the tightest of the programs that are ready. It never waits."""
        if (found := visit.found)[0] != (edition := self._edition):
            visit.found = found = edition, self._fit(visit.call)
        return found[1] and self.programs.find(found[1].request)

    def run(
        self, program: Program, visit: Visit, inputs: Sequence[Any], run: Run, is_last: bool
    ) -> list[Any]:
        if (fit := visit.fit) and fit.request is program.request:
            terms = fit.terms
        else:  # another thread has just found a better one
            terms = program.contract.evaluate(visit.call.sizes) or ()
        arrays = [inputs[at] for at in self._arrays]
        return program(arrays, terms, self._donated, self._pool, run, is_last)

    def shortcuts(
        self, program: Program, inputs: Sequence[Any]
    ) -> tuple[Launch[Any], Launch[Any]] | None:
        if (launchers := program.shortcuts) and self.step.keys:
            keys = [inputs[at] for at in self.step.keys]
            return self._given(keys, launchers[0]), self._given(keys, launchers[1])
        return launchers

    def wait_for(self, visit: Visit) -> Program:
        call, why = visit.call, "a call is waiting for it"
        request = self.wanted(call)
        # Calls of different sizes may be waiting for the same ranges.
        with self._waits.setdefault(key := (request.groups, request.bounds), forking.Lock()):
            try:
                if not self.program_for(visit):
                    with nullcontext() if self.cost_of(request) else self.catalogue.turn(True):
                        request = entry.request if (entry := self._tightest(call)) else request
                        self._note_stall(self.load(request, why))
            finally:
                self._waits.pop(key, None)
        while not (program := self.program_for(visit)):  # such as sizes that need over 32 bits
            self.load(call, why)
        return program

    def prepare(self, inputs: Sequence[Any], keep: bool) -> tuple[Program, list[Any]]:
        """Compiles for these very shapes, or for the stated bounds. Returns the outputs' too."""
        call = self.call(inputs)
        axes = [Axis(axis.name) for axis in self._axes(call)]
        stated = {} if self._setting.is_exact else self._setting.stated
        request = bounds.chosen(call, axes, (), stated)
        program = self.load(request, "it was asked for in advance", keep)
        self.catalogue.add(program.entry._replace(is_stated=True))
        terms = program.contract.evaluate(call.sizes) or ()
        outputs = zip(program.contract.outputs, program.loaded.info.signature.outputs, strict=False)
        return program, [
            None if min(shape, default=0) < 0 else Abstract(tuple(terms[n] for n in shape), s.dtype)
            for shape, s in outputs
        ]

    def wanted(self, call: Request, others: Sequence[Request] = ()) -> Request:
        """Returns the program to wait for. It should also serve the `others` that it can."""
        if entry := self._tightest(call):
            return entry.request
        earlier = [each.request for each in self._known(call)]
        is_first = all(each.request.operands != call.operands for each in self.programs.all())
        # Many models see only one shape, and a few runs with other ones do not disprove that.
        if is_first and len(earlier) < FEW_SHAPES and not any(e.is_ranged for e in earlier):
            earlier = []
        earlier += [each for each in others if each.operands == call.operands]
        return self._chosen(call, earlier, Room.AMPLE)

    def candidates(self, call: Request, others: Sequence[Request]) -> list[Request]:
        """Returns the cache's best for a call and, if there are `others` to go by, new programs."""
        found = [each.request for each in [self._tightest(call)] if each]
        if others:
            earlier = [*(each.request for each in self._known(call)), *others]
            found += [self._chosen(call, earlier, room) for room in (Room.SHARED, Room.TIGHT)]
            found += [] if self._setting.stated or self.step.appends else [call]
        return list(dict.fromkeys(found))

    def would_serve(self, request: Request, call: Request) -> bool:
        """Judges a program that need not exist by those that do."""
        if not request.covers(call.sizes):
            return False
        alike = (each for each in self._known(call) if each.request.groups == request.groups)
        return all(self._suits(request, call, each) for each in islice(alike, 1))

    def cost_of(self, request: Request) -> float:
        """Returns the seconds that a program took to compile, or 0 if it never has been."""
        return max((x.seconds for x in self.catalogue.entries if x.request == request), default=0)

    def load(self, request: Request, why: str, keep: bool = False) -> Program:
        try:
            if (request.groups, request.bounds) not in self._refused:
                program = self.programs.get(request, lambda: self._compiled(request, why), keep)
                self._edition += 1
                return program
        except CompileError as error:
            if not request.is_ranged or (error.code or "").startswith(AT_NODE):
                raise
            logger.info("%s gets exact sizes: %s", self.step.name, error)
            if error.code == "RESOURCE_EXHAUSTED":
                self._refused.add((request.groups, request.bounds))
        return self.load(bounds.exact(request.operands, request.sizes), why, keep)

    def _fit(self, call: Request) -> Fit | None:
        ready = [each for each in self.programs.all() if each.request.operands == call.operands]
        for each in sorted(ready, key=attrgetter("work", "has_ranges")):
            if (terms := each.entry.terms(call.sizes)) is not None:
                work = max(float(terms[each.contract.work]), 1)
                if not each.has_ranges or self._is_near(each.work, work):
                    return Fit(each.request, each.entry, terms, work)
        return None

    def _suits(self, request: Request, call: Request, measure: Entry) -> bool:
        works = map(measure.work, (request.bounds, call.sizes))
        return not request.is_ranged or self._is_near(*works)

    def _is_near(self, padded: float, real: float) -> bool:
        is_quickest = self._setting.policy is Policy.QUICKEST
        return not is_quickest or any(padded <= min(times * real, most) for times, most in NEAR)

    def _known(self, call: Request) -> list[Entry]:
        return [each for each in self.catalogue.entries if each.request.operands == call.operands]

    def _tightest(self, call: Request) -> Entry | None:
        known = (
            x for x in self._known(call) if not (self._setting.is_exact and x.request.is_ranged)
        )
        covering = (each for each in known if each.terms(call.sizes) is not None)
        fitting = [each for each in covering if self._suits(each.request, call, each)]
        return min(
            fitting, key=lambda x: (x.work(x.request.bounds), x.request.is_ranged), default=None
        )

    def _chosen(self, call: Request, earlier: Sequence[Request], room: Room) -> Request:
        if self._setting.is_exact:
            return call
        return bounds.chosen(call, self._axes(call), earlier, self._setting.stated, room)

    def _axes(self, call: Request) -> list[Axis]:
        axes, caches = [], {(each.input, each.axis) for each in self.step.appends}
        for at, (operand, declared) in enumerate(
            zip(call.operands, (each.shape for each in self.step.graph.inputs), strict=True)
        ):
            rank = len(operand.shape)
            if operand.role != "array":
                axes += [Axis()] * operand.size_count
                continue
            shape = call.sizes[len(axes) : len(axes) + rank]
            for axis, size in enumerate(declared if len(declared) == rank else ["?"] * rank):
                name = size if isinstance(size, str) else None
                is_tokens = bool(name) and (rank, axis) == (2, 1) and operand.dtype.kind in "iub"
                row = max(math.prod(shape[:axis] + shape[axis + 1 :]), 1)
                axes.append(Axis(name, row * ((at, axis) in caches), False, is_tokens))
        pinned = {
            at
            for each in self._known(call)
            for at, group in enumerate(each.contract.groups)
            if group == EXACT != each.request.groups[at] and self._setting.policy is Policy.QUICKEST
        }
        return [axis._replace(is_pinned=at in pinned) for at, axis in enumerate(axes)]

    def _given(self, keys: Sequence[Any], launch: Launch[Any]) -> Launch[Any]:
        """Returns a launcher that declines unless the inputs that decide shapes are these."""
        count, arrays = len(self.step.inputs), self._arrays
        wanted = [
            (at, (x.dtype, x.shape, x.tobytes()))
            for at, x in zip(self.step.keys, keys, strict=True)
        ]

        def launch_if_same(values: tuple[Any, ...]) -> Any:
            for at, key in wanted:
                x = values[at] if len(values) == count else None
                if type(x) is not np.ndarray or (x.dtype, x.shape, x.tobytes()) != key:
                    return None
            return launch(tuple([values[at] for at in arrays]))

        return launch_if_same

    def _note_stall(self, program: Program) -> None:
        is_literal = any(each.role == "literal" for each in program.request.operands)
        if program.contract.exact_because or is_literal:
            self._stalls += 1
            if self._stalls == PATIENCE:
                inputs = ", ".join(repr(self.step.inputs[at]) for at in self.step.keys)
                reason = f"the values of {inputs} decide its shapes"
                if node := program.contract.exact_because:
                    reason = f"{node} needs exact sizes"
                warn(
                    f"the model has been compiled {PATIENCE} times, and each compile stalls a "
                    f"call, because {reason}"
                )

    def _compiled(self, request: Request, why: str) -> Program:
        start, what = time.perf_counter(), f"{self.step.name}, for {self._sizes(request)}"
        is_known = bool(self.cost_of(request))
        logger.info("%s %s, because %s", "loading" if is_known else "compiling", what, why)
        job = self._setting.job(self.step, request, self._donated)
        program = Program(self._loader, request, self._loader.load(job))
        if node := program.contract.exact_because:
            logger.info("%s has no rule for a size that varies, so that size stays exact", node)
        memory, seconds = self._loader.device.memory, time.perf_counter() - start
        if request.is_ranged and memory and needed_bytes(summary(program.loaded.program)) > memory:
            raise CompileError(
                "its bounds need more memory than the device has", "RESOURCE_EXHAUSTED"
            )
        self.catalogue.add(program.entry._replace(seconds=seconds))
        logger.info("%s %s, in %.2f s", "loaded" if is_known else "compiled", what, seconds)
        return program

    def _sizes(self, request: Request, most: int = 4) -> str:
        pairs = zip(request.groups, request.bounds, strict=True)
        words = (f"{'up to ' * (group != EXACT)}{bound}" for group, bound in pairs)
        inputs = [
            f"{name}[{', '.join(next(words) for _ in range(operand.size_count))}]"
            for name, operand in zip(self.step.inputs, request.operands, strict=True)
        ]
        return ", ".join(inputs[:most] + ["..."] * (len(inputs) > most)) or "no inputs"


@cache
def _array(dtype: DType, rank: int) -> Operand:
    return Operand("array", dtype, (0,) * rank)


def _holds_sizes(x: Any) -> bool:
    if x.size > MAX_SIZES or x.dtype not in (np.int32, np.int64, np.float32):
        return False
    return x.dtype.kind == "i" or bool(((x == np.floor(x)) & (abs(x) < 2**24)).all())
