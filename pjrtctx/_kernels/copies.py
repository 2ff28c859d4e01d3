"""Calls the kernels in copies.h."""

from array import array as packed_numbers

import numpy as np

from pjrtctx._kernels import _native
from pjrtctx._kernels.native import HANDLERS, RESERVED_PREFIX, struct
from pjrtctx._types.dtypes import Array

MOVE_BYTES = 48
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
