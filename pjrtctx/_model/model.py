"""An exported function, with its weights bound."""

import os
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, Self

from pjrtctx._drivers.buffer import Buffer
from pjrtctx._drivers.device import Device, first_local
from pjrtctx._errors import ArgumentError
from pjrtctx._files import as_path
from pjrtctx._formats.model_file import Leaf
from pjrtctx._model import parameters, symbols
from pjrtctx._model.blueprint import Blueprint
from pjrtctx._model.reading import Shapes
from pjrtctx._runtime import arguments
from pjrtctx._runtime.executable import Executable, Launch
from pjrtctx._spec import TensorSpec
from pjrtctx._tree import map_leaves

MAX_SPECIALIZATIONS = 32


class Model:
    """Takes and returns what the exported function did, less the arguments bound as weights."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    devices: tuple[Device, ...]
    device: Device  # the first of this process

    def __init__(self, blueprint: Blueprint) -> None:
        free, file = blueprint.reading.free, blueprint.reading.file
        inputs = [leaf for parameter in free for leaf in parameter.leaves()]
        self._parameters, self._blueprint, self._result = free, blueprint, file.result
        self._gathers_inputs = file.gathers_inputs
        self.inputs = tuple(spec for spec, _ in inputs)
        self.outputs = tuple(spec for spec, _ in parameters.named_leaves("result", self._result))
        self.devices = blueprint.devices
        self.device = first_local(self.devices)

        positions = {at: index for index, (_, at) in enumerate(inputs) if at is not None}
        self._passed = [positions[position] for position in sorted(positions)]
        self._dropped = [index for index, (_, at) in enumerate(inputs) if at is None]
        self._returns_one = isinstance(self._result, Leaf)
        self._is_flat = self._passed == list(range(len(free))) and all(
            isinstance(parameter.tree, Leaf) and not parameter.keyword for parameter in free
        )
        self._start: Launch[Any] = _decline
        self._run: Launch[Any] = _decline
        self._compiled = lru_cache(MAX_SPECIALIZATIONS)(blueprint.compile)
        self._static: Executable | None = None
        if not symbols.any_in(self.inputs):
            self._static = self._executable(tuple(self.inputs[n]._sizes for n in self._passed))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Starts a run. Its results are Buffers that stay on the device."""
        if kwargs or (results := self._start(args)) is None:
            executable, values = self._prepare(args, kwargs)
            results = executable(*values)
        return results[0] if self._returns_one else self._nest(results)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs, and returns the results as new NumPy arrays."""
        if kwargs or (results := self._run(args)) is None:
            executable, values = self._prepare(args, kwargs)
            results = executable.run(*values)
        return results[0] if self._returns_one else self._nest(results)

    def specialize(self, /, **dims: int) -> Self:
        """Compiles now for these symbolic sizes, as a call would on first use."""
        self._sized(dims)
        return self

    def put(self, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The arguments on the devices, split as a call needs. Keywords come last, as a dict."""
        executable, passed = self._prepare(args, kwargs)
        values = self._flatten(args, kwargs)
        for index, buffer in zip(self._passed, executable.put(*passed), strict=True):
            values[index] = buffer
        positional, named = self._arguments(values)
        return (*positional, named) if named else tuple(positional)

    def statistics(self, /, **dims: int) -> dict[str, int]:
        """The plugin's own figures for one call, at these symbolic sizes. It may give none."""
        return self._sized(dims).statistics()

    def save(self, path: str | os.PathLike[str], *, weights: bool = False) -> None:
        """Writes a bundle: the portable program, its signature, and what has been compiled."""
        if not isinstance(weights, bool):
            raise ArgumentError(f"weights must be True or False, not {type(weights).__name__}")
        self._blueprint.save(as_path(path, "the bundle"), weights)

    def _sized(self, dims: Mapping[str, int]) -> Executable:
        shapes = symbols.resolve(self.inputs, dims)
        return self._executable(tuple(shapes[index] for index in self._passed))

    def _arguments(self, values: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The call that has these values for `inputs`."""
        remaining = iter(values)
        trees = [
            (each, map_leaves(lambda _: next(remaining), each.tree)) for each in self._parameters
        ]
        return [t for p, t in trees if not p.keyword], {p.name: t for p, t in trees if p.keyword}

    def _executable(self, shapes: Shapes) -> Executable:
        executable = self._compiled(shapes)
        if self._is_flat:  # the next call goes straight to the launcher, which checks the shapes
            self._start, self._run = executable._start, executable._run
        return executable

    def _prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Executable, Any]:
        values = self._flatten(args, kwargs)
        for index in self._dropped if self._static else range(len(values)):
            if len(self.devices) == 1 or not isinstance(values[index], Buffer):
                values[index] = arguments.convert(values[index], self.inputs[index], self.device)
        passed = [values[index] for index in self._passed]
        return self._static or self._executable(tuple(value.shape for value in passed)), passed

    def _flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        packed = parameters.gather(self._parameters, args) if self._gathers_inputs else args
        return parameters.flatten(self._parameters, packed, kwargs)

    def _nest(self, results: Sequence[Any]) -> Any:
        return map_leaves(lambda leaf: results[leaf.position], self._result)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, specs)) for specs in (self.inputs, self.outputs))
        return f"Model(({inputs}) -> ({outputs}) on {self.device})"


def _decline(args: tuple[Any, ...]) -> None:
    return None
