"""Gives a compiled program its weights, in the forms that it asks for, from the store."""

import threading
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from pjrtctx._compiler.spec import Form
from pjrtctx._drivers.buffer import Buffer
from pjrtctx._drivers.device import Device, first_local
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
    """A model's weights, by their position among the inputs, on the way to its devices."""

    def __init__(
        self,
        backend: Backend,
        store: WeightStore,
        weights: Mapping[int, Weight],
        devices: tuple[Device, ...],
    ) -> None:
        self.backend, self.store, self.weights, self.devices = backend, store, weights, devices
        self.device = first_local(devices)
        self._lock = threading.Lock()  # so that two specialisations do not make the same form
        absent = {at: w.tensor for at, w in weights.items() if not self._lossless(w)}
        upload.check_room(backend, absent, devices)

    def resident(self) -> set[int]:
        """Returns the positions of the user's own Buffers, which are read where they lie."""
        return {at for at, w in self.weights.items() if upload.is_resident(w.tensor, self.device)}

    def snapshot(self) -> None:
        """Takes in every weight now, because it may have changed when a later shape compiles."""
        with progress("Loading weights", self._total()) as advance:
            for position, weight in self.weights.items():
                tensor = weight.tensor
                if len(self.devices) == 1:
                    form = Form("weight", (), (position,), tensor.shape, tensor.dtype)
                    weight.anchor = self._lossless(weight) or self.remember(
                        (weight.identity, self.device),
                        upload.upload(self.backend, tensor, self.device),
                        [form],
                    )
                    weight.anchor.binding = self.backend.client.bind([weight.anchor.buffer])
                    weight.let_go()
                elif not callable(tensor.content):  # nobody knows yet how it will be split
                    is_array = isinstance(tensor.content, np.ndarray)
                    weight.tensor = (
                        tensor._replace(content=tensor.read().copy()) if is_array else tensor
                    )
                advance(tensor.nbytes)

    def attach(
        self, compiled: Compiled, names: Mapping[int, str], callbacks: Callbacks
    ) -> Executable:
        """Returns an Executable. `names` has the model's name for the input at each position."""
        info, plan = compiled.info, compiled.info.plan
        free = [name for at, name in sorted(names.items()) if at not in self.weights]
        inputs = info.signature.inputs
        if free:
            inputs = tuple(s._replace(name=name) for s, name in zip(inputs, free, strict=True))
        info = replace(info, signature=info.signature._replace(inputs=inputs))
        placements = layouts.placements(info, self.devices)
        splits = placements[len(inputs) + bool(info.sites) :][: len(plan.inputs)]
        with self._lock, phase("load weights"):
            entries = Preparation(self, compiled, splits).run() if plan.inputs else []
        bound = []
        for index, spec, entry in zip(plan.inputs, plan.input_specs(), entries, strict=True):
            form = plan.forms[index]
            name = names[form.attributes[0]] if form.operation == "weight" else spec.name
            bound.append((spec._replace(name=name), entry))
        program = compiled.programs[0]
        return Executable(self.backend, program, info, self.devices, placements, bound, callbacks)

    def remember(self, key: Hashable, buffer: Buffer, chain: Sequence[Form]) -> Entry:
        entry = self.store.entries.setdefault(key, Entry(buffer, chain))
        if chain and len(self.devices) == 1:
            self.store.lossless[self.weights[chain[0].attributes[0]].identity, self.device] = entry
        return entry

    def _lossless(self, weight: Weight) -> Entry | None:
        if upload.is_resident(weight.tensor, self.device):
            return None
        return self.store.lossless.get((weight.identity, self.device))

    def _total(self) -> int:
        return sum(weight.tensor.nbytes for weight in self.weights.values())
