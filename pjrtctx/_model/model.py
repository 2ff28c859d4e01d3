"""`Model`: an exported function, with its weights bound."""

import os
from collections.abc import Mapping
from operator import attrgetter
from typing import Any, Self

from pjrtctx._drivers._native import unflatten
from pjrtctx._drivers.buffer import Buffer
from pjrtctx._drivers.device import Device, first_local
from pjrtctx._errors import ArgumentError
from pjrtctx._files import as_path
from pjrtctx._model import symbols
from pjrtctx._model.calls import CallSignature
from pjrtctx._model.specializations import Specializations
from pjrtctx._runtime import arguments
from pjrtctx._runtime.executable import Executable, Launch
from pjrtctx._signature import Leaf, named_leaves
from pjrtctx._spec import TensorSpec
from pjrtctx._tree import map_leaves

_shape_of = attrgetter("shape")


class Model:
    """A loaded model, which `Platform.load` returns.

    It takes and returns what the exported function did, less the arguments that are bound to
    weights. An argument can be given by position or by name. Its arrays may be NumPy arrays,
    Buffers, other libraries' arrays or Python scalars, and are never cast to another dtype. A model
    with symbolic sizes is compiled for each new shape. Any number of threads may call it.

    Attributes:
        inputs: The name, shape and dtype of each array in the arguments.
        outputs: The same for each array in the result.
        devices: The devices that it runs on.
        device: The first of those devices that belongs to this process.
    """

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    devices: tuple[Device, ...]
    device: Device

    def __init__(self, specializations: Specializations) -> None:
        free, file = specializations.binding.free, specializations.binding.file
        inputs = [leaf for parameter in free for leaf in parameter.leaves()]
        self.inputs = tuple(spec for spec, _ in inputs)
        self.outputs = tuple(spec for spec, _ in named_leaves("result", file.result))
        self.devices = specializations.devices
        self.device = first_local(self.devices)
        self._specializations = specializations
        self._signature = CallSignature(free, file.gathers_inputs)
        self._result = map_leaves(attrgetter("position"), file.result)
        self._returns_one = isinstance(file.result, Leaf)

        # Indices into `inputs`: of those that the program takes, in its order, and of the rest.
        index_at = {at: index for index, (_, at) in enumerate(inputs)}
        self._passed = [index_at[position] for position in specializations.binding.passed]
        self._dropped = [index for index, (_, at) in enumerate(inputs) if at is None]
        self._is_in_order = self._passed == list(range(len(inputs)))
        self._is_flat = self._is_in_order and all(isinstance(each.tree, Leaf) for each in free)
        self._start: Launch[Any] = _decline
        self._run: Launch[Any] = _decline
        self._static: Executable | None = None
        if not symbols.any_in(passed := [self.inputs[index] for index in self._passed]):
            self._static = self._use(specializations.get(tuple(spec._sizes for spec in passed)))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Starts a run, and returns at once with its results as Buffers on the device.

        Raises:
            ArgumentError: An argument is missing, or has the wrong structure, shape or dtype.
        """
        if kwargs or (results := self._start(args)) is None:
            executable, values = self._select(args, kwargs)
            if (results := executable._start(values)) is None:
                results = executable(*values)
        return results[0] if self._returns_one else unflatten(self._result, results)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the model, waits, and returns its results as new NumPy arrays.

        Raises:
            ArgumentError: An argument is missing, or has the wrong structure, shape or dtype.
            ExecutionError: The run failed on the device.
        """
        if kwargs or (results := self._run(args)) is None:
            executable, values = self._select(args, kwargs)
            if (results := executable._run(values)) is None:
                results = executable.run(*values)
        return results[0] if self._returns_one else unflatten(self._result, results)

    def specialize(self, /, **dims: int) -> Self:
        """Compiles the model for the given sizes now, so that the first call does not have to.

        Args:
            **dims: A size for each symbolic dimension in `inputs`, such as `batch=8`.

        Returns:
            The model itself.

        Raises:
            ArgumentError: A dimension is missing or unknown, or breaks the exporter's constraints.
        """
        self._sized(dims)
        return self

    def put(self, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Copies the arguments of a call to the devices, split in the way that the model needs.

        Returns:
            The positional arguments, with a Buffer for each array. If the exported function had
            keyword arguments, a dict of them comes last.

        Raises:
            ArgumentError: The arguments do not fit the model.
        """
        executable, passed = self._select(args, kwargs)
        values = list(self._signature.flatten(args, kwargs))
        for index, buffer in zip(self._passed, executable.put(*passed), strict=True):
            values[index] = buffer
        positional, named = self._signature.unflatten(values)
        return (*positional, named) if named else tuple(positional)

    def statistics(self, /, **dims: int) -> dict[str, int]:
        """Returns the plugin's own figures for one call, such as `temp_size_in_bytes`.

        A plugin may give none, and it does not count the work of pjrtctx's CPU kernels.

        Args:
            **dims: A size for each symbolic dimension, as for `specialize`.
        """
        return self._sized(dims).statistics()

    def save(self, path: str | os.PathLike[str], *, weights: bool = False) -> None:
        """Writes the model as a bundle: one file that `Platform.load` opens on any machine.

        The bundle also holds native code for the shapes that have been compiled so far.

        Args:
            path: The file to write. It is replaced only once the new one is complete.
            weights: Whether to store the bound weights too.

        Raises:
            ArgumentError: The file cannot be written, or the model has no weights to store.
            LoadError: A weight cannot be restored, because its file or array has changed.
        """
        if not isinstance(weights, bool):
            raise ArgumentError(f"weights must be True or False, not {type(weights).__name__}")
        self._specializations.save(as_path(path, "the bundle"), weights)

    def _sized(self, dims: Mapping[str, int]) -> Executable:
        shapes = symbols.resolve(self.inputs, dims)
        return self._use(self._specializations.get(tuple(shapes[index] for index in self._passed)))

    def _use(self, executable: Executable) -> Executable:
        if self._is_flat:  # the next call goes straight to the launcher, which checks the shapes
            self._start, self._run = executable._start, executable._run
        return executable

    def _select(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[Executable, tuple[Any, ...]]:
        """Returns the executable for a call, and the values that it takes."""
        values = self._signature.flatten(args, kwargs)
        if not self._is_in_order:
            for index in self._dropped:
                self._checked(index, values[index])
            values = tuple(map(values.__getitem__, self._passed))
        if self._static:
            return self._static, values
        try:
            executable = self._specializations.find(tuple(map(_shape_of, values)))
        except (AttributeError, TypeError):  # such as a Python scalar
            executable = None
        if executable is None:
            values = tuple(map(self._checked, self._passed, values))
            executable = self._specializations.get(tuple(map(_shape_of, values)))
        return self._use(executable), values

    def _checked(self, index: int, value: Any) -> Any:
        if len(self.devices) > 1 and isinstance(value, Buffer):
            return value
        return arguments.convert(value, self.inputs[index], self.device)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, specs)) for specs in (self.inputs, self.outputs))
        return f"Model(({inputs}) -> ({outputs}) on {self.device})"


def _decline(args: tuple[Any, ...]) -> None:
    return None
