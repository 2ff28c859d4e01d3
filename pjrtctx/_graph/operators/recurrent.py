"""RNN, GRU and LSTM, which differ only in their cell."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from pjrtctx._graph.interface import jnp, lax, ranges
from pjrtctx._graph.operators import arithmetic
from pjrtctx._graph.operators.indexing import check_lengths
from pjrtctx._graph.operators.table import (
    Context,
    operator,
    require_shape,
)
from pjrtctx._graph.values import Packable, Value, is_known
from pjrtctx._kernels.plain import CELLS

Activation = Callable[[Value], Value]
# A cell takes the input's share of the gates, the states, the direction and its activations.
Cell = Callable[[Value, Sequence[Value], int, Sequence[Activation]], Sequence[Value]]

# The activations that take parameters, and their defaults.
_PARAMETERS = {
    "affine": (1, 0),
    "leakyrelu": (0.01,),
    "thresholdedrelu": (1,),
    "scaledtanh": (1, 1),
    "hardsigmoid": (0.2, 0.5),
    "elu": (1,),
}
_ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "relu": arithmetic.relu,
    "tanh": lambda x: jnp.tanh(x),
    "sigmoid": arithmetic.sigmoid,
    "softsign": arithmetic.softsign,
    "softplus": arithmetic.softplus,
    "affine": lambda x, alpha, beta: alpha * x + beta,
    "scaledtanh": lambda x, alpha, beta: alpha * jnp.tanh(beta * x),
    "leakyrelu": arithmetic.leaky_relu,
    "thresholdedrelu": arithmetic.thresholded_relu,
    "hardsigmoid": arithmetic.hard_sigmoid,
    "elu": arithmetic.elu,
}


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    given = {"alpha": iter(alphas), "beta": iter(betas)}
    return [
        partial(
            _ACTIVATIONS[name],
            **{
                key: next(given[key], default)
                for key, default in zip(given, _PARAMETERS.get(name, ()), strict=False)
            },
        )
        for name in map(str.lower, names)
    ]


def _clipped(x: Value, limit: float | None) -> Value:
    return x if limit is None else jnp.clip(x, -limit, limit)


def _run(
    cell: Cell,
    defaults: Sequence[str],
    x: Value,
    w: Value,
    bias: Value,
    lengths: Value,
    initial: Sequence[Value],
    r: Value,
    kind: str | None,
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    context: Context,
) -> tuple[Value, ...]:
    """`kind` is the kernel's name for the cell, if it has one."""
    size = r.shape[2]
    if layout:
        x, initial = x.swapaxes(0, 1), [None if s is None else s.swapaxes(0, 1) for s in initial]
    functions = _activations(
        activations or list(defaults) * len(w), activation_alpha, activation_beta
    )
    for state in initial:
        require_shape("initial state", state, [len(w), x.shape[1], size])
    if lengths is not None:
        check_lengths(lengths, x, context)
    is_live = None if lengths is None else (jnp.arange(x.shape[0])[:, None] < lengths)[..., None]

    def run(way: int) -> tuple[Value, ...]:
        def step(states: Sequence[Value], now: tuple[Value, Value]) -> tuple[Any, Value]:
            gates, live = now
            new = list(cell(gates, states, way, functions[way * len(defaults) :]))
            if live is None:
                return new, new[0]
            return [jnp.where(live, *pair) for pair in zip(new, states, strict=True)], jnp.where(
                live, new[0], 0
            )

        gates = jnp.matmul(x, w[way].T) + (0 if bias is None else bias[way, : w.shape[1]])
        first = [jnp.zeros((x.shape[1], size), x.dtype) if s is None else s[way] for s in initial]
        is_reverse = way == 1 or direction == "reverse"
        last, ys = lax.scan(step, first, (gates, is_live), reverse=is_reverse)
        if lengths is not None:  # an empty sequence ends with zeros, and not as it began
            last = [jnp.where(lengths[:, None] > 0, each, 0) for each in last]
        return ys, *last

    is_usual = list(activations) in ([], list(defaults) * len(w))
    if kind and is_usual and context.has_kernel_for(x, np.float32) and _is_worth_a_kernel(x):
        y, *states = _by_kernel(kind, x, w, r, bias, lengths, initial, direction, context)
    else:
        y, *states = (jnp.stack(parts) for parts in zip(*map(run, range(len(w))), strict=True))
    if layout:
        return y.transpose(2, 1, 0, 3), *(each.swapaxes(0, 1) for each in states)
    return y.swapaxes(0, 1), *states


def _is_worth_a_kernel(x: Value) -> bool:
    """A program does a single step better as ordinary products."""
    return is_known(x) or len(ranges.padded(x)) > 1


