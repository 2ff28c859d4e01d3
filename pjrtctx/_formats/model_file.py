"""What every format's reader is given, and what it returns."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pjrtctx._runtime.cache import Cache
from pjrtctx._runtime.source import Source
from pjrtctx._types.signature import Parameter, named_leaves
from pjrtctx._types.spec import TensorSpec
from pjrtctx._types.tree import Tree
from pjrtctx._weights.tensor import Checkpoint, Tensor


class Request(NamedTuple):
    target: str
    cache: Cache
    function: str | None = None  # the one that the user chose by name
    data_folder: Path | None = None  # where external data is, if not beside the model
    supplied: Collection[str] = ()  # the initializers that the user gives, and that need no data
    trusts: bool = False  # a bundle, so that what it says of its program needs no check


@dataclass(frozen=True, kw_only=True)
class ModelFile:
    """A program, and the signature of the function that it came from, as trees of `Leaf`."""

    format: str
    producer: str | None = None
    source: Source
    function: str = "main"
    device_count: int = 1
    platforms: tuple[str, ...] = ()  # those that it was made for, if it says

    args: tuple[Tree, ...]
    kwargs: Mapping[str, Tree] = field(default_factory=dict)
    result: Tree
    names: tuple[str | None, ...] = ()  # of `args`, as far as they are known
    output_names: tuple[str, ...] = ()  # of the results, if the file names them
    gathers_inputs: bool = False  # its last argument is `([*inputs],)`, which callers may spread

    # Inputs that belong to no argument and are always bound, by their position in the program.
    constants: Mapping[int, Tensor] = field(default_factory=dict)
    constant_names: Mapping[int, str] = field(default_factory=dict)
    # Returns the model with a checkpoint's values for its constants, if the checkpoint names any.
    override: Callable[[Checkpoint], "ModelFile | None"] | None = None
    weights: Checkpoint | None = None  # the file's own, for when the user gives none
    bound: tuple[tuple[str, ...], Mapping[int, Tensor]] | None = None  # arguments, and their inputs
    native: Mapping[str, bytes] = field(default_factory=dict)  # a bundle's, by `native_key`
    buckets: Mapping[str, Sequence[int]] = field(default_factory=dict)
    obstacle: str | None = None  # why it cannot run on any platform

    def outputs(self) -> tuple[TensorSpec, ...]:
        specs = tuple(spec for spec, _ in named_leaves("result", self.result))
        renamed = zip(specs, self.output_names, strict=False)
        return tuple(spec._replace(name=name) for spec, name in renamed) or specs

    def parameters(self) -> list[Parameter]:
        """Returns the parameters. One without a name of its own is called `arg0` or the like."""
        taken = Counter([*self.names, *self.kwargs])
        positional = (
            Parameter(name if name and taken[name] == 1 else f"arg{index}", tree, keyword=False)
            for index, (name, tree) in enumerate(zip(self.names, self.args, strict=True))
        )
        keywords = (Parameter(name, tree, keyword=True) for name, tree in self.kwargs.items())
        return [*positional, *keywords]
