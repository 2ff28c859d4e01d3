"""One call of a model: its checks, its results, and where its time goes."""

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from itertools import compress
from typing import Any, Self

import numpy as np

from pjrtctx._compiler.contract import Contract
from pjrtctx._drivers._native import release_free_memory
from pjrtctx._drivers.buffer import Buffer
from pjrtctx._runtime import padded
from pjrtctx._runtime.padded import PaddedBuffer
from pjrtctx._types.dtypes import Array
from pjrtctx._types.errors import ExecutionError

# While this is set, each step waits for the device, and adds its seconds under its name and way.
STEP_SECONDS = ContextVar[dict[tuple[str, str], float] | None]("step_seconds", default=None)


class Run:
    """One call of a model, on its way through the steps of its plan."""

    def __init__(self, wants_arrays: bool, threads: int) -> None:
        self.wants_arrays, self.threads = wants_arrays, threads
        self.reports: list[tuple[Contract, Buffer, Sequence[Any]]] = []
        # The last result for each pool, by the pool's id.
        self.spares: dict[int, tuple[list[Buffer], Buffer]] = {}
        self.has_packed = False  # in a step's first call, which leaves much memory unused
        self.latest: Sequence[Any] = ()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: Any, *_: Any) -> None:
        if self.has_packed:
            release_free_memory()
        for pool, buffer in self.spares.values() if self.wants_arrays and not error else ():
            pool[:] = [buffer]

    def check(self) -> None:
        """Raises for the first check that has failed so far."""
        reports, self.reports = self.reports, []
        for contract, report, results in reports:
            require(contract, report._download(), results)

    def wait(self) -> None:
        """Waits for the program that was started last."""
        latest, self.latest = self.latest, ()
        for each in latest:
            if isinstance(each, Buffer) and not each._deleted:
                each.wait()

    def read(self, value: Any) -> Any:
        """Returns a value on the host. After a failed check it would mean nothing."""
        if not isinstance(value, Buffer):
            return value
        self.check()
        return value._download()

    def arrays(self, values: Sequence[Any], inputs: Sequence[Any]) -> tuple[Any, ...]:
        """Returns results that the caller will own, and that share no memory with its inputs."""
        taken = {id(_owner(each)) for each in inputs}
        taken.update(id(_owner(x)) for each in inputs if isinstance(each, list) for x in each)
        is_padded = [isinstance(each, PaddedBuffer) for each in values]
        pairs = zip(values, is_padded, strict=True)
        arrays = tuple(
            np.empty(x.shape, x.dtype) if is_cut else self._array(x, taken) for x, is_cut in pairs
        )
        if any(is_padded):
            padded.copy_all(
                list(compress(zip(arrays, values, strict=True), is_padded)), self.threads
            )
        return arrays

    def _array(self, value: Any, taken: set[int]) -> Any:
        if isinstance(value, list):
            return [x if isinstance(x, dict) else np.array(self.read(x), order="C") for x in value]
        if not isinstance(value, np.ndarray):
            return self.read(value)
        owner = _owner(value)
        is_own = value.flags.carray and owner.nbytes == value.nbytes and id(owner) not in taken
        taken.add(id(owner))
        return value if is_own else value.copy()

    def timing(self, step: Any) -> AbstractContextManager[None]:
        seconds = STEP_SECONDS.get()
        return nullcontext() if seconds is None else self._timed(step, seconds)

    @contextmanager
    def _timed(self, timed: Any, seconds: dict[tuple[str, str], float]) -> Iterator[None]:
        start, before = time.perf_counter(), sum(seconds.values())
        yield
        self.wait()
        name = f"{timed.step.name} for {timed.step.outputs[0]!r}", timed.how
        own = time.perf_counter() - start - (sum(seconds.values()) - before)
        seconds[name] = seconds.get(name, 0) + own


def _owner(x: Any) -> Any:
    while isinstance(base := getattr(x, "base", None), np.ndarray):
        x = base
    return x


def require(contract: Contract, report: Array, results: Sequence[Any] = ()) -> None:
    if report[0] < len(contract.checks):
        error = ExecutionError(contract.checks[report[0]])
        error._results = results
        raise error
