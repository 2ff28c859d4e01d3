"""The face of an open target."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pjrtctx._drivers.buffer import Buffer
from pjrtctx._drivers.device import Device
from pjrtctx._dtypes import DType
from pjrtctx._errors import ArgumentError
from pjrtctx._options import CompileOptions
from pjrtctx._phases import phase
from pjrtctx._runtime.backend import Backend
from pjrtctx._runtime.callbacks import checked
from pjrtctx._targets.target import shared_dtype
from pjrtctx._tree import map_leaves

if TYPE_CHECKING:  # the first compile or load imports these, which keeps `import pjrtctx` quick
    from pjrtctx._model.model import Model
    from pjrtctx._runtime.compiler import Compiler
    from pjrtctx._runtime.executable import Executable


class Platform:
    """A target's devices, opened by a Context. `device=` is one of `devices`, or its id."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    @property
    def target(self) -> str:
        return self._backend.target.name

    @property
    def devices(self) -> tuple[Device, ...]:
        """The eligible devices, best first. The first is the default."""
        return self._backend.devices

    @property
    def all_devices(self) -> tuple[Device, ...]:
        """Those of every process in the job, in the same order in each."""
        return self._backend.all_devices

    @property
    def preferred_dtype(self) -> DType:
        """The narrowest float type that all the devices handle well."""
        return shared_dtype(self.devices)

    def put(self, value: Any, device: Device | int | None = None) -> Any:
        """A snapshot of an array as a Buffer. Tuples, lists and dicts keep their structure."""
        chosen = self._backend.device(device)
        return map_leaves(lambda leaf: self._backend.put(leaf, chosen, "the value"), value)

    def compile(
        self,
        program: str | bytes,
        *,
        callbacks: Mapping[str, Callable[..., Any]] | None = None,
        device: Device | int | None = None,
        devices: Iterable[Device | int] | None = None,
        donate: Iterable[int] = (),
        options: CompileOptions | None = None,
    ) -> "Executable":
        """Compiles StableHLO text or bytecode whose `main` has static shapes."""
        from pjrtctx._compiler.spec import CompileSpec
        from pjrtctx._runtime.source import Source

        if isinstance(program, bytearray | memoryview):
            program = bytes(program)
        is_path = isinstance(program, str) and bool(re.fullmatch(r"[^\n{]+\.\w+", program))
        if is_path or not isinstance(program, str | bytes):
            raise ArgumentError(
                f"the program must be StableHLO text (str) or bytecode (bytes), not "
                f"{program!r:.60}; platform.load takes a path"
            )
        compiler = self._compiler(callbacks, device, devices, options)
        return compiler.compile(Source(program), CompileSpec(donate=_positions(donate)))

    def load(
        self,
        path: str | os.PathLike[str],
        *,
        weights: Any = None,
        callbacks: Mapping[str, Callable[..., Any]] | None = None,
        device: Device | int | None = None,
        devices: Iterable[Device | int] | None = None,
        donate: Iterable[int] = (),
        options: CompileOptions | None = None,
        trust_native: bool = False,
    ) -> "Model":
        """Loads an exported model from a file or folder, and binds its weights.

        `trust_native` lets it run a bundle's native code, which can do whatever a program can.
        """
        from pjrtctx import _files as files
        from pjrtctx._model import blueprint, model, reading

        compiler = replace(
            self._compiler(callbacks, device, devices, options), trust_native=trust_native is True
        )
        path = files.as_path(path, "the model")
        with phase("read"):
            read = reading.read(path, weights, _positions(donate), self.target, self._backend.cache)
        with files.reading(path):
            read.require(self.target)
        return model.Model(blueprint.Blueprint(compiler, read))

    def load_weights(self, source: Any, device: Device | int | None = None) -> dict[str, Buffer]:
        """Every tensor of a checkpoint, by name, for several models to share as `weights`."""
        from pjrtctx._weights.checkpoints import open_checkpoint
        from pjrtctx._weights.upload import Uploader

        chosen = self._backend.device(device)
        tensors = {name: describe() for name, describe in open_checkpoint(source).items()}
        return Uploader(self._backend, tensors, [chosen]).fetch_all()

    def register_ffi(self, name: str, handler: Any) -> None:
        """Gives custom calls of this name a native XLA FFI handler, for the rest of the process.

        `handler` is a capsule, a ctypes function or an address. Raises if the plugin drops it.
        """
        self._compiler(None, None, None, None).register_ffi(name, handler)

    def _compiler(
        self,
        callbacks: Any,
        device: Device | int | None,
        devices: Any,
        options: CompileOptions | None,
    ) -> "Compiler":
        from pjrtctx._runtime.compiler import Compiler

        if not isinstance(options, CompileOptions | None):
            raise ArgumentError(f"options must be CompileOptions, not {type(options).__name__}")
        self._backend.client.check_open()
        if device is not None and devices is not None:
            raise ArgumentError("pass device= or devices=, not both")
        listed = devices if device is None else [device]
        chosen = () if listed is None else self._backend.choose(listed)
        return Compiler(self._backend, chosen, options or CompileOptions(), checked(callbacks))

    def __repr__(self) -> str:
        return f"Platform({self.target}: {', '.join(device.kind for device in self.devices)})"


def _positions(donate: Iterable[int]) -> tuple[int, ...]:
    listed = list(donate) if isinstance(donate, Iterable) else [donate]
    if not all(type(position) is int and position >= 0 for position in listed):
        raise ArgumentError(f"donate must list argument positions, such as (0,), not {donate!r}")
    return tuple(sorted(set(listed)))
