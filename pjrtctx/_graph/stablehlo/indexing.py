"""Rules for the operations that take places as data. XLA knows only the padded array's end."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from pjrtctx._compiler.ir import arrays, mlir
from pjrtctx._compiler.ir.mlir import ir, stablehlo
from pjrtctx._graph.stablehlo.moves import section
from pjrtctx._graph.stablehlo.padded import Axes, Padded
from pjrtctx._graph.stablehlo.site import Site, identity, is_real, rule
from pjrtctx._graph.traced.arrays import axes_of, fitted, meet, padded, ranged
from pjrtctx._graph.values import Unknown
from pjrtctx._graph.varying import sizes
from pjrtctx._graph.varying.sizes import Dim


class _Reach(NamedTuple):
    """A window that may start anywhere along one axis of an array."""

    last: Dim  # the latest start at which it fits
    room: int  # its own extent
    extent: int  # the array's, which must hold the window's padding too


def _reach(axis: tuple[Dim, int], length: Dim, moves: bool = True) -> _Reach:
    size, extent = axis
    sizes.require(0 <= length <= size)
    last, room = size - length if moves else 0, min(sizes.bound(length), extent)
    return _Reach(last, room, max(extent, sizes.bound(last) + room))


def _limit(last: Dim, dtype: Any) -> Any:
    """Returns a size in an index's type, or the largest index if that cannot hold it."""
    return jnp.minimum(sizes.value(last), min(jnp.iinfo(dtype).max, 2**31 - 1)).astype(dtype)


def _corner(starts: Sequence[Any], reaches: Sequence[_Reach]) -> list[Any]:
    return [
        jnp.zeros_like(at) if sizes.is_same(last, 0) else jnp.minimum(at, _limit(last, at.dtype))
        for at, (last, _, _) in zip(starts, reaches, strict=True)
    ]


@rule("dynamic_slice")
def dynamic_slice(site: Site, x: Padded, *starts: Padded) -> Any:
    return site.traced(_window_at, x, starts, site.listed("slice_sizes"))


@rule("real_dynamic_slice")
def real_dynamic_slice(site: Site, x: Padded, corner: Padded, *_: Padded) -> Any:
    """Its corner is either worked out from sizes, or data to which the lengths are added."""
    _, start, end, _ = site.op.operands
    try:
        return site.traced(section, x, *map(site.numbers, (1, 2, 3)))
    except Unknown:
        total = mlir.producer(end, "stablehlo.add")
        if not total or start not in list(total.operands) or set(site.numbers(3)) != {1}:
            raise
        lengths = total.operands[int(total.operands[0] == start)]
        return site.traced(_window_at, x, corner, site.known(lengths).tolist())


def _window_at(x: Any, starts: Any, lengths: Sequence[Dim]) -> Any:
    reaches = list(map(_reach, axes_of(x), lengths))
    array = fitted(padded(x), [each.extent for each in reaches])
    corner, rooms = (
        _corner([starts[at] for at in range(x.ndim)], reaches),
        [n for _, n, _ in reaches],
    )
    return ranged(lax.dynamic_slice(array, corner, rooms, allow_negative_indices=False), lengths)


@rule("dynamic_update_slice")
def dynamic_update_slice(site: Site, x: Padded, update: Padded, *starts: Padded) -> Any:
    return site.traced(_updated_at, x, update, starts)


def _updated_at(x: Any, update: Any, starts: Sequence[Any]) -> Any:
    reaches = list(map(_reach, axes_of(x), update.shape))
    array = fitted(padded(x), [each.extent for each in reaches])
    corner, part = _corner(starts, reaches), fitted(padded(update), [n for _, n, _ in reaches])
    if short := _short_axes(update.shape, x.shape):
        old = lax.dynamic_slice(array, corner, part.shape, allow_negative_indices=False)
        part = jnp.where(is_real(ranged(part, update.shape), short), part, old)
    array = lax.dynamic_update_slice(array, part, corner, allow_negative_indices=False)
    return ranged(fitted(array, padded(x).shape), x.shape)


def _short_axes(lengths: Sequence[Dim], shape: Sequence[Dim]) -> list[int]:
    """Returns the axes along which a window's padding may lie over an array's real elements."""
    pairs = enumerate(zip(lengths, shape, strict=True))
    return [at for at, (n, size) in pairs if sizes.varies(n) and not sizes.is_same(n, size)]


class _Indexing(NamedTuple):
    """What a gather's and a scatter's dimension numbers share, in a gather's words."""

    offsets: list[int]  # the axes of the result that lie within a window
    collapsed: list[int]
    batching: list[int]
    index_batching: list[int]
    indexed: list[int]
    vector_axis: int

    def window_axes(self, rank: int) -> list[int]:
        return [axis for axis in range(rank) if axis not in (*self.collapsed, *self.batching)]

    def batch(self, index_axes: Axes) -> list[tuple[Dim, int]]:
        return [axis for at, axis in enumerate(index_axes) if at != self.vector_axis]

    def laid_out(self, x: Padded, index_axes: Axes, lengths: Sequence[Dim]) -> "_Layout":
        index_axes, axes = list(index_axes), x.axes
        reaches = [
            _reach(axis, 0 if at in self.batching else n, moves=at in self.indexed)
            for at, (axis, n) in enumerate(zip(axes, lengths, strict=True))
        ]
        axes = [(size, each.extent) for (size, _), each in zip(axes, reaches, strict=True)]
        for own, theirs in zip(self.batching, self.index_batching, strict=True):
            axes[own] = index_axes[theirs] = meet(axes[own], index_axes[theirs])
        window = iter((lengths[at], reaches[at].room) for at in self.window_axes(len(axes)))
        batch = iter(self.batch(index_axes))
        rank = len(self.batch(index_axes)) + len(self.offsets)
        windows = [next(window if at in self.offsets else batch) for at in range(rank)]
        rooms = [n if at in self.batching else reaches[at].room for at, n in enumerate(lengths)]
        return _Layout(axes, index_axes, windows, rooms, [reaches[at].last for at in self.indexed])


