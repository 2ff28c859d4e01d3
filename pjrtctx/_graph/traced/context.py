"""What an operator can do while it is traced, beyond computing results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pjrtctx._graph.operators.table import Context
from pjrtctx._graph.traced import jnp, lax
from pjrtctx._graph.values import Unknown, Value, is_known
from pjrtctx._graph.varying import sizes, symbolic
from pjrtctx._graph.varying.ledger import Ledger
from pjrtctx._graph.varying.sizes import Dim, Size
from pjrtctx._graph.varying.symbolic import Symbolic

PASSED = np.int32(2**31 - 1)  # the status of a run in which no check has failed


class Trace:
    """What all the nodes of a trace share.

    Attributes:
        checks: The message for each check that the program makes as it runs.
        status: The lowest index of a check that has failed, or `PASSED`.
    """

    def __init__(self, ledger: Ledger, platform: str) -> None:
        self.ledger, self.platform = ledger, platform
        self.checks: list[str] = []
        self.status: Value = PASSED

    def nested(
        self, status: Value, function: Callable[..., Any], *inputs: Value
    ) -> tuple[Value, Any]:
        """Calls `function` inside a branch or a loop, from which the status must be carried out."""
        outer, self.status = self.status, status
        try:
            results = function(*inputs)
            return jnp.asarray(self.status), results
        finally:
            self.status = outer


@dataclass
class TracedContext(Context):
    trace: Trace

    def __post_init__(self) -> None:
        self.on_cpu, self.has_float64 = self.trace.platform == "cpu", self.trace.platform != "tpu"
        self.has_kernels = self.trace.ledger.tells_kernels

    def known(self, value: Value) -> Any:
        if not is_known(value) and not isinstance(value, Symbolic):
            raise Unknown
        return value

    def require(self, holds: Value, complaint: str) -> None:
        if is_known(holds):
            return super().require(holds, complaint)
        trace = self.trace
        failed = jnp.where(holds.all(), PASSED, np.int32(len(trace.checks)))
        trace.status = jnp.minimum(trace.status, failed)
        return trace.checks.append(f"{self.node.label}: {complaint}")

    def scan(self, step: Callable[[Any, Any], Any], states: Any, xs: Any) -> Any:
        def checked(carried: tuple[Value, Any], row: Sequence[Value]) -> tuple[Any, list[Value]]:
            status, (states, ys) = self.trace.nested(carried[0], step, carried[1], row)
            return (status, tensors(states)), tensors(ys)

        start = self.trace.status, tensors(states)
        (self.trace.status, states), ys = lax.scan(checked, start, tensors(xs))
        return states, ys

    def count(self, value: Value, bound: int) -> Dim:
        """Returns the size of an axis that the program works out from its data."""
        ledger = self.trace.ledger
        return Size(ledger, {(ledger.count(value, bound),): 1}) if bound else 0


def tensors(values: Sequence[Value]) -> list[Value]:
    """A count cannot leave a branch or a loop, and a sequence cannot be carried through one."""
    if any(not hasattr(x, "shape") or any(map(sizes.is_counted, x.shape)) for x in values):
        raise Unknown
    return [jnp.asarray(symbolic.traced(each)) for each in values]
