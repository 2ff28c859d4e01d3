"""StableHLO's structured operations in NumPy, written from its specification."""

import numpy as np

from fuzz.graph import MAX_ELEMENTS, require


def pad(x, fill, low, high, interior):
    for axis, (before, after, gap) in enumerate(zip(low, high, interior, strict=True)):
        size = x.shape[axis]
        length = before + size + max(size - 1, 0) * gap + after
        require(length >= 0 and x.size * length <= 10 * MAX_ELEMENTS * max(size, 1))
        source = np.moveaxis(x, axis, 0)
        padded = np.full((length, *source.shape[1:]), fill, x.dtype)
        places = before + np.arange(size) * (gap + 1)
        kept = (places >= 0) & (places < length)
        padded[places[kept]] = source[kept]
        x = np.moveaxis(padded, 0, axis)
    return x


def taps(x, fill, window, strides, padding, base_dilations, window_dilations):
    """For each position within a window, that element of every window."""
    x = pad(x, fill, *np.reshape(padding, (-1, 2)).T, [each - 1 for each in base_dilations])
    spans = [(size - 1) * gap + 1 for size, gap in zip(window, window_dilations, strict=True)]
    require(all(size >= span for size, span in zip(x.shape, spans, strict=True)))
    for position in np.ndindex(*window):
        axes = zip(position, window_dilations, x.shape, spans, strides, strict=True)
        index = [slice(at * gap, at * gap + n - span + 1, step) for at, gap, n, span, step in axes]
        yield position, x[tuple(index)]


def convolution(x, kernel, strides, padding, lhs_dilation, rhs_dilation, feature_groups, groups):
    """On channels-last arrays. `groups` is the number of feature groups or of batch groups."""
    if groups > 1:
        images = np.split(x, groups, -1 if feature_groups else 0)
        pairs = zip(images, np.split(kernel, groups, -1), strict=True)
        window = strides, padding, lhs_dilation, rhs_dilation
        return np.concatenate([convolution(*pair, *window, False, 1) for pair in pairs], -1)
    whole = [[1, *each, 1] for each in (kernel.shape[:-2], strides, lhs_dilation, rhs_dilation)]
    every = taps(x, 0, *whole[:2], [(0, 0), *padding, (0, 0)], *whole[2:])
    return sum(np.einsum("...i,io->...o", tap, kernel[position[1:-1]]) for position, tap in every)


def clamped_window(shape, starts, sizes):
    starts = [
        min(max(int(at), 0), n - size) for at, n, size in zip(starts, shape, sizes, strict=True)
    ]
    return tuple(slice(at, at + size) for at, size in zip(starts, sizes, strict=True))


def updated(x, update, starts):
    result = x.copy()
    result[clamped_window(x.shape, starts, update.shape)] = update
    return result


def _starts(rank, vector, indexed, batching, batch):
    starts = [0] * rank
    for axis, start in zip(indexed, vector, strict=True):
        starts[axis] = int(start)
    for axis in batching:  # which is paired with the first axis of the indices
        starts[axis] = batch[0]
    return starts


def gather(x, indices, indexed, batching, collapsed, sizes):
    """The index vector is the last axis of `indices`. The result has the batch axes first."""
    kept = [size for axis, size in enumerate(sizes) if axis not in (*collapsed, *batching)]
    result = np.empty((*indices.shape[:-1], *kept), x.dtype)
    for batch in np.ndindex(*indices.shape[:-1]):
        starts = _starts(x.ndim, indices[batch], indexed, batching, batch)
        result[batch] = x[clamped_window(x.shape, starts, sizes)].reshape(kept)
    return result


def scatter(x, indices, updates, indexed, batching, sizes, combine):
    """`updates` has the batch axes first. As in XLA, a window that sticks out is dropped whole."""
    result = x.copy()
    for batch in np.ndindex(*indices.shape[:-1]):
        starts = _starts(x.ndim, indices[batch], indexed, batching, batch)
        window = clamped_window(x.shape, starts, sizes)
        if [each.start for each in window] == starts:
            result[window] = combine(result[window], updates[batch].reshape(sizes))
    return result
