"""Runs one program of a stage: pads what goes in, cuts what comes out, and reads its checks."""

from collections.abc import Collection, Sequence
from contextlib import suppress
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
from pjrtctx._types.dtypes import BY_DTYPE, Array, DType
from pjrtctx._types.spec import corner

Rooms = tuple[Request, dict[int, Buffer]]  # a program, and a padded Buffer for some of its inputs

LEAST_ROOM = 2**16  # bytes of an input that needs no padding, from which a room is still quicker


class Program:
    def __init__(self, loader: Loader, request: Request, loaded: Loaded) -> None:
        self.request, self.loaded = request, loaded
        self.contract = loaded.info.contract or Contract.exact(len(request.sizes))
        self.entry = Entry(request, self.contract, 0)
        has_padding = max(self.contract.groups, default=EXACT) != EXACT
        self.work, self.has_ranges = self.entry.work(request.bounds), request.is_ranged
        self.how = "a program with ranges" if has_padding else "an exact program"
        self.contest, self.is_new = Contest(self.work), True
        self._poisons = bool(poison())
        self._backend, self._device = loader.backend, loader.device
        self._has_report = bool(self.contract.checks) or self.contract.is_counted
        self._is_counted, self._signature = self.contract.is_counted, loaded.info.signature
        self._aliases = dict(loaded.job.aliases)
        self._extents = [spec._sizes for spec in self._signature.inputs]
        self._consumed = frozenset(self._signature.donated)
        self._shapes = list(dict.fromkeys(self.contract.outputs))  # of which a decoder has two
        self._shape_of = list(map(self._shapes.index, self.contract.outputs))
        # The inputs whose padded form serves the next call too, and the results that they become.
        results, on_cpu = self._signature.outputs, self._device.target == "cpu"
        self._recycled = {
            at: self._aliases.get(at)
            for at, spec in enumerate(self._signature.inputs)
            if on_cpu and not self._poisons and BY_DTYPE[spec.dtype].bits >= 8 and all(spec.shape)
            if at not in self._consumed
            or (at in self._aliases and results[self._aliases[at]].shape == spec.shape)
        }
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
        donated: Collection[int],
        pool: list[Rooms],
        run: Run,
        is_last: bool,
    ) -> list[Any]:
        """`terms` are the contract's for this call, and it may consume the `donated` caches.

        Fresh pages are slow, so `pool` keeps the padded inputs of a stage's last call.
        """
        contract, executable, rooms = self.contract, self.loaded.executable, self._rooms(pool)
        inputs, used = self._fitted(arrays, donated, rooms, run.threads)
        if self._takes_sizes:
            inputs.append(vector := np.zeros(MAX_PASSED, np.int32))
            vector[: len(contract.passed)] = [terms[at] for at in contract.passed]
        is_final = is_last and run.wants_arrays
        # Only `run` lets the calls of several threads overlap, but it copies the padding too.
        downloads = (
            is_final
            and not self._aliases
            and (self._device.target != "cpu" or self._backend.client._has_work())
        )
        results: list[Any] = list((executable.run if downloads else executable)(*inputs))
        for at in self._consumed.difference(self._aliases):
            if isinstance(arrays[at], Buffer):  # a caller meets one behaviour, even after a copy
                arrays[at].delete()
        report = results.pop() if self._has_report else None
        if report is not None and (downloads or self._is_counted):
            run.check()
            require(contract, report := np.asarray(report))
        for at in used:
            rooms[at] = inputs[at] if (output := self._recycled[at]) is None else results[output]
        run.spares[id(pool)] = pool, (self.request, rooms)
        # A count's index is negative, so the report goes backwards at the end.
        numbers = [*terms, *report[::-1].tolist()] if self._is_counted else terms  # type: ignore[index]
        distinct = [tuple(map(numbers.__getitem__, shape)) for shape in self._shapes]
        shapes = list(map(distinct.__getitem__, self._shape_of)) or [x.shape for x in results]
        if is_final and not downloads and self._device.target == "cpu":
            results = padded.downloaded(results, shapes, run.threads)
            run.own = {id(each): each for each in results}
        else:
            run.latest = results = list(map(self._cut, results, shapes))
        if isinstance(report, Buffer):
            run.reports.append((contract, report, results))
        return results

    def _rooms(self, pool: list[Rooms]) -> dict[int, Buffer]:
        with suppress(IndexError):
            request, rooms = pool.pop()
            if request is self.request:
                return rooms
        return {}

    def _cut(self, whole: Any, shape: tuple[int, ...]) -> Any:
        if whole.shape == shape:
            return whole
        if isinstance(whole, Buffer):
            return PaddedBuffer(self._backend, whole, shape)
        return whole[corner(shape)].copy()

    def _fitted(
        self,
        arrays: Sequence[Any],
        donated: Collection[int],
        rooms: dict[int, Buffer],
        threads: int,
    ) -> tuple[list[Any], list[int]]:
        """Returns arrays with the program's extents, and the places of those that can be kept."""
        inputs, copies, used = list(arrays), list[padded.Copy](), []
        for at, value in enumerate(arrays):
            whole, shape, extents = value, value.shape, self._extents[at]
            if type(value) is np.ndarray:
                if shape == extents and (value.nbytes < LEAST_ROOM or at not in self._recycled):
                    continue
            else:
                inputs[at] = whole = padded.unwrapped(value)
                if whole.shape == extents and (at not in self._aliases or at in donated):
                    continue
                if self._device.target != "cpu":
                    inputs[at] = padded.resized(self._backend, value, extents)
                    continue
            if (room := rooms.pop(at, None)) is None:
                room = self._new_room(at, value.dtype)
            inputs[at] = room
            copies.append((room, whole, shape))
            if at in self._recycled:
                used.append(at)
        if copies:
            padded.copy_all(copies, threads)
        return inputs, used

    def _new_room(self, at: int, dtype: DType) -> Any:
        array = (_spoilt if self._poisons else np.zeros)(self._extents[at], dtype)
        if at not in self._recycled or at in self._aliases:
            return array
        return self._backend.client.upload(array, self._device)


def _spoilt(shape: tuple[int, ...], dtype: DType) -> Array:
    worst = np.iinfo(dtype).max if dtype.kind in "iu" else 1 if "int" in dtype.name else np.nan
    return np.full(shape, worst, dtype)
