"""A step that the interpreter runs."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from pjrtctx._drivers.buffer import Buffer
from pjrtctx._graph.interpreted.interpreter import Interpreter
from pjrtctx._graph.planning.steps import Step
from pjrtctx._model.loader import Loaded
from pjrtctx._model.plans.run import STEP_SECONDS, Run, with_kernels
from pjrtctx._model.plans.setting import Setting
from pjrtctx._process import forking
from pjrtctx._runtime.executable import Launch
from pjrtctx._types.errors import Error


class Interpreted:
    """Attributes:
    how: The way in which the last call was run.
    """

    def __init__(self, setting: Setting, step: Step, donated: Sequence[int]) -> None:
        self._setting, self.step, self._donated = setting, step, donated
        self._interpreter, self._is_packed = Interpreter(step.graph, setting.constants), False
        self.how = "interpreted"

    def __call__(self, inputs: list[Any], run: Run, is_last: bool) -> Sequence[Any]:
        """With `is_last`, nothing else follows in this run."""
        return self.interpret(inputs, run)[0]

    def prepare(self, inputs: Sequence[Any], keep: bool) -> tuple[list[Loaded], Sequence[Any]]:
        """Compiles for `Abstract` inputs, and returns as many outputs as their shapes tell."""
        is_keys = all(node.kind == "RandomKey" for node in self.step.graph.nodes)
        return [], [np.zeros(2, np.uint32)] * len(self.step.outputs) * is_keys

    def pack(self) -> None:
        """Packs the weights now that a first call would."""
        if not self._is_packed:
            with suppress(Error):  # which that call will raise
                with_kernels(1, self._interpreter.pack)

    def stages(self) -> list[Any]:
        return []

    def repeater(self, inputs: Sequence[Any], may_repeat: Callable[[], bool]) -> Launch[Any]:
        """Returns a launcher for arrays that are just like these, if this step is a whole model."""
        wanted = [(x.shape, x.dtype, True) for x in inputs]
        interpreter, threads = self._interpreter, self._setting.threads
        check_open = self._setting.loader.backend.client.check_open

        def launch(values: tuple[Any, ...]) -> Any:
            given = [type(x) is np.ndarray and (x.shape, x.dtype, x.flags.carray) for x in values]
            if given != wanted or STEP_SECONDS.get() is not None or not may_repeat():
                return None
            check_open()
            with forking.undisturbed:
                results, _ = with_kernels(threads, interpreter, *values)
                return Run(True, threads).arrays(results, values)

        return launch

    def interpret(self, inputs: Sequence[Any], run: Run) -> tuple[list[Any], float]:
        """Returns the results, and the seconds that went to our kernels."""
        given, self.how = list(map(run.read, inputs)), "interpreted"
        results, in_kernels = with_kernels(run.threads, self._interpreter, *given)
        for at in self._donated:  # as a program would, so that a caller meets one behaviour
            if isinstance(inputs[at], Buffer):
                inputs[at].delete()
        run.has_packed |= not self._is_packed
        self._is_packed = True
        return results, in_kernels
