"""The values that flow through a graph while it is translated.

A tensor is known (a NumPy array), traced (a JAX tracer) or `Bounded`. A sequence is a list, and an
input that is left out is None.
"""

from dataclasses import dataclass
from typing import Annotated, Any

import jax.numpy as jnp
import numpy as np

Value = Any
Known = Annotated[Any, "known"]  # an input that the translator must have as a NumPy array


def is_known(value: Value) -> bool:
    return value is None or isinstance(value, np.ndarray | np.generic)


def integers(value: Known) -> list[int]:
    """Returns the numbers of an input, or of the attribute that it was in an older opset."""
    return [int(each) for each in np.ravel(value)]


@dataclass(frozen=True)
class Bounded:
    """A tensor whose size along `axis` depends on data. Only its first `count` rows are real."""

    array: Value
    axis: int
    count: Value

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    @property
    def dtype(self) -> Any:
        return self.array.dtype

    def astype(self, dtype: Any) -> "Bounded":
        return Bounded(self.array.astype(dtype), self.axis, self.count)

    def is_real(self) -> Value:
        others = [axis for axis in range(len(self.shape)) if axis != self.axis]
        return jnp.expand_dims(jnp.arange(self.shape[self.axis]) < self.count, others)

    def filled(self, padding: Any) -> Value:
        return jnp.where(self.is_real(), self.array, jnp.asarray(padding, self.dtype))


@dataclass(frozen=True)
class Count:
    """An element of a Bounded tensor's shape. NumPy carries it along in an array of objects."""

    bound: int
    value: Value


class Unknown(Exception):
    """A traced value was needed while translating. It depends on these inputs, as a bit set."""

    def __init__(self, origins: int) -> None:
        self.origins = origins
        self.node: str | None = None


def has_counts(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def settled(value: Value) -> Value:
    """Returns a shape that may hold counts as an ordinary tensor."""
    if not has_counts(value):
        return value
    if not any(isinstance(each, Count) for each in value.flat):
        return value.astype(np.int64)
    sizes = [jnp.asarray(getattr(each, "value", each), np.int64) for each in value.flat]
    return jnp.stack(sizes).reshape(value.shape)