def _by_kernel(
    kind: str,
    x: Value,
    w: Value,
    r: Value,
    bias: Value,
    lengths: Value,
    initial: Sequence[Value],
    direction: str,
    context: Context,
) -> tuple[Value, ...]:
    (steps, items, _), (ways, width, size) = x.shape, r.shape
    bias = np.zeros((ways, 2 * width), np.float32) if bias is None else bias
    gates = jnp.matmul(x, w.reshape(ways * width, -1).T) + bias[:, :width].reshape(-1)
    given = [*initial, None][:2]
    first = [jnp.zeros((ways, items, size), np.float32) if s is None else s for s in given]
    counts = jnp.full([items], jnp.asarray(steps), np.int32) if lengths is None else lengths
    _, (gates, states, counts) = ranges.with_rows(
        gates.swapaxes(0, 1), jnp.stack(first).transpose(2, 0, 1, 3), counts
    )
    y, last = lax.kernel(
        "recurrent",
        gates.swapaxes(0, 1).reshape(-1, len(gates), ways, width),
        context.once(lambda r: jnp.dense(r.mT), r),
        bias[:, width:],
        states.transpose(1, 2, 0, 3),
        counts.astype(np.int32),
        cell=CELLS.index(kind),
        is_reverse=direction == "reverse",
    )
    ends = [ranges.ranged(last[at], [ways, items, size]) for at in range(len(initial))]
    if lengths is not None:
        ends = [jnp.where(lengths[:, None] > 0, each, 0) for each in ends]
    return ranges.ranged(y, [steps, ways, items, size]).swapaxes(0, 1), *ends


def _recurrence(h: Value, r: Value, bias: Value, way: int, rows: slice = slice(None)) -> Value:
    y = jnp.matmul(h, r[way, rows].T)
    return y if bias is None else y + bias[way, r.shape[1] :][rows]


@operator("RNN")
def rnn(
    x: Value,
    w: Packable,
    r: Packable,
    bias: Value = None,
    lengths: Value = None,
    h: Value = None,
    *,
    clip: float | None = None,
    context: Context,
    **common: Any,
) -> tuple[Value, ...]:
    def cell(
        gates: Value, states: Sequence[Value], way: int, f: Sequence[Activation]
    ) -> list[Value]:
        return [f[0](_clipped(gates + _recurrence(states[0], r, bias, way), clip))]

    kind = "PLAIN" if clip is None else None
    return _run(cell, ["Tanh"], x, w, bias, lengths, [h], r, kind, context=context, **common)


@operator("GRU")
def gru(
    x: Value,
    w: Packable,
    r: Packable,
    bias: Value = None,
    lengths: Value = None,
    h: Value = None,
    *,
    clip: float | None = None,
    linear_before_reset: int = 0,
    context: Context,
    **common: Any,
) -> tuple[Value, ...]:
    size = r.shape[2]
    first, last = slice(2 * size), slice(2 * size, None)

    def cell(
        gates: Value, states: Sequence[Value], way: int, f: Sequence[Activation]
    ) -> list[Value]:
        (h,) = states
        own = _recurrence(h, r, bias, way, slice(None) if linear_before_reset else first)
        update, reset = jnp.split(f[0](_clipped(gates[:, first] + own[:, first], clip)), 2, axis=1)
        past = (
            reset * own[:, last]
            if linear_before_reset
            else _recurrence(reset * h, r, bias, way, last)
        )
        return [(1 - update) * f[1](_clipped(gates[:, last] + past, clip)) + update * h]

    kind = None if clip is not None else "RESET_LATE" if linear_before_reset else "RESET_EARLY"
    return _run(
        cell, ["Sigmoid", "Tanh"], x, w, bias, lengths, [h], r, kind, context=context, **common
    )


@operator("LSTM")
def lstm(
    x: Value,
    w: Packable,
    r: Packable,
    bias: Value = None,
    lengths: Value = None,
    h: Value = None,
    c: Value = None,
    peepholes: Value = None,
    *,
    clip: float | None = None,
    input_forget: int = 0,
    context: Context,
    **common: Any,
) -> tuple[Value, ...]:
    def cell(
        gates: Value, states: Sequence[Value], way: int, f: Sequence[Activation]
    ) -> list[Value]:
        h, c = states
        parts = jnp.split(gates + _recurrence(h, r, bias, way), 4, axis=1)

        def gate(index: int, c: Value) -> Value:
            seen = 0 if peepholes is None else peepholes[way].reshape(3, -1)[index] * c
            return f[0](_clipped(parts[index] + seen, clip))

        forget = 1 - gate(0, c) if input_forget else gate(2, c)
        c = forget * c + gate(0, c) * f[1](_clipped(parts[3], clip))
        return [gate(1, c) * f[2](c), c]

    return _run(
        cell,
        ["Sigmoid", "Tanh", "Tanh"],
        x,
        w,
        bias,
        lengths,
        [h, c],
        r,
        "LONG_TERM" if clip is None and peepholes is None and not input_forget else None,
        context=context,
        **common,
    )
