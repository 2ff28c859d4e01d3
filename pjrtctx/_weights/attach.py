"""Gives a compiled program its weights, in the forms that it asks for, from the store."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Self

from pjrtctx._compiler.spec import Form
from pjrtctx._drivers.device import Device, first_local
from pjrtctx._process import forking
from pjrtctx._process.phases import phase
from pjrtctx._process.progress import progress
from pjrtctx._runtime import layouts
from pjrtctx._runtime.backend import Backend
from pjrtctx._runtime.callbacks import Callbacks
from pjrtctx._runtime.executable import Executable
from pjrtctx._runtime.native_code import Compiled
from pjrtctx._weights import upload
from pjrtctx._weights.preparation import Preparation
from pjrtctx._weights.store import Entry, Weight, WeightStore


class BoundWeights:
    """A model's weights, by their position among the inputs, on the way to its devices.

    Attributes:
        resident: The weights that are the user's own Buffers, which are read where they lie.
    """

    def __init__(
        self,
        backend: Backend,
        store: WeightStore,
        weights: Mapping[int, Weight],
        devices: tuple[Device, ...],
    ) -> None:
        self.backend, self.store, self.weights, self.devices = backend, store, weights, devices
        self.device = first_local(devices)
        self.resident = {w for w in weights.values() if upload.is_resident(w.values(), self.device)}
        self._lock = forking.Lock()  # so that two programs do not make the same form
        absent = {at: w.values() for at, w in weights.items() if not self._lossless(w)}
        upload.check_room(backend, absent, devices)

    def part(self, positions: Mapping[int, int]) -> Self:
        """Returns some of the weights, for a program that takes them at other positions."""
        part = copy.copy(self)
        part.weights = {new: self.weights[old] for new, old in positions.items()}
        return part

    def snapshot(self) -> None:
        """Takes in every weight now, because it may have changed when a later shape compiles."""
        total = sum(weight.nbytes for weight in self.weights.values())
        with progress("Loading weights", total) as advance:
            for position, weight in self.weights.items():
                if (
                    len(self.devices) == 1
                    and self.device.target == "cpu"
                    and weight not in self.resident
                ):
                    weight.read_in()  # where the interpreter can pack it without another copy
                elif len(self.devices) == 1:
                    entry = self._lossless(weight) or self.store.add(
                        (weight.identity, self.device),
                        upload.upload(self.backend, weight.values(), self.device),
                        [Form("weight", (), (position,), weight.shape, weight.dtype)],
                    )
                    entry.binding = self.backend.client.bind([entry.buffer])
                    self.store.move(weight, entry)
                else:  # nobody knows yet how it will be split
                    self.store.secure(weight)
                advance(weight.nbytes)

    def attach(
        self, compiled: Compiled, names: Mapping[int, str], callbacks: Callbacks
    ) -> Executable:
        """Returns an Executable. `names` has the model's name for the input at each position."""
        info, plan = compiled.info, compiled.info.plan
        free = [name for at, name in sorted(names.items()) if at not in self.weights]
        own = info.signature.inputs
        named = (spec._replace(name=name) for spec, name in zip(own, free, strict=False))
        inputs = (*named, *own[len(free) :])
        info = replace(info, signature=info.signature._replace(inputs=inputs))
        placements = layouts.placements(info, self.devices)
        splits = placements[len(inputs) + bool(info.sites) :][: len(plan.inputs)]
        with self._lock, phase("load weights"):
            entries = Preparation(self, compiled, splits).run() if plan.inputs else []
            for weight in self.weights.values():
                self.store.secure(weight)
        bound = []
        for index, spec, entry in zip(plan.inputs, plan.input_specs(), entries, strict=True):
            form = plan.forms[index]
            name = names[form.attributes[0]] if form.operation == "weight" else spec.name
            bound.append((spec._replace(name=name), entry))
        program = compiled.program
        return Executable(self.backend, program, info, self.devices, placements, bound, callbacks)

    def _lossless(self, weight: Weight) -> Entry | None:
        if weight in self.resident:
            return None
        return self.store.lossless.get((weight.identity, self.device))
