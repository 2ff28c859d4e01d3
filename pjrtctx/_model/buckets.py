"""Rounds sizes up to a few that the user chose: pads the arguments, and cuts the results back."""

import bisect
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from pjrtctx._model import symbols
from pjrtctx._model.binding import Binding, Shapes
from pjrtctx._runtime.executable import Executable
from pjrtctx._types.errors import ArgumentError
from pjrtctx._types.spec import TensorSpec

Sizes = dict[str, int]

MAX_COMBINATIONS = 1024


class Buckets:
    """The buckets of each dimension, and the axes of the inputs and outputs that have its name."""

    def __init__(self, given: Any, binding: Binding) -> None:
        self._inputs, self.outputs = tuple(binding.passed.values()), binding.file.outputs()
        self._every = tuple(spec for parameter in binding.free for spec, _ in parameter.leaves())
        self.sizes = _checked(given, symbols.variables(self._every))
        self._input_axes, self._output_axes = self._axes(self._inputs), self._axes(self.outputs)
        # A size without a name may hide a dependence.
        self.has_unexplained_outputs = any("?" in spec.shape for spec in self.outputs)

    def require_undoable(self) -> None:
        """Raises if an axis depends on a dimension that has buckets, and is not that dimension."""
        for spec in (*self._inputs, *self.outputs):
            for axis, size in enumerate(spec.shape):
                if size not in self.sizes and (names := self.sizes.keys() & symbols.names_in(size)):
                    what = f"the {'input' if spec in self._inputs else 'output'} {spec.name!r}"
                    raise cannot_undo(what, axis, min(names), f"it is {size}")

    def measure(self, values: Sequence[Any]) -> Sizes:
        """Returns the size that each bucketed dimension has in a call."""
        sizes: Sizes = {}
        for index, axis, name in self._input_axes:
            if sizes.setdefault(name, size := values[index].shape[axis]) != size:
                raise ArgumentError(
                    f"axis {axis} of {self._inputs[index].name!r} has the size {size}, but an "
                    f"earlier axis gives the bucketed dimension {name!r} the size {sizes[name]}"
                )
        return sizes

    def round_up(self, sizes: Mapping[str, int]) -> Sizes:
        """A size above the last bucket stays as it is, and so does a dimension without buckets."""
        rounded = {}
        for name, size in sizes.items():
            listed = self.sizes.get(name, ())
            rounded[name] = (
                listed[bisect.bisect_left(listed, size)] if listed and size <= listed[-1] else size
            )
        return rounded

    def are_buckets(self, sizes: Mapping[str, int]) -> bool:
        return bool(self.sizes) and all(n in self.sizes.get(name, [n]) for name, n in sizes.items())

    def combinations(self, dims: Mapping[str, Any]) -> list[Sizes]:
        """Returns every choice of sizes. `dims` has one or several, and buckets supply the rest."""
        choices = {
            name: list(n) if isinstance(n, list | tuple) else [n] for name, n in dims.items()
        }
        for name, sizes in choices.items():
            for size in sizes:
                symbols.check_size(name, size)
            choices[name] = sorted({self.round_up({name: size})[name] for size in sizes})
        listed = {**self.sizes, **choices}
        return [
            dict(zip(listed, each, strict=True)) for each in itertools.product(*listed.values())
        ]

    def every_call(self, dims: Mapping[str, Any]) -> tuple[list[Shapes], bool]:
        """Returns the shapes for each of the `combinations`, and whether to keep their programs."""
        choices = self.combinations(dims)
        resolved = (symbols.resolve(self._every, each) for each in choices)
        named = (dict(zip(self._every, shapes, strict=True)) for shapes in resolved)
        every = [tuple(shapes[spec] for spec in self._inputs) for shapes in named]
        return every, len(choices) > 1 or all(map(self.are_buckets, choices))

    def shapes(self, values: Sequence[Any], sizes: Sizes) -> Shapes:
        shapes = [list(each.shape) for each in values]
        for index, axis, name in self._input_axes:
            shapes[index][axis] = sizes[name]
        return tuple(map(tuple, shapes))

    def resized(self, values: Sequence[Any], sizes: Sizes) -> tuple[Any, ...]:
        """Returns the arguments, each padded with zeros or cut short at its end."""
        return tuple(map(_resized, values, self.shapes(values, sizes)))

    def with_ones(self, values: Sequence[Any], dimension: str) -> list[Any]:
        """Returns the arguments, with ones in the place of each that has this dimension."""
        chosen = {index for index, _, name in self._input_axes if name == dimension}
        return [np.ones(x.shape, x.dtype) if at in chosen else x for at, x in enumerate(values)]

    def check_outputs(self, executable: Executable, rounded: Sizes) -> None:
        """Raises unless each axis that is named after a dimension really has its size."""
        for index, axis, name in self._output_axes:
            shape = executable.outputs[index].shape
            if name in rounded and shape[axis : axis + 1] != (rounded[name],):
                reason = f"the shape is {list(shape)} when {name} is {rounded[name]}"
                raise cannot_undo(f"the output {self.outputs[index].name!r}", axis, name, reason)

    def cut_shapes(self, results: Sequence[Any], sizes: Sizes) -> list[list[int]]:
        shapes = [list(each.shape) for each in results]
        for index, axis, name in self._output_axes:
            shapes[index][axis] = min(sizes.get(name, shapes[index][axis]), shapes[index][axis])
        return shapes

    def cut(self, results: Sequence[Any], sizes: Sizes) -> tuple[Any, ...]:
        return tuple(map(_resized, results, map(tuple, self.cut_shapes(results, sizes))))

    def _axes(self, specs: Iterable[TensorSpec]) -> list[tuple[int, int, str]]:
        return [
            (index, axis, str(size))
            for index, spec in enumerate(specs)
            for axis, size in enumerate(spec.shape)
            if size in self.sizes
        ]


def cannot_undo(what: str, axis: int, name: str, reason: str) -> ArgumentError:
    return ArgumentError(
        f"axis {axis} of {what} depends on the dimension {name!r} in a way that padding cannot be "
        f"undone for ({reason}). Leave {name!r} out of buckets"
    )


def _resized(value: Any, shape: tuple[int, ...]) -> Any:
    if value.shape == shape:
        return value
    resized, shared = np.zeros(shape, value.dtype), tuple(map(slice, map(min, value.shape, shape)))
    resized[shared] = np.asarray(value)[shared]
    return resized


def _checked(given: Any, dimensions: Sequence[str]) -> dict[str, list[int]]:
    if not isinstance(given, Mapping):
        raise ArgumentError(
            f"buckets must be a dict, such as {{'batch': [1, 8]}}, not {given!r:.60}"
        )
    sizes, combinations = {}, 1
    for name, listed in given.items():
        if name not in dimensions:
            raise ArgumentError(
                f"the model has no symbolic dimension {name!r} to put in buckets. Its dimensions "
                f"are: {', '.join(dimensions) or 'none'}"
            )
        try:
            sizes[name] = sorted(
                set(map(operator.index, itertools.islice(listed, MAX_COMBINATIONS + 1)))
            )
        except TypeError:
            sizes[name] = []
        if not sizes[name] or not 0 < sizes[name][0] <= sizes[name][-1] <= symbols.MAX_SIZE:
            raise ArgumentError(
                f"the buckets of {name!r} must be a list of positive sizes, not {listed!r:.60}"
            )
        if (combinations := combinations * len(sizes[name])) > MAX_COMBINATIONS:
            raise ArgumentError(f"the buckets have more than {MAX_COMBINATIONS} combinations")
    return sizes
