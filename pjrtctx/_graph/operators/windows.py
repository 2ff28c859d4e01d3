"""Convolutions and pooling."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import mul
from typing import Any, Self

import numpy as np

from pjrtctx._graph.interface import jnp, lax
from pjrtctx._graph.operators.indexing import checked
from pjrtctx._graph.operators.normalization import per_channel, widened
from pjrtctx._graph.operators.table import (
    MICROSOFT,
    Context,
    operator,
    product,
    require_shape,
)
from pjrtctx._graph.values import Known, Packable, Value, integers, is_known
from pjrtctx._graph.varying import sizes
from pjrtctx._graph.varying.sizes import Dim

LARGE_POOL = 25  # readings of each pixel, from which a pool goes along one axis at a time


class Window:
    """The attributes that convolutions and pools share, with their defaults filled in."""

    def __init__(
        self,
        image: Sequence[Dim],
        kernel_shape: Sequence[int],
        auto_pad: str = "NOTSET",
        pads: Sequence[int] = (),
        strides: Sequence[int] = (),
        dilations: Sequence[int] = (),
        ceil_mode: int = 0,
    ) -> None:
        rank = len(image)
        self.image, self.kernel = list(image), list(kernel_shape)
        self.strides, self.dilations = list(strides or [1] * rank), list(dilations or [1] * rank)
        self.spans = [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]
        given = pads if pads and auto_pad in ("NOTSET", "") else [0] * 2 * rank
        self.padding = list(zip(given[:rank], given[rank:], strict=True))
        self.overhang = [0] * rank  # further padding at the end, which `ceil_mode` asks for
        for axis, (size, span, stride) in enumerate(
            zip(image, self.spans, self.strides, strict=True)
        ):
            if auto_pad.startswith("SAME"):
                total = sizes.maximum((-(-size // stride) - 1) * stride + span - size, 0)
                self.padding[axis] = _halves(total, auto_pad)
            elif ceil_mode and auto_pad != "VALID":
                before, after = self.padding[axis]
                last = -(-(before + size + after - span) // stride) * stride
                last -= stride * (last >= before + size)  # no window may start in the padding
                self.overhang[axis] = sizes.maximum(last + span - before - size - after, 0)

    @classmethod
    def of_pool(cls, x: Value, **geometry: Any) -> Self:
        """ONNX Runtime rounds a size towards zero, so a small image may still have one window."""
        window = cls(x.shape[2:], **geometry)
        for axis, (size, span) in enumerate(zip(window.image, window.spans, strict=True)):
            lack = span - size - sum(window.padding[axis])
            if lack >= 2 * window.strides[axis]:
                raise ValueError(f"its input of {window.image} is smaller than its kernel")
            if 0 < lack < window.strides[axis]:
                window.overhang[axis] = lack
        return window

    def pool(self, x: Value, start: Any, combine: Callable[..., Value]) -> Value:
        padding = [(a, b + more) for (a, b), more in zip(self.padding, self.overhang, strict=True)]
        geometry: tuple[Any, Any, Any, Any] = self.kernel, self.strides, padding, self.dilations
        if math.prod(self.kernel) < LARGE_POOL * math.prod(self.strides):
            return lax.pool(x, start, combine, *geometry)
        for axis in range(len(padding)):
            alone: Any = (
                [n if at == axis else idle for at, n in enumerate(each)]
                for each, idle in zip(geometry, (1, 1, (0, 0), 1), strict=True)
            )
            x = lax.pool(x, start, combine, *alone)
        return x

    def positions(self, axis: int) -> Any:
        """Returns the place in the image of each window's taps, as [windows, taps]."""
        before, after = self.padding[axis]
        end = self.image[axis] + after + self.overhang[axis] - self.spans[axis]
        count = sizes.clamped((before + end) // self.strides[axis] + 1, 0)
        starts = jnp.indices([count])[0] * self.strides[axis] - before
        return starts[:, None] + np.arange(self.kernel[axis]) * self.dilations[axis]

    def flat_positions(self) -> tuple[Any, Any]:
        """Returns each tap's flat place and whether it is inside the image, as [*windows, taps]."""
        rank, flat, is_inside = len(self.image), np.zeros(1, np.int64), np.ones(1, bool)
        for axis, size in enumerate(self.image):
            others = tuple(n for n in range(2 * rank) if n % rank != axis)
            places = np.expand_dims(self.positions(axis), others)
            flat, is_inside = flat * size + places, is_inside & (places >= 0) & (places < size)
        shape = *np.shape(flat)[:rank], math.prod(self.kernel)
        return np.where(is_inside, flat, 0).reshape(shape), is_inside.reshape(shape)


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    small, large = total // 2, total - total // 2
    return (small, large) if auto_pad == "SAME_UPPER" else (large, small)


def _with_bias(y: Value, bias: Value) -> Value:
    require_shape("bias", bias, y.shape[1:2])
    return y if bias is None else y + per_channel(bias, y.ndim)


@product("Conv")
def convolution(
    x: Value,
    w: Packable,
    bias: Value = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
) -> Value:
    window = Window(x.shape[2:], w.shape[2:], auto_pad, pads, strides, dilations)
    y = lax.conv_general_dilated(
        x, w, window.strides, window.padding, None, window.dilations, feature_group_count=group
    )
    if 0 in y.shape[2:]:
        raise ValueError(f"its input of {list(x.shape[2:])} is smaller than its kernel")
    return _with_bias(y, bias)


@product("ConvTranspose")
def transposed_convolution(
    x: Value,
    w: Packable,
    bias: Value = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
) -> Value:
    rank, padding = x.ndim - 2, []
    window = Window(x.shape[2:], w.shape[2:], "NOTSET", pads, strides, dilations)
    for axis, (size, span, stride) in enumerate(
        zip(window.image, window.spans, window.strides, strict=True)
    ):
        extra, (before, after) = output_padding[axis] if output_padding else 0, window.padding[axis]
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[axis - rank] if output_shape else size * stride
            total = stride * (size - 1) + extra + span - wanted
            before, after = _halves(total, auto_pad) if total > 0 else (0, total)
        padding.append((span - 1 - before, span - 1 - after + extra))
    by_group = jnp.reshape(w, (group, len(w) // group, *w.shape[1:])).swapaxes(1, 2)
    kernel = jnp.flip(by_group.reshape(-1, *by_group.shape[2:]), range(2, x.ndim))
    y = lax.conv_general_dilated(
        x, kernel, [1] * rank, padding, window.strides, window.dilations, feature_group_count=group
    )
    return _with_bias(y, bias)


@operator("MaxPool")
def max_pool(
    x: Value, *, storage_order: int = 0, context: Context, **geometry: Any
) -> tuple[Value, ...]:
    window = Window.of_pool(x, **geometry)
    if context.has_kernel_for(x, np.int8, np.uint8):
        wide = jnp.centred(x, None, np.dtype(np.float32))
        y = lax.convert(window.pool(wide, -np.inf, lax.max), x.dtype)
    else:
        y = window.pool(x, jnp.lowest(x.dtype), lax.max)
    if not any(context.node.outputs[1:]):
        return (y,)
    places, is_inside = window.flat_positions()
    taps = jnp.reshape(x, (*x.shape[:2], -1))[..., places]
    # XLA may round `x` in another way for `y`, so the taps are not compared with that.
    best = jnp.where(is_inside, taps, jnp.lowest(x.dtype)).argmax(-1, keepdims=True)
    best = jnp.maximum(best, is_inside.argmax(-1, keepdims=True))  # if all taps are the lowest
    if storage_order:
        places = np.ravel_multi_index(np.unravel_index(places, x.shape[2:]), x.shape[2:], order="F")
    found = jnp.take_along_axis(places[None, None], best, -1)[..., 0]
    planes = np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * (x.ndim - 2))
    return y, found + planes * math.prod(x.shape[2:])


@operator("AveragePool")
def average_pool(
    x: Value, *, count_include_pad: int = 0, context: Context, **geometry: Any
) -> Value:
    window = Window.of_pool(x, **geometry)
    if count_include_pad and context.opset < 19 and not geometry.get("ceil_mode"):
        return jnp.asarray(window.pool(widened(x), 0, lax.add) / math.prod(window.kernel), x.dtype)
    return averages(x, window, bool(count_include_pad))


def averages(x: Value, window: Window, counts_padding: bool) -> Value:
    counts: list[Value] = []
    if counts_padding and max(window.dilations) > 1 and any(window.overhang):
        raise ValueError(
            "ONNX and ONNX Runtime disagree on the divisor of a dilated window that ceil_mode "
            "lets hang over the padding"
        )
    for axis, size in enumerate(window.image):
        before, after = window.padding[axis] if counts_padding else (0, 0)
        places = window.positions(axis)
        count = ((places >= -before) & (places < size + after)).sum(axis=1)
        uncounted = window.overhang[axis], *(() if counts_padding else window.padding[axis])
        if all(sizes.is_same(each, 0) for each in uncounted):
            count = np.full(1, window.kernel[axis])
        counts.append(count[(slice(None), *[None] * (len(window.image) - 1 - axis))])
    sums, count = window.pool(widened(x), 0, lax.add), reduce(mul, counts)
    if is_known(count) and count.size and (count == count.flat[0]).all():
        count = count.flat[0]
    return jnp.asarray(sums / count.astype(sums.dtype), x.dtype)


@operator("LpPool")
def lp_pool(x: Value, *, p: int = 2, **geometry: Any) -> Value:
    return Window.of_pool(x, **geometry).pool(jnp.abs(x) ** p, 0, lax.add) ** (1 / p)


def _image_axes(x: Value) -> tuple[int, ...]:
    if x.ndim < 3 or 0 in x.shape[2:]:
        raise ValueError(f"its input of {list(x.shape)} has no pixels")
    return tuple(range(2, x.ndim))


@operator("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return jnp.mean(x, _image_axes(x), keepdims=True)


@operator("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return jnp.max(x, _image_axes(x), keepdims=True)


@operator("GlobalLpPool")
def global_lp_pool(x: Value, *, p: int = 2) -> Value:
    return jnp.sum(jnp.abs(x) ** p, _image_axes(x), keepdims=True) ** (1 / p)


@operator("MaxUnpool")
def max_unpool(
    x: Value, indices: Value, output_shape: Known = None, *, context: Context, **geometry: Any
) -> Value:
    window = Window(x.shape[2:], **geometry)
    axes = zip(window.image, window.strides, window.kernel, window.padding, strict=True)
    shape = [*x.shape[:2], *((size - 1) * stride + k - sum(pair) for size, stride, k, pair in axes)]
    shape = shape if output_shape is None else integers(output_shape)
    places = checked(indices.ravel(), math.prod(shape), context)
    return jnp.scatter(jnp.zeros(math.prod(shape), x.dtype), [places], x.ravel(), "set").reshape(
        shape
    )


@operator("Col2Im")
def columns_to_image(x: Value, image_shape: Known, block_shape: Known, **geometry: Any) -> Value:
    window = Window(image := integers(image_shape), integers(block_shape), **geometry)
    places, is_inside = (each.reshape(-1, each.shape[-1]).T for each in window.flat_positions())
    columns = jnp.where(is_inside, x.reshape(len(x), -1, *places.shape), 0)
    empty = jnp.zeros((math.prod(image), *columns.shape[:2]), x.dtype)
    flat = jnp.scatter(empty, [places], columns.transpose(2, 3, 0, 1), "add").transpose(1, 2, 0)
    return flat.reshape(*flat.shape[:2], *image)


@operator("NhwcMaxPool", MICROSOFT)
def channels_last_max_pool(x: Value, *, context: Context, **geometry: Any) -> Value:
    return jnp.moveaxis(max_pool(jnp.moveaxis(x, -1, 1), context=context, **geometry)[0], 1, -1)
