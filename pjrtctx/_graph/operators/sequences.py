"""Sequences and optionals, which are lists and None. A program holds none of them."""

from itertools import accumulate
from typing import Any

import numpy as np

from pjrtctx._graph.interface import jnp
from pjrtctx._graph.operators.table import Body, structural
from pjrtctx._graph.values import Known, Unknown, Value, integers, is_known
from pjrtctx._graph.varying import sizes, symbolic

MAX_PARTS = 128  # each of which lengthens the compile


@structural("SequenceEmpty")
def empty(*, dtype: int = 1) -> list[Value]:
    return []


@structural("SequenceConstruct")
def construct(*tensors: Value) -> list[Value]:
    return list(tensors)


@structural("SequenceLength")
def length(sequence: list[Value]) -> Value:
    return np.int64(len(sequence))


def _place(sequence: list[Value], position: Known, room: int = 0) -> Any:
    if not -len(sequence) <= (at := position.item()) < len(sequence) + room:
        raise ValueError(f"the position {at} is outside a sequence of {len(sequence)}")
    return at


@structural("SequenceAt")
def element_at(sequence: list[Value], position: Known) -> Value:
    return sequence[_place(sequence, position)]


@structural("SequenceInsert")
def insert(sequence: list[Value], tensor: Value, position: Known = None) -> list[Value]:
    at = len(sequence) if position is None else _place(sequence, position, room=1)
    return [*sequence[:at], tensor, *sequence[at:]]


@structural("SequenceErase")
def erase(sequence: list[Value], position: Known = None) -> list[Value]:
    shorter = list(sequence)
    del shorter[_place(sequence, np.array(-1) if position is None else position)]
    return shorter


@structural("SequenceMap")
def map_over(*inputs: Value, body: Body) -> tuple[list[Value], ...]:
    if len({len(x) for x in inputs if isinstance(x, list)}) > 1:
        raise ValueError("its sequences differ in length")
    rows = [
        body.run(*(x[n] if isinstance(x, list) else x for x in inputs))
        for n in range(len(inputs[0]))
    ]
    return tuple([row[at] for row in rows] for at in range(len(body.graph.outputs)))


@structural("ConcatFromSequence")
def concatenate(sequence: list[Value], *, axis: int, new_axis: int = 0) -> Value:
    xp: Any = np if all(map(is_known, sequence)) else jnp
    return (xp.stack if new_axis else xp.concatenate)(list(map(symbolic.traced, sequence)), axis)


@structural("SplitToSequence")
def split(x: Value, split: Known = None, *, axis: int = 0, keepdims: int = 1) -> list[Value]:
    xp: Any = np if is_known(x) and is_known(split) else jnp
    x = symbolic.traced(x)
    if split is not None and split.ndim:
        if (ends := [0, *accumulate(integers(split))])[-1] != x.shape[axis]:
            raise ValueError(f"the parts {integers(split)} do not add up to {x.shape[axis]}")
        return list(xp.split(x, ends[1:-1], axis)) if split.size else []
    step = 1 if split is None else split.item()
    if sizes.varies(x.shape[axis], step) or (xp is jnp and x.shape[axis] > MAX_PARTS * step):
        raise Unknown  # so that the interpreter does it
    parts = xp.split(x, list(range(step, x.shape[axis], step)), axis) if x.shape[axis] else []
    return [each if keepdims or split is not None else each.squeeze(axis) for each in parts]


@structural("Optional")
def optional(value: Value = None, *, type: Any = None) -> Value:
    return value


@structural("OptionalHasElement")
def has_element(value: Value = None) -> Value:
    return np.bool_(value is not None)


@structural("OptionalGetElement")
def get_element(value: Value) -> Value:
    if value is None:
        raise ValueError("the optional is empty")
    return value
