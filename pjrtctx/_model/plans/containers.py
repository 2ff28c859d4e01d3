"""Checks the arguments that XLA has no type for: text, sequences, maps and optionals."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pjrtctx._graph.operators import lookups
from pjrtctx._runtime import arguments
from pjrtctx._types.errors import ArgumentError
from pjrtctx._types.spec import TensorSpec

_NAMES = {"float": "float32", "double": "float64", "string": "object"}


def given(value: Any, declared: str, spec: TensorSpec) -> Any:
    """Returns an argument as the steps take it. `declared` is such as "seq(tensor(int64))"."""
    what = f"argument {spec.name!r}"
    kind, _, inner = declared[:-1].partition("(")
    if kind == "optional":
        return None if value is None else given(value, inner, spec)
    if kind == "seq" and isinstance(value, list | tuple):
        return [given(each, inner, spec) for each in value]
    if kind == "map" and isinstance(value, Mapping):
        found, item = lookups.Map(value), inner.partition("tensor(")[2].rstrip(")")
        found.dtype = np.dtype(_NAMES.get(item, item))
        return found
    if declared == "tensor(string)":
        array = np.asarray(value, object)
        if not arguments.fits(array.shape, spec.shape):
            raise ArgumentError(
                f"{what} must have the shape {list(spec.shape)}, not {list(array.shape)}"
            )
        items = [each.decode() if isinstance(each, bytes) else each for each in array.flat]
        if all(isinstance(each, str) for each in items):
            return np.array(list(map(str, items)), object).reshape(array.shape)
    elif kind == "tensor":
        array = arguments.host_array(value, what)
        if array.dtype.name == _NAMES.get(inner, inner):
            return array
    raise ArgumentError(f"{what} must be {declared}, not {value!r:.60}")
