"""Descriptions of arrays and of a program's inputs and outputs."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from pjrtctx._types.dtypes import DType

Shape = tuple[int | str, ...]

ANY_RANK = ("...",)  # the shape of an array of which the model does not even give the rank


class Name(str):
    """A symbolic size that is only a name, as in ONNX, even if it looks like an expression."""


class TensorSpec(NamedTuple):
    """The name, shape and dtype of one of a model's inputs or outputs.

    A size that is a string is symbolic. The shape `("...",)` stands for any shape.
    """

    name: str
    shape: Shape
    dtype: DType

    @property
    def _sizes(self) -> tuple[int, ...]:
        """The shape, which must have no symbolic size."""
        return tuple(map(int, self.shape))

    def __str__(self) -> str:
        return f"{self.name}: {describe(self.shape, self.dtype)}"


class Signature(NamedTuple):
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    donated: tuple[int, ...] = ()
    device_count: int = 1
    replicated: bool = False  # each device runs a copy, and the arrays are theirs, stacked


class Tiling(NamedTuple):
    """How an array is split over a program's devices."""

    tiles: tuple[int, ...]  # the number along each axis
    cells: tuple[int, ...]  # which tile each device has, counted in row-major order


def describe(shape: Sequence[int | str], dtype: DType) -> str:
    """Such as `float32[2, 3]`."""
    return f"{dtype}[{', '.join(map(str, shape))}]"


@lru_cache(1024)
def corner(shape: tuple[int, ...]) -> Any:
    """Returns the index of the part of an array that starts it, and has this shape."""
    return *map(slice, shape), ...
