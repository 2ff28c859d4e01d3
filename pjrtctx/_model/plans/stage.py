"""A part of a graph that both executors can run. A call goes to the one that should be quicker."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pjrtctx._graph.planning.request import AT_NODE
from pjrtctx._graph.planning.steps import Step
from pjrtctx._model.loader import Loaded
from pjrtctx._model.plans.contest import Contest
from pjrtctx._model.plans.improver import Improver
from pjrtctx._model.plans.interpreting import Interpreted
from pjrtctx._model.plans.library import Abstract, Library, Visit
from pjrtctx._model.plans.program import Program
from pjrtctx._model.plans.run import Run
from pjrtctx._model.plans.setting import Policy, Setting
from pjrtctx._model.plans.warning import warn
from pjrtctx._runtime.executable import Launch, decline
from pjrtctx._targets.system import logger
from pjrtctx._types.errors import CompileError

MAX_VISITS = 128  # calls of different sizes that are remembered
ROUTE_SECONDS = 25e-6  # of Python in a program's time, which its shortcut skips
# After this many interpreted calls, each shorter than this, most of their kind take a shortcut too.
FIRST_CALLS, BRIEF_SECONDS = 16, 0.002


class Stage(Interpreted):
    """Attributes:
    finer: The plan that has taken its place, because one of its nodes cannot be compiled.
    shortcuts: Launchers for the shapes of the last call, if an executor has won them.
    """

    def __init__(
        self,
        setting: Setting,
        step: Step,
        donated: Sequence[int],
        plan_with: Callable[[Sequence[int]], Any],
    ) -> None:
        """`plan_with` returns a plan of the same nodes, in which some that it names stand alone."""
        super().__init__(setting, step, donated)
        self.library, self._plan_with = Library(setting, step, donated), plan_with
        self.finer: Any = None
        self.shortcuts: tuple[Launch[Any], Launch[Any]] | None = None
        self._visits: dict[Any, Visit] = {}
        self._improver = Improver(self.library, lambda: list(self._visits.values()), self._cut)
        self._has_run = False

    def __call__(self, inputs: list[Any], run: Run, is_last: bool) -> Sequence[Any]:
        policy = self._setting.policy
        if policy is Policy.INTERPRETED:
            return super().__call__(inputs, run, is_last)
        if policy is not Policy.QUICKEST:
            self._cut(None)
        if self.finer:
            return self.finer(inputs, run, is_last)  # type: ignore[no-any-return]
        for at in self.step.keys:  # whose owner may change them while a compile goes on
            inputs[at] = np.array(run.read(inputs[at]))
        visit = self._visit(inputs)
        program = self.library.program_for(visit)
        if policy is Policy.QUICKEST:
            return self._by_quickest(visit, program, inputs, run, is_last)
        return self._by_waiting(visit, program, inputs, run, is_last)

    def prepare(self, inputs: Sequence[Any], keep: bool) -> tuple[list[Loaded], Sequence[Any]]:
        is_open = any(isinstance(inputs[at], Abstract) for at in self.step.keys)
        if self._setting.policy is Policy.INTERPRETED or is_open:
            return [], []
        try:
            if not self._cut(None):
                program, outputs = self.library.prepare(inputs, keep)
                self.shortcuts = None if self.step.keys else program.shortcuts
                return [program.loaded], outputs
        except CompileError as error:
            if not self._cut(error):
                raise
        return self.finer.prepare(inputs, keep)  # type: ignore[no-any-return]

    def catch_up(self) -> None:
        """Compiles now for the calls so far that no program serves."""
        calls = [each.call for each in list(self._visits.values())]
        for call in sorted(calls, key=lambda each: -sum(each.sizes)):
            if not self.finer and not self.library.program_for(Visit(call)):
                try:
                    self.library.load(self.library.wanted(call, calls), "it has been called")
                except CompileError as error:
                    if not self._cut(error):
                        logger.info("%s stays with the interpreter: %s", self.step.name, error)

    def stages(self) -> list["Stage"]:
        return [self, *(self.finer.stages() if self.finer else ())]

    def _visit(self, inputs: Sequence[Any]) -> Visit:
        keys = (inputs[at].tobytes() for at in self.step.keys)
        key = *[(x.shape, x.dtype) for x in inputs], *keys
        if (visit := self._visits.get(key)) is None:
            if len(visits := self._visits.copy()) >= MAX_VISITS:
                self._improver.forgotten += visits.pop(next(iter(visits))).outside
            visit = visits[key] = Visit(self.library.call(inputs))
            self._visits = visits  # which other threads may be reading
        return visit

    def _by_quickest(
        self, visit: Visit, program: Program | None, inputs: list[Any], run: Run, is_last: bool
    ) -> Sequence[Any]:
        if self._improver.until_look <= 0:
            self._improver.look()
        run.wait()  # or the time of an earlier stage would count as this one's
        contest, start = self._contest(program) if program else None, time.perf_counter()
        if program and contest and contest.prefers_program(visit.work):
            results = self._by_program(visit, program, inputs, run, is_last)
            if contest.wants_time(visit.work):
                run.wait()
                contest.program.note(visit.work, time.perf_counter() - start)
            visit.compiled += (seconds := time.perf_counter() - start)
            self.shortcuts = self.shortcuts if contest.is_won(visit.work) else None
        else:
            self.shortcuts = None
            results, in_kernels = self.interpret(inputs, run)
            seconds = time.perf_counter() - start + ROUTE_SECONDS
            if not self._has_run:  # then much of it went to packing the weights
                self._has_run, seconds = True, min(seconds, 2 * in_kernels + seconds / 10)
            if contest:
                contest.interpreter.note(visit.work, seconds)
            calls, visit.unseen, visit.interpreted = 1 + visit.unseen, 0, seconds
            visit.outside += calls * max(seconds - in_kernels, 0)
            visit.count += 1
            if visit.count > FIRST_CALLS and seconds < BRIEF_SECONDS and not self._donated:
                self.shortcuts = decline, self.repeater(inputs, visit.may_repeat)
            seconds *= calls
        self._improver.until_look -= seconds
        return results

    def _contest(self, program: Program) -> Contest:
        """A new program meets the interpreter's times for the calls that it could have served."""
        if program.is_new:
            program.is_new = False
            for each in list(self._visits.values()):
                if each.interpreted and self.library.program_for(each) is program:
                    program.contest.interpreter.note(each.work, each.interpreted)
        return program.contest

    def _by_waiting(
        self, visit: Visit, program: Program | None, inputs: list[Any], run: Run, is_last: bool
    ) -> Sequence[Any]:
        if program is None and visit.instead is None:
            try:
                program = self.library.wait_for(visit)
            except CompileError as error:
                return self._after(error, visit, inputs, run, is_last)
        if program is None:
            return visit.instead(inputs, run, is_last)  # type: ignore[no-any-return]
        if self._improver.until_look <= 0:
            self._improver.look()
        start = time.perf_counter()
        results = self._by_program(visit, program, inputs, run, is_last)
        visit.compiled += (seconds := time.perf_counter() - start)
        self._improver.until_look -= seconds
        return results

    def _after(
        self, error: CompileError, visit: Visit, inputs: list[Any], run: Run, is_last: bool
    ) -> Sequence[Any]:
        """The call may simply be invalid, so nothing is remembered unless it can be run."""
        self.shortcuts = None
        if apart := self._apart(error):
            instead = self._plan_with(apart)
        elif self._setting.policy is Policy.COMPILED:
            raise error
        else:
            instead = super().__call__
        results: Sequence[Any] = instead(inputs, run, is_last)
        run.check()
        if not apart:
            warn(f"{self.step.name} runs on the host, in the interpreter, because: {error}")
        if not self._cut(error, instead):
            visit.instead = instead
        return results

    def _by_program(
        self, visit: Visit, program: Program, inputs: list[Any], run: Run, is_last: bool
    ) -> Sequence[Any]:
        self.shortcuts, self.how = self.library.shortcuts(program, inputs), program.how
        return self.library.run(program, visit, inputs, run, is_last)

    def _apart(self, error: CompileError) -> list[int]:
        """Returns the node at fault. Later branches or loops of its kind would fail like it."""
        if not (error.code or "").startswith(AT_NODE):
            return []
        nodes, number = self.step.graph.nodes, int(str(error.code).removeprefix(AT_NODE))
        first = next(each for each in nodes if each.number == number)
        return [
            number,
            *(n.number for n in nodes if n.graphs and n.kind == first.kind and n.number > number),
        ]

    def _cut(self, error: CompileError | None, plan: Any = None) -> bool:
        """Returns whether a finer plan has taken over, as it does unless there is a program."""
        catalogue = self.library.catalogue
        if error and not catalogue.entries and (apart := self._apart(error)):
            logger.info("%s is cut: %s", self.step.name, error)
            catalogue.note_cut(apart)
        if catalogue.apart and not self.finer:
            self.finer, self.shortcuts = plan or self._plan_with(catalogue.apart), None
        return self.finer is not None
