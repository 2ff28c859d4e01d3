"""`Model`: an exported function, with its weights bound."""

import contextvars
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from operator import attrgetter
from typing import Any, Self

from pjrtctx._drivers._native import unflatten
from pjrtctx._drivers.buffer import Buffer
from pjrtctx._drivers.device import Device, first_local
from pjrtctx._files.paths import as_path
from pjrtctx._model import symbols
from pjrtctx._model.buckets import Buckets
from pjrtctx._model.calls import CallSignature, tuple_with_names
from pjrtctx._model.padding import PaddedRunner
from pjrtctx._model.recompiles import RecompileWatch
from pjrtctx._model.specializations import Specializations
from pjrtctx._runtime import arguments
from pjrtctx._runtime.executable import Executable, Launch
from pjrtctx._types.errors import ArgumentError
from pjrtctx._types.signature import Leaf
from pjrtctx._types.spec import TensorSpec
from pjrtctx._types.tree import map_leaves

MAX_WAITING = 64  # calls of run_async that are under way; further ones queue

_shape_of = attrgetter("shape")


class Model:
    """A loaded model, which `Platform.load` returns.

    It takes and returns what the exported function did, less the arguments that are bound to
    weights. An argument can be given by position or by name. Its arrays may be NumPy arrays,
    Buffers, other libraries' arrays or Python scalars, and are never cast to another dtype. A model
    with symbolic sizes is compiled for each new shape, or for each bucket. Any number of threads
    may call it. An ONNX model returns one array, or a tuple that can also be indexed by name.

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

    def __init__(self, specializations: Specializations, buckets: Buckets) -> None:
        free, file = specializations.binding.free, specializations.binding.file
        inputs = [leaf for parameter in free for leaf in parameter.leaves()]
        self.inputs, self.outputs = tuple(spec for spec, _ in inputs), file.outputs()
        self.devices = specializations.devices
        self.device = first_local(self.devices)
        self._specializations, self._static = specializations, specializations.only
        self._signature = CallSignature(free, file.gathers_inputs)
        self._buckets = buckets
        self._padded = PaddedRunner(buckets, specializations) if buckets.sizes else None
        self._watch = RecompileWatch(list(specializations.binding.passed.values()))
        self._returns_one = isinstance(file.result, Leaf)
        self._nest: Callable[[tuple[Any, ...]], Any] = (
            tuple_with_names(file.output_names)
            if file.output_names
            else partial(unflatten, map_leaves(attrgetter("position"), file.result))
        )

        # Indices into `inputs`: of those that the program takes, in its order, and of the rest.
        index_at = {at: index for index, (_, at) in enumerate(inputs)}
        self._passed = [index_at[position] for position in specializations.binding.passed]
        self._dropped = [index for index, (_, at) in enumerate(inputs) if at is None]
        self._is_in_order = self._passed == list(range(len(inputs)))
        self._is_flat = self._is_in_order and all(isinstance(each.tree, Leaf) for each in free)
        self._start: Launch[Any] = _decline
        self._run: Launch[Any] = _decline
        if self._static:
            self._use(self._static)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Starts a run, and returns its results as Buffers on the device.

        It returns at once, unless the model has callbacks, or checks or cuts its results.

        Raises:
            ArgumentError: An argument is missing, or has the wrong structure, shape or dtype.
        """
        if self._padded:
            results: Any = self._padded.run(self._converted(args, kwargs), on_device=True)
        else:
            values = args if self._is_flat and not kwargs else self._flattened(args, kwargs)
            if (results := self._start(values)) is None:
                executable, values = self._select(args, kwargs)
                if (results := executable._start(values)) is None:
                    results = executable(*values)
        return results[0] if self._returns_one else self._nest(results)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the model, waits, and returns its results as new NumPy arrays.

        On a CPU, calls from different threads run side by side.

        Raises:
            ArgumentError: An argument is missing, or has the wrong structure, shape or dtype.
            ExecutionError: The run failed on the device.
        """
        if self._padded:
            results: Any = self._padded.run(self._converted(args, kwargs), on_device=False)
        else:
            values = args if self._is_flat and not kwargs else self._flattened(args, kwargs)
            if (results := self._run(values)) is None:
                executable, values = self._select(args, kwargs)
                if (results := executable._run(values)) is None:
                    results = executable.run(*values)
        return results[0] if self._returns_one else self._nest(results)

    async def run_async(self, /, *args: Any, **kwargs: Any) -> Any:
        """Does what `run` does without blocking asyncio's event loop, even while it compiles.

        Cancelling the task abandons the wait. A run that has begun goes on, and is discarded.
        """
        import asyncio

        call = partial(contextvars.copy_context().run, self.run, *args, **kwargs)
        return await asyncio.get_running_loop().run_in_executor(_waiters(), call)

    def specialize(self, /, **dims: int | Sequence[int]) -> Self:
        """Compiles the model for the given sizes now, so that the first call does not have to.

        Args:
            **dims: A size, or a list of sizes, for each symbolic dimension in `inputs`, such as
                `batch=8`. A dimension that has buckets may be left out, to compile all of them.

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
        if self._padded:  # a call pads them
            upload = partial(executable._client.upload, device=self.device)
            buffers = tuple(each if isinstance(each, Buffer) else upload(each) for each in passed)
        else:
            buffers = executable.put(*passed)
        for index, buffer in zip(self._passed, buffers, strict=True):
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

        The bundle also holds the buckets, and native code for the shapes that have been compiled
        so far. The weights that are inside an ONNX file are always stored.

        Args:
            path: The file to write. It is replaced only once the new one is complete.
            weights: Whether to store the bound weights too.

        Raises:
            ArgumentError: The file cannot be written, or the model has no weights to store.
            LoadError: A weight cannot be restored, because its file or array has changed.
        """
        if not isinstance(weights, bool):
            raise ArgumentError(f"weights must be True or False, not {type(weights).__name__}")
        self._specializations.save(as_path(path, "the bundle"), weights, self._buckets.sizes)

    def _sized(self, dims: Mapping[str, Any]) -> Executable:
        choices = self._buckets.combinations(dims)
        resolved = (symbols.resolve(self.inputs, each) for each in choices)
        every = [tuple(shapes[index] for index in self._passed) for shapes in resolved]
        keep = len(choices) > 1 or all(map(self._buckets.are_buckets, choices))
        return self._use(self._specializations.get_all(every, keep)[0])

    def _use(self, executable: Executable) -> Executable:
        if not self._padded and not self._specializations.static:
            # The next call goes straight to the launcher, which checks the shapes.
            self._start, self._run = executable._start, executable._run
        return executable

    def _flattened(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        """Returns the values that the program takes, in its order."""
        values = self._signature.flatten(args, kwargs)
        if self._is_in_order:
            return values
        for index in self._dropped:
            self._checked(index, values[index])
        return tuple(map(values.__getitem__, self._passed))

    def _converted(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        return tuple(map(self._checked, self._passed, self._flattened(args, kwargs)))

    def _select(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[Executable, tuple[Any, ...]]:
        """Returns the executable for a call, and the call's values."""
        if self._static:
            return self._static, self._flattened(args, kwargs)
        specializations = self._specializations
        if not self._padded and not specializations.static:
            values = self._flattened(args, kwargs)
            try:
                if executable := specializations.find(tuple(map(_shape_of, values))):
                    return self._use(executable), values
            except (AttributeError, TypeError):  # such as a Python scalar
                pass
        values = self._converted(args, kwargs)
        if self._padded:
            rounded = self._buckets.round_up(self._buckets.measure(values))
            return self._padded.executable(values, rounded), values
        executable = specializations.get(shapes := tuple(map(_shape_of, values)), values)
        self._watch.note(shapes)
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


@cache
def _waiters() -> ThreadPoolExecutor:
    """asyncio's own executor is small, so a few compiles would hold up every other call."""
    return ThreadPoolExecutor(MAX_WAITING, "pjrtctx-async")
