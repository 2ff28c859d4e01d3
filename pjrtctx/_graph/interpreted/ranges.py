"""What operators do about padding, for arrays that have none."""

from collections.abc import Sequence
from typing import Any


def padded(x: Any) -> Any:
    return x


def filled(x: Any, padding: Any, axes: Any = None) -> Any:
    return x


def ranged(array: Any, shape: Sequence[int]) -> Any:
    """Returns the part of an array that has this shape."""
    return array if tuple(shape) == array.shape else array[tuple(map(slice, shape))]


def with_rows(*arrays: Any) -> tuple[int, Sequence[Any]]:
    if len({len(each) for each in arrays}) > 1:
        raise ValueError("the shapes of its inputs do not match")
    return len(arrays[0]), arrays


def any_ranged(*values: Any) -> bool:
    return False
