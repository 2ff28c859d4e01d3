"""If, Loop and Scan.

They become XLA's own control flow where they can. That needs the same shapes on every path. Failing
that they raise `Unknown`, and the plan runs them as steps of its own.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import numpy as np

from pjrtctx._formats.onnx.operators.table import (
    Context,
    refuse,
    structural,
)
from pjrtctx._formats.onnx.ranges import jnp, lax, sizes, symbolic
from pjrtctx._formats.onnx.ranges.arrays import padded, ranged
from pjrtctx._formats.onnx.values import PASSED, Unknown, Value, is_known
from pjrtctx._types.errors import CompileError

FEW_ITERATIONS = 4  # unrolling these keeps known values known, and costs little
MAX_SCANNED = 2**20  # iterations, for each of which a loop's scan outputs have room

_CANNOT_ROLL = (Unknown, CompileError, TypeError, ValueError)


def _tensors(values: Sequence[Value]) -> list[Value]:
    """A count cannot leave a branch or a loop, and a sequence cannot be carried through one."""
    if any(not hasattr(x, "shape") or any(map(sizes.is_counted, x.shape)) for x in values):
        raise Unknown
    return [jnp.asarray(symbolic.traced(each)) for each in values]


@structural("If")
def branch(
    condition: Value, *, then_branch: Any, else_branch: Any, context: Context
) -> tuple[Value, ...]:
    if not is_known(condition):
        with suppress(*_CANNOT_ROLL):
            branches = [
                partial(context.nested, context.translator.status, lambda f=each: _tensors(f()))
                for each in (then_branch, else_branch)
            ]
            context.translator.status, results = lax.cond(condition.reshape(()), *branches)
            return tuple(results)
    return tuple(then_branch() if context.known(condition).item() else else_branch())


@structural("Loop")
def loop(
    trips: Value = None, condition: Value = None, *states: Value, body: Any, context: Context
) -> tuple[Value, ...]:
    condition = np.array(True) if condition is None else condition  # the body can still stop it
    if trips is not None and is_known(trips) and trips.item() <= FEW_ITERATIONS:
        with suppress(*_CANNOT_ROLL):
            return _unrolled(trips.item(), condition, states, body, context)
    try:
        return _rolled(trips, condition, states, body, context)
    except _CANNOT_ROLL:
        raise Unknown from None


def _iteration(body: Any, index: Value, states: Sequence[Value]) -> list[Value]:
    """The body gets its index and its condition in the ranks that it declares."""
    shapes = ([1] * len(each.type.tensor_type.shape.dim) for each in body.graph.input)
    results: list[Value] = body(index.reshape(next(shapes)), np.ones(next(shapes), bool), *states)
    return results


def _rows(body: Any, states: Sequence[Value], context: Context) -> list[Value]:
    """Returns one iteration's scan outputs, of which only the shapes and types may be used."""
    rows: list[Value] = []

    def probe(index: Value) -> None:
        _, results = context.nested(np.int32(0), _iteration, body, index, states)
        rows.extend(_tensors(results[1 + len(states) :]))

    if len(body.graph.output) > 1 + len(states):
        jax.eval_shape(probe, np.int64(0))
    return rows


def _unrolled(
    limit: int, condition: Value, states: Sequence[Value], body: Any, context: Context
) -> tuple[Value, ...]:
    goes_on, rows = condition, list[Any]()
    while len(rows) < limit and context.known(goes_on).item():
        goes_on, *results = _iteration(body, np.array(len(rows)), states)
        states = results[: len(states)]
        rows.append(list(map(symbolic.traced, results[len(states) :])))
    if not rows:
        return *states, *(jnp.zeros((0, *y.shape), y.dtype) for y in _rows(body, states, context))
    columns = zip(*rows, strict=True)
    return *states, *((np if all(map(is_known, c)) else jnp).stack(c) for c in columns)


def _rolled(
    trips: Value, condition: Value, states: Sequence[Value], body: Any, context: Context
) -> tuple[Value, ...]:
    translator, count, states = context.translator, len(states), _tensors(states)
    may_stop = [not (is_known(condition) and condition.all())]

    def step(index: Value, states: Sequence[Value]) -> tuple[Value, list[Value], list[Value]]:
        goes_on, *results = _iteration(body, index, states)
        may_stop.append(not (is_known(goes_on) and goes_on.all()))
        if trips is None and not any(may_stop):
            raise RuntimeError("it has no trip count, and its condition is always true")
        goes_on = jnp.asarray(goes_on).reshape(())
        return goes_on, _tensors(results[:count]), _tensors(results[count:])

    length, like = 0, _rows(body, states, context)
    if like:
        length = MAX_SCANNED + 1 if trips is None else sizes.maximum(context.known(trips).item(), 0)
    if (bound := sizes.bound(length)) > MAX_SCANNED:
        raise ValueError("it has scan outputs, and no bound on the number of its iterations")
    stacks = [jnp.zeros((bound, *padded(row).shape), row.dtype) for row in like]
    limit = None if trips is None else symbolic.traced(trips).reshape(())

    def iterate(carried: tuple[Value, ...]) -> tuple[Value, ...]:
        index, _, status, states, stacks = carried
        status, (goes_on, states, rows) = context.nested(status, step, index, states)
        stacks = [
            lax.dynamic_update_index_in_dim(each, padded(row), index, 0) if bound else each
            for each, row in zip(stacks, rows, strict=True)
        ]
        return index + 1, goes_on, status, states, stacks

    def continues(carried: tuple[Value, ...]) -> Value:
        goes_on = carried[1] & (carried[2] == PASSED)
        return goes_on if limit is None else goes_on & (carried[0] < limit)

    start = np.int64(0), condition.reshape(()), translator.status, states, stacks
    done, _, translator.status, states, stacks = lax.while_loop(continues, iterate, start)
    length = context.count(done, bound) if any(may_stop) else length
    return *states, *(ranged(y, [length, *row.shape]) for y, row in zip(stacks, like, strict=True))


@structural("Scan")
def scan(
    *inputs: Value,
    body: Any,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    directions: Sequence[int] = (),
    context: Context,
) -> tuple[Value, ...]:
    def run(*inputs: Value) -> tuple[Value, ...]:
        count = len(inputs) - num_scan_inputs
        ways = _ways(_tensors(inputs[count:]), scan_input_axes, scan_input_directions or directions)
        xs = [
            jnp.moveaxis(x, axis, 0)[:: -1 if is_backwards else 1] for x, axis, is_backwards in ways
        ]

        def step(carried: tuple[Value, Any], row: Sequence[Value]) -> tuple[Any, list[Value]]:
            status, results = context.nested(carried[0], body, *carried[1], *row)
            return (status, _tensors(results[:count])), _tensors(results[count:])

        start = context.translator.status, _tensors(inputs[:count])
        (context.translator.status, states), ys = lax.scan(step, start, xs)
        ways = _ways(ys, scan_output_axes, scan_output_directions)
        return *states, *(
            jnp.moveaxis(y[::-1] if is_backwards else y, 0, axis) for y, axis, is_backwards in ways
        )

    if context.opset > 8:
        return run(*inputs)
    refuse(sequence_lens=inputs[0])  # opset 8 also has a leading batch axis
    items = (run(*(each[n] for each in inputs[1:])) for n in range(len(inputs[1])))
    return tuple(map(jnp.stack, zip(*items, strict=True)))


def _ways(
    arrays: Sequence[Value], axes: Sequence[int], directions: Sequence[int]
) -> list[tuple[Value, int, int]]:
    none = [0] * len(arrays)
    return list(zip(arrays, axes or none, directions or none, strict=True))
