"""`Ranged`: an array that is padded along the axes whose size varies."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from pjrtctx._graph.varying import sizes
from pjrtctx._graph.varying.ledger import NeedsExact
from pjrtctx._graph.varying.sizes import Dim, Size

Value = Any

# An array may always have this many elements. A larger one must not be mostly padding.
ROOMY, MAX_WASTE = 2**28, 4


def elementwise(function: Callable[..., Value]) -> Callable[..., Value]:
    """Lets a function broadcast arrays whose sizes vary. It computes on the padding too."""

    def apply(*operands: Value, **options: Any) -> Value:
        if not any(isinstance(each, Ranged | Size) for each in operands):
            return function(*operands, **options)
        shape, arrays = aligned(*operands)
        return ranged(function(*arrays, **options), shape)

    return apply


def _function(name: str) -> Callable[..., Value]:
    return lambda *given, **options: getattr(import_module(f"{__package__}.jnp"), name)(
        *given, **options
    )


def _pair(function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return elementwise(function), elementwise(lambda a, b: function(b, a))


class Ranged:
    """The elements of `array` that lie within `shape`. The others may hold anything, even NaN."""

    __array_ufunc__ = None  # which makes NumPy leave its operators to us

    def __init__(self, array: Value, shape: tuple[Dim, ...]) -> None:
        self.array, self.shape = array, shape
        self.dtype, self.ndim = array.dtype, array.ndim

    @property
    def size(self) -> Dim:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return operator.index(self.shape[0])

    def __iter__(self) -> Any:
        return (self[at] for at in range(len(self)))

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise NeedsExact(sizes.sources(self.shape))

    __bool__ = __array__

    def astype(self, dtype: Any) -> "Ranged":
        return Ranged(self.array.astype(dtype), self.shape)

    def reshape(self, *shape: Any) -> Value:
        return _function("reshape")(self, shape[0] if isinstance(shape[0], Sequence) else shape)

    def transpose(self, *axes: Any) -> Value:
        return _function("transpose")(self, axes[0] if isinstance(axes[0], Sequence) else axes)

    T = property(_function("transpose"))
    mT = property(lambda self: self.swapaxes(-1, -2))
    real, imag = property(_function("real")), property(_function("imag"))
    ravel, swapaxes, squeeze = map(_function, ("ravel", "swapaxes", "squeeze"))
    sum, prod, mean, max, min = map(_function, ("sum", "prod", "mean", "max", "min"))
    all, any, argmax = map(_function, ("all", "any", "argmax"))
    __getitem__, __matmul__ = _function("index"), _function("matmul")

    __add__, __radd__ = _pair(operator.add)
    __sub__, __rsub__ = _pair(operator.sub)
    __mul__, __rmul__ = _pair(operator.mul)
    __truediv__, __rtruediv__ = _pair(operator.truediv)
    __floordiv__, __rfloordiv__ = _pair(operator.floordiv)
    __mod__, __rmod__ = _pair(operator.mod)
    __pow__, __rpow__ = _pair(operator.pow)
    __and__, __rand__ = _pair(operator.and_)
    __or__, __ror__ = _pair(operator.or_)
    __rshift__, __rrshift__ = _pair(operator.rshift)
    __lt__, __gt__ = _pair(operator.lt)
    __le__, __ge__ = _pair(operator.le)
    __eq__, __ne__ = elementwise(operator.eq), elementwise(operator.ne)
    __neg__, __abs__, __invert__ = (
        elementwise(operator.neg),
        elementwise(abs),
        elementwise(operator.invert),
    )
    __hash__ = None  # type: ignore[assignment]


def ranged(array: Value, shape: Sequence[Dim]) -> Value:
    """Returns the part of an array that has this shape, which is a plain array if none varies."""
    pairs = list(zip(shape, array.shape, strict=True))
    array = fitted(array, [extent if isinstance(n, Size) else n for n, extent in pairs])
    if not sizes.varies(*shape):
        return array
    require_room(shape, array.shape)
    return Ranged(jnp.asarray(array), tuple(shape))


def require_room(shape: Sequence[Dim], extents: Sequence[int]) -> None:
    """Makes sure that the sizes are within their extents, and that those waste little."""
    pairs = list(zip(shape, extents, strict=True))
    for size, extent in pairs:
        sizes.require(0 <= size <= extent)
    if math.prod(extents) > ROOMY:
        real = (extent if sizes.is_counted(n) else sizes.hint(n) for n, extent in pairs)
        if any(map(sizes.is_counted, shape)) or math.prod(extents) > MAX_WASTE * math.prod(real):
            raise NeedsExact(sizes.sources(shape))


def padded(x: Value) -> Value:
    """Returns an array along with its padding."""
    return x.array if isinstance(x, Ranged) else x


def any_ranged(*values: Value) -> bool:
    return any(isinstance(each, Ranged) for each in values)


def fitted(array: Value, extents: Sequence[int]) -> Value:
    """Adds or removes padding at the end of each axis."""
    if tuple(extents) == array.shape:
        return array
    kept = tuple(map(min, array.shape, extents))
    array = array if kept == array.shape else lax.slice(array, [0] * array.ndim, kept)
    growth = [(0, extent - size, 0) for size, extent in zip(kept, extents, strict=True)]
    return array if kept == tuple(extents) else lax.pad(array, np.zeros((), array.dtype), growth)


def filled(x: Value, padding: Any, axes: Iterable[int] | None = None) -> Value:
    """Returns an array along with its padding, which holds `padding` along these axes."""
    if not isinstance(x, Ranged):
        return x
    listed = range(x.ndim) if axes is None else sorted(axis % x.ndim for axis in axes)
    array, fill = x.array, jnp.asarray(padding, x.dtype)
    for axis in (axis for axis in listed if isinstance(x.shape[axis], Size)):
        # _compiler/kernels/live.py knows this form by its uint32, which no model's own iota has.
        is_real = lax.iota(np.uint32, array.shape[axis]) < x.shape[axis].value.astype(np.uint32)
        mask = lax.broadcast_in_dim(is_real, array.shape, [axis])
        array = lax.select(mask, array, lax.broadcast(fill, array.shape))
    return array


def announced(x: Value, padding: Any, axes: Iterable[int]) -> Value:
    """Does what `filled` does. For our kernels it masks every axis, which tells them its size."""
    tells = any(size.ledger.tells_kernels for size in x.shape if isinstance(size, Size))
    return filled(x, padding, None if tells else axes)


def meet(*axes: tuple[Dim, int], broadcasts: bool = False) -> tuple[Dim, int]:
    """Returns the one size and extent of several axes that must agree."""
    (size, extent), *others = axes
    for other, room in others:
        if sizes.is_same(size, other):
            extent = min(extent, room)
        elif broadcasts and (sizes.is_same(size, 1) or sizes.is_same(other, 1)):
            size, extent = (other, room) if sizes.is_same(size, 1) else (size, extent)
        elif sizes.hint(size) == sizes.hint(other) and size == other:
            is_simpler = not isinstance(other, Size) or (room < extent and isinstance(size, Size))
            size, extent = other if is_simpler else size, min(extent, room)
        elif broadcasts and sizes.hint(size) == 1 and size == 1:
            size, extent = other, room
        elif not (broadcasts and other == 1):
            raise ValueError("the shapes of its inputs do not match")
    return size, extent


def axes_of(x: Value) -> list[tuple[Dim, int]]:
    """Returns the size and the extent of each axis."""
    return list(zip(getattr(x, "shape", ()), getattr(padded(x), "shape", ()), strict=True))


def broadcast_axes(*every: Sequence[tuple[Dim, int]]) -> list[tuple[Dim, int]]:
    rank = max(map(len, every))
    columns = zip(*([(1, 1)] * (rank - len(each)) + list(each) for each in every), strict=True)
    return [meet(*column, broadcasts=True) for column in columns]


def fitted_to(x: Value, axes: Sequence[tuple[Dim, int]]) -> Value:
    """Returns the padded array with the extents of the last of `axes`, or with 1 to broadcast."""
    if not isinstance(x, Ranged):
        return x

    def extent(own: Dim, size: Dim, room: int) -> int:
        is_same = sizes.is_same(own, size)
        is_one = sizes.is_same(own, 1) or (not is_same and sizes.hint(own) != sizes.hint(size))
        return 1 if is_one else room

    last = axes[len(axes) - x.ndim :]
    return fitted(x.array, [extent(own, *axis) for own, axis in zip(x.shape, last, strict=True)])


def aligned(*operands: Value) -> tuple[list[Dim], list[Value]]:
    """Returns the shape that some operands broadcast to, and padded arrays that do so too."""
    axes = broadcast_axes(*map(axes_of, operands))
    dtypes = (each.dtype for each in operands if hasattr(each, "dtype") and each.dtype != bool)
    dtype = next(dtypes, np.int64)
    fit = partial(fitted_to, axes=axes)
    arrays = [x.value.astype(dtype) if isinstance(x, Size) else fit(x) for x in operands]
    return [size for size, _ in axes], arrays


def poisoned(x: Value) -> Value:
    """Fills the padding with what would show most if it were ever read."""
    if not isinstance(x, Ranged):
        return x
    kind = x.dtype.kind
    worst = True if kind == "b" else np.iinfo(x.dtype).max if kind in "iu" else np.nan
    fill = np.array(worst, x.dtype) if kind in "iu" else jnp.asarray(worst).astype(x.dtype)
    return Ranged(filled(x, fill), x.shape)
