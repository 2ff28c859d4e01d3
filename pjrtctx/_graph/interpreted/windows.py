"""Convolutions and pools. A result has ONNX's order of axes, but lies in memory channels-last.

NumPy's arithmetic keeps that order, so the next convolution finds its image as it wants it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from pjrtctx._graph.element_types import FLOAT32
from pjrtctx._graph.interpreted import packing
from pjrtctx._graph.interpreted.deferred import INT32, from_kernel
from pjrtctx._graph.interpreted.epilogues import MAX_REMEMBERED, encoded, launcher
from pjrtctx._graph.interpreted.moves import pad
from pjrtctx._graph.interpreted.packing import Form, dense
from pjrtctx._graph.interpreted.products import Centred, in_words, matmul
from pjrtctx._graph.interpreted.stored import Stored
from pjrtctx._kernels import parameters
from pjrtctx._kernels.native import HAS_QUADS, INSTRUCTION_SET, struct
from pjrtctx._kernels.parameters import LEAST_CHANNELS, MAX_TAPS, Window
from pjrtctx._types.dtypes import Array

Padding = Sequence[tuple[int, int]]


def conv_general_dilated(
    x: Any,
    w: Any,
    strides: Sequence[int],
    padding: Padding,
    spread: Sequence[int] | None,
    dilations: Sequence[int],
    feature_group_count: int,
) -> Any:
    groups, (outputs, inputs, *taps) = feature_group_count, w.shape
    if x.ndim != w.ndim or x.shape[1] != groups * inputs or outputs % groups:
        raise ValueError(f"its weights of {list(w.shape)} do not fit its input of {list(x.shape)}")
    if spread and max(spread) > 1:
        return _transposed(np.asarray(x), w, padding, spread, dilations, groups)
    sizes, window = _geometry(x.shape, taps, strides, padding, dilations)
    shape = x.shape[0], outputs, *sizes
    if window and w.shape[0] * inputs and window.runs(groups) <= MAX_TAPS:
        if x.dtype == w.dtype == FLOAT32:
            return _of_floats(x, w, window, groups, shape)
        if isinstance(x, Centred) and isinstance(w, Centred) and groups == 1:
            return _of_bytes(x, w, window, shape)
    matrices = np.asarray(w).reshape(groups, outputs // groups, inputs, math.prod(taps))
    y = np.zeros((shape[0], *sizes, outputs), np.result_type(x.dtype, w.dtype))
    for at, part in enumerate(_taps(np.asarray(x), 0, sizes, taps, strides, padding, dilations)):
        y += _by_group(part, matrices[..., at].mT)
    return np.moveaxis(y, -1, 1)


def pool(
    x: Any,
    start: Any,
    combine: Callable[..., Array],
    kernel: Sequence[int],
    strides: Sequence[int],
    padding: Padding,
    dilations: Sequence[int],
) -> Any:
    sizes, window = _geometry(x.shape, kernel, strides, padding, dilations)
    if window and x.dtype == FLOAT32 and x.shape[1] >= LEAST_CHANNELS:
        combination = "SUM" if combine is np.add else "LARGEST"
        return _by_window(x, window, combination, (*x.shape[:2], *sizes))
    x = np.asarray(x)
    y = np.full((len(x), *sizes, x.shape[1]), start, x.dtype)
    for part in _taps(x, start, sizes, kernel, strides, padding, dilations):
        combine(y, part, out=y)
    return np.moveaxis(y, -1, 1)


def _last(rank: int) -> tuple[int, ...]:
    return 0, *range(2, rank), 1


def _channels_last(x: Array) -> Array:
    return x.transpose(_last(x.ndim))


def _by_tap(w: Any) -> Any:
    return w.transpose(*range(2, w.ndim), 1, 0)


def _geometry(
    shape: Sequence[int],
    taps: Sequence[int],
    strides: Sequence[int],
    padding: Padding,
    dilations: Sequence[int],
) -> tuple[list[int], Window | None]:
    """Returns the size of the result, and the window if it is of a kind that the kernels take."""
    axes = zip(shape[2:], taps, strides, padding, dilations, strict=True)
    sizes = [max((a + n + b - (k - 1) * d - 1) // step + 1, 0) for n, k, step, (a, b), d in axes]
    ends = [each for pair in padding for each in pair]
    if not INSTRUCTION_SET or len(sizes) not in (1, 2) or 0 in (*shape, *sizes) or min(ends) < 0:
        return sizes, None
    return sizes, Window.padded(shape[2:], sizes, taps, strides, dilations, padding=ends)


def _by_window(
    x: Any, window: Window, combination: str, shape: tuple[int, ...], *taps: Array
) -> Any:
    takes_bytes = isinstance(x, Centred) and (
        combination != "LARGEST" or window.always_meets_image()
    )
    image, zero = (takes_bytes and x.unsigned()) or (np.asarray(x), None)
    fields = _depthwise(window, *shape[:2], combination, None if zero is None else zero.item())
    launch = launcher("window", fields, dense(_channels_last(image)), *taps)
    return from_kernel(launch, shape, _last(len(shape)), writes_bytes=True)


def _of_bytes(x: Centred, w: Centred, window: Window, shape: tuple[int, ...]) -> Any:
    inputs, is_centred = w.shape[1], w.zero is None and w.stored.dtype == np.int8
    if HAS_QUADS and (is_centred or not inputs % 4) and (unsigned := x.unsigned()):
        image, count, zeros = unsigned[0], 4, [unsigned[1]]
    else:
        image, count, zeros = x.astype(np.int16), 2, []
    form, operands = packing.integers(_by_tap(w.stored), w.zero, inputs, count)
    right = form, (*operands, *zeros)
    return _by_matmul(
        in_words(_channels_last(image)), -(-inputs // count), window, 1, right, shape, INT32
    )


def _of_floats(x: Any, w: Any, window: Window, groups: int, shape: tuple[int, ...]) -> Any:
    (outputs, inputs, *_), kernel = w.shape, _by_tap(w)
    if groups == outputs >= LEAST_CHANNELS and inputs == 1:

        def pack(taps: Array) -> Array:
            return np.ascontiguousarray(taps, FLOAT32)

        taps = kernel.packed("depthwise", pack) if isinstance(w, Stored) else pack(kernel)
        return _by_window(x, window, "WEIGHTED_SUM", shape, taps)
    if groups > 1:
        split = w.reshape(groups, outputs // groups, *w.shape[1:])
        kernel = split.transpose(0, *range(3, split.ndim), 2, 1)
    right = packing.floats(kernel, groups, math.prod(shape) // outputs)
    return _by_matmul(
        dense(_channels_last(np.asarray(x))), inputs, window, groups, right, shape, FLOAT32
    )


def _by_matmul(
    image: Array,
    words: int,
    window: Window,
    groups: int,
    right: packing.Right,
    shape: tuple[int, ...],
    dtype: Any,
) -> Any:
    fields, scratch = _convolution(window, len(image), words, shape[1], groups, right[0])
    launch = launcher("matmul", fields, image, *right[1], scratch=scratch)
    return from_kernel(launch, shape, _last(len(shape)), dtype)


@lru_cache(MAX_REMEMBERED)
def _convolution(
    window: Window, images: int, inputs: int, outputs: int, groups: int, form: Form
) -> tuple[bytes, int]:
    fields = parameters.convolution(window, images, inputs, outputs, groups, form._asdict())
    scratch = images * int(fields["image_stride"]) if fields["lines"] else 0
    return encoded(struct("matmul", **fields)), scratch


@lru_cache(MAX_REMEMBERED)
def _depthwise(
    window: Window, images: int, channels: int, combination: str, zero: int | None
) -> bytes:
    fields = parameters.depthwise(window, images, channels, combination, zero)
    return encoded(struct("window", **fields))


def _taps(
    x: Array,
    fill: Any,
    sizes: Sequence[int],
    taps: Sequence[int],
    strides: Sequence[int],
    padding: Padding,
    dilations: Sequence[int],
) -> Iterator[Array]:
    """Yields what each tap of a window sees, channels-last."""
    growth = [(max(a, 0), max(b, 0)) for a, b in padding]
    image = pad(_channels_last(x), [(0, 0), *growth, (0, 0)], constant_values=fill)
    for tap in np.ndindex(*taps) if all(sizes) else ():
        starts = (t * d - min(a, 0) for t, d, (a, _) in zip(tap, dilations, padding, strict=True))
        axes = zip(starts, sizes, strides, strict=True)
        yield image[:, *(slice(at, at + (n - 1) * step + 1, step) for at, n, step in axes)]


def _by_group(x: Array, matrices: Any) -> Array:
    """Multiplies each group of the channels, which come last, by its own matrix."""
    (groups, inputs, outputs), pixels = matrices.shape, x.shape[:-1]
    if groups == 1:
        return np.asarray(matmul(x, matrices[0]))
    if inputs == 1:
        y = x[..., None] * np.asarray(matrices)[:, 0]
    else:
        rows = x.reshape(math.prod(pixels), groups, inputs).swapaxes(0, 1)
        y = np.asarray(matmul(rows, matrices)).swapaxes(0, 1)
    return np.reshape(y, (*pixels, groups * outputs))


def _transposed(
    x: Array, w: Any, padding: Padding, spread: Sequence[int], dilations: Sequence[int], groups: int
) -> Array:
    """Multiplies each pixel by every tap at once, and adds each product where it belongs."""
    (outputs, inputs, *taps), image = w.shape, x.shape[2:]
    axes = list(zip(image, taps, spread, padding, dilations, strict=True))
    sizes = [max(a + (n - 1) * step + 1 + b - (k - 1) * d, 0) for n, k, step, (a, b), d in axes]
    split = w.reshape(groups, outputs // groups, inputs, math.prod(taps)).transpose(0, 2, 3, 1)
    products = _by_group(_channels_last(x), split.reshape(groups, inputs, -1))
    products = products.reshape(len(x), *image, groups, *taps, outputs // groups)
    y = np.zeros((len(x), *sizes, groups, outputs // groups), products.dtype)
    for tap in np.ndindex(*taps):
        sources, targets = [], []
        for t, size, (n, _, step, (before, _), d) in zip(tap, sizes, axes, strict=True):
            offset = before - t * d
            first = max(-(offset // step), 0)
            end = max(min(-((offset - size) // step), n), first)
            sources.append(slice(first, end))
            targets.append(slice(offset + first * step, offset + end * step, step))
        y[:, *targets] += products[:, *sources, :, *tap]
    return np.moveaxis(y.reshape(len(x), *sizes, outputs), -1, 1)
