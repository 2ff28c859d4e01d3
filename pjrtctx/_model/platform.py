"""`Platform`: an open device family, which loads and compiles models."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pjrtctx._drivers.buffer import Buffer
from pjrtctx._drivers.device import Device
from pjrtctx._process import forking
from pjrtctx._process.phases import phase
from pjrtctx._runtime.backend import Backend
from pjrtctx._runtime.callbacks import checked
from pjrtctx._targets.target import shared_dtype
from pjrtctx._types.dtypes import DType
from pjrtctx._types.errors import ArgumentError
from pjrtctx._types.options import CompileOptions
from pjrtctx._types.tree import map_leaves

if TYPE_CHECKING:  # the first compile or load imports these, which keeps `import pjrtctx` quick
    from pjrtctx._model.model import Model
    from pjrtctx._runtime.compiler import Compiler
    from pjrtctx._runtime.executable import Executable
    from pjrtctx._weights.store import WeightStore


class Platform:
    """The devices of one target, such as the CPU or the CUDA GPUs, as a Context has opened them.

    Wherever a method takes `device`, that is one of `devices`, or its id. The default is the first.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    @property
    def target(self) -> str:
        """The name of the target, such as "cpu" or "cuda"."""
        return self._backend.target.name

    @property
    def devices(self) -> tuple[Device, ...]:
        """This process's eligible devices, best first. The first is the default."""
        return self._backend.devices

    @property
    def all_devices(self) -> tuple[Device, ...]:
        """The devices of every process in the job, in the same order in each process."""
        return self._backend.all_devices

    @property
    def preferred_dtype(self) -> DType:
        """The narrowest float type that all the devices handle well."""
        return shared_dtype(self.devices)

    def put(self, value: Any, device: Device | int | None = None) -> Any:
        """Copies arrays to a device. Changing an array afterwards does not change its copy.

        Args:
            value: An array or a scalar, or tuples, lists and dicts of them.
            device: Where to put them.

        Returns:
            The same structure, with a Buffer for each array.

        Raises:
            ArgumentError: A value is not an array, or has a dtype that PJRT lacks.
        """
        chosen = self._backend.device(device)
        return map_leaves(lambda leaf: self._backend.put(leaf, chosen, "the value"), value)

    @forking.undisturbed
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
        """Compiles StableHLO that is in memory. For a file, use `load`.

        Args:
            program: StableHLO text or bytecode, whose `main` has static shapes.
            callbacks: A Python function for each custom call that should reach Python, by name.
            device: The device to run on.
            devices: The devices of a program that needs several, in the program's order.
            donate: The positions of the arguments whose Buffers a run may consume.
            options: How to compile.

        Returns:
            An Executable, which takes and returns flat tuples of arrays.

        Raises:
            CompileError: The program is invalid, or the platform cannot compile it.
            ArgumentError: Another argument is invalid.
        """
        from pjrtctx._runtime.source import StableHloSource
        from pjrtctx._weights.attach import BoundWeights

        if isinstance(program, bytearray | memoryview):
            program = bytes(program)
        is_path = isinstance(program, str) and bool(re.fullmatch(r"[^\n{]+\.\w+", program))
        if is_path or not isinstance(program, str | bytes):
            raise ArgumentError(
                f"the program must be StableHLO text (str) or bytecode (bytes), not "
                f"{program!r:.60}; platform.load takes a path"
            )
        compiler = self._compiler(callbacks, device, devices, options)
        source = StableHloSource(program, self._backend.cache)
        compiled = compiler.compile(source, compiler.spec(donate=_positions(donate)))
        used = compiler.devices(compiled.info.signature.device_count)
        constants = BoundWeights(self._backend, self._store, {}, used)
        return constants.attach(compiled, {}, compiler.callbacks)

    @forking.undisturbed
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
        function: str | None = None,
        buckets: Mapping[str, Iterable[int]] | None = None,
    ) -> "Model":
        """Loads a model and binds its weights. One that needs only one program is also compiled.

        Models whose weights come from the same unchanged file share one copy of them.

        Args:
            path: An ONNX file, a file from `jax.export` or torchax, a torch_xla folder, StableHLO
                or a bundle. `hf://owner/repo/path` names a file on the Hugging Face Hub.
            weights: A safetensors or npz file, a folder of safetensors, or a dict or list of
                arrays. The arguments that these fill are left out of the model's call. They also
                replace an ONNX model's initializers of the same name.
            callbacks: A Python function for each custom call that should reach Python, by name.
            device: The device to run on.
            devices: The devices of a program that needs several, in the program's order.
            donate: The positions of the arguments whose Buffers a run may consume.
            options: How to compile.
            trust_native: Whether to run a bundle's native code, which can do whatever any program
                can. Otherwise the bundle is compiled again.
            function: The function to load, from a file that has several.
            buckets: For some symbolic dimensions, the bounds of the ranges to compile, as in
                `{"sequence_length": [16, 32, 64]}`. They change only rounding. The default is
                what a bundle has stored.

        Returns:
            The Model.

        Raises:
            LoadError: A file cannot be read, or the weights do not fit the model or the device.
            CompileError: The platform cannot compile the program.
            ArgumentError: Another argument is invalid.
        """
        from pjrtctx._files import paths as files
        from pjrtctx._formats.model_file import Request
        from pjrtctx._model.binding import Binding
        from pjrtctx._model.loader import Loader
        from pjrtctx._model.model import Model
        from pjrtctx._model.runner import Runner

        compiler = self._compiler(callbacks, device, devices, options)
        path = files.to_read(path, files.MODEL)
        if not isinstance(function, str | None):
            raise ArgumentError(f"function must be a name, not {type(function).__name__}")
        with phase("read"):
            request = Request(
                self.target, self._backend.cache, function, trusts=trust_native is True
            )
            binding = Binding(path, request, weights, _positions(donate))
        with files.reading(path):
            binding.require(self.target)
        return Model(Runner(Loader(binding, compiler, self._store, request.trusts), buckets))

    def load_weights(self, source: Any, device: Device | int | None = None) -> dict[str, Buffer]:
        """Copies every tensor of a checkpoint to a device, for code that needs them as Buffers.

        A model that is given these as `weights` reads its matrices where they lie. Giving it the
        file instead lets it pack them, which is faster on a CPU.

        Args:
            source: Anything that `load` takes as `weights`.
            device: Where to put them.

        Returns:
            A Buffer for each tensor, by its dotted name.

        Raises:
            LoadError: The checkpoint cannot be read, or does not fit on the device.
        """
        from pjrtctx._weights.checkpoints import open_checkpoint
        from pjrtctx._weights.upload import upload_all

        chosen = self._backend.device(device)
        tensors = {name: describe() for name, describe in open_checkpoint(source).items()}
        return upload_all(self._backend, tensors, chosen)

    def register_ffi(self, name: str, handler: Any) -> None:
        """Gives custom calls of this name a native XLA FFI handler, for the rest of the process.

        Args:
            name: The name that programs call.
            handler: A capsule, a ctypes function or an address.

        Raises:
            ArgumentError: The name is invalid, or already has another handler.
            CompileError: The plugin takes no handlers, or dropped this one.
        """
        from pjrtctx._runtime.linker import Linker

        self._backend.client.check_open()
        Linker(self._backend).register(name, handler)

    @cached_property
    def _store(self) -> "WeightStore":
        from pjrtctx._weights.store import WeightStore

        return WeightStore()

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
