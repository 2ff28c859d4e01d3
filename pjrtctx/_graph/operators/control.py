"""If, Loop and Scan. `traced/control.py` has the forms that keep the first two in a program."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pjrtctx._graph.graph import Graph, Info, names
from pjrtctx._graph.interface import jnp
from pjrtctx._graph.operators.table import Body, Context, refuse, structural
from pjrtctx._graph.values import Value
from pjrtctx._graph.varying import symbolic
from pjrtctx._types.spec import ANY_RANK

ENDLESS = "it has no trip count, and its condition is always true"


@structural("If")
def branch(condition: Value, *, then_branch: Body, else_branch: Body) -> tuple[Value, ...]:
    return tuple((then_branch if condition.item() else else_branch).run())


@structural("Loop")
def loop(
    trips: Value = None, condition: Value = None, *states: Value, body: Body
) -> tuple[Value, ...]:
    limit, count, rows = math.inf if trips is None else trips.item(), 0, []
    is_endless = trips is None and _has_fixed_condition(body.graph)
    while count < limit and (condition is None or condition.item()):
        if is_endless and count:
            raise ValueError(ENDLESS)
        condition, *results = iteration(body, np.array(count, np.int64), states)
        states, count = tuple(results[: len(states)]), count + 1
        if row := results[len(states) :]:
            rows.append(list(map(np.asarray, row)))
    if not count:
        return *states, *map(_nothing, body.graph.outputs[1 + len(states) :])
    if any(len({each.shape for each in column}) > 1 for column in zip(*rows, strict=True)):
        raise ValueError("a scan output changes its shape")
    return *states, *map(np.stack, zip(*rows, strict=True))


def iteration(body: Body, index: Value, states: Sequence[Value]) -> list[Value]:
    """The body gets its index and its condition in the ranks that it declares."""
    shapes = ([1] * (x.shape != ANY_RANK) * len(x.shape) for x in body.graph.inputs)
    return body.run(index.reshape(next(shapes)), np.ones(next(shapes), bool), *states)


def _has_fixed_condition(body: Graph) -> bool:
    return body.outputs[0].name in (*body.free, *names(body.inputs[1:2]))


def _nothing(row: Info) -> Value:
    """Returns the scan output of a loop that never ran."""
    sizes = [n if isinstance(n, int) else 0 for n in row.shape if row.shape != ANY_RANK]
    return np.zeros([0, *sizes], np.float32 if row.dtype is None else row.dtype)


@structural("Scan")
def scan(
    *inputs: Value,
    body: Body,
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
        scanned = [jnp.asarray(symbolic.traced(each)) for each in inputs[count:]]
        ways = _ways(scanned, scan_input_axes, scan_input_directions or directions)
        xs = [
            jnp.moveaxis(x, axis, 0)[:: -1 if is_backwards else 1] for x, axis, is_backwards in ways
        ]

        def step(states: Sequence[Value], row: Sequence[Value]) -> tuple[Any, list[Value]]:
            results = body.run(*states, *row)
            return results[:count], results[count:]

        states, ys = context.scan(step, inputs[:count], xs)
        ways = _ways(ys, scan_output_axes, scan_output_directions)
        return *states, *(
            jnp.moveaxis(y[::-1] if is_backwards else y, 0, axis) for y, axis, is_backwards in ways
        )

    if context.opset > 8:
        return run(*inputs)
    refuse(sequence_lens=inputs[0])  # opset 8 also has a leading batch axis
    batches = [jnp.asarray(symbolic.traced(each)) for each in inputs[1:]]
    return tuple(context.scan(lambda _, item: ([], list(run(*item))), [], batches)[1])


def _ways(
    arrays: Sequence[Value], axes: Sequence[int], directions: Sequence[int]
) -> list[tuple[Value, int, int]]:
    none = [0] * len(arrays)
    return list(zip(arrays, axes or none, directions or none, strict=True))
