"""The weight store, which is the only owner of weights on a platform's devices.

An entry's key names the tensors that it comes from and what was done to them. Executables hold
their entries, and the store only finds them, so an entry goes when its last user does.
"""

import itertools
import math
import os
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from pjrtctx._compiler.spec import Form
from pjrtctx._drivers import dlpack
from pjrtctx._drivers.buffer import Buffer
from pjrtctx._process import forking
from pjrtctx._runtime.padded import is_addressable
from pjrtctx._types.dtypes import Array
from pjrtctx._weights import memory, narrowing
from pjrtctx._weights.evaluate import undo
from pjrtctx._weights.spill import Spill
from pjrtctx._weights.tensor import CHUNK_BYTES, Tensor

SPILLED_BYTES = 2**20  # a smaller weight is not worth writing to a file

_serials = itertools.count()
_serial_of_buffer: dict[int, int] = {}


@dataclass(eq=False)
class Entry:
    buffer: Buffer
    chain: Sequence[Form] = ()  # the forms that led here from a weight, if they can be undone
    held: "Held | None" = None  # whose memory the buffer lies in
    binding: object = None  # which keeps a run from consuming a user's Buffer


class Held:
    """A form of a weight that the interpreter uses. It moves into an entry with the same bytes."""

    def __init__(self, array: Array) -> None:
        array.flags.writeable = False
        self.array = array
        self.whole: Held | None = None  # if it is only another view of that one

    def move_into(self, entry: Entry) -> None:
        if entry.held is self:
            return
        buffer, own = entry.buffer, self.array
        is_alike = math.prod(buffer.shape) * buffer.dtype.itemsize == own.nbytes
        if (
            is_alike
            and is_addressable(buffer)
            and _has_same_bytes(view := dlpack.view(buffer), own)
        ):
            self.array = view.reshape(-1).view(own.dtype).reshape(own.shape)
            self.array.flags.writeable = False


def _has_same_bytes(a: Array, b: Array) -> bool:
    if a.nbytes != b.nbytes or not (a.flags.c_contiguous and b.flags.c_contiguous):
        return False
    if a.ctypes.data == b.ctypes.data:
        return True
    x, y = (each.reshape(-1).view(np.uint8) for each in (a, b))
    parts = (slice(at, at + CHUNK_BYTES) for at in range(0, len(x), CHUNK_BYTES))
    return all(np.array_equal(x[each], y[each]) for each in parts)