class _Layout(NamedTuple):
    axes: Axes  # of the array
    index_axes: Axes
    windows: Axes  # of a gather's result, or a scatter's updates
    rooms: list[int]  # of one window, along each axis of the array
    lasts: list[Dim]  # for each element of an index vector


def _limits(indices: Any, lasts: Sequence[Dim], vector_axis: int) -> Any:
    limits = jnp.stack([_limit(last, indices.dtype) for last in lasts])
    return limits.reshape([-1 if axis == vector_axis else 1 for axis in range(indices.ndim)])


@rule("gather", "dynamic_gather")
def gather(site: Site, x: Padded, indices: Padded, *lengths: Padded) -> Sequence[Padded]:
    numbers = stablehlo.GatherDimensionNumbers(site.op.attributes["dimension_numbers"])
    indexing = _Indexing(
        numbers.offset_dims,
        numbers.collapsed_slice_dims,
        numbers.operand_batching_dims,
        numbers.start_indices_batching_dims,
        numbers.start_index_map,
        numbers.index_vector_dim,
    )
    sliced = site.numbers(2) if lengths else site.listed("slice_sizes")
    layout = indexing.laid_out(x, indices.axes, sliced)
    indices = site.fitted(indices, layout.index_axes)
    if sizes.varies(*(n for at in indexing.indexed for n in (x.shape[at], sliced[at]))):
        indices = site.traced(_clamped, indices, layout.lasts, indexing.vector_axis)
    return site.rebuilt(
        [site.fitted(x, layout.axes), indices],
        layout.windows,
        name="gather",
        slice_sizes=arrays.integers(layout.rooms),
        indices_are_sorted=None,
    )


def _clamped(indices: Any, lasts: Sequence[Dim], vector_axis: int) -> Any:
    return ranged(jnp.minimum(padded(indices), _limits(indices, lasts, vector_axis)), indices.shape)


@rule("scatter")
def scatter(site: Site, *operands: Padded) -> Sequence[Padded]:
    numbers = stablehlo.ScatterDimensionNumbers(site.op.attributes["scatter_dimension_numbers"])
    indexing = _Indexing(
        numbers.update_window_dims,
        numbers.inserted_window_dims,
        numbers.input_batching_dims,
        numbers.scatter_indices_batching_dims,
        numbers.scattered_dims_to_operand_dims,
        numbers.index_vector_dim,
    )
    count = len(operands) // 2
    (xs, axes), indices, updates = (
        site.aligned(operands[:count]),
        operands[count],
        operands[-count:],
    )
    places = dict(zip(indexing.window_axes(len(axes)), indexing.offsets, strict=True))
    lengths = [updates[0].shape[places[at]] if at in places else 1 for at in range(len(axes))]
    layout = indexing.laid_out(xs[0], indices.axes, lengths)
    xs, indices = [site.fitted(x, layout.axes) for x in xs], site.fitted(indices, layout.index_axes)
    updates = tuple(site.fitted(each, layout.windows) for each in updates)

    harmful = [places[at] for at in _short_axes(lengths, xs[0].shape)]
    if indexing.indexed:
        indices = site.traced(_dropped, indices, layout.lasts, indexing.vector_axis)
    else:
        harmful += [at for at in range(len(layout.windows)) if at not in indexing.offsets]
    if harmful and (neutral := identity(site.op)) is not None:
        updates = (site.filled(updates[0], neutral, harmful),)
    elif harmful:
        xs.append(site.traced(_falsehoods, xs[0]))
        updates = *updates, site.traced(is_real, updates[0], harmful)
        _combine_only_real(mlir.body(site.op))
    shapes = [layout.axes] * len(xs)
    results = site.rebuilt(
        [*xs, indices, *updates], *shapes, indices_are_sorted=None, unique_indices=None
    )
    kept = [(size, min(a, b)) for (size, a), (_, b) in zip(layout.axes, axes, strict=True)]
    return [site.fitted(each, kept) for each in results[:count]]


def _dropped(indices: Any, lasts: Sequence[Dim], vector_axis: int) -> Any:
    """XLA drops a window that starts at -1. So go those that stick out, and the padding."""
    array = padded(indices)
    is_kept = is_real(indices, range(array.ndim)) & (array <= _limits(array, lasts, vector_axis))
    signed = array.astype(np.int64 if array.dtype.itemsize == 8 else np.int32)
    return ranged(jnp.where(is_kept, signed, -1), indices.shape)


def _falsehoods(x: Any) -> Any:
    return jnp.zeros(padded(x).shape, bool)


def _combine_only_real(block: Any) -> None:
    """Gives a scatter's body one more pair of arguments. The second says if the update is real."""
    truth, count = ir.Type.parse("tensor<i1>"), len(block.arguments) // 2
    olds, news = list(block.arguments)[:count], list(block.arguments)[count:]
    added = [
        block.add_argument(type, ir.Location.unknown())
        for type in [truth, *mlir.types(news), truth]
    ]
    for old, new in zip(news, added[1:], strict=False):
        old.replace_all_uses_with(new)
    for _ in news:
        block.erase_argument(count)
    with ir.InsertionPoint.at_block_terminator(block):
        pairs = zip(mlir.terminator(block).operands, olds, strict=True)
        results = [arrays.select(added[-1], combined, old) for combined, old in pairs]
    mlir.set_returned(block, [*results, added[0]])
