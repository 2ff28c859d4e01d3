"""Runs a call at its bucket, and checks once for each dimension that padding changes nothing."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from pjrtctx._model.binding import Shapes
from pjrtctx._model.buckets import Buckets, Sizes, cannot_undo
from pjrtctx._model.loader import Loaded
from pjrtctx._model.recompiles import warn
from pjrtctx._runtime.executable import Executable
from pjrtctx._targets.system import logger
from pjrtctx._types.dtypes import BY_DTYPE, Array
from pjrtctx._types.errors import ArgumentError, Error


class PaddedRunner:
    def __init__(
        self,
        buckets: Buckets,
        find: Callable[[Shapes], Loaded | None],
        get: Callable[[Shapes, bool], Loaded],
    ) -> None:
        self._buckets, self._find, self._get = buckets, find, get
        buckets.require_undoable()
        self._unchecked = dict.fromkeys(buckets.sizes, True)
        self._refusals: dict[str, str] = {}  # for a dimension that the results cannot be cut along
        self._has_warned = False

    def executable(self, values: Sequence[Any], rounded: Sizes) -> Executable:
        shapes, keep = self._buckets.shapes(values, rounded), self._buckets.are_buckets(rounded)
        return (self._find(shapes) or self._get(shapes, keep)).executable

    def run(self, values: Sequence[Any], on_device: bool) -> tuple[Any, ...]:
        buckets = self._buckets
        rounded = buckets.round_up(sizes := buckets.measure(values))
        padded = buckets.resized(values, rounded)
        was_ready = self._is_ready(padded, rounded)
        executable = self.executable(padded, rounded)
        changed = {name: size for name, size in rounded.items() if size != sizes[name]}
        buckets.check_outputs(executable, changed)
        for name in list(self._unchecked):
            self._start_check(values, sizes, name, may_wait=not was_ready)
        for name in self._refusals.keys() & changed.keys():
            raise ArgumentError(self._refusals[name])
        results = executable(*padded) if on_device else executable.run(*padded)
        cut: tuple[Any, ...] = (
            buckets.cut(results, {name: sizes[name] for name in changed}) if changed else results
        )
        if not on_device:
            return cut
        put, device = executable._client.upload, executable.device
        return tuple(
            new if new is old else put(new, device) for new, old in zip(cut, results, strict=True)
        )

    def _is_ready(self, values: Sequence[Any], rounded: Sizes) -> bool:
        return bool(self._find(self._buckets.shapes(values, rounded)))

    def _start_check(self, values: Sequence[Any], sizes: Sizes, name: str, may_wait: bool) -> None:
        """Compares two buckets. For a call in the last one, they both get the start of it."""
        listed, rounded = self._buckets.sizes[name], self._buckets.round_up(sizes)
        if not 0 < sizes.get(name, 0) < listed[-1]:
            return
        other = next((n for n in listed if n > rounded[name]), (sizes[name], *listed)[-2])
        sizes, others = sizes | {name: min(sizes[name], other)}, rounded | {name: other}
        must_wait = self._buckets.has_unexplained_outputs
        if must_wait and name in self._unchecked:
            # Every thread makes this check until it has passed, or it might return a wrong shape.
            self._check(self._buckets.resized(values, sizes), sizes, name, (rounded, others))
            self._unchecked.pop(name, None)
        elif self._unchecked.pop(name, None):
            copies = [np.array(each) for each in self._buckets.resized(values, sizes)]
            arguments = copies, sizes, name, (rounded, others)
            if may_wait or self._is_ready(values, others):
                self._check(*arguments)
            else:  # a call whose own bucket is ready never waits for another to compile
                try:
                    threading.Thread(target=self._check, args=arguments, daemon=True).start()
                except RuntimeError:  # no thread starts while Python exits
                    self._check(*arguments)

    def _check(self, values: Sequence[Any], sizes: Sizes, name: str, pair: Sequence[Sizes]) -> None:
        try:
            inputs = [self._buckets.resized(values, each) for each in pair]
            first, second = executables = list(map(self.executable, inputs, pair))
            if refusal := self._compare_shapes(first, second, sizes, name):
                self._refusals[name] = refusal
            elif first._is_pure:
                # A call's own values may hide what padding does, as zeros do from a mean.
                for probe in (values, self._buckets.with_ones(values, name)):
                    a, b = (
                        self._buckets.cut(e.run(*self._buckets.resized(probe, each)), sizes)
                        for e, each in zip(executables, pair, strict=True)
                    )
                    outputs = zip(self._buckets.outputs, a, b, strict=True)
                    if changed := [spec.name for spec, x, y in outputs if _differ(x, y)]:
                        self._warn(name, changed[0], [each[name] for each in pair])
        except Error as error:  # which the caller will meet, if it is in their own bucket
            logger.info("cannot check the padding of %s: %s", name, error)

    def _compare_shapes(
        self, first: Executable, second: Executable, sizes: Sizes, name: str
    ) -> str | None:
        try:
            a, b = (self._buckets.cut_shapes(each.outputs, sizes) for each in (first, second))
        except IndexError:  # an output does not have its declared rank, which check_outputs reports
            return None
        for index, spec in enumerate(self._buckets.outputs):
            for axis, (x, y) in enumerate(zip(a[index], b[index], strict=False)):
                if x != y:
                    reason = f"it has the size {x} in one bucket and {y} in another"
                    return str(cannot_undo(f"the output {spec.name!r}", axis, name, reason))
        return None

    def _warn(self, name: str, output: str, pair: list[int]) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"padding the dimension {name!r} changes the output {output!r}: one call gives "
                f"different results at the sizes {min(pair)} and {max(pair)}. The model does not "
                f"ignore zeros there, so give it a mask, or leave {name!r} out of buckets"
            )


def _differ(a: Array, b: Array) -> bool:
    """Sums of another length are taken in another order, so rounding is allowed for."""
    if a.shape != b.shape or BY_DTYPE[a.dtype].pjrt[0] in "PSU":
        return not np.array_equal(a, b)
    tolerance = max(1e-4, 8 * float(ml_dtypes.finfo(a.dtype).eps))
    a, b = (
        each.astype(np.result_type(np.complex128 if a.dtype.kind == "c" else np.float64))
        for each in (a, b)
    )
    scale = np.abs(a[np.isfinite(a)]).max(initial=0)
    return not np.allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=True)
