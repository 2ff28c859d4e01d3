"""How a program calls our handlers. Importing this needs no jaxlib."""

from typing import NamedTuple

import numpy as np

from pjrtctx._types.dtypes import BY_DTYPE, DType
from pjrtctx._types.spec import TensorSpec

HOST_HANDLER = "pjrtctx_host_call"
PADDED = "pjrtctx.padded"  # the attribute of a call that has `is_padded`


class Site(NamedTuple):
    """One place where a program calls Python."""

    name: str
    operands: tuple[TensorSpec, ...]
    results: tuple[TensorSpec, ...]
    ordered: bool  # it has side effects
    is_padded: bool  # its last operand has the real sizes of the others, and then of the results


def widened(dtype: DType) -> DType:
    """The type in which a callback's array crosses. XLA packs those below a byte."""
    element = BY_DTYPE[dtype]
    if element.bits >= 8:
        return dtype
    return np.dtype(np.float32 if element.pjrt.startswith("F") else np.int8)
