"""A compiled program, ready to run."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar, cast

from pjrtctx._compiler.spec import ProgramInfo
from pjrtctx._drivers.buffer import Buffer
from pjrtctx._drivers.device import Device, first_local
from pjrtctx._drivers.interface import Program
from pjrtctx._runtime import arguments
from pjrtctx._runtime.backend import Backend
from pjrtctx._runtime.callbacks import RUN_NUMBER, Callbacks, CallingLauncher
from pjrtctx._runtime.interrupts import interruptibly
from pjrtctx._runtime.lanes import Overflow
from pjrtctx._runtime.sharded import Placement, ShardedLauncher
from pjrtctx._types.dtypes import Array
from pjrtctx._types.errors import ArgumentError
from pjrtctx._types.spec import Signature, TensorSpec

T = TypeVar("T")
Launch = Callable[[tuple[Any, ...]], T | None]


def decline(values: tuple[Any, ...]) -> None:
    """A launcher that takes no call."""


class Holder(Protocol):
    """An entry of the weight store, which stays there while an executable holds it."""

    buffer: Buffer


class Executable:
    """A compiled program with static shapes, which `Platform.compile` returns.

    It takes one argument for each of `inputs`, and always returns a tuple.

    Attributes:
        inputs: The name, shape and dtype of each argument.
        outputs: The same for each result.
        devices: The devices that it runs on.
        device: The first of those devices that belongs to this process.
    """

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    devices: tuple[Device, ...]
    device: Device

    def __init__(
        self,
        backend: Backend,
        program: Program,
        info: ProgramInfo,
        devices: tuple[Device, ...],
        placements: Sequence[Placement],
        weights: Sequence[tuple[TensorSpec, Holder]],
        callbacks: Callbacks,
    ) -> None:
        client = backend.client
        self.inputs, self.outputs, self._donated, *_ = info.signature
        self.devices, self.device = devices, first_local(devices)
        self._client, self._program, self._weights = client, program, weights
        self._placements = placements[: len(self.inputs)]

        passed = (*self.inputs, RUN_NUMBER) if info.sites else self.inputs
        arrays = [*passed, *(spec for spec, _ in weights), *self.outputs]
        arrays = [
            way.part_of(spec) for way, spec in zip(placements, arrays, strict=False)
        ] or arrays
        count = len(passed) + len(weights)
        signature = Signature(tuple(arrays[:count]), tuple(arrays[count:]), self._donated)
        bound = {
            at: [s.buffer for s in e.buffer.shards]
            for at, (_, e) in enumerate(weights, len(passed))
        }
        launcher = program.launcher(signature, bound)
        if backend.lanes and len(devices) == 1 and not self._donated:
            overflow = Overflow(client, backend.lanes, program, self.device, signature, bound)
            cast(Any, launcher).overflow = overflow
        if len(devices) > 1:
            launcher = ShardedLauncher(launcher, placements[: len(passed)], placements[count:])
        if info.sites:
            way = placements[len(self.inputs)] if placements else None
            launcher = CallingLauncher(launcher, client, devices, info.sites, callbacks, way)
        self._kernel_calls = info.kernel_calls
        self._start: Launch[tuple[Buffer, ...]] = launcher.start
        self._run: Launch[tuple[Array, ...]] = launcher.run
        # A loop of hours may run inside the launch: on a GPU, or on a CPU if it looks cheap.
        if info.loops and not info.sites:
            self._start = partial(interruptibly, client, launcher.start)
            self._run = partial(interruptibly, client, launcher.run)

    def __call__(self, *args: Any) -> tuple[Buffer, ...]:
        """Starts a run, and returns at once with its results as Buffers on the device.

        Raises:
            ArgumentError: An argument is missing, or has the wrong shape, dtype or device.
        """
        results = self._start(args)
        return self._retry(self._start, args) if results is None else results

    def run(self, *args: Any) -> tuple[Array, ...]:
        """Runs the program, waits, and returns its results as new NumPy arrays.

        Raises:
            ArgumentError: An argument is missing, or has the wrong shape, dtype or device.
            ExecutionError: The run failed on the device.
        """
        results = self._run(args)
        return self._retry(self._run, args) if results is None else results

    def put(self, *args: Any) -> tuple[Buffer, ...]:
        """Returns the arguments as Buffers, each split over the devices as a run needs it.

        Raises:
            ArgumentError: The arguments do not fit the program.
        """
        return tuple(
            value if isinstance(value, Buffer) else self._client.upload(value, self.device)
            for value in self._convert(args)
        )

    def statistics(self) -> dict[str, int]:
        """Returns the plugin's figures, such as `flops` and `temp_size_in_bytes`, if it has any."""
        return summary(self._program)

    def _retry(self, launch: Launch[T], args: tuple[Any, ...]) -> T:
        """The slow path, for arguments that the launcher did not take as they were."""
        results = launch(self._convert(args))
        if results is not None:
            return results
        for spec, weight in self._weights:
            arguments.check_buffer(weight.buffer, f"the weight {spec.name!r}", self.device)
        raise ArgumentError("another thread deleted or donated an argument during the call")

    def _convert(self, args: tuple[Any, ...]) -> tuple[Buffer | Array, ...]:
        if len(args) != len(self.inputs):
            expected = ", ".join(map(str, self.inputs))
            raise ArgumentError(
                f"the program takes {len(self.inputs)} arguments ({expected}), not {len(args)}"
            )
        converted = tuple(map(self._convert_one, range(len(args)), args))
        for donated in self._donated:
            for other, value in enumerate(converted):
                if value is converted[donated] and other != donated and isinstance(value, Buffer):
                    raise ArgumentError(
                        f"argument {self.inputs[donated].name!r} is donated, so the same Buffer "
                        f"cannot also be argument {self.inputs[other].name!r}; pass a copy"
                    )
        return converted

    def _convert_one(self, index: int, value: Any) -> Buffer | Array:
        spec = self.inputs[index]
        if self._placements:
            return self._placements[index].convert(self._client, value, f"argument {spec.name!r}")
        return arguments.convert(value, spec, self.device)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, specs)) for specs in (self.inputs, self.outputs))
        return f"Executable(({inputs}) -> ({outputs}) on {self.device})"


def summary(program: Program) -> dict[str, int]:
    """Leaves out the figures for each operand, and those that XLA marks as unknown."""
    wanted = re.compile(r"flops|transcendentals|bytes accessed|(?!host)\w+_size_in_bytes")
    return {
        name.replace(" ", "_"): round(value)
        for name, value in sorted(program.statistics().items())
        if wanted.fullmatch(name) and value >= 0
    }


def needed_bytes(figures: Mapping[str, int]) -> int:
    """Returns the memory that a run takes, from its program's `summary`."""
    needed = sum(figures.get(f"{part}_size_in_bytes", 0) for part in ("argument", "output", "temp"))
    return needed - figures.get("alias_size_in_bytes", 0)
