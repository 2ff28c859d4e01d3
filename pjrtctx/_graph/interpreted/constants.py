"""A model's constants, and what can be worked out from them alone, once for all of its steps."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from pjrtctx._graph.graph import Node, Stub
from pjrtctx._graph.interpreted.stored import Stored
from pjrtctx._graph.precision import is_narrow
from pjrtctx._process import forking
from pjrtctx._types.dtypes import Array
from pjrtctx._weights.store import Weight

LARGE_SIZE = 2**14  # elements; a smaller constant is simply kept as an array
_MOVES = ("Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


class Constants:
    """A tensor among them is a `Stored`.

    Attributes:
        lock: Whoever folds nodes holds it.
        seed: For the random operators that have none of their own.
    """

    def __init__(
        self,
        stored: Mapping[str, Array | Stub],
        weights: Callable[[int], Weight] | None = None,
        in_place: Collection[Weight] = (),
        seed: int | None = None,
    ) -> None:
        """The weights that are `in_place` are too large to be held twice while they are packed."""
        self._stored, self._weights, self._in_place = stored, weights, in_place
        self._values: dict[str, Any] = {}
        self.lock, self.seed = forking.Lock(), seed

    def beside(self, stored: Mapping[str, Array | Stub]) -> "Constants":
        """Returns the constants of a graph that has names of its own, but the same weights."""
        return Constants(stored, self._weights, self._in_place)

    def __contains__(self, name: str) -> bool:
        return name in self._values or name in self._stored

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            self._values[name] = self.tensor(self._stored[name])
        return self._values[name]

    def tensor(self, value: Array | Stub) -> Stored:
        if not isinstance(value, Stub):
            return Stored.of(value)
        assert self._weights
        return Stored.of(weight := self._weights(value.number), weight not in self._in_place)

    def fold(self, node: Node, call: Callable[..., tuple[Any, ...]]) -> None:
        """Runs a node whose inputs are all constants. A large result can be made again later."""
        if all(name in self._values for name in node.makes()):
            return
        first: Any
        first, *others = [self[name] if name else None for name in node.inputs] or [None]

        def results(x: Any) -> tuple[Any, ...]:
            return call(*[x, *map(_values, others)][: len(node.inputs)])

        is_large = isinstance(first, Stored) and first.size >= LARGE_SIZE
        if is_large and node.kind == "Cast" and node.attributes["to"] == 1 and is_narrow(first):
            self._values[node.outputs[0]] = first.astype(np.float32)
            return
        # Only what rearranges elements can work on floats that are stored narrower than they are.
        stays_narrow = is_large and node.kind in _MOVES
        is_large = is_large and (stays_narrow or first.values().dtype == first.dtype)
        x = first.values() if stays_narrow else _values(first)
        reads_weight = any(isinstance(x, Stored) and x.size >= LARGE_SIZE for x in others)
        for at, (name, y) in enumerate(zip(node.outputs, results(x), strict=False)):
            is_kept = is_large and isinstance(y, np.ndarray) and y.size >= LARGE_SIZE
            # A weight is restored through its views, which must then not need a weight themselves.
            if is_kept and not (reads_weight and np.may_share_memory(y, first.values())):
                self._values[name] = first.changed(lambda x, at=at: results(x)[at], y)
            else:
                y = y.astype(first.dtype, copy=False) if stays_narrow else y
                self._values[name] = Stored.of(y) if isinstance(y, np.ndarray) else y
        self._values.pop("", None)


def _values(x: Any) -> Any:
    return x.values().astype(x.dtype, copy=False) if isinstance(x, Stored) else x
