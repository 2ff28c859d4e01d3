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
from pjrtctx._drivers.device import Device
from pjrtctx._files.paths import as_path
from pjrtctx._model.calls import CallSignature, tuple_with_names
from pjrtctx._model.loader import Loaded
from pjrtctx._model.runner import Runner
from pjrtctx._process import forking
from pjrtctx._runtime import arguments
from pjrtctx._runtime.executable import summary
from pjrtctx._types.errors import ArgumentError
from pjrtctx._types.signature import Leaf
from pjrtctx._types.spec import TensorSpec
from pjrtctx._types.tree import map_leaves

MAX_WAITING = 64  # calls of run_async that are under way; further ones queue


class Model:
    """A loaded model, which `Platform.load` returns.

    It takes and returns what the exported function did, less the arguments that are bound to
    weights. An argument can be given by position or by name. Its arrays may be NumPy arrays,
    Buffers, other libraries' arrays or Python scalars, and are never cast to another dtype. Any
    number of threads may call it. An ONNX model returns one array, or a tuple that can also be
    indexed by name. On the CPU it is interpreted until a program is ready. In any format, sizes
    that vary from call to call get programs that each serve a range of them.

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

    def __init__(self, runner: Runner) -> None:
        binding = runner.loader.binding
        free, file = binding.free, binding.file
        inputs = [leaf for parameter in free for leaf in parameter.leaves()]
        self.inputs, self.outputs = tuple(spec for spec, _ in inputs), file.outputs()
        self.devices, self.device = runner.loader.devices, runner.loader.device
        self._runner, self._signature = runner, CallSignature(free, file.gathers_inputs)
        self._returns_one = isinstance(file.result, Leaf)
        self._nest: Callable[[tuple[Any, ...]], Any] = (
            tuple_with_names(file.output_names)
            if file.output_names
            else partial(unflatten, map_leaves(attrgetter("position"), file.result))
        )

        # Indices into `inputs`: of those that the program takes, in its order, and of the rest.
        index_at = {at: index for index, (_, at) in enumerate(inputs)}
        self._passed = [index_at[position] for position in binding.passed]
        self._dropped = [index for index, (_, at) in enumerate(inputs) if at is None]
        self._is_in_order = self._passed == list(range(len(inputs)))
        self._is_flat = self._is_in_order and all(isinstance(each.tree, Leaf) for each in free)
        self._plain_names = [each.name for each in free] if self._is_flat else []

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Starts a run, and returns its results as Buffers on the device.

        It returns at once, unless the model is interpreted, has callbacks, or checks or cuts its
        results.

        Raises:
            ArgumentError: An argument is missing, or has the wrong structure, shape or dtype.
        """
        values = args if self._is_flat and not kwargs else self._flattened(args, kwargs)
        if (results := self._runner.start(values)) is None:
            values = self._flattened(args, kwargs) if values is args else values
            results = self._runner.call(values, on_device=True)
        return results[0] if self._returns_one else self._nest(results)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the model, waits, and returns its results as new NumPy arrays.

        On a CPU, calls from different threads run side by side.

        Raises:
            ArgumentError: An argument is missing, or has the wrong structure, shape or dtype.
            ExecutionError: The run failed on the device.
        """
        values = args if self._is_flat and not kwargs else self._flattened(args, kwargs)
        if (results := self._runner.run(values)) is None:
            values = self._flattened(args, kwargs) if values is args else values
            results = self._runner.call(values, on_device=False)
        return results[0] if self._returns_one else self._nest(results)

    async def run_async(self, /, *args: Any, **kwargs: Any) -> Any:
        """Does what `run` does without blocking asyncio's event loop, even while it compiles.

        Cancelling the task abandons the wait. A run that has begun goes on, and is discarded.
        """
        import asyncio

        call = partial(contextvars.copy_context().run, self.run, *args, **kwargs)
        return await asyncio.get_running_loop().run_in_executor(waiters(), call)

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
        buffers = self._runner.put(self._flattened(args, kwargs))
        values = list(self._signature.flatten(args, kwargs))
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
        every = [summary(each.program) for each in self._sized(dims)]
        return {name: sum(each.get(name, 0) for each in every) for first in every for name in first}

    def save(self, path: str | os.PathLike[str], *, weights: bool = False) -> None:
        """Writes the model as a bundle: one file that `Platform.load` opens on any machine.

        The bundle also holds the buckets, and native code for the shapes that have been called or
        specialised so far. The weights that are inside an ONNX file are always stored.

        Args:
            path: The file to write. It is replaced only once the new one is complete.
            weights: Whether to store the bound weights too.

        Raises:
            ArgumentError: The file cannot be written, or the model has no weights to store.
        """
        if not isinstance(weights, bool):
            raise ArgumentError(f"weights must be True or False, not {type(weights).__name__}")
        runner, path = self._runner, as_path(path, "the bundle")
        runner.catch_up()
        runner.loader.binding.save(path, weights, runner.native_code(), runner.buckets.sizes)

    def _sized(self, dims: Mapping[str, Any]) -> list[Loaded]:
        every, keep = self._runner.buckets.every_call(dims)
        return self._runner.loader.side_by_side(partial(self._runner.prepare, keep=keep), every)[0]

    def _flattened(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        """Returns the values that the program takes, in its order."""
        values = self._signature.flatten(args, kwargs)
        if self._is_in_order:
            return values
        for index in self._dropped:
            self._checked(index, values[index])
        return tuple(map(values.__getitem__, self._passed))

    def _checked(self, index: int, value: Any) -> Any:
        if len(self.devices) > 1 and isinstance(value, Buffer):
            return value
        return arguments.convert(value, self.inputs[index], self.device)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, specs)) for specs in (self.inputs, self.outputs))
        return f"Model(({inputs}) -> ({outputs}) on {self.device})"


@cache
def waiters() -> ThreadPoolExecutor:
    """asyncio's own executor is small, so a few compiles would hold up every other call."""
    return ThreadPoolExecutor(MAX_WAITING, "pjrtctx-async")


forking.in_child(waiters.cache_clear)
