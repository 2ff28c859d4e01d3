"""Notices a model that keeps compiling for new shapes, and suggests buckets."""

import sys
import warnings
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from traceback import walk_stack

from pjrtctx._model import symbols
from pjrtctx._model.binding import Shapes
from pjrtctx._types.spec import TensorSpec

PATIENCE = 10  # shapes


def warn(message: str) -> None:
    """Warns from the line of the user's code that called pjrtctx."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe()))
    depth = sum(1 for _ in takewhile(lambda name: name.startswith("pjrtctx."), modules))
    warnings.warn(message, RuntimeWarning, stacklevel=depth + 1)


class RecompileWatch:
    def __init__(self, inputs: Sequence[TensorSpec]) -> None:
        self._inputs, self._seen = inputs, set[Shapes]()

    def note(self, shapes: Shapes) -> None:
        if len(self._seen) >= PATIENCE or shapes in self._seen:
            return
        self._seen.add(shapes)
        if len(self._seen) == PATIENCE and (buckets := self._suggestion()):
            warn(
                f"the model has been compiled for {PATIENCE} different shapes, and each new one "
                f"stalls a call. If it ignores zeros at the end of its inputs, pass "
                f"buckets={buckets} to load"
            )

    def _suggestion(self) -> dict[str, list[int]]:
        sizes = defaultdict(set)
        for shapes in list(self._seen):
            for spec, shape in zip(self._inputs, shapes, strict=True):
                for name, size in zip(spec.shape, shape, strict=False):
                    if symbols.names_in(name) == [name]:
                        sizes[str(name)].add(size)
        return {
            name: sorted({1 << max(size - 1, 0).bit_length() for size in seen})
            for name, seen in sizes.items()
            if len(seen) > 1
        }
