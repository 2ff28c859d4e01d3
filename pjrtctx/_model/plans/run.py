"""One call of a model: its checks, its results, and where its time goes."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, Self

import numpy as np

from pjrtctx._compiler.contract import Contract
from pjrtctx._drivers._native import release_free_memory, swap_allocator
from pjrtctx._drivers.buffer import Buffer
from pjrtctx._kernels import _native, copies
from pjrtctx._kernels.native import INSTRUCTION_SET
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
        self.spares: dict[int, tuple[list[Any], Any]] = {}  # what goes back to each pool, by its id
        self.own: dict[int, Array] = {}  # new arrays that nothing else refers to, by their id
        self.has_packed = False  # in a step's first call, which leaves much memory unused
        self.latest: Sequence[Any] = ()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: Any, *_: Any) -> None:
        if self.has_packed:
            release_free_memory()
        for pool, spare in self.spares.values() if self.wants_arrays and not error else ():
            pool[:] = [spare]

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
        if len(own := self.own) == len(values) and own.keys() == set(map(id, values)):
            return tuple(values)
        taken = {id(_owner(each)) for each in inputs}
        if all(type(each) is np.ndarray for each in (*values, *inputs)):
            return tuple([self._array(each, taken) for each in values])
        taken.update(id(_owner(x)) for each in inputs if isinstance(each, list) for x in each)
        cut = [each for each in values if isinstance(each, PaddedBuffer)]
        wholes, shapes = [each.whole for each in cut], [each.shape for each in cut]
        arrays = iter(padded.downloaded(wholes, shapes, self.threads) if cut else ())
        return tuple(
            next(arrays) if isinstance(x, PaddedBuffer) else self._array(x, taken) for x in values
        )

    def _array(self, value: Any, taken: set[int]) -> Any:
        if isinstance(value, list):
            return [x if isinstance(x, dict) else np.array(self.read(x), order="C") for x in value]
        if not isinstance(value, np.ndarray):
            return self.read(value)
        owner = _owner(value)
        is_own = value.flags.carray and owner.nbytes == value.nbytes and id(owner) not in taken
        taken.add(id(owner))
        if is_own:
            return value
        if value.size < copies.LEAST_COPIED:
            return value.copy()
        return with_kernels(self.threads, copies.copied, value)[0]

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


def with_kernels(threads: int, work: Callable[..., Any], *inputs: Any) -> tuple[Any, float]:
    """Returns the result of some work on arrays, and the seconds that went to our kernels."""
    allocator = swap_allocator(None)
    if INSTRUCTION_SET:
        _native.begin_run(threads)
    try:
        results = _quietly(work, inputs)
    finally:
        swap_allocator(allocator)
        in_kernels = _native.end_run() if INSTRUCTION_SET else 0
    return results, in_kernels


@np.errstate(all="ignore")
def _quietly(work: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    return work(*inputs)


def _owner(x: Any) -> Any:
    while isinstance(base := getattr(x, "base", None), np.ndarray):
        x = base
    return x


def require(contract: Contract, report: Array, results: Sequence[Any] = ()) -> None:
    if report[0] < len(contract.checks):
        error = ExecutionError(contract.checks[report[0]])
        error._results = results
        raise error
