"""Records the arithmetic on sizes in one trace, and each assumption that is made about them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pjrtctx._compiler.contract import MAX_PASSED, OPERATIONS, Term
from pjrtctx._graph.interface import jnp

SAMPLES = 48
DATA = -1  # among a term's sources, if it depends on what the program computes

_TRACED = {"min": "minimum", "max": "maximum"}


class NeedsExact(Exception):
    """The sizes at these indices of the call cannot vary."""

    def __init__(self, sources: Iterable[int], node: str | None = None) -> None:
        self.sources, self.node = frozenset(sources), node


class Entry(NamedTuple):
    term: Term
    sources: frozenset[int]
    low: float  # these two are certain, and may be far from tight
    high: float
    # Its value in the call that is being traced, and then in other calls within the bounds.
    samples: Sequence[Any]


class Ledger:
    """Attributes:
    entries: The terms so far, with what is known of each.
    guards: The terms that must not be negative.
    passed: The place in `vector` of each term that the program needs as it runs.
    vector: The program's input that has those terms' values.
    """

    def __init__(self, vector: Any) -> None:
        self.entries: list[Entry] = []
        self.guards: dict[int, None] = {}
        self.passed: dict[int, int] = {}
        self.vector = vector
        self.tells_kernels = False  # whether the program may call our kernels, which take sizes
        self._indices: dict[tuple[Term, type], int] = {}
        self._counts: dict[int, Any] = {}

    def number(self, value: float) -> int:
        return self._add(Term("number", (value,)), (), value, value, [value] * SAMPLES)

    def size(self, index: int, now: int, bound: int) -> int:
        """Adds one of the call's sizes. It is never 0, since ONNX gives that other meanings."""
        return self._add(Term("size", (index,)), [index], 1, bound, _samples(index, now, 1, bound))

    def count(self, value: Any, bound: int) -> int:
        """Adds a size that the program computes."""
        at = len(self.entries)
        self._counts[at] = value.astype(np.int32)
        return self._add(Term("count", (at,)), [DATA], 0, bound, _samples(at, bound, 0, bound))

    def apply(self, operation: str, *operands: int) -> int:
        if (found := self._indices.get((term := Term(operation, operands), int))) is not None:
            return found
        entries = [self.entries[at] for at in operands]
        sources = frozenset[int]().union(*(each.sources for each in entries))
        if DATA in sources and operation not in ("add", "mul", "floordiv", "mod", "min", "max"):
            raise NeedsExact(sources)
        now, *others = zip(*(each.samples for each in entries), strict=True)
        samples = [OPERATIONS[operation](*now), *(_tried(operation, each) for each in others)]
        return self._add(term, sources, *_interval(operation, *entries), samples)

    def value(self, at: int) -> Any:
        """Returns a whole term as a traced int32."""
        (operation, operands), sources, low, high, samples = self.entries[at]
        is_small = max(-low, high) < 2**31
        if DATA not in sources:
            if not sources and is_small:
                return np.int32(samples[0])
            if abs(samples[0]) >= 2**31 or len(self.passed) == MAX_PASSED:
                raise NeedsExact(sources)
            return self.vector[self.passed.setdefault(at, len(self.passed))]
        if not is_small:
            raise NeedsExact(sources)
        if operation == "count":
            return self._counts[at]
        values = (self.value(int(each)) for each in operands)
        return (
            getattr(jnp, _TRACED[operation]) if operation in _TRACED else OPERATIONS[operation]
        )(*values)

    def terms(self, wanted: Iterable[int]) -> tuple[tuple[Term, ...], dict[int, int]]:
        """Returns the terms that lead to the wanted ones, and the new index of each."""
        needed = set(wanted)
        for at in reversed(range(len(self.entries))):
            if at in needed and (term := self.entries[at].term).operation in OPERATIONS:
                needed.update(map(int, term.operands))
        moved = {old: new for new, old in enumerate(sorted(needed))}
        return tuple(
            term._replace(operands=tuple(moved[int(at)] for at in term.operands))
            if term.operation in OPERATIONS
            else term
            for term in (self.entries[old].term for old in moved)
        ), moved

    def _add(
        self, term: Term, sources: Iterable[int], low: float, high: float, samples: Sequence[Any]
    ) -> int:
        at = self._indices.setdefault((term, type(term.operands[0])), len(self.entries))
        if at == len(self.entries):
            self.entries.append(Entry(term, frozenset(sources), low, high, samples))
        return at


def _samples(seed: int, now: int, low: int, high: int) -> list[int]:
    """Most expressions are largest at a corner of the bounds, but a remainder is not."""
    import random  # which the interpreter does not need

    draw = random.Random(seed)
    corners = [draw.choice((low, high)) for _ in range(SAMPLES // 2)]
    between = [draw.randint(low, high) for _ in range(SAMPLES // 2 - 4)]
    return [now, high, low, max(high - 1, low), *corners, *between]


def _tried(operation: str, operands: Sequence[Any]) -> Any:
    try:
        return OPERATIONS[operation](*operands)
    except (ArithmeticError, ValueError):
        return 0


def _interval(operation: str, a: Entry, b: Entry | None = None) -> tuple[float, float]:
    if b is not None and all(map(math.isfinite, (a.low, a.high, b.low, b.high))):
        if operation == "mod" and b.low > 0:
            return 0, b.high - 1
        if operation in ("add", "mul", "min", "max") or (operation == "floordiv" and b.low > 0):
            ends = [OPERATIONS[operation](x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
            return min(ends), max(ends)
    return -math.inf, math.inf
