"""A model's executables: one for each set of shapes that it is called with."""

import threading
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path

from pjrtctx._compiler.spec import CompileSpec
from pjrtctx._errors import CompileError
from pjrtctx._model import symbols
from pjrtctx._model.binding import Binding, Shapes
from pjrtctx._runtime.compiler import Compiler
from pjrtctx._runtime.executable import Executable
from pjrtctx._weights.attach import BoundWeights
from pjrtctx._weights.store import WeightStore

MAX_SPECIALIZATIONS = 32


class Specializations:
    def __init__(
        self, binding: Binding, compiler: Compiler, store: WeightStore, trust_native: bool
    ) -> None:
        self.binding, self._compiler = binding, compiler
        self.devices = compiler.devices(binding.file.device_count)
        self._trusted = binding.file.native if trust_native else {}
        self._weights = BoundWeights(compiler.backend, store, binding.weights, self.devices)
        self._resident = self._weights.resident()
        self._ready = OrderedDict[Shapes, Executable]()  # the most recently used is last
        self._compiling: dict[Shapes, threading.RLock] = {}
        self._lock = threading.Lock()
        self._compiles_later = symbols.any_in(binding.passed.values())
        if self._compiles_later:
            self._weights.snapshot()

    def find(self, shapes: Shapes) -> Executable | None:
        """Returns the executable for these shapes if it is ready. This never waits."""
        try:
            self._ready.move_to_end(shapes)
            return self._ready[shapes]
        except KeyError:
            return None

    def get(self, shapes: Shapes) -> Executable:
        """Returns the executable for these shapes. Threads share the compile of a new one."""
        with self._compiling.setdefault(shapes, threading.RLock()):
            try:
                return self.find(shapes) or self._compile(shapes)
            finally:
                self._compiling.pop(shapes, None)

    def save(self, path: Path, with_weights: bool) -> None:
        native = {}
        for spec in map(self._spec, list(self._ready)):
            with suppress(CompileError):  # not every plugin can serialize every program
                code = self._compiler.native_code(self.binding.file.source, spec)
                native[self._native_key(spec)] = code
        self.binding.save(path, with_weights, native)

    def _compile(self, shapes: Shapes) -> Executable:
        spec = self._spec(shapes)
        trusted = self._trusted.get(self._native_key(spec)) if self._trusted else None
        compiled = self._compiler.compile(self.binding.file.source, spec, trusted)
        executable = self._weights.attach(compiled, self.binding.names, self._compiler.callbacks)
        if not self._compiles_later:
            for weight in self.binding.weights.values():
                weight.let_go()
        with self._lock:
            self._ready[shapes] = executable
            if len(self._ready) > MAX_SPECIALIZATIONS:
                self._ready.popitem(last=False)
        return executable

    def _spec(self, shapes: Shapes) -> CompileSpec:
        return self.binding.spec(self._compiler, shapes, self._resident)

    def _native_key(self, spec: CompileSpec) -> str:
        return self._compiler.native_key(spec, len(self.devices))
