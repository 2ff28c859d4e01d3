"""`Stored`: a constant of which only the forms that are in use need stay in memory."""

import math
from collections.abc import Callable, Hashable
from functools import reduce
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from pjrtctx._types.dtypes import Array, DType
from pjrtctx._weights.store import Held, Weight
from pjrtctx._weights.tensor import Tensor

Change = Callable[[Array], Array]

SECOND_COPY_BYTES = 16 * 2**20  # a larger weight is not packed if its original must stay too


class _Origin:
    """The weight or the small array that some constants are made from."""

    def __init__(self, source: Weight | Array, may_pack: bool) -> None:
        self.weight = source if isinstance(source, Weight) else None
        self.held = None if isinstance(source, Weight) else Held(source)
        self.nbytes, self.may_pack = source.nbytes, may_pack
        self.fresh: dict[tuple[Change, ...], Array] = {}  # until one of them is put to use

    def read(self) -> Array:
        return self.held.array if self.held else self.weight.values().read()  # type: ignore[union-attr]

    def hold(self, array: Array) -> Held:
        self.fresh = {}
        return self.weight.hold(array) if self.weight else Held(array)


class Stored(NDArrayOperatorsMixin):
    """Rearranging it gives another Stored, and anything else turns it into an array for good.

    `dtype` is float32 for narrow floats that have been widened, which are still stored narrow.
    """

    def __init__(
        self,
        origin: _Origin,
        changes: tuple[Change, ...],
        shape: tuple[int, ...],
        dtype: DType,
        is_view: bool,
    ) -> None:
        """`is_view` says whether the changes only rearrange all the elements of the origin."""
        self._origin, self._changes, self._is_view = origin, changes, is_view
        self.shape, self.dtype, self.ndim, self.size = shape, dtype, len(shape), math.prod(shape)
        self._children: dict[Hashable, Stored] = {}
        self._forms: dict[Hashable, Held] = {}

    @classmethod
    def of(cls, source: Weight | Array, may_pack: bool = True) -> "Stored":
        dtype = source.declared().dtype if isinstance(source, Weight) else source.dtype
        return cls(_Origin(source, may_pack), (), source.shape, dtype, is_view=True)

    def values(self) -> Array:
        """Returns its elements as they are stored, and keeps nothing for long."""
        fresh = self._origin.fresh
        if (found := fresh.get(self._changes)) is None:
            found = fresh[self._changes] = _applied(self._changes, self._origin.read())
        return found

    def kept(self) -> Array:
        """Returns the same, for a reader that will come again."""
        if not self._is_view:
            return self.packed("itself", np.asarray)
        origin = self._origin
        origin.held, origin.fresh = origin.held or origin.hold(origin.read()), {}
        return _applied(self._changes, origin.held.array)

    @property
    def is_worth_packing(self) -> bool:
        origin = self._origin
        is_replaced = origin.may_pack and self._is_view and not origin.held
        return bool(self._forms) or is_replaced or origin.nbytes <= SECOND_COPY_BYTES

    def packed(self, key: Hashable, pack: Change, unpack: Change | None = None) -> Array:
        """Returns what `pack` once made of its elements. With `unpack`, those need not stay."""
        if (held := self._forms.get(key)) is None:
            origin, changes, shape = self._origin, self._changes, self.shape
            held = self._forms[key] = self._hold(pack)
            if unpack and self._is_view and origin.weight and not origin.held:

                def restore(array: Array) -> None:
                    _applied(changes, array)[...] = unpack(held.array).reshape(shape)

                origin.weight.live_in(Tensor(origin.weight.shape, origin.weight.dtype, restore))
        return held.array

    def _hold(self, pack: Change) -> Held:
        origin, form = self._origin, pack(values := self.values())
        is_reordered = form.nbytes == values.nbytes and np.may_share_memory(form, values)
        if not (origin.weight and self._is_view and is_reordered) or form.flags.c_contiguous:
            return origin.hold(form if pack is np.asarray else np.asarray(form, order="C"))
        held, origin.fresh = origin.weight.rearranged(form, lambda: form), {}
        own = Held(held.array.reshape(-1).view(form.dtype).reshape(form.shape))
        own.whole = held
        return own

    def changed(self, change: Change, result: Array) -> "Stored":
        """Returns the Stored for `result`, which `change` has just made of `values()`."""
        old = self.values()
        is_same = (old.dtype, old.size) == (result.dtype, result.size) and old.size > 0
        repeats = any(
            n > 1 and not step for n, step in zip(result.shape, result.strides, strict=True)
        )
        is_view = self._is_view and is_same and not repeats and np.may_share_memory(old, result)
        self._origin.fresh[changes := (*self._changes, change)] = result
        dtype = self.dtype if result.dtype == old.dtype else result.dtype
        return Stored(self._origin, changes, result.shape, dtype, is_view)

    def _moved(self, method: str, *arguments: Any) -> "Stored":
        def change(array: Array) -> Array:
            return np.asarray(getattr(array, method)(*arguments))

        if (child := self._children.get(key := (method, repr(arguments)))) is None:
            child = self._children[key] = self.changed(change, change(self.values()))
        return child

    def reshape(self, *shape: Any, **_: Any) -> "Stored":
        return self._moved("reshape", *shape)

    def transpose(self, *axes: Any) -> "Stored":
        return self._moved("transpose", *axes)

    def swapaxes(self, a: int, b: int) -> "Stored":
        return self._moved("swapaxes", a, b)

    def __getitem__(self, where: Any) -> Any:
        parts = where if isinstance(where, tuple) else (where,)
        is_computed = any(isinstance(each, np.ndarray) for each in parts)
        return np.asarray(self)[where] if is_computed else self._moved("__getitem__", where)

    T = property(transpose)
    mT = property(lambda self: self.swapaxes(-1, -2))

    def astype(self, dtype: Any) -> Any:
        if dtype == self.dtype:
            return self
        if dtype != np.float32 or self.dtype.name not in ("float16", "bfloat16"):
            return np.asarray(self).astype(dtype)
        if (wide := self._children.get("widened")) is None:
            wide = Stored(self._origin, self._changes, self.shape, np.dtype(dtype), self._is_view)
            self._children["widened"] = wide
        return wide

    def __len__(self) -> int:
        return self.shape[0]

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        given = (np.asarray(x) if isinstance(x, Stored) else x for x in inputs)
        return getattr(ufunc, method)(*given, **options)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if "wide" in self._forms or (array := self.kept()).dtype != self.dtype:
            array = self.packed("wide", lambda narrow: narrow.astype(np.float32))
        return np.array(array, dtype, copy=copy)


def _applied(changes: tuple[Change, ...], array: Array) -> Array:
    return reduce(lambda x, change: change(x), changes, array)
