"""The values that flow through a graph.

In a trace, a tensor is known (a NumPy array), traced (a JAX tracer), `Ranged` or `Symbolic`. In the
interpreter it is a NumPy array, `Stored` or `Deferred`. As in ONNX Runtime, text is an array of
`str` objects, a sequence is a list, a map is a dict, and an omitted input is None.
"""

from typing import Annotated, Any

import numpy as np

from pjrtctx._graph.varying.symbolic import Symbolic

Value = Any
Known = Annotated[Any, "known"]  # an input that must be a NumPy array, or Symbolic
Packable = Annotated[Any, "packable"]  # a weight that the interpreter may keep packed


def is_known(value: Value) -> bool:
    return value is None or isinstance(value, np.ndarray | np.generic)


def integers(value: Known) -> list[Any]:
    """Returns the ints or Sizes of an input, or of the attribute that it was in an older opset."""
    if isinstance(value, Symbolic):
        return list(value.items.flat)
    return list(map(int, np.asarray(value).ravel().tolist()))


class Unknown(Exception):
    """A traced value was needed while translating."""

    node: str | None = None
