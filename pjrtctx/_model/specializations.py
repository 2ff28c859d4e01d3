"""Runs a StableHLO model, with one executable for each set of shapes that it is called with."""

from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any, cast

from pjrtctx._drivers.buffer import Buffer
from pjrtctx._model import symbols
from pjrtctx._model.binding import Shapes
from pjrtctx._model.buckets import Buckets
from pjrtctx._model.loader import Job, Loaded, Loader, Programs
from pjrtctx._model.padding import PaddedRunner
from pjrtctx._model.recompiles import RecompileWatch
from pjrtctx._model.runner import Runner
from pjrtctx._runtime import arguments
from pjrtctx._runtime.executable import Executable
from pjrtctx._runtime.source import Compilable

_shape_of = attrgetter("shape")


class Specializations(Runner):
    def __init__(self, loader: Loader, buckets: Buckets) -> None:
        super().__init__(loader, buckets)
        self._programs, self._watch = Programs[Shapes, Loaded](), RecompileWatch(self.specs)
        self._padded = None
        if buckets.sizes:
            self._padded = PaddedRunner(buckets, self._programs.find, self._get)
        self._only: Loaded | None = None
        if symbols.any_in(self.specs):
            loader.hold_weights()
        else:
            (self._only,) = self.prepare(tuple(spec._sizes for spec in self.specs))

    def call(self, values: Sequence[Any], on_device: bool) -> tuple[Any, ...]:
        if self._padded:
            return self._padded.run(self._converted(values), on_device)
        executable, values = self._select(values)
        return executable(*values) if on_device else executable.run(*values)

    def prepare(self, shapes: Shapes, keep: bool = False) -> list[Loaded]:
        self._use(loaded := self._get(shapes, keep))
        return [loaded]

    def put(self, values: Sequence[Any]) -> Sequence[Buffer]:
        if not self._padded:
            executable, values = self._select(values)
            return executable.put(*values)
        upload, device = self.loader.backend.client.upload, self.loader.device
        return [x if isinstance(x, Buffer) else upload(x, device) for x in self._converted(values)]

    def programs(self) -> list[Loaded]:
        return self._programs.all()

    def _select(self, values: Sequence[Any]) -> tuple[Executable, Sequence[Any]]:
        found = self._only
        with suppress(AttributeError, TypeError):  # such as a Python scalar
            found = found or self._programs.find(tuple(map(_shape_of, values)))
        if found is None:
            values = self._converted(values)
            found = self._get(shapes := tuple(map(_shape_of, values)))
            self._watch.note(shapes)
        self._use(found)
        return found.executable, values

    def _use(self, loaded: Loaded) -> None:
        """The next call goes straight to the launcher, which checks the shapes."""
        if not self._padded and hasattr(loaded, "executable"):
            self.start, self.run = loaded.executable._start, loaded.executable._run

    def _converted(self, values: Sequence[Any]) -> list[Any]:
        is_split, device = len(self.loader.devices) > 1, self.loader.device
        return [
            x if is_split and isinstance(x, Buffer) else arguments.convert(x, spec, device)
            for x, spec in zip(values, self.specs, strict=True)
        ]

    def _get(self, shapes: Shapes, keep: bool = False) -> Loaded:
        return self._programs.get(shapes, lambda: self.loader.load(self._job(shapes)), keep)

    def _job(self, shapes: Shapes) -> Job:
        binding = self.loader.binding
        every = dict(zip(binding.passed, shapes, strict=True))
        every |= {at: weight.shape for at, weight in binding.weights.items()}
        return Job(
            cast(Compilable, binding.file.source),
            {at: at for at in binding.weights},
            binding.names,
            binding.donated,
            tuple(every[at] for at in sorted(every)) if binding.is_symbolic else None,
        )
