"""Rules for convolutions, pools and cumulative sums, and for their gradients."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from pjrtctx._compiler.ir import arrays, mlir
from pjrtctx._compiler.ir.mlir import Operation, ir, stablehlo
from pjrtctx._graph.stablehlo.padded import Axes, Padded
from pjrtctx._graph.stablehlo.site import Site, identity, is_real, require_exact, rule
from pjrtctx._graph.traced import lax
from pjrtctx._graph.traced.arrays import announced, meet, padded
from pjrtctx._graph.varying import sizes
from pjrtctx._graph.varying.sizes import Dim

_WINDOW = "window_dimensions", "window_strides", "base_dilations", "window_dilations"


class _Window(NamedTuple):
    """How a window goes along one axis."""

    span: Dim = 1
    room: int = 1  # the extent of the span
    stride: int = 1
    before: Dim = 0
    after: Dim = 0
    spread: int = 1  # the distance between the array's elements

    def count(self, extent: int) -> int:
        """Returns the number of windows over an axis, once the padding is static."""
        length = self.before + max((extent - 1) * self.spread + 1, 0) + self.after
        return int(max((length - self.room) // self.stride + 1, 0))


def _window(taps: tuple[Dim, int], dilation: int, *rest: Any) -> _Window:
    sizes.require(taps[0] > 0)
    return _Window((taps[0] - 1) * dilation + 1, (taps[1] - 1) * dilation + 1, *rest)


def _prepared(x: Any, fill: Any, windows: Sequence[_Window]) -> tuple[Any, list[_Window], Axes]:
    """Returns the padded array, the windows with static padding, and the axes of the result."""
    spans, _, strides, befores, afters, spread = zip(*windows, strict=True)
    mask = _unannounced if sizes.varies(*spans) else announced
    edges = list(zip(befores, afters, strict=True))
    array, edges, counts = lax.windows(x, fill, spans, strides, edges, spread, mask)
    static, axes = [], []
    for each, (before, after), count, extent in zip(
        windows, edges, counts, array.shape, strict=True
    ):
        each = each._replace(before=before, after=after)
        if sizes.varies(each.span):  # whose own padding needs room too
            end = (sizes.bound(count) - 1) * each.stride + each.room
            each = each._replace(after=max(end - before - (extent - 1) * each.spread - 1, 0))
        static.append(each)
        axes.append((count, each.count(extent)))
    return array, static, axes


def _unannounced(x: Any, fill: Any, axes: Sequence[int]) -> Any:
    """A kernel that was told the real size would leave out results that a shorter window has."""
    return jnp.where(is_real(x, axes), padded(x), jnp.asarray(fill, x.dtype))


def _pairs(numbers: Sequence[Dim]) -> list[tuple[Dim, Dim]]:
    return list(zip(numbers[::2], numbers[1::2], strict=True))


def _padding(windows: Sequence[_Window]) -> Any:
    edges = [(each.before, each.after) for each in windows]
    return ir.DenseElementsAttr.get(np.array(edges, np.int64).reshape(-1, 2))


@rule("convolution", "dynamic_conv")
def convolution(site: Site, x: Padded, kernel: Padded, *padding: Padded) -> Sequence[Padded]:
    """In a weight's gradient, the batch is the features, and the kernel is as large as an image."""
    op, image, weights = site.op, x.axes, kernel.axes
    numbers = stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"])
    batch, features = numbers.input_batch_dimension, numbers.input_feature_dimension
    inputs, outputs = (
        numbers.kernel_input_feature_dimension,
        numbers.kernel_output_feature_dimension,
    )
    batch_groups = op.attributes["batch_group_count"].value
    if batch_groups > 1:
        require_exact(x.shape[batch], kernel.shape[outputs])
    if op.attributes["feature_group_count"].value > 1:
        require_exact(x.shape[features], kernel.shape[inputs], kernel.shape[outputs])
    else:
        image[features] = weights[inputs] = meet(image[features], weights[inputs])
    taps, ones = [weights[at] for at in numbers.kernel_spatial_dimensions], [1] * (len(image) - 2)
    if any(site.listed("window_reversal")):
        require_exact(*(size for size, _ in taps))

    edges = _pairs(site.numbers(2) if padding else site.listed("padding", [0, 0] * len(ones)))
    steps = (site.listed(name, ones) for name in ("rhs_dilation", "window_strides", "lhs_dilation"))
    windows, spatial = [_Window()] * len(image), numbers.input_spatial_dimensions
    for at, own, edge, dilation, stride, spread in zip(spatial, taps, edges, *steps, strict=True):
        windows[at] = _window(own, dilation, stride, *edge, spread)
    x = site.filled(site.fitted(x, image), 0, [features])
    kernel = site.filled(site.fitted(kernel, weights), 0, set(range(len(weights))) - {outputs})
    x, windows, axes = site.traced(_prepared, x, 0, windows)

    result = dict(
        zip(numbers.output_spatial_dimensions, map(axes.__getitem__, spatial), strict=True)
    )
    result[numbers.output_batch_dimension] = tuple(n // batch_groups for n in axes[batch])
    result[numbers.output_feature_dimension] = weights[outputs]
    static = _padding([windows[at] for at in spatial])
    ordered = [result[at] for at in sorted(result)]
    return site.rebuilt([x, kernel], ordered, name="convolution", padding=static)


@rule("reduce_window", "@stablehlo.dynamic_reduce_window")
def reduce_window(site: Site, *operands: Padded) -> Sequence[Padded]:
    op, count, rank = site.op, len(site.op.results), len(operands[0].shape)
    (xs, axes), starts = site.aligned(operands[:count]), operands[count : 2 * count]
    if len(op.regions):
        given = [site.listed(name, [1] * rank) for name in _WINDOW]
        reducer, edges = op, site.listed("padding", [0, 0] * rank)
    else:
        reducer = mlir.functions(site.module)[op.attributes["called_computations"][0].value]
        *given, edges = map(site.numbers, range(2 * count, len(operands)))
    require_exact(*(n for numbers in given[1:] for n in numbers))

    taps, windows = [], []
    for axis, edge, length, stride, spread, gap in zip(axes, _pairs(edges), *given, strict=True):
        (size, extent), (before, after), room = axis, edge, length
        if sizes.varies(length):  # it may grow only where that adds nothing but padding
            is_whole, room = spread == gap == 1 and length == size, extent
            if is_whole and sizes.is_same(after, 0) and sizes.is_same(before, length - 1):
                length, before = extent, extent - 1  # a cumulative sum
            elif not is_whole or not sizes.is_same(before, 0):
                require_exact(length)
        taps.append(room)
        windows.append(_window((length, room), gap, stride, before, after, spread))

    fills = starts if (neutral := identity(reducer)) is None else [neutral]
    prepared = [site.traced(_prepared, x, fill, windows) for x, fill in zip(xs, fills, strict=True)]
    _, windows, axes = prepared[0]
    attributes = dict(zip(_WINDOW, map(arrays.integers, [taps, *given[1:]]), strict=True))
    new = ir.Operation.create(
        "stablehlo.reduce_window",
        [arrays.shaped(each, [n for _, n in axes]) for each in op.results],
        [each.value for each in (*(x for x, _, _ in prepared), *starts)],
        attributes | {"padding": _padding(windows)},
        regions=1,
    )
    _take_body(new, reducer)
    return [Padded(each, tuple(size for size, _ in axes)) for each in new.results]


def _take_body(op: Operation, reducer: Operation) -> None:
    if reducer.name != "func.func":
        mlir.body(reducer).append_to(op.regions[0])
        return
    type, name = reducer.attributes["function_type"].value, reducer.attributes["sym_name"].value
    with ir.InsertionPoint(block := op.regions[0].blocks.append(*type.inputs)):
        callee = ir.FlatSymbolRefAttr.get(name)
        call = mlir.create("func.call", list(block.arguments), list(type.results), callee=callee)
        mlir.create("stablehlo.return", list(call.results), [])


@rule("select_and_scatter")
def select_and_scatter(site: Site, x: Padded, source: Padded, start: Padded) -> Sequence[Padded]:
    """A real window never reaches the padding, and the other windows add zeros."""
    ones = [1] * len(x.shape)
    edges = _pairs(site.listed("padding", [0, 0] * len(ones)))
    taps, strides = (site.listed(name, ones) for name in _WINDOW[:2])
    require_exact(*(size for size, (_, after) in zip(x.shape, edges, strict=True) if after > 0))
    if identity(site.op, region=1) != 0:
        require_exact(*x.shape)
    counts = [
        _Window(n, n, stride, *edge).count(extent)
        for n, stride, edge, extent in zip(taps, strides, edges, x.extents, strict=True)
    ]
    source = site.fitted(source, list(zip(source.shape, counts, strict=True)))
    return site.rebuilt([x, site.filled(source, 0, range(len(ones))), start], x.axes)
