"""Carries out a weight plan: makes each form that the store does not have yet."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np

from pjrtctx._compiler.spec import Form
from pjrtctx._drivers._native import release_free_memory
from pjrtctx._drivers.buffer import Buffer
from pjrtctx._process.progress import progress
from pjrtctx._runtime.cache import digest
from pjrtctx._runtime.native_code import Compiled
from pjrtctx._runtime.sharded import Placement
from pjrtctx._types.dtypes import BY_DTYPE, Array
from pjrtctx._types.errors import ArgumentError
from pjrtctx._types.spec import Signature, TensorSpec
from pjrtctx._weights import upload
from pjrtctx._weights.evaluate import evaluate, is_lossless
from pjrtctx._weights.store import Entry, Held, Weight
from pjrtctx._weights.tensor import Tensor

if TYPE_CHECKING:
    from pjrtctx._weights.attach import BoundWeights

ADOPTED_BYTES = 2**14  # a smaller form is simply copied
TIDY_BYTES = 32 * 2**20  # after which the copies that new forms have replaced go back to the system


class Preparation:
    """One run of a plan. It holds each intermediate array only until its last use."""

    def __init__(
        self, bound: "BoundWeights", compiled: Compiled, splits: Sequence[Placement]
    ) -> None:
        self._bound, self._compiled, self._forms = bound, compiled, compiled.info.plan.forms
        self._inputs = compiled.info.plan.inputs
        self._splits: Sequence[Placement | None] = splits or [None] * len(self._inputs)
        self._values: dict[int, Tensor] = {}
        self._keys: list[str] = []
        self._origins: list[int] = []  # for each form, the largest that it starts from
        for index, form in enumerate(self._forms):
            self._keys.append(self._key(form))
            starts = [self._origins[operand] for operand in form.operands]
            self._origins.append(max(starts, key=self._nbytes, default=index))

    def run(self) -> list[Entry]:
        release_free_memory()
        bound, device = self._bound, self._bound.device
        keys = [
            (self._keys[i], way or device)
            for i, way in zip(self._inputs, self._splits, strict=True)
        ]
        entries = {at: e for at, key in enumerate(keys) if (e := bound.store.entries.get(key))}
        missing = [at for at in range(len(keys)) if at not in entries]
        # A step holds a weight twice, so the largest go first, while little else is loaded.
        origins = [self._origins[index] for index in self._inputs]
        missing.sort(key=lambda at: (-self._nbytes(origins[at]), origins[at]))
        seen: set[int] = set()
        views = {at: self._as_view(self._inputs[at]) for at in missing if not self._splits[at]}
        computed = [at for at in missing if views.get(at) is None]
        steps = {at: self._not_yet_planned(self._inputs[at], seen) for at in computed}
        uses = Counter(operand for index in seen for operand in self._forms[index].operands)
        uses.update(self._inputs[at] for at in computed)
        as_they_are, untidy = {self._inputs[at] for at in range(len(keys))}, 0
        with progress(
            "Loading weights", sum(self._nbytes(self._inputs[a]) for a in missing)
        ) as advance:
            for at in missing:
                index, held = self._inputs[at], None
                if (like := views.pop(at, None)) is not None:
                    held, buffer = self._rearranged(self._chain(index), like)
                else:
                    for step in steps[at]:
                        self._values[step] = self._compute(self._forms[step])
                        self._release(self._forms[step].operands, uses)
                    buffer = self._placed(index, self._splits[at])
                    self._release([index], uses)
                entries[at] = bound.store.add(keys[at], buffer, self._chain(index), held)
                self._hand_over(index, entries[at], as_they_are)
                advance(self._nbytes(index))
                if (untidy := untidy + self._nbytes(index)) > TIDY_BYTES:
                    release_free_memory()
                    untidy = 0
        ordered = [entries[at] for at in range(len(keys))]
        pairs = zip(self._inputs, ordered, strict=True)
        kept = {self._origins[i] for i, entry in pairs if self._hand_over(i, entry, as_they_are)}
        for origin in {self._origins[index] for index in self._inputs} - kept:
            if self._forms[origin].operation == "weight":
                bound.store.release(self._weight(self._forms[origin]))
        release_free_memory()
        return ordered

    def _key(self, form: Form) -> str:
        if form.operation == "weight":
            return self._weight(form).identity
        what: object = form.attributes
        if form.operation == "constant":
            what = self._compiled.info.plan.constant_digests[form.attributes[0]]
        elif form.operation == "program":
            what = self._compiled.weight_programs[form.attributes[0]].digest
        operands = [self._keys[operand] for operand in form.operands]
        described = repr((form.operation, what, form.shape, form.dtype.num, operands))
        return digest(described.encode()).hex()

    def _not_yet_planned(self, index: int, seen: set[int]) -> list[int]:
        found, pending = [], [index]
        while pending:
            if (index := pending.pop()) not in seen:
                seen.add(index)
                found.append(index)
                pending += self._forms[index].operands
        return sorted(found)

    def _compute(self, form: Form) -> Tensor:
        if form.operation == "weight":
            return self._weight(form).values()
        if form.operation == "constant":
            data = np.frombuffer(self._compiled.constants[form.attributes[0]], form.dtype)
            array = np.broadcast_to(data[0], form.shape) if data.size == 1 else data
            return Tensor(form.shape, form.dtype, array.reshape(form.shape))
        if form.operation == "program":
            return Tensor(form.shape, form.dtype, self._launch(form))
        return Tensor(form.shape, form.dtype, evaluate(form, list(map(self._array, form.operands))))

    def _array(self, index: int) -> Array:
        tensor = self._values[index]
        if isinstance(tensor.content, np.ndarray) and tensor.content.dtype == tensor.dtype:
            return np.asarray(tensor.content)
        self._values[index] = tensor._replace(content=(array := tensor.read()))
        return array

    def _launch(self, form: Form) -> Buffer:
        buffers = tuple(self._upload(self._values[index], None) for index in form.operands)
        inputs = tuple(TensorSpec("", each.shape, each.dtype) for each in buffers)
        signature = Signature(inputs, (TensorSpec("", form.shape, form.dtype),))
        program = self._compiled.weight_programs[form.attributes[0]].load()
        launcher = program.launcher(signature, {})
        if (results := launcher.start(buffers)) is None:
            raise ArgumentError("a weight was deleted or donated while the model was loading")
        return results[0].wait()

    def _as_view(self, index: int) -> Array | None:
        """Returns a form as a view of untouched memory, if it only reorders a weight."""
        first, *moves = self._chain(index) or [self._forms[index]]
        kinds = {each.operation for each in moves}
        is_reordered = "transpose" in kinds and kinds <= {"reshape", "transpose"}
        if not is_reordered or not self._can_adopt(index):
            return None
        source = np.empty(first.shape, first.dtype)
        view = _viewed(source, moves)
        return view if np.may_share_memory(view, source) and not view.flags.c_contiguous else None

    def _rearranged(self, chain: Sequence[Form], like: Array) -> tuple[Held, Buffer]:
        weight, last = self._weight(chain[0]), chain[-1]
        held = weight.rearranged(like, lambda: _viewed(weight.values().read(), chain[1:]))
        array = held.array.reshape(-1).view(last.dtype).reshape(last.shape)
        return held, self._bound.backend.client.adopt(array, self._bound.device)

    def _placed(self, index: int, split: Placement | None) -> Buffer:
        """Uses the memory that the interpreter has for a form, which forked workers then share."""
        origin, tensor = self._forms[self._origins[index]], self._values[index]
        may_adopt = split is None and origin.operation == "weight" and self._can_adopt(index)
        if may_adopt and (array := self._weight(origin).holding(tensor)) is not None:
            return self._bound.backend.client.adopt(array, self._bound.device)
        return self._upload(tensor, split)

    def _can_adopt(self, index: int) -> bool:
        is_plain = BY_DTYPE[self._forms[index].dtype].bits >= 8
        return (
            self._bound.backend.client.adopts and is_plain and self._nbytes(index) >= ADOPTED_BYTES
        )

    def _upload(self, tensor: Tensor, split: Placement | None) -> Buffer:
        if split is None:
            return upload.upload(self._bound.backend, tensor, self._bound.device)
        value = tensor.read() if callable(tensor.content) else tensor.content
        return split.convert(self._bound.backend.client, value, "a weight").wait()

    def _release(self, indices: Sequence[int], uses: Counter[int]) -> None:
        for index in indices:
            uses[index] -= 1
            if not uses[index]:
                del self._values[index]

    def _chain(self, index: int) -> list[Form]:
        """Returns the forms from a weight to this one, or none if they cannot be undone."""
        chain = [self._forms[index]]
        while chain[-1].operands and is_lossless(chain[-1], self._forms[chain[-1].operands[0]]):
            chain.append(self._forms[chain[-1].operands[0]])
        is_whole = all(device.is_local for device in self._bound.devices)
        return chain[::-1] if chain[-1].operation == "weight" and is_whole else []

    def _hand_over(self, index: int, entry: Entry, as_they_are: set[int]) -> bool:
        """Lets the entry stand for its weight if it can, so that only one copy stays in memory."""
        chain, origin = self._chain(index), self._forms[self._origins[index]]
        if origin.operation == "weight" and not entry.buffer._is_split:
            self._weight(origin).share(entry)
        if len(chain) == 1 or (chain and self._origins[index] not in as_they_are):
            self._bound.store.move(self._weight(chain[0]), entry)
        return bool(chain)

    def _weight(self, form: Form) -> Weight:
        return self._bound.weights[form.attributes[0]]

    def _nbytes(self, index: int) -> int:
        form = self._forms[index]
        return math.prod(form.shape) * form.dtype.itemsize


def _viewed(array: Array, moves: Sequence[Form]) -> Array:
    """A reshape after the last transpose changes no order, and would make a copy."""
    last = max(at for at, each in enumerate(moves) if each.operation == "transpose")
    return reduce(lambda x, form: evaluate(form, [x]), moves[: last + 1], array)
