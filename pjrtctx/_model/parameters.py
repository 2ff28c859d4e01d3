"""The exported function's parameters, and how a call's arguments map onto them."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from pjrtctx._errors import ArgumentError, LoadError
from pjrtctx._formats.model_file import MAX_LEAVES, Leaf, ModelFile
from pjrtctx._spec import Signature, TensorSpec
from pjrtctx._tree import Tree, dotted, flatten_like, leaves


class Parameter(NamedTuple):
    name: str
    tree: Tree
    keyword: bool

    def leaves(self) -> list[tuple[TensorSpec, int | None]]:
        return named_leaves(self.name, self.tree)


def named_leaves(root: str, tree: Tree) -> list[tuple[TensorSpec, int | None]]:
    """Each array of a tree, and its position in the program."""
    return [
        (TensorSpec(dotted(root, *path), leaf.shape, leaf.dtype), leaf.position)
        for path, leaf in leaves(tree)
    ]


def program_inputs(parameters: Iterable[Parameter]) -> dict[int, TensorSpec]:
    """By position. The arrays that the exporter dropped have none."""
    return {at: spec for each in parameters for spec, at in each.leaves() if at is not None}


def read(file: ModelFile, program: Signature) -> list[Parameter]:
    """Positional parameters get the names that the exporter left in the program."""
    _check_agreement([file.args, file.kwargs], program.inputs, "inputs")
    _check_agreement(file.result, program.outputs, "outputs")
    if max(len(program.inputs), len(program.outputs)) > MAX_LEAVES:
        raise LoadError(f"it has more than {MAX_LEAVES} inputs or outputs")
    names = file.names or [_name(tree, program) for tree in file.args]
    taken = Counter([*names, *file.kwargs])
    positional = (
        Parameter(name if name and taken[name] == 1 else f"arg{index}", tree, keyword=False)
        for index, (name, tree) in enumerate(zip(names, file.args, strict=True))
    )
    keywords = (Parameter(name, tree, keyword=True) for name, tree in file.kwargs.items())
    return [*positional, *keywords]


def gather(parameters: Sequence[Parameter], args: Sequence[Any]) -> Sequence[Any]:
    """Packs inputs that were spread into a last argument of the form `([*inputs],)`."""
    before, inputs = args[: len(parameters) - 1], args[len(parameters) - 1 :]
    is_packed = len(inputs) == 1 and isinstance(inputs[0], tuple | list)
    return args if is_packed else (*before, (list(inputs),))


def flatten(
    parameters: Sequence[Parameter], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    """The value of each leaf of the parameters, in order."""
    keywords = {parameter.name for parameter in parameters if parameter.keyword}
    if kwargs.keys() != keywords or len(args) + len(kwargs) != len(parameters):
        expected = ", ".join(p.name + "=" * p.keyword for p in parameters)
        named = f" and the keywords {list(kwargs)}" if kwargs else ""
        raise ArgumentError(
            f"the model takes {len(parameters)} arguments ({expected}), "
            f"but was given {len(args)} by position{named}"
        )
    values: list[Any] = []
    for index, (name, tree, keyword) in enumerate(parameters):
        flatten_like(tree, kwargs[name] if keyword else args[index], (name,), values)
    return values


def _name(tree: Tree, program: Signature) -> str | None:
    """JAX names a leaf like `params['fc1']['bias']`."""
    kept = (leaf.position for _, leaf in leaves(tree) if leaf.position is not None)
    name = next((program.inputs[position].name for position in kept), "")
    identifier = re.match(r"(?!arg\d+$)\w+", name)
    return identifier and identifier[0]


def _check_agreement(tree: Tree, specs: Sequence[TensorSpec], kind: str) -> None:
    kept: list[Leaf] = [leaf for _, leaf in leaves(tree) if leaf.position is not None]
    listed = {
        leaf.position: (leaf.dtype, tuple(n if isinstance(n, int) else "?" for n in leaf.shape))
        for leaf in kept
    }
    actual = {position: (spec.dtype, spec.shape) for position, spec in enumerate(specs)}
    if listed != actual or len(kept) != len(specs):
        raise LoadError(f"it is damaged: the {kind} that it lists are not those of its program")


def by_name(root: str, tree: Tree) -> dict[str, Any]:
    return {dotted(root, *path): leaf for path, leaf in leaves(tree)}
