"""What a stage is asked to compile. Importing this needs neither onnx nor jax."""

from typing import Literal, NamedTuple

from pjrtctx._types.dtypes import DType

EXACT = -1


class Operand(NamedTuple):
    """All of a stage's input that no program lets vary.

    An "array" adds its shape to the call's sizes, and has only its rank here. The values of the
    other two kinds decide shapes. "sizes" adds their magnitudes to the call's sizes, and has their
    signs in `literal`. A "literal" has the values themselves there. Both are in hexadecimal.
    """

    role: Literal["array", "sizes", "literal"]
    dtype: DType
    shape: tuple[int, ...]
    literal: str = ""


class Request(NamedTuple):
    """A call, and the range of other calls that its program should serve too."""

    operands: tuple[Operand, ...]
    sizes: tuple[int, ...]
    # For each size, EXACT, or the index of the first size that is always equal to it.
    groups: tuple[int, ...]
    bounds: tuple[int, ...]

    @property
    def is_ranged(self) -> bool:
        return max(self.groups, default=EXACT) != EXACT


class Choices(NamedTuple):
    request: Request
    numbers: tuple[int, ...]  # of the weights in the skeleton
    weights: tuple[Operand, ...]  # with their whole shapes
    aliases: tuple[tuple[int, ...], ...]  # each donated input, with the output that it becomes
    poison: bool  # whether every node's padding is spoilt, for tests