class Weight:
    """One of a model's tensors. Its values never change, although the store may move them."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype, self.nbytes = tensor.shape, tensor.dtype, tensor.nbytes
        self.identity = f"{tensor.place or _serial(tensor.content)} {tensor.shape} {tensor.dtype}"
        self._is_from_file = tensor.place is not None
        # Where its values can be read again, whatever becomes of the user's file.
        self._spare = tensor if callable(tensor.content) and not self._is_from_file else None
        self._home: Tensor | Entry = tensor
        self._is_borrowed = self._is_from_file or isinstance(tensor.content, np.ndarray)

        self._held, self._entries = weakref.WeakSet[Held](), weakref.WeakSet[Entry]()
        self._rearranged = weakref.WeakValueDictionary[Hashable, Held]()
        self._lock = forking.Lock()
        self.is_narrowed = False  # from float32, which is the type that its model knows

    def narrowed(self) -> "Weight":
        """Returns the same values in 16 bits if that loses nothing, and otherwise itself."""
        if (array := narrowing.narrowed(self.values())) is None:
            return self
        narrow = Weight(Tensor(self.shape, array.dtype, array))
        narrow.identity, narrow.is_narrowed, narrow._is_borrowed = self.narrow_identity, True, False
        narrow._is_from_file = self._is_from_file
        return narrow

    @property
    def narrow_identity(self) -> str:
        return f"{self.identity} narrowed"

    def declared(self) -> Tensor:
        """Returns its values in the type that its model knows."""
        if not self.is_narrowed:
            return self.values()

        def widen(array: Array) -> None:
            array[...] = self.values().read()

        return Tensor(self.shape, np.dtype(np.float32), widen)

    def rearranged(self, like: Array, view: Callable[[], Array]) -> Held:
        """Keeps one row-major copy for all who want the values in the order of the view `like`.

        `view` gives the real values in that order. The copy may have another shape and type.
        """
        with self._lock:
            if (held := self._rearranged.get(order := memory.arrangement(like))) is None:
                held = self._rearranged[order] = Held(memory.copied(view()))
                self._held.add(held)
        return held

    def read_in(self) -> None:
        """Takes the values into memory of its own, unless it already has them."""
        if self._is_borrowed:
            tensor = self.values()
            own = tensor.read() if callable(tensor.content) else np.array(tensor.read())
            self._home, self._is_borrowed = Tensor(self.shape, self.dtype, own), False

    def live_in(self, restorable: Tensor) -> None:
        """Lets go of the values, since one of the interpreter's forms can give them back."""
        self._spare = restorable
        if isinstance(self._home, Tensor):
            self._home, self._is_borrowed = restorable, False

    def hold(self, array: Array) -> Held:
        """Keeps a form for the interpreter, in the memory of any that has the same bytes."""
        with self._lock:
            for each in self._held:
                if (each.array.shape, each.array.dtype) == (
                    array.shape,
                    array.dtype,
                ) and _has_same_bytes(each.array, array):
                    return each
            self._held.add(held := Held(array))
            for entry in self._entries:
                held.move_into(entry)
        return held

    def holding(self, form: Tensor) -> Array | None:
        """Returns an array that it keeps anyway and that has the same bytes as `form`, if any."""
        if not isinstance(array := form.content, np.ndarray) or array.dtype != form.dtype:
            return None
        home = self._home
        with self._lock:
            kept = [each.array for each in self._held if each.array.nbytes == array.nbytes]
        if isinstance(home, Tensor) and home.content is array and not self._is_borrowed:
            kept.append(array)
        row_major = np.asarray(array, order="C") if kept else array
        alike = (each for each in kept if _has_same_bytes(each, row_major))
        return next((x.reshape(-1).view(form.dtype).reshape(form.shape) for x in alike), None)

    def share(self, entry: Entry) -> None:
        """Notes a program's form, so that the interpreter need not keep the same bytes too."""
        with self._lock:
            if entry not in self._entries:
                self._entries.add(entry)
                for held in self._held:
                    held.move_into(entry)

    def values(self) -> Tensor:
        if isinstance(home := self._home, Tensor):
            return home
        if len(home.chain) == 1:
            return Tensor(self.shape, self.dtype, home.buffer)

        def restore(array: Array) -> None:
            array[...] = undo(np.asarray(home.buffer), home.chain)

        return Tensor(self.shape, self.dtype, restore)


class WeightStore:
    def __init__(self) -> None:
        self.entries = weakref.WeakValueDictionary[Hashable, Entry]()
        # For each weight and device, an entry from which the weight can be restored.
        self.lossless = weakref.WeakValueDictionary[Hashable, Entry]()
        self._weights = weakref.WeakValueDictionary[str, Weight]()
        self._spill: Callable[[], Spill | None] = lambda: None

    def shared(self, weight: Weight, narrows: bool = False) -> Weight:
        """Returns the weight that another model already has from the same place, if any does."""
        if narrows:
            weight = self._weights.get(weight.narrow_identity) or weight.narrowed()
        return self._weights.setdefault(weight.identity, weight) if weight._is_from_file else weight

    def add(
        self, key: Hashable, buffer: Buffer, chain: Sequence[Form], held: Held | None = None
    ) -> Entry:
        return self.entries.setdefault(key, Entry(buffer, chain, held))

    def move(self, weight: Weight, entry: Entry) -> None:
        """Makes a lossless entry the weight's one copy, which frees any earlier one."""
        weight._home, weight._is_borrowed = entry, False
        if not entry.buffer._is_split:
            self.lossless[weight.identity, entry.buffer.device] = entry

    def release(self, weight: Weight) -> None:
        """Keeps as little as it safely can of a weight that no entry in use can give back."""
        if weight._is_from_file and not weight._spare and weight.nbytes >= SPILLED_BYTES:
            with suppress(OSError):  # it then stays in memory
                if (spill := self._spill()) is None or spill.writer != os.getpid():
                    self._spill = weakref.ref(spill := Spill())
                weight._spare = spill.put(weight.values().read())
        if weight._spare:
            weight._home, weight._is_borrowed = weight._spare, False
        else:
            weight.read_in()

    def secure(self, weight: Weight) -> None:
        """Copies the values if they are still in the user's array or file, which may change."""
        if weight._is_borrowed:
            self.release(weight)


def _serial(content: object) -> int:
    """An array may be edited between two loads, so only a Buffer gets the same number twice."""
    if not isinstance(content, Buffer):
        return next(_serials)
    if id(content) not in _serial_of_buffer:
        _serial_of_buffer[id(content)] = next(_serials)
        weakref.finalize(content, _serial_of_buffer.pop, id(content), None)
    return _serial_of_buffer[id(content)]
