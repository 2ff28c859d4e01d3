"""The calls that a program with ranges serves, and what it must be told about each of them.

The compiler writes the arithmetic on sizes down as a list of terms. The host works those out for
each call, and so decides whether the program fits before anything runs.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

EXACT = -1  # in the place of a group, for a size that does not vary
MAX_PASSED = 512  # the length of the input that gives a program its real sizes

OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "mul", "floordiv", "mod", "truediv")},
    **{name: getattr(math, name) for name in ("floor", "ceil", "trunc", "sqrt")},
    "min": min,
    "max": max,
    "single": lambda x: float(np.float32(x)),
    "bits": lambda x: int(np.float32(x).view(np.int32)),
}


class Term(NamedTuple):
    """A "number", the "size" at an index of the call, or one of OPERATIONS on earlier terms."""

    operation: str
    operands: tuple[int | float, ...]


class Contract(NamedTuple):
    """All fields but `terms` and `checks` refer to terms by their index.

    A program that has checks, or sizes that depend on data, returns a report after its results.
    The report has the index of the first check that failed, and then those sizes. In `outputs`,
    `~n` stands for the report's element `n`.
    """

    groups: tuple[int, ...]  # as in the request, less the sizes that turned out to need exactness
    terms: tuple[Term, ...]
    guards: tuple[int, ...]  # none of which may be negative
    passed: tuple[int, ...]
    outputs: tuple[tuple[int, ...], ...]  # the real shape of each result, unless none has padding
    work: int  # a measure of the run's cost
    checks: tuple[str, ...]  # the message for each
    exact_because: str | None  # the first node that has no rule for a size that varies

    @staticmethod
    def exact(size_count: int, because: str | None = None) -> "Contract":
        """Returns the contract of a program that has no padding, and is told nothing."""
        return Contract((EXACT,) * size_count, (Term("number", (1,)),), (), (), (), 0, (), because)

    @property
    def is_counted(self) -> bool:
        return any(term < 0 for shape in self.outputs for term in shape)

    def evaluate(self, sizes: Sequence[int]) -> list[Any] | None:
        """Returns the value of each term, or None if one has none."""
        try:
            return evaluate(self.terms, sizes)
        except (ArithmeticError, ValueError):
            return None


def evaluate(terms: Sequence[Term], sizes: Sequence[int]) -> list[Any]:
    values: list[Any] = []
    for operation, operands in terms:
        numbers: Any = operands
        if operation == "number":
            values.append(numbers[0])
        elif operation == "size":
            values.append(sizes[numbers[0]])
        else:
            values.append(OPERATIONS[operation](*[values[at] for at in numbers]))
    return values
