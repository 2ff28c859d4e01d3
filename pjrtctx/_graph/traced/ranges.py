"""For the operators that handle padding themselves."""

from pjrtctx._graph.traced.arrays import Value, axes_of, fitted, meet, padded
from pjrtctx._graph.traced.arrays import any_ranged as any_ranged
from pjrtctx._graph.traced.arrays import filled as filled
from pjrtctx._graph.traced.arrays import ranged as ranged
from pjrtctx._graph.traced.movement import sliced as sliced
from pjrtctx._graph.traced.movement import window as window
from pjrtctx._graph.varying.sizes import Dim


def with_rows(*arrays: Value) -> tuple[Dim, list[Value]]:
    """Returns the size of the first axis, and padded arrays that have the same room for it."""
    size, extent = meet(*(axes_of(x)[0] for x in arrays))
    return size, [fitted(padded(x), (extent, *padded(x).shape[1:])) for x in arrays]
