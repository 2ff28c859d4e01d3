"""An exported function's parameters and results, as trees of the program's arrays."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from pjrtctx._types.dtypes import DType
from pjrtctx._types.spec import Shape, TensorSpec
from pjrtctx._types.tree import Tree, dotted, leaves

MAX_LEAVES = 65_535  # jax.export numbers a program's inputs in 16 bits


@dataclass(frozen=True)
class Leaf:
    """An array in the exporter's signature."""

    shape: Shape
    dtype: DType
    position: int | None  # among the program's inputs or outputs; None if the exporter dropped it


class Parameter(NamedTuple):
    name: str
    tree: Tree
    keyword: bool

    def leaves(self) -> list[tuple[TensorSpec, int | None]]:
        return named_leaves(self.name, self.tree)


def named_leaves(root: str, tree: Tree) -> list[tuple[TensorSpec, int | None]]:
    """Returns each array of a tree, and its position in the program."""
    return [
        (TensorSpec(dotted(root, *path), leaf.shape, leaf.dtype), leaf.position)
        for path, leaf in leaves(tree)
    ]


def program_inputs(parameters: Iterable[Parameter]) -> dict[int, TensorSpec]:
    """Returns the arrays of these parameters that the program takes, by their position in it."""
    return {at: spec for each in parameters for spec, at in each.leaves() if at is not None}
