"""The values that flow through a graph while it is translated.

A tensor is known (a NumPy array), traced (a JAX tracer), `Ranged` or `Symbolic`. A sequence is a
list, and an input that is left out is None.
"""

from typing import Annotated, Any

import numpy as np

from pjrtctx._formats.onnx.ranges.symbolic import Symbolic

PASSED = np.int32(2**31 - 1)  # the status of a run in which no check has failed

Value = Any
Known = Annotated[Any, "known"]  # an input that must be a NumPy array, or Symbolic


def is_known(value: Value) -> bool:
    return value is None or isinstance(value, np.ndarray | np.generic)


def integers(value: Known) -> list[Any]:
    """Returns the ints or Sizes of an input, or of the attribute that it was in an older opset."""
    if isinstance(value, Symbolic):
        return list(value.items.flat)
    return [int(each) for each in np.ravel(value)]


class Unknown(Exception):
    """A traced value was needed while translating."""

    node: str | None = None
