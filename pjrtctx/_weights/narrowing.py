"""Keeps a float32 matrix in 16 bits if that changes none of its numbers.

A model that was trained in 16 bits is often published in 32. Each token of a decoder reads all of
the weights, so this halves its time as well as its memory.
"""

import numpy as np

from pjrtctx._drivers.buffer import Buffer
from pjrtctx._kernels.copies import NARROW_TYPES, narrow
from pjrtctx._types.dtypes import Array
from pjrtctx._weights import memory
from pjrtctx._weights.tensor import Tensor

LEAST_BYTES = 2**15


def narrowed(tensor: Tensor) -> Array | None:
    """It reads piece by piece, so nearly every other tensor is turned down at its start."""
    if (
        tensor.dtype != np.float32
        or tensor.nbytes < LEAST_BYTES
        or isinstance(tensor.content, Buffer)
    ):
        return None
    for dtype in NARROW_TYPES:
        result, done = None, 0
        for piece in tensor.pieces():
            flat = np.empty(len(piece), dtype) if result is None else result.reshape(-1)[done:]
            if not narrow(piece, flat[: len(piece)]):
                break
            if result is None:
                result = memory.empty(tensor.shape, dtype)
                result.reshape(-1)[: len(piece)] = flat
            done += len(piece)
        else:
            return result
    return None
