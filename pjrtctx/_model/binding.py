"""Matches a model's file with its weights, and works out the order of the program's inputs.

Nothing is compiled or uploaded here.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pjrtctx import _formats
from pjrtctx._files.paths import reading
from pjrtctx._formats.model_file import ModelFile, Request
from pjrtctx._formats.onnx.source import OnnxSource
from pjrtctx._model import symbols
from pjrtctx._types.errors import ArgumentError, LoadError
from pjrtctx._types.signature import Parameter, program_inputs
from pjrtctx._weights import matching
from pjrtctx._weights.checkpoints import open_checkpoint
from pjrtctx._weights.store import Weight
from pjrtctx._weights.tensor import Checkpoint, Tensor

Shapes = tuple[tuple[int, ...], ...]


class Binding:
    """A model's file, with each of its arguments either bound to weights or left to the caller.

    Attributes:
        free: The parameters that stay in the call.
        passed: Their arrays that the program takes, in the program's order.
        weights: The program's other inputs, by their position.
        donated: The positions of the inputs that a run may consume.
    """

    def __init__(
        self,
        path: Path,
        request: Request,
        weights: Any = None,
        donate: Sequence[int] = (),
        file: ModelFile | None = None,
    ) -> None:
        self.path, self.file = path, file or _formats.read(path, request)
        checkpoint = self.file.weights if weights is None else open_checkpoint(weights)
        if checkpoint and self.file.override and (other := self.file.override(checkpoint)):
            changed = {name: getattr(other, name) for name in ("source", "constants")}
            same_code = self.file.native if other.source.digest == self.file.source.digest else {}
            self.file = replace(self.file, **changed, native=same_code)
            checkpoint = checkpoint if checkpoint.keys() & self.file.names else None
        self.parameters = self.file.parameters()
        self.free, tensors = self._match(checkpoint)
        tensors |= self.file.constants
        self.weights = {at: Weight(tensors[at]) for at in sorted(tensors)}
        self.names = dict.fromkeys(self.file.constants, "a constant") | dict(
            self.file.constant_names
        )
        self.names |= {at: spec.name for at, spec in program_inputs(self.parameters).items()}
        self.passed = dict(sorted(program_inputs(self.free).items()))
        self.is_symbolic = symbols.any_in(program_inputs(self.parameters).values())
        self.donated = self._donated_inputs(donate)

    def likely_weights(self) -> list[Parameter]:
        """Guesses which arguments are weights.

        They are the bound ones if there are any, and otherwise the first of several arguments if
        it is a dict or a list.
        """
        if bound := self._bound():
            return bound
        has_collection = len(self.free) > 1 and isinstance(self.free[0].tree, dict | list)
        return self.free[:1] if has_collection else []

    def is_matrix(self, weight: Weight) -> bool:
        """In StableHLO it may be a stack of them. In ONNX, three axes mean a convolution."""
        return len(weight.shape) in ((2,) if isinstance(self.file.source, OnnxSource) else (2, 3))

    def require(self, target: str) -> None:
        """Raises LoadError if the model cannot run on this target."""
        if self.file.obstacle:
            raise LoadError(self.file.obstacle, "UNIMPLEMENTED")
        if (platforms := self.file.platforms) and target not in platforms:
            raise LoadError(
                f"it was exported for {', '.join(platforms)}, and this platform is {target}. "
                f"Export it again with jax.export.export(f, platforms={[*platforms, target]}), or "
                f"choose the platform with ctx.platform({platforms[0]!r})"
            )

    def with_names(self, message: str) -> str:
        """JAX's messages number the exported arguments, among which are the bound weights."""
        names = {f"args[{index}]": each.name for index, each in enumerate(self.parameters)}
        names |= {f"kwargs[{each.name!r}]": each.name for each in self.parameters}
        return re.sub(
            r"\b(kw)?args\[[^\]]*\]", lambda found: names.get(found[0], found[0]), message
        )

    def save(
        self,
        path: Path,
        with_weights: bool,
        native: Mapping[str, bytes],
        buckets: Mapping[str, Sequence[int]],
    ) -> None:
        """Writes a bundle. Constants are always stored, and weights only if `with_weights`."""
        from pjrtctx._formats import bundle

        bound = self._bound() if with_weights else []
        if with_weights and not bound and not self.file.constants and self.likely_weights():
            raise ArgumentError("no weights were given to the model, so none can go in the bundle")
        tensors = {at: self.weights[at].declared() for at in program_inputs(bound)}
        file = replace(
            self.file,
            names=tuple(each.name for each in self.parameters if not each.keyword),
            constants={at: self.weights[at].declared() for at in self.file.constants},
            bound=(tuple(each.name for each in bound), tensors),
            native=native,
            buckets=buckets,
        )
        bundle.write(file, path)

    def _bound(self) -> list[Parameter]:
        free = {each.name for each in self.free}
        return [each for each in self.parameters if each.name not in free]

    def _match(self, checkpoint: Checkpoint | None) -> tuple[list[Parameter], dict[int, Tensor]]:
        if checkpoint is not None:
            return matching.match(self.parameters, checkpoint)
        names, tensors = self.file.bound or ((), {})
        wanted = program_inputs(each for each in self.parameters if each.name in names)
        if wanted.keys() != tensors.keys() or not all(
            matching.fits(tensors[at], spec) for at, spec in wanted.items()
        ):
            with reading(self.path):
                raise LoadError("it is damaged: its weights are not those of its arguments")
        return [each for each in self.parameters if each.name not in names], dict(tensors)

    def _donated_inputs(self, donate: Sequence[int]) -> tuple[int, ...]:
        if donate and max(donate) >= len(self.free):
            raise ArgumentError(
                f"cannot donate argument {max(donate)}: with its weights bound, the model takes "
                f"{len(self.free)} by position"
            )
        return tuple(program_inputs(self.free[index] for index in donate))
