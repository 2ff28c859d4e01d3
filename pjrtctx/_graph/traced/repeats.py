"""Traces a fused operator once for all the layers that use it in the same way."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from pjrtctx._graph.traced.arrays import Ranged, padded
from pjrtctx._graph.traced.context import PASSED, TracedContext
from pjrtctx._graph.values import Value
from pjrtctx._graph.varying.symbolic import Symbolic

Call = Callable[..., Sequence[Value]]


class Repeats:
    def __init__(self) -> None:
        self._traces: dict[Hashable, _Trace] = {}

    def call(
        self, what: Hashable, call: Call, inputs: Sequence[Value], context: TracedContext
    ) -> tuple[Value, ...]:
        """`what` must tell apart any two calls that would treat the same inputs differently."""
        key = what, *map(_described, inputs)
        if key not in self._traces:
            self._traces[key] = _Trace(call, inputs, context)
        return self._traces[key](inputs, context)


class _Trace:
    """It reports which of its own checks failed, so that each node gets its own messages."""

    def __init__(self, call: Call, inputs: Sequence[Value], context: TracedContext) -> None:
        trace = context.trace
        self._shapes: list[Any] = []
        self._complaints: list[str] = []

        def body(arrays: Sequence[Value]) -> tuple[Value, list[Value]]:
            given = [
                like
                if array is None
                else Ranged(array, like.shape)
                if isinstance(like, Ranged)
                else array
                for array, like in zip(arrays, inputs, strict=True)
            ]
            outer, trace.checks = trace.checks, []
            try:
                status, results = trace.nested(PASSED, call, *given)
                self._complaints = [each.removeprefix(context.node.label) for each in trace.checks]
            finally:
                trace.checks = outer
            self._shapes = [y.shape if isinstance(y, Ranged) else None for y in results]
            return status, list(map(padded, results))

        self._function = jax.jit(body)

    def __call__(self, inputs: Sequence[Value], context: TracedContext) -> tuple[Value, ...]:
        status, arrays = self._function([padded(x) if _is_traced(x) else None for x in inputs])
        for at, complaint in enumerate(self._complaints):
            context.require(status != at, complaint.removeprefix(": "))
        return tuple(
            y if shape is None else Ranged(y, shape)
            for y, shape in zip(arrays, self._shapes, strict=True)
        )


def _is_traced(value: Value) -> bool:
    return isinstance(value, Ranged | jax.Array)


def _described(value: Value) -> Hashable:
    def terms(numbers: Any) -> tuple[Any, ...]:
        return tuple((type(n), getattr(n, "term", n)) for n in numbers)

    if _is_traced(value):
        return value.dtype, terms(value.shape), padded(value).shape
    if isinstance(value, Symbolic):
        return Symbolic, value.dtype, value.shape, terms(value.items.flat)
    return None if value is None else (value.dtype, value.shape, np.asarray(value).tobytes())
