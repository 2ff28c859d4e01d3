"""What every format's reader returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from pjrtctx._dtypes import DType
from pjrtctx._runtime.source import Source
from pjrtctx._spec import Shape, Signature
from pjrtctx._tree import Tree
from pjrtctx._weights.tensor import Checkpoint, Tensor

MAX_LEAVES = 65_535  # jax.export numbers a program's inputs in 16 bits

Describe = Callable[[Source], Signature]  # for the formats that leave it to the program


@dataclass(frozen=True)
class Leaf:
    """An array in the exporter's signature."""

    shape: Shape
    dtype: DType
    position: int | None  # among the program's inputs or outputs; None if the exporter dropped it


@dataclass(frozen=True, kw_only=True)
class ModelFile:
    """A program, and the signature of the function it came from as trees of `Leaf`."""

    format: str
    source: Source
    args: tuple[Tree, ...]
    kwargs: Mapping[str, Tree] = field(default_factory=dict)
    result: Tree
    names: tuple[str, ...] = ()  # of the first arguments, where the program has none
    platforms: tuple[str, ...] = ()  # those it was made for, if it says
    weights: Checkpoint | None = None  # its own, for when the user gives none
    constants: Checkpoint | None = None  # always bound
    bound: tuple[tuple[str, ...], Mapping[int, Tensor]] | None = None  # arguments, and their inputs
    producer: str | None = None
    gathers_inputs: bool = False  # its last argument is `([*inputs],)`, which callers may spread
