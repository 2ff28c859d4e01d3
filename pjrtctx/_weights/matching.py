"""Matches a checkpoint's tensors with a model's arguments."""

from collections.abc import Iterable, Sequence

from pjrtctx._runtime import arguments
from pjrtctx._types.dtypes import BY_DTYPE
from pjrtctx._types.errors import LoadError
from pjrtctx._types.signature import Leaf, Parameter
from pjrtctx._types.spec import TensorSpec, describe
from pjrtctx._types.tree import dotted, leaves
from pjrtctx._weights.checkpoints import positions
from pjrtctx._weights.tensor import Checkpoint, Tensor

MAX_LISTED = 20

Wanted = list[tuple[str, Leaf]]  # each leaf of a parameter, after its name in the checkpoint


def match(
    parameters: Sequence[Parameter], checkpoint: Checkpoint
) -> tuple[list[Parameter], dict[int, Tensor]]:
    """The parameters that stay in the call, and the tensor for each other program input."""
    every = _by_position(parameters, positions(checkpoint)) or [
        _by_name(each, checkpoint) for each in parameters
    ]
    _refuse_ambiguity(parameters, every, checkpoint)
    free, tensors, problems = [], {}, []
    for parameter, wanted in zip(parameters, every, strict=True):
        if not any(name in checkpoint for name, _ in wanted):
            free.append(parameter)
            continue
        for name, leaf in wanted:
            if leaf.position is None:
                continue  # the program does not use it
            spec = TensorSpec(name, leaf.shape, leaf.dtype)
            tensor = typed_as(checkpoint[name](), spec) if name in checkpoint else None
            if not tensor or not fits(tensor, spec):
                problems.append((spec, tensor))
            else:
                tensors[leaf.position] = tensor
    names = [name for wanted in every for name, _ in wanted]
    if len(free) == len(parameters):
        raise LoadError(
            f"no argument takes any of the weights. The model's tensors are {_some(names)}, "
            f"and the weights are {_some(checkpoint)}"
        )
    if problems:
        unused = list(checkpoint.keys() - names)
        lines = [_explain(spec, tensor, unused) for spec, tensor in problems[:MAX_LISTED]]
        lines += [f"and {len(problems) - MAX_LISTED} more"] * (len(problems) > MAX_LISTED)
        raise LoadError("\n  ".join(["the weights do not fit the model:", *lines]))
    return free, tensors


def fits(tensor: Tensor, spec: TensorSpec) -> bool:
    return tensor.dtype == spec.dtype and arguments.fits(tensor.shape, spec.shape)


def typed_as(tensor: Tensor, spec: TensorSpec) -> Tensor:
    """`np.save` writes bfloat16 and its kin as bytes of no type."""
    untyped = tensor.dtype.name == f"void{8 * spec.dtype.itemsize}" and callable(tensor.content)
    is_foreign = spec.dtype in BY_DTYPE and spec.dtype.isbuiltin != 1
    return tensor._replace(dtype=spec.dtype) if untyped and is_foreign else tensor


def _by_name(parameter: Parameter, checkpoint: Checkpoint) -> Wanted:
    """Names may start with the argument's own, and must if it is one array."""
    qualified = [(dotted(parameter.name, *path), leaf) for path, leaf in leaves(parameter.tree)]
    plain = [(dotted(*path) or parameter.name, leaf) for path, leaf in leaves(parameter.tree)]
    choices = ([(_stored(n, checkpoint), leaf) for n, leaf in each] for each in (plain, qualified))
    return max(choices, key=lambda wanted: sum(name in checkpoint for name, _ in wanted))


def _stored(name: str, checkpoint: Checkpoint) -> str:
    """JAX's key path for a Flax variable ends in `.value`, and Flax's own name for it does not."""
    return f"{name}.value" if name not in checkpoint and f"{name}.value" in checkpoint else name


def _refuse_ambiguity(
    parameters: Sequence[Parameter], every: list[Wanted], checkpoint: Checkpoint
) -> None:
    takers: dict[str, str] = {}
    for parameter, wanted in zip(parameters, every, strict=True):
        for name in (name for name, _ in wanted if name in checkpoint):
            if (first := takers.setdefault(name, parameter.name)) != parameter.name:
                raise LoadError(
                    f"the arguments {first} and {parameter.name} both have a tensor {name!r}. Put "
                    f"the argument's name first, as in weights={{{first!r}: …}} or '{first}.{name}'"
                )


def _by_position(parameters: Sequence[Parameter], names: list[str]) -> list[Wanted]:
    """A sequence binds the first argument; in a program of flat arguments, the first few."""
    if not names or not parameters:
        return []
    taking = parameters[: len(names) if isinstance(parameters[0].tree, Leaf) else 1]
    arrays = [[leaf for _, leaf in leaves(parameter.tree)] for parameter in taking]
    if (count := sum(map(len, arrays))) != len(names):
        raise LoadError(f"{len(names)} weights are given by position, and the model takes {count}")
    remaining = iter(names)
    every = [[(next(remaining), leaf) for leaf in each] for each in arrays]
    return every + [[]] * (len(parameters) - len(taking))


def _explain(spec: TensorSpec, tensor: Tensor | None, unused: list[str]) -> str:
    import difflib

    wanted = describe(spec.shape, spec.dtype)
    if tensor is not None:
        return f"{spec.name} must be {wanted}, not {describe(tensor.shape, tensor.dtype)}"
    near = difflib.get_close_matches(spec.name, unused, n=2)
    return f"{spec.name} ({wanted}) is missing" + (f"; near names: {_some(near)}" if near else "")


def _some(names: Iterable[str], count: int = 4) -> str:
    listed = list(names)
    return ", ".join(listed[:count]) + (", ..." if len(listed) > count else "") or "none"
