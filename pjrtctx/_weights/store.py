"""The weight store, which is the only owner of weights on a platform's devices.

An entry's key names the tensors that it comes from and what was done to them. Executables hold
their entries, and the store only finds them, so an entry goes when its last user does.
"""

import itertools
import weakref
import zlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from pjrtctx._compiler.spec import Form
from pjrtctx._drivers.buffer import Buffer
from pjrtctx._runtime.arguments import host_array
from pjrtctx._types.dtypes import Array
from pjrtctx._types.errors import LoadError
from pjrtctx._weights.evaluate import undo
from pjrtctx._weights.tensor import Tensor

SMALL_BYTES = 16 * 2**10  # keeping a copy of such a weight is simpler than finding it again

_serials = itertools.count()
_serial_of_buffer: dict[int, int] = {}


@dataclass(eq=False)
class Entry:
    buffer: Buffer
    chain: Sequence[Form] = ()  # the forms that led here from a weight, if they can be undone
    binding: object = None  # which keeps a run from consuming a user's Buffer


class WeightStore:
    def __init__(self) -> None:
        self.entries = weakref.WeakValueDictionary[Hashable, Entry]()
        # For each weight and device, an entry from which the weight can be restored.
        self.lossless = weakref.WeakValueDictionary[Hashable, Entry]()


class Weight:
    """One of a model's tensors, and the cheapest way to get at its values now."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.identity = f"{tensor.place or _serial(tensor.content)} {tensor.shape} {tensor.dtype}"
        self.anchor: Entry | None = None  # a lossless entry, which this keeps alive
        self.derived: Sequence[Entry] = ()  # entries that are kept in the place of an anchor

    def current(self) -> Tensor:
        """Returns the weight as it was when the model was loaded."""
        if (anchor := self.anchor) is None:
            return self.tensor
        if len(anchor.chain) == 1:
            return Tensor(self.tensor.shape, self.tensor.dtype, anchor.buffer)

        def restore(array: Array) -> None:
            array[...] = undo(np.asarray(anchor.buffer), anchor.chain)

        return Tensor(self.tensor.shape, self.tensor.dtype, restore)

    def let_go(self) -> None:
        """Stops holding the user's array, which can then be read only while it is unchanged."""
        tensor = self.tensor
        if callable(tensor.content):
            return
        if self.anchor is not None:
            self.tensor = self.current()._replace(content=_gone)
        elif tensor.nbytes < SMALL_BYTES:
            self.tensor = Tensor(tensor.shape, tensor.dtype, tensor.read().copy())
        else:
            owner = tensor.content if tensor.owner is None else tensor.owner
            self.tensor = Tensor(tensor.shape, tensor.dtype, _Borrowed(owner))


class _Borrowed:
    def __init__(self, owner: object) -> None:
        self._owner, self._checksum = weakref.ref(owner), _checksum(owner)

    def __call__(self, array: Array) -> None:
        if (owner := self._owner()) is None or _checksum(owner) != self._checksum:
            _gone(array)
        array[...] = host_array(owner, "a weight")


def _checksum(value: object) -> int:
    if isinstance(value, Buffer):  # which cannot change
        return 0
    return zlib.crc32(host_array(value, "a weight").reshape(-1).view(np.uint8).data)


def _gone(array: Array) -> None:
    raise LoadError(
        "the model keeps its weights only in a prepared form, and the arrays that it was "
        "given have changed or gone. Keep them until it is saved, or load from a file"
    )


def _serial(content: object) -> int:
    """An array may be edited between two loads, so only a Buffer gets the same number twice."""
    if not isinstance(content, Buffer):
        return next(_serials)
    if id(content) not in _serial_of_buffer:
        _serial_of_buffer[id(content)] = next(_serials)
        weakref.finalize(content, _serial_of_buffer.pop, id(content), None)
    return _serial_of_buffer[id(content)]
