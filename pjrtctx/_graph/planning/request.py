"""What a stage is asked to compile."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from pjrtctx._compiler.contract import EXACT as EXACT
from pjrtctx._compiler.spec import Entry
from pjrtctx._types.dtypes import DType

AT_NODE = "NODE "  # and a number, as the code of a CompileError for a node that has no static form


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

    @property
    def size_count(self) -> int:
        """How many of the call's sizes are its own."""
        return {"array": len(self.shape), "sizes": math.prod(self.shape), "literal": 0}[self.role]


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

    def shares(self, every: Sequence[Any]) -> Iterator[list[Any]]:
        """Given something for each of the call's sizes, yields the part of each operand."""
        rest = iter(every)
        for operand in self.operands:
            yield [next(rest) for _ in range(operand.size_count)]

    def extents(self, groups: Sequence[int]) -> Iterator[list[int]]:
        """Yields the room that each operand has, if the sizes vary in these groups."""
        rooms = zip(self.sizes, self.bounds, groups, strict=True)
        return self.shares([n if group == EXACT else bound for n, bound, group in rooms])

    def covers(self, sizes: Sequence[int]) -> bool:
        """Returns whether a call with the same operands is within its ranges."""
        for size, group, own, bound in zip(
            sizes, self.groups, self.sizes, self.bounds, strict=True
        ):
            if size != own if group == EXACT else size != sizes[group] or not 0 < size <= bound:
                return False
        return True


class Part(NamedTuple):
    """A stage, as a helper finds it again in the model."""

    nodes: tuple[int, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    output_types: tuple[str, ...]  # as far as the file declares them


class Choices(NamedTuple):
    part: Part
    request: Request
    numbers: tuple[int, ...]  # of the weights in the skeleton
    weights: tuple[Operand, ...]  # with their whole shapes
    aliases: tuple[tuple[int, ...], ...]  # each donated input, with the output that it becomes
    poison: bool  # whether every node's padding is spoilt, for tests


class RangedChoices(NamedTuple):
    """The same for a StableHLO module. Its operands are the inputs that are not weights."""

    entry: Entry
    request: Request
    poison: bool
