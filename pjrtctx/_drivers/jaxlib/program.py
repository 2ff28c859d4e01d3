"""Launching what jaxlib compiled."""

from collections.abc import Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from pjrtctx._drivers.buffer import Buffer
from pjrtctx._drivers.device import Device
from pjrtctx._drivers.interface import Bound, Launcher, Program
from pjrtctx._drivers.jaxlib import internals
from pjrtctx._drivers.jaxlib.buffer import JaxlibBuffer, raising, translated
from pjrtctx._drivers.jaxlib.internals import RawArray, RawExecutable
from pjrtctx._types.dtypes import Array
from pjrtctx._types.errors import CompileError, ExecutionError
from pjrtctx._types.spec import Signature, TensorSpec

if TYPE_CHECKING:
    from pjrtctx._drivers.jaxlib.driver import JaxlibClient

_raw, _is_deleted = attrgetter("_raw"), attrgetter("_deleted")  # no Python step for each weight


class JaxlibProgram(Program):
    def __init__(
        self, client: "JaxlibClient", raw: RawExecutable, devices: Sequence[Device]
    ) -> None:
        self.client, self.raw, self.devices = client, raw, devices
        self.raw_devices = client.raw_devices(devices)
        client.own(self)

    def launcher(self, signature: Signature, bound: Bound) -> Launcher:
        return JaxlibLauncher(self, signature, bound)

    def shardings(self) -> tuple[list[bytes], list[bytes]]:
        return internals.shardings(self.raw)

    def serialize(self) -> bytes:
        with self.client.in_use(), raising(CompileError):
            return bytes(self.client._raw.serialize_executable(self.raw))

    def statistics(self) -> dict[str, Any]:
        with self.client.in_use(), raising(CompileError):
            return internals.statistics(self.raw)

    def delete(self) -> None:
        self.raw, self.raw_devices = None, ()


class JaxlibLauncher:
    def __init__(self, program: JaxlibProgram, signature: Signature, bound: Any) -> None:
        self._program, self._client = program, program.client
        local = [device for device in program.devices if device.is_local]
        places = [(n, at) for n in range(len(local)) for at in range(len(signature.inputs))]
        self._specs = [(signature.inputs[at], local[n]) for n, at in places]
        self._outputs = [(spec, device) for device in local for spec in signature.outputs]
        self._counts = len(signature.inputs), len(signature.outputs)
        self._donated = [index for index, (_, at) in enumerate(places) if at in signature.donated]
        self._free = [index for index, (_, at) in enumerate(places) if at not in bound]
        self._inputs: list[Any] = [bound[at][n] if at in bound else None for n, at in places]
        for weight in (part for parts in bound.values() for part in parts):
            weight._bind(self)

    def start(self, arguments: tuple[Any, ...], /) -> tuple[Buffer, ...] | None:
        with self._client.in_use():
            if (results := self._launch(arguments)) is None:
                return None
            return tuple(
                [
                    JaxlibBuffer(self._client, raw, spec.shape, spec.dtype, device)
                    for raw, (spec, device) in zip(results, self._outputs, strict=True)
                ]
            )

    def run(self, arguments: tuple[Any, ...], /) -> tuple[Array, ...] | None:
        with self._client.in_use():
            results = self._launch(arguments)
            return None if results is None else tuple(map(self._client.download, results))

    def _launch(self, arguments: tuple[Any, ...]) -> list[RawArray] | None:
        self._client.make_room()
        try:
            inputs = self._gather(arguments)
            passed = [value for value in arguments if type(value) is JaxlibBuffer]
            if inputs is None or (claimed := self._claim(inputs, passed)) is None:
                return None
            try:
                return self._execute(*claimed)
            finally:
                for buffer in passed:
                    buffer._unpin()
        except internals.Failure as failure:
            raise translated(failure, ExecutionError) from None

    def _gather(self, arguments: tuple[Any, ...]) -> list[Any] | None:
        """A buffer for each input."""
        if len(arguments) != len(self._free):
            return None
        inputs = self._inputs.copy()
        for index, value in zip(self._free, arguments, strict=True):
            spec, device = self._specs[index]
            if not _fits(value, spec, device):
                return None
            is_array = type(value) is np.ndarray
            inputs[index] = _Upload(self._client.upload_raw(value, device)) if is_array else value
        return inputs

    def _claim(
        self, inputs: list[Any], passed: list[JaxlibBuffer]
    ) -> tuple[list[RawArray], list[int]] | None:
        """Pins and consumes. Gives the arrays, and which are donated but still needed."""
        donated = [at for at in self._donated if type(inputs[at]) is JaxlibBuffer]
        with self._client.lock:
            consumed = [inputs[at] for at in donated if not inputs[at]._holders]
            repeated = any(sum(each is other for other in inputs) > 1 for each in consumed)
            if repeated or any(map(_is_deleted, inputs)):
                return None
            needed = [at for at in donated if inputs[at]._holders or inputs[at]._pins]
            for buffer in passed:
                buffer._pins += 1
            for buffer in consumed:
                buffer._deleted = True
            return list(map(_raw, inputs)), needed

    def _execute(self, arrays: list[RawArray], needed: list[int]) -> list[RawArray]:
        client, program, (inputs, outputs) = self._client, self._program, self._counts
        for at in needed:
            arrays[at] = client.upload_raw(client.download(arrays[at]), self._specs[at][1])
        # Without results there is nothing to wait on later, and an error would be lost.
        results = internals.execute(program.raw, arrays, program.raw_devices, inputs, not outputs)
        for first in results[:: outputs or 1]:  # of each device
            client.track(first)
        return results


class _Upload:
    """A NumPy argument on the device, which only its launch knows of."""

    _deleted = False

    def __init__(self, raw: RawArray) -> None:
        self._raw = raw


def _fits(value: Any, spec: TensorSpec, device: Device) -> bool:
    if type(value) is np.ndarray:
        placed = value.flags.c_contiguous and value.flags.aligned
    else:
        placed = type(value) is JaxlibBuffer and value.device is device
    return bool(placed and value.dtype is spec.dtype and value.shape == spec.shape)
