"""Calls the kernels in copies.h."""

from array import array as packed_numbers
from functools import lru_cache
from typing import Any

import numpy as np

from pjrtctx._kernels import _native
from pjrtctx._kernels.native import HANDLERS, INSTRUCTION_SET, RESERVED_PREFIX, struct
from pjrtctx._types.dtypes import Array

MOVE_BYTES = 48
LEAST_COPIED = 2**14  # elements, below which NumPy is quicker
OUTER_AXES = 4
NARROW_TYPES = np.dtype("bfloat16"), np.dtype("float16")


def narrow(floats: Array, out: Array) -> bool:
    """Writes float32 as bfloat16 or float16, and returns whether no bit was lost."""
    kind, is_exact = out.dtype.name.upper(), bytearray(4)
    fields = packed_numbers("q", struct("narrow", size=floats.size, weight_type=kind))
    _native.call_kernel(HANDLERS[RESERVED_PREFIX + "narrow"], 2, out, is_exact, fields, floats)
    return bool(is_exact[0])


def copy(threads: int, moves: bytes, total_bytes: int) -> None:
    """Carries out a table of the struct Move. The caller keeps the memory alive."""
    fields = packed_numbers("q", [len(moves) // MOVE_BYTES, total_bytes])
    _native.begin_run(threads)
    try:
        _native.call_kernel(HANDLERS[RESERVED_PREFIX + "copy"], 0, fields, moves)
    finally:
        _native.end_run()


def is_worth_it(x: Array, count: int) -> bool:
    """Returns whether a kernel should copy that many elements from an array."""
    return count >= LEAST_COPIED and bool(INSTRUCTION_SET and x.size) and not x.dtype.hasobject


def assign(target: Array, source: Array) -> None:
    """Does what `target[...] = source` does, for arrays that share no memory."""
    is_alike = (target.shape, target.dtype) == (source.shape, source.dtype)
    layout = target.shape, source.strides, target.strides, target.itemsize
    if is_alike and is_worth_it(source, target.size) and (fields := _rearrangement(*layout)):
        _native.call_kernel(HANDLERS[RESERVED_PREFIX + "rearrange"], 1, target, fields, source)
    else:
        target[...] = source


def copied(x: Array) -> Array:
    """Returns a copy in row-major order."""
    assign(out := np.empty(x.shape, x.dtype), x)
    return out


@lru_cache(1024)
def _rearrangement(
    shape: tuple[int, ...], source: tuple[int, ...], target: tuple[int, ...], item: int
) -> Any:
    axes = [(item, 1, 1)]  # a size and two strides for each, from the target's innermost outwards
    for size, old, new in sorted(zip(shape, source, target, strict=True), key=lambda x: abs(x[2])):
        count, inner_old, inner_new = axes[-1]
        if (old, new) == (count * inner_old, count * inner_new):
            axes[-1] = size * count, inner_old, inner_new
        elif size > 1:
            axes.append((size, old, new))
    item = axes.pop(0)[0] if axes[0][0] in (1, 2, 4, 8) else 1
    axes += [(1, 0, 0)] * 2
    columns, others = axes[0], axes[1:]
    rows = next((each for each in others if each[1] == item and columns[1] != item), others[0])
    others.remove(rows)
    if columns[1] != item != 4 and columns[0] < 8:  # the kernel's own loop goes along the columns
        rows, columns = columns, rows
    outer = [*others, *[(1, 0, 0)] * OUTER_AXES]
    matrix = item, rows[0], columns[0], rows[1], columns[1], rows[2], columns[2]
    numbers = [*matrix, *(number for each in outer[:OUTER_AXES] for number in each)]
    return packed_numbers("q", numbers) if outer[OUTER_AXES][0] == 1 else None


def gathered(x: Array, indices: Array, items: int, length: int, lanes: int, are_own: bool) -> Array:
    """Returns the flat result of a Gather. With `are_own`, each item has its own indices."""
    count, run = (
        indices.size // items if are_own else indices.size,
        x.size // (items * length * lanes),
    )
    out = np.empty(items * count * run, x.dtype)
    fields = packed_numbers("q", [items, length, lanes, count, run * x.itemsize, count * are_own])
    places = np.ascontiguousarray(indices, np.int64)
    _native.call_kernel(HANDLERS[RESERVED_PREFIX + "gather"], 1, out, fields, x, places)
    return out
