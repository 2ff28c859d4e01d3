"""If and Loop as XLA's own control flow, which needs the same shapes on every path.

Failing that they raise `Unknown`, and the stage is cut there.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import numpy as np

from pjrtctx._graph.operators.control import ENDLESS, iteration
from pjrtctx._graph.operators.table import Body, static
from pjrtctx._graph.traced import jnp, lax
from pjrtctx._graph.traced.arrays import padded, ranged
from pjrtctx._graph.traced.context import PASSED, TracedContext, tensors
from pjrtctx._graph.values import Unknown, Value, is_known
from pjrtctx._graph.varying import sizes, symbolic
from pjrtctx._types.errors import CompileError

FEW_ITERATIONS = 4  # unrolling these keeps known values known, and costs little
MAX_SCANNED = 2**20  # iterations, for each of which a loop's scan outputs have room
MAX_UNUSED = 2**20  # elements of that room, if the loop may stop early

_CANNOT_ROLL = (Unknown, CompileError, TypeError, ValueError)


@static("If")
def branch(
    condition: Value, *, then_branch: Body, else_branch: Body, context: TracedContext
) -> tuple[Value, ...]:
    if not is_known(condition):
        with suppress(*_CANNOT_ROLL):
            branches = [
                partial(context.trace.nested, context.trace.status, lambda f=each: tensors(f.run()))
                for each in (then_branch, else_branch)
            ]
            context.trace.status, results = lax.cond(condition.reshape(()), *branches)
            return tuple(results)
    return tuple(then_branch.run() if context.known(condition).item() else else_branch.run())


@static("Loop")
def loop(
    trips: Value = None, condition: Value = None, *states: Value, body: Body, context: TracedContext
) -> tuple[Value, ...]:
    condition = np.array(True) if condition is None else condition  # the body can still stop it
    if trips is not None and is_known(trips) and trips.item() <= FEW_ITERATIONS:
        with suppress(*_CANNOT_ROLL):
            return _unrolled(trips.item(), condition, states, body, context)
    try:
        return _rolled(trips, condition, states, body, context)
    except _CANNOT_ROLL:
        raise Unknown from None


def _rows(body: Body, states: Sequence[Value], context: TracedContext) -> list[Value]:
    """Returns one iteration's scan outputs, of which only the shapes and types may be used."""
    rows: list[Value] = []

    def probe(index: Value) -> None:
        _, results = context.trace.nested(np.int32(0), iteration, body, index, states)
        rows.extend(tensors(results[1 + len(states) :]))

    if len(body.graph.outputs) > 1 + len(states):
        jax.eval_shape(probe, np.int64(0))
    return rows


def _unrolled(
    limit: int, condition: Value, states: Sequence[Value], body: Body, context: TracedContext
) -> tuple[Value, ...]:
    goes_on, rows = condition, list[Any]()
    while len(rows) < limit and context.known(goes_on).item():
        goes_on, *results = iteration(body, np.array(len(rows)), states)
        states = results[: len(states)]
        rows.append(list(map(symbolic.traced, results[len(states) :])))
    if not rows:
        return *states, *(jnp.zeros((0, *y.shape), y.dtype) for y in _rows(body, states, context))
    columns = zip(*rows, strict=True)
    return *states, *((np if all(map(is_known, c)) else jnp).stack(c) for c in columns)


def _rolled(
    trips: Value, condition: Value, states: Sequence[Value], body: Body, context: TracedContext
) -> tuple[Value, ...]:
    trace, count, states = context.trace, len(states), tensors(states)
    may_stop = [not (is_known(condition) and condition.all())]

    def step(index: Value, states: Sequence[Value]) -> tuple[Value, list[Value], list[Value]]:
        goes_on, *results = iteration(body, index, states)
        may_stop.append(not (is_known(goes_on) and goes_on.all()))
        if trips is None and not any(may_stop):
            raise RuntimeError(ENDLESS)
        goes_on = jnp.asarray(goes_on).reshape(())
        return goes_on, tensors(results[:count]), tensors(results[count:])

    length, like = 0, _rows(body, states, context)
    if like:
        length = MAX_SCANNED + 1 if trips is None else sizes.maximum(context.known(trips).item(), 0)
    if (bound := sizes.bound(length)) > MAX_SCANNED:
        raise ValueError("it has scan outputs, and no bound on the number of its iterations")
    stacks = [jnp.zeros((bound, *padded(row).shape), row.dtype) for row in like]
    limit = None if trips is None else symbolic.traced(trips).reshape(())

    def iterate(carried: tuple[Value, ...]) -> tuple[Value, ...]:
        index, _, status, states, stacks = carried
        status, (goes_on, states, rows) = context.trace.nested(status, step, index, states)
        stacks = [
            lax.dynamic_update_index_in_dim(each, padded(row), index, 0) if bound else each
            for each, row in zip(stacks, rows, strict=True)
        ]
        return index + 1, goes_on, status, states, stacks

    def continues(carried: tuple[Value, ...]) -> Value:
        goes_on = carried[1] & (carried[2] == PASSED)
        return goes_on if limit is None else goes_on & (carried[0] < limit)

    start = np.int64(0), condition.reshape(()), trace.status, states, stacks
    done, _, trace.status, states, stacks = lax.while_loop(continues, iterate, start)
    if any(may_stop) and sum(each.size for each in stacks) > MAX_UNUSED:
        raise Unknown
    length = context.count(done, bound) if any(may_stop) else length
    return *states, *(ranged(y, [length, *row.shape]) for y, row in zip(stacks, like, strict=True))
