"""Runs one program of a stage: pads what goes in, cuts what comes out, and reads its checks."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from pjrtctx._compiler.contract import MAX_PASSED, Contract
from pjrtctx._drivers.buffer import Buffer
from pjrtctx._graph.planning.request import EXACT, Request
from pjrtctx._model.loader import Loaded, Loader
from pjrtctx._model.plans.catalogue import Entry
from pjrtctx._model.plans.contest import Contest
from pjrtctx._model.plans.run import Run, require
from pjrtctx._model.plans.setting import poison
from pjrtctx._runtime import padded
from pjrtctx._runtime.executable import Launch
from pjrtctx._runtime.padded import PaddedBuffer
from pjrtctx._types.dtypes import Array, DType
from pjrtctx._types.spec import corner


class Program:
    def __init__(self, loader: Loader, request: Request, loaded: Loaded) -> None:
        self.request, self.loaded = request, loaded
        self.contract = loaded.info.contract or Contract.exact(len(request.sizes))
        self.entry = Entry(request, self.contract, 0)
        has_padding = max(self.contract.groups, default=EXACT) != EXACT
        self.work = self.entry.work(request.bounds)
        self.how = "a program with ranges" if has_padding else "an exact program"
        self.contest, self.is_new = Contest(self.work), True
        self._poisons = bool(poison())
        self._backend, self._device = loader.backend, loader.device
        self._has_report = bool(self.contract.checks) or self.contract.is_counted
        self._is_counted, self._signature = self.contract.is_counted, loaded.info.signature
        # Fresh pages are slow, so the memory of a cache is used again by the next call.
        self._pools = defaultdict[int, list[Buffer]](list)
        self._aliases = dict(loaded.job.aliases)
        arrays = sum(each.role == "array" for each in request.operands)
        self._takes_sizes = len(self._signature.inputs) > arrays

    @cached_property
    def shortcuts(self) -> tuple[Launch[Any], Launch[Any]] | None:
        """The launchers of an exact program, which check a call's shapes by themselves."""
        if self._takes_sizes or self._is_counted or not hasattr(self.loaded, "executable"):
            return None
        executable = self.loaded.executable
        return self._checking(executable._start), self._checking(executable._run)

    def _checking(self, launch: Launch[Any]) -> Launch[Any]:
        contract = self.contract

        def launch_and_check(values: tuple[Any, ...]) -> Any:
            if (results := launch(values)) is None:
                return None
            require(contract, np.asarray(results[-1]), results)
            return results[:-1]

        return launch_and_check if self._has_report else launch

    def __call__(
        self,
        arrays: Sequence[Any],
        terms: Sequence[Any],
        donated: Sequence[int],
        run: Run,
        is_last: bool,
    ) -> list[Any]:
        """`terms` are the contract's for this call, and it may consume the `donated` caches."""
        contract, executable = self.contract, self.loaded.executable
        copies: list[Any] = []
        given_up = {
            at for at in self._signature.donated if at not in self._aliases or at in donated
        }
        inputs = [self._fitted(at, x, at in given_up, copies) for at, x in enumerate(arrays)]
        if copies:
            padded.copy_all(copies, run.threads)
        if self._takes_sizes:
            inputs.append(vector := np.zeros(MAX_PASSED, np.int32))
            vector[: len(contract.passed)] = [terms[at] for at in contract.passed]
        # Only `run` lets the calls of several threads overlap, but it copies the padding too.
        downloads = is_last and run.wants_arrays and not self._aliases
        results: list[Any] = list((executable.run if downloads else executable)(*inputs))
        for at in given_up:  # so that a caller meets one behaviour, even if it ran on a copy
            if at not in self._aliases and isinstance(arrays[at], Buffer):
                arrays[at].delete()
        report = results.pop() if self._has_report else None
        if report is not None and (downloads or self._is_counted):
            run.check()
            require(contract, report := np.asarray(report))
        for at, output in self._aliases.items():
            is_like = results[output].shape == self._signature.inputs[at].shape
            if is_like and padded.is_addressable(results[output]):
                run.spares[id(self._pools[at])] = self._pools[at], results[output]
        # A count's index is negative, so the report goes backwards at the end.
        numbers = [*terms, *report[::-1].tolist()] if self._is_counted else terms  # type: ignore[index]
        shapes = (tuple(map(numbers.__getitem__, shape)) for shape in contract.outputs)
        run.latest = results = list(map(self._cut, results, shapes)) or results
        if isinstance(report, Buffer):
            run.reports.append((contract, report, results))
        return results

    def _cut(self, whole: Any, shape: tuple[int, ...]) -> Any:
        if whole.shape == shape:
            return whole
        if isinstance(whole, Buffer):
            return PaddedBuffer(self._backend, whole, shape)
        return whole[corner(shape)].copy()

    def _fitted(self, at: int, value: Any, is_donated: bool, copies: list[Any]) -> Any:
        """Returns an array with the program's extents, and notes the copy that must fill it."""
        extents, is_buffer = self._signature.inputs[at]._sizes, isinstance(value, Buffer)
        whole = padded.unwrapped(value) if is_buffer else value
        is_consumed = at in self._signature.donated
        if whole.shape == extents and not (is_consumed and is_buffer and not is_donated):
            return whole
        if is_buffer and self._device.target != "cpu":
            return padded.resized(self._backend, value, extents)
        target = _pop(self._pools[at]) if at in self._aliases and not self._poisons else None
        if target is None:
            target = (_spoilt if self._poisons else np.zeros)(extents, value.dtype)
        copies.append((target, value))
        return target


def _pop(pool: list[Buffer]) -> Any:
    try:
        return pool.pop()
    except IndexError:
        return None


def _spoilt(shape: tuple[int, ...], dtype: DType) -> Array:
    worst = np.iinfo(dtype).max if dtype.kind in "iu" else 1 if "int" in dtype.name else np.nan
    return np.full(shape, worst, dtype)
