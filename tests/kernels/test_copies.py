"""The interpreter's copies and conversions, which must give what NumPy's do."""

import numpy as np
import pytest

from pjrtctx._graph.interpreted import deferred, moves
from pjrtctx._kernels import copies


def random_view(random, shape, dtype):
    """Its axes lie in any order, and may have gaps or go backwards."""
    order, steps = random.permutation(len(shape)), random.choice([1, 1, 1, 2, -1], len(shape))
    room = [shape[axis] * abs(steps[axis]) for axis in order]
    whole = random.integers(0, 100, room).astype(dtype).transpose(np.argsort(order))
    return whole[tuple(slice(None, None, step) for step in steps)]


def random_shape(random):
    shape = [int(random.choice([1, 2, 3, 5, 16, 17]))]
    while np.prod(shape) < 4 * copies.LEAST_COPIED:
        shape.append(int(random.choice([1, 2, 3, 7, 16, 33, 70] if np.prod(shape) < 9000 else [3])))
    return tuple(random.permutation(shape).tolist())


@pytest.mark.parametrize("seed", range(60))
def test_any_view_is_copied_into_any_other(seed):
    random = np.random.default_rng(seed)
    shape, dtype = random_shape(random), random.choice(["u1", "f2", "f4", "f4", "i8", "c16"])
    source, target = (random_view(random, shape, dtype) for _ in range(2))
    source = np.broadcast_to(source[..., :1], shape) if seed % 7 == 0 else source
    outside = target.base.sum(dtype=complex) - target.sum(dtype=complex)
    copies.assign(target, source)
    np.testing.assert_array_equal(target, source)
    assert target.base.sum(dtype=complex) - target.sum(dtype=complex) == outside
    np.testing.assert_array_equal(copies.copied(source), source)


@pytest.mark.parametrize("seed", range(20))
def test_moves_along_an_axis(seed):
    random = np.random.default_rng(seed)
    x = random_view(random, random_shape(random), random.choice(["u1", "f4", "i8"]))
    x, axis = x.copy() if seed % 2 else x, int(random.integers(-x.ndim, x.ndim))
    size, check = x.shape[axis], np.testing.assert_array_equal
    for places in (random.integers(0, size, size + 1), random.integers(0, size, (2, size), "i4")):
        check(moves.take(x, places, axis), x.take(places, axis), strict=True)
    places = random.integers(0, size, x.shape)
    check(moves.take_along_axis(x, places, axis), np.take_along_axis(x, places, axis))
    parts = [x, x.take([0], axis), x[::-1]]
    check(moves.concatenate(parts, axis), np.concatenate(parts, axis))
    check(moves.reshape(x, (x.shape[0], -1)), x.reshape(x.shape[0], -1))
    widths = [tuple(random.integers(0, 3, 2).tolist()) if n > 4 else (0, 0) for n in x.shape]
    for mode in ("constant", "edge", "reflect", "wrap"):
        check(moves.pad(x, widths, mode), np.pad(x, widths, mode))


def test_every_float16_is_widened_and_rounded_as_numpy_does():
    every = np.arange(2**16 - 3, dtype="u2").view("f2")
    wide = deferred.converted(every, np.dtype("f4"))
    np.testing.assert_array_equal(wide, every.astype("f4"), strict=True)
    with np.errstate(all="ignore"):
        for x in (wide, (wide[1:] + wide[:-1]) / 2, wide * np.float32(1.0007)):
            np.testing.assert_array_equal(deferred.converted(x, "f2"), x.astype("f2"), strict=True)
