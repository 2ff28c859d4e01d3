"""A model's file, matched with its weights for one target. Nothing is compiled or uploaded."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pjrtctx import _formats
from pjrtctx._compiler.spec import CompileSpec
from pjrtctx._errors import ArgumentError, CompileError, LoadError
from pjrtctx._files import reading
from pjrtctx._formats.model_file import ModelFile
from pjrtctx._model import parameters, symbols
from pjrtctx._model.parameters import Parameter
from pjrtctx._runtime.cache import Cache
from pjrtctx._spec import TensorSpec
from pjrtctx._weights import matching
from pjrtctx._weights.checkpoints import open_checkpoint
from pjrtctx._weights.tensor import Tensor

Shapes = tuple[tuple[int, ...], ...]

ALWAYS_PACKED_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Reading:
    file: ModelFile
    parameters: Sequence[Parameter]
    free: Sequence[Parameter]  # those that stay in the call
    tensors: dict[int, Tensor]  # for the program's other inputs
    recipe: CompileSpec
    device_count: int

    @cached_property
    def inputs(self) -> dict[int, TensorSpec]:
        """The program's, as the exporter had them."""
        return parameters.program_inputs(self.parameters)

    @property
    def passed(self) -> tuple[TensorSpec, ...]:
        """The program's inputs that are not weights, in its order."""
        return tuple(spec for at, spec in sorted(self.inputs.items()) if at not in self.tensors)

    @property
    def likely_weights(self) -> Sequence[Parameter]:
        """Those that are bound; failing that, a first argument that is a collection."""
        bound = [each for each in self.parameters if each not in self.free]
        first = self.parameters[: len(self.parameters) > 1]
        return bound or [each for each in first if isinstance(each.tree, dict | list)]

    def recipe_for(
        self, shapes: Sequence[tuple[int, ...]], shared: Collection[int] = ()
    ) -> CompileSpec:
        """`shapes` are those of `passed`. Specialisations share all the weights."""
        inputs, given, bound = self.inputs, iter(shapes), tuple(sorted(self.tensors))
        every = (
            self.tensors[at].shape if at in self.tensors else next(given) for at in sorted(inputs)
        )
        # Packing holds a weight twice for a moment, which these would make the peak of the load.
        most = max(ALWAYS_PACKED_BYTES, sum(each.nbytes for each in self.tensors.values()) // 5)
        shared = [at for at in bound if at in shared or self.tensors[at].nbytes > most]
        return replace(
            self.recipe,
            shapes=tuple(every) if symbols.any_in(inputs.values()) else None,
            weights=bound,
            shared=bound if symbols.any_in(self.passed) else tuple(shared),
        )

    def require(self, target: str) -> None:
        if (platforms := self.file.platforms) and target not in platforms:
            raise LoadError(
                f"it was exported for {', '.join(platforms)}, and this platform is {target}. "
                f"Export it again with jax.export.export(f, platforms={[*platforms, target]}), or "
                f"choose the platform with ctx.platform({platforms[0]!r})"
            )


def read(path: Path, source: Any, donate: Sequence[int], target: str, cache: Cache) -> Reading:
    with reading(path):
        try:
            file = _formats.read(path, lambda program: program.signature(cache, None))
            index = file.platforms.index(target) if target in file.platforms else 0
            platform_index = index if len(file.platforms) > 1 else None
            signature = file.source.signature(cache, platform_index)
        except CompileError as error:
            raise LoadError(str(error)) from None
        every = parameters.read(file, signature)
        free, tensors = _stored(file, every) if source is None else (every, {})

    for checkpoint in (file.constants, file.weights if source is None else open_checkpoint(source)):
        if checkpoint is not None:
            free, matched = matching.match(free, checkpoint)
            tensors |= matched
    recipe = CompileSpec(platform_index=platform_index, donate=_donated_inputs(free, donate))
    return Reading(file, every, free, tensors, recipe, signature.device_count)


def _stored(file: ModelFile, every: list[Parameter]) -> tuple[list[Parameter], dict[int, Tensor]]:
    """A bundle's own weights."""
    names, tensors = file.bound or ((), {})
    wanted = parameters.program_inputs(each for each in every if each.name in names)
    if wanted.keys() != tensors.keys() or not all(
        matching.fits(tensors[at], spec) for at, spec in wanted.items()
    ):
        raise LoadError("it is damaged: its weights are not those of its arguments")
    return [each for each in every if each.name not in names], dict(tensors)


def _donated_inputs(free: Sequence[Parameter], donate: Sequence[int]) -> tuple[int, ...]:
    positional = [parameter for parameter in free if not parameter.keyword]
    if donate and max(donate) >= len(positional):
        raise ArgumentError(
            f"cannot donate argument {max(donate)}: with its weights bound, the model takes "
            f"{len(positional)} by position"
        )
    return tuple(parameters.program_inputs(positional[index] for index in donate))
