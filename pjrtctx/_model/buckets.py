"""The bounds that the user lists for some dimensions, and the calls that they stand for."""

import bisect
import itertools
import operator
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from pjrtctx._model import symbols
from pjrtctx._model.binding import Binding, Shapes
from pjrtctx._types.errors import ArgumentError

MAX_COMBINATIONS = 1024


class Buckets:
    """Attributes:
    sizes: The buckets of each dimension that has any, in ascending order.
    """

    def __init__(self, given: Any, binding: Binding) -> None:
        self._inputs = tuple(binding.passed.values())
        self._every = tuple(spec for parameter in binding.free for spec, _ in parameter.leaves())
        self.sizes = _checked(given, symbols.variables(self._every))

    def bounds(self) -> dict[str, list[int]]:
        """Returns the buckets, also of a size such as `2*n + 1` whose dimensions all have some."""
        found = dict(self.sizes)
        declared = {n for spec in self._inputs for n in spec.shape if isinstance(n, str)}
        for size in declared - found.keys():
            if (names := set(symbols.names_in(size))) and names <= self.sizes.keys():
                with suppress(ArgumentError):  # a call will say what is wrong with it
                    choices = _product({name: self.sizes[name] for name in names})
                    found[size] = sorted({symbols.value_of(size, each) for each in choices})
        return found

    def every_call(self, dims: Mapping[str, Any]) -> tuple[list[Shapes], bool]:
        """Returns the shapes for every choice of sizes, and whether to keep their programs.

        `dims` has one size or several for some dimensions, and the buckets supply the rest.
        """
        choices = _product(self.sizes | {name: self._rounded(name, n) for name, n in dims.items()})
        resolved = (symbols.resolve(self._every, each) for each in choices)
        named = (dict(zip(self._every, shapes, strict=True)) for shapes in resolved)
        every = [tuple(shapes[spec] for spec in self._inputs) for shapes in named]
        return every, len(choices) > 1 or all(map(self._are_buckets, choices))

    def _rounded(self, name: str, given: Any) -> list[int]:
        """A size above the last bucket stays as it is, and so does a dimension without buckets."""
        listed, found = self.sizes.get(name, []), set()
        for size in given if isinstance(given, list | tuple) else [given]:
            symbols.check_size(name, size)
            found.add([*listed, size][bisect.bisect_left(listed, size)])
        return sorted(found)

    def _are_buckets(self, sizes: Mapping[str, int]) -> bool:
        return bool(self.sizes) and all(n in self.sizes.get(name, [n]) for name, n in sizes.items())


def _product(listed: Mapping[str, Sequence[int]]) -> list[dict[str, int]]:
    return [dict(zip(listed, each, strict=True)) for each in itertools.product(*listed.values())]


def _checked(given: Any, dimensions: Sequence[str]) -> dict[str, list[int]]:
    if not isinstance(given, Mapping):
        raise ArgumentError(
            f"buckets must be a dict, such as {{'batch': [1, 8]}}, not {given!r:.60}"
        )
    sizes, combinations = {}, 1
    for name, listed in given.items():
        if name not in dimensions:
            raise ArgumentError(
                f"the model has no symbolic dimension {name!r} to put in buckets. Its dimensions "
                f"are: {', '.join(dimensions) or 'none'}"
            )
        try:
            sizes[name] = sorted(
                set(map(operator.index, itertools.islice(listed, MAX_COMBINATIONS + 1)))
            )
        except TypeError:
            sizes[name] = []
        if not sizes[name] or not 0 < sizes[name][0] <= sizes[name][-1] <= symbols.MAX_SIZE:
            raise ArgumentError(
                f"the buckets of {name!r} must be a list of positive sizes, not {listed!r:.60}"
            )
        if (combinations := combinations * len(sizes[name])) > MAX_COMBINATIONS:
            raise ArgumentError(f"the buckets have more than {MAX_COMBINATIONS} combinations")
    return sizes
