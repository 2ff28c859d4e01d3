"""Finishes runs whose programs check their indices, or return sizes that depend on data."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pjrtctx._compiler.spec import ProgramInfo
from pjrtctx._drivers.buffer import Buffer
from pjrtctx._drivers.interface import Client, Launcher
from pjrtctx._types.dtypes import Array
from pjrtctx._types.errors import ExecutionError


class CheckedLauncher(Launcher):
    """Waits for each run, because its results are not known to be right until it has ended."""

    def __init__(self, launcher: Launcher, client: Client, info: ProgramInfo) -> None:
        self._launcher, self._client = launcher, client
        self._cuts, self._checks = info.cuts, info.checks
        self.output_count = len(info.signature.outputs) - len(info.cuts) - bool(info.checks)

    def start(self, arguments: tuple[Any, ...], /) -> tuple[Buffer, ...] | None:
        if (results := self._launcher.start(arguments)) is None:
            return None
        finished = zip(self._finish(results), results, strict=False)
        return tuple(r if r is old else self._client.upload(r, old.device) for r, old in finished)

    def run(self, arguments: tuple[Any, ...], /) -> tuple[Array, ...] | None:
        results = self._launcher.run(arguments)
        return None if results is None else tuple(self._finish(results))

    def _finish(self, results: Sequence[Any]) -> list[Any]:
        if self._checks and (failed := results[-1].item()) < len(self._checks):
            raise ExecutionError(f"the run failed at {self._checks[failed]}")
        outputs = list(results[: self.output_count])
        for (at, axis), count in zip(self._cuts, results[self.output_count :], strict=False):
            outputs[at] = np.asarray(outputs[at])[
                (*[slice(None)] * axis, slice(count.item()))
            ].copy()
        return outputs
