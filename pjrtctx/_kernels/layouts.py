"""How the matmul kernel's weights lie in memory, for arrays of MLIR's and of NumPy's alike.

Each function takes the module that can move arrays. Matrices have the axes [items, k, n].
"""

from collections.abc import Sequence
from typing import Any, Protocol

from pjrtctx._kernels.native import PANEL_WIDTH


class Moves(Protocol):
    def shape(self, value: Any, /) -> Sequence[int]: ...
    def reshape(self, value: Any, shape: Sequence[int], /) -> Any: ...
    def transpose(self, value: Any, permutation: Sequence[int], /) -> Any: ...
    def pad_to_multiple(self, value: Any, axis: int, multiple: int, /) -> Any: ...


def pads_little(rows: int, n: int) -> bool:
    """Returns whether whole panels would make a weight a quarter larger at most, or 256 KiB."""
    padding = -n % PANEL_WIDTH
    return padding <= n // 4 or (padding <= n and padding * rows <= 2**16)


def panels(moves: Moves, matrices: Any) -> Any:
    padded = moves.pad_to_multiple(matrices, 2, PANEL_WIDTH)
    items, k, n = moves.shape(padded)
    split = moves.reshape(padded, [items, k, n // PANEL_WIDTH, PANEL_WIDTH])
    return moves.transpose(split, [0, 2, 1, 3])


def words(moves: Moves, matrices: Any, run: int, count: int) -> Any:
    """Makes panels in which `count` numbers that follow each other in a column lie together.

    Each `run` of rows is padded to whole words.
    """
    items, k, n = moves.shape(matrices)
    runs = moves.pad_to_multiple(moves.reshape(matrices, [items, k // run, run, n]), 2, count)
    runs = moves.pad_to_multiple(runs, 3, PANEL_WIDTH)
    *_, length, width = moves.shape(runs)
    shape = [items, k // run * length // count, count, width // PANEL_WIDTH, PANEL_WIDTH]
    return moves.transpose(moves.reshape(runs, shape), [0, 3, 1, 4, 2])


def columns(moves: Moves, rows: Any) -> Any:
    """Makes panels of an array with the axes [n, k, ...], whose later axes stay together."""
    n, *others = moves.shape(padded := moves.pad_to_multiple(rows, 0, PANEL_WIDTH))
    split = moves.reshape(padded, [n // PANEL_WIDTH, PANEL_WIDTH, *others])
    return moves.transpose(split, [0, 2, 1, *range(3, len(others) + 2)])
