"""Random programs with symbolic sizes. JAX exports each, and says what it gives at each size."""

import os
import random
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pjrtctx import CompileOptions, Error

BOUNDS = {"b": 4, "n": 8}
SIZES = [(3, 6), (1, 1), (4, 8), (2, 3), (1, 7), (5, 9)]  # the last is one past the bounds
MAX_ELEMENTS = 20_000  # at those sizes


class Builder(random.Random):
    """Its numbers stay small and whole, so that no order of sums changes a comparison."""

    def __init__(self, seed):
        super().__init__(seed)
        self.values, self.depth = [], 0

    def numbers(self, *shape, low=-2, high=2):
        return (
            np.random.default_rng(self.getrandbits(32)).integers(low, high + 1, shape).astype("f")
        )

    def axis(self, x):
        return self.randrange(x.ndim)

    def size(self):
        return self.choice([size for x in self.values for size in x.shape] + [1, 2, 3])

    def like(self, shape):
        """Returns an earlier value of this shape, or numbers that depend on their place."""
        fitting = [x for x in self.values if x.shape == tuple(shape)]
        if fitting and self.random() < 0.6:
            return self.choice(fitting)
        places = (lax.broadcasted_iota("f", shape, at) * (at + 1) for at in range(len(shape)))
        return sum(places, jnp.zeros(shape)) % 5 - 2

    def indices(self, shape, dtype=np.int32):
        return (
            (self.like(shape) * self.choice([1, 2, 3]) + self.choice([0, 2]))
            .astype("i")
            .astype(dtype)
        )

    def extend(self, x, count):
        for _ in range(count):
            # JAX has many ways to say that it cannot tell something about a symbolic size.
            with suppress(Exception):
                y = jnp.clip(self.choice(OPERATIONS)(self, x).astype("f"), -50, 50)
                if (
                    0 < y.ndim <= 4
                    and eval(str(y.size).replace("^", "**"), _AT_MOST) < MAX_ELEMENTS
                ):
                    self.values.append(x := y)
        return x

    def region(self, x):
        """Returns a few operations on `x` that keep its shape."""
        outer, self.values, self.depth = self.values, [*self.values, x], self.depth + 1
        try:
            y = self.extend(x, 2 * (self.depth < 3))
            return jnp.clip(y if y.shape == x.shape else x + y.max(initial=0), -9, 9)
        finally:
            self.values, self.depth = outer, self.depth - 1


_AT_MOST = {"b": 5, "n": 9, "floordiv": int.__floordiv__, "mod": int.__mod__}


def binary(b, x):
    return b.choice([jnp.add, jnp.subtract, jnp.maximum, jnp.multiply])(x, b.like(x.shape))


def reduce_(b, x):
    axes = [at for at in range(x.ndim) if b.random() < 0.4] or [b.axis(x)]
    if b.random() < 0.2:
        return b.choice([jnp.argmax, jnp.argmin])(x, axes[0], keepdims=True)
    function = b.choice([jnp.sum, jnp.sum, lambda *a, **k: jnp.max(*a, **k, initial=-9), jnp.all])
    y = function(x, axes, keepdims=b.random() < 0.5)
    return x - y if y.ndim == x.ndim and b.random() < 0.6 else y


def transpose(b, x):
    return x.transpose(b.sample(range(x.ndim), x.ndim))


def reshape(b, x):
    shape, at = list(x.shape), b.axis(x)
    match b.randrange(4):
        case 0:
            shape[at : at + 2] = [-1]
        case 1:
            shape[at : at + 1] = b.sample([-1, b.size()], 2)
        case 2:
            b.shuffle(shape)
        case _:
            return jnp.repeat(jnp.expand_dims(x, at), b.size(), at)
    return x.reshape(shape)


def slice_(b, x):
    ends = [None, None, 1, 2, -1, -2, b.size(), b.size() // 2]
    return x[(*[slice(None)] * b.axis(x), slice(*b.sample(ends, 2), b.choice([1, 1, 2, 3, -1])))]


def pad(b, x):
    edges = [0, 0, 0, 1, 2, -1, b.size(), b.size() % 3]
    amounts = [(b.choice(edges), b.choice(edges), b.choice([0, 0, 1, 2])) for _ in x.shape]
    return lax.pad(x, b.choice([0.0, 3.0]), [n if b.random() < 0.5 else (0, 0, 0) for n in amounts])


def concatenate(b, x):
    at = b.axis(x)
    other = b.like((*x.shape[:at], b.size(), *x.shape[at + 1 :]))
    return jnp.concatenate(b.sample([x, other, x[::-1]], b.randint(2, 3)), at)


def _lengths(b, x):
    return [b.choice([n, n, 1, (n + 1) // 2, jax.core.min_dim(n, b.size())]) for n in x.shape]


def dynamic_slice(b, x):
    starts, lengths = [b.indices(()) for _ in x.shape], _lengths(b, x)
    if b.random() < 0.5:
        return lax.dynamic_slice(x, starts, lengths)
    return lax.dynamic_update_slice(x, b.like(lengths), starts)


def gather_or_scatter(b, x):
    indexed = sorted(b.sample(range(x.ndim), min(x.ndim, b.choice([0, 1, 1, 1, 2]))))
    others = [at for at in range(x.ndim) if at not in indexed]
    batching = tuple(b.sample(others, min(len(others), b.choice([0, 0, 1]))))
    collapsed = tuple(at for at in indexed if b.random() < 0.6)
    lengths = [1 if at in collapsed + batching else n for at, n in enumerate(_lengths(b, x))]
    batch = [*(x.shape[at] for at in batching), *(b.size() for _ in range(b.randint(0, 1)))]
    indices = b.indices((*batch, len(indexed)), b.choice([np.int32, np.int32, np.uint8, np.int16]))
    rank = len(batch) + x.ndim - len(collapsed + batching)
    numbers = tuple(sorted(b.sample(range(rank), rank - len(batch)))), collapsed, tuple(indexed)
    numbers += batching, (0,) * len(batching)
    mode = b.choice(["promise_in_bounds", "clip", "fill"])
    found = lax.gather(
        x, indices, lax.GatherDimensionNumbers(*numbers), lengths, mode=mode, fill_value=7
    )
    if b.random() < 0.5:
        return found
    # Which of two updates to one place wins is open, so an overwrite gets only one window.
    scatters = [
        lax.scatter_add,
        lax.scatter_max,
        *[lax.scatter] * 2 * (len(batch) == len(batching)),
    ]
    numbers = lax.ScatterDimensionNumbers(*numbers)
    return b.choice(scatters)(x, indices, b.like(found.shape), numbers, mode=mode)


def ordered(b, x):
    if b.random() < 0.3:
        return b.choice(lax.top_k(x + 0.5, b.choice([1, x.shape[-1], (x.shape[-1] + 1) // 2])))
    return b.choice([jnp.sort, jnp.argsort])(x + 0.5, b.axis(x), descending=b.random() < 0.5) // 1


def running(b, x):
    return b.choice([lax.cumsum, lax.cumsum, lax.cummax])(x, b.axis(x), reverse=b.random() < 0.5)


def _edges(b, count):
    return b.choice(["SAME", "VALID", [(b.randint(0, 2), b.randint(0, 2)) for _ in range(count)]])


def pool(b, x):
    window, strides = ([b.choice(each) for _ in x.shape] for each in ([1, 1, 2, 3], [1, 1, 1, 2]))
    start, combine = b.choice([(0.0, lax.add), (-np.inf, lax.max)])
    spread, gaps = ([b.choice([1] * 7 + [2]) for _ in x.shape] for _ in range(2))
    return lax.reduce_window(x, start, combine, window, strides, _edges(b, x.ndim), spread, gaps)


def product(b, x):
    axes = b.sample(range(x.ndim), x.ndim)
    contracted, batch = axes[: (count := b.choice([1, 1, 2]))], axes[count:][: b.randint(0, 2)]
    shape = [*(x.shape[at] for at in batch + contracted), b.choice([b.size(), 16, 40])]
    is_fixed = all(isinstance(size, int) for size in shape)
    y, own = b.numbers(*shape) if is_fixed else b.like(shape), list(range(len(shape) - 1))
    numbers = (contracted, own[len(batch) :]), (batch, own[: len(batch)])
    if b.random() < 0.3:
        return lax.dot_general(y, x, tuple(each[::-1] for each in numbers))
    return lax.dot_general(x, y, numbers)


def convolution(b, x):
    spatial, channels = x.ndim - 2, x.shape[-1]
    groups = b.choice([1, 1, 1, channels if isinstance(channels, int) else 1])
    taps = [b.choice([1, 2, 3, 3, 3, size]) for size in x.shape[1:-1]]
    shape = (*taps, channels // groups, groups * (1 if groups > 1 else b.choice([1, 8, 16])))
    kernel = b.numbers(*shape) if all(isinstance(size, int) for size in shape) else b.like(shape)
    strides, spread, gaps = ([b.choice([1] * n + [2]) for _ in taps] for n in (2, 6, 4))
    layout = [f"N{'HW'[:spatial]}C", f"{'HW'[:spatial]}IO", f"N{'HW'[:spatial]}C"]
    return lax.conv_general_dilated(
        x, kernel, strides, _edges(b, spatial), spread, gaps, layout, groups
    )


def loop(b, x):
    if b.random() < 0.4:
        return lax.fori_loop(0, b.size(), lambda at, y: b.region(y + at), x)
    rows = jnp.moveaxis(x, b.axis(x), 0)

    def step(state, row):
        return (state := b.region(state + row)), state

    return lax.scan(step, rows[0], rows, reverse=b.random() < 0.3)[1]


def branch(b, x):
    return lax.cond(x.sum() % 2 > 0, b.region, lambda y: b.region(-y), x)


OPERATIONS = [
    *[binary, reduce_, reshape, gather_or_scatter, product, convolution, pool] * 2,
    *(transpose, slice_, slice_, pad, concatenate, dynamic_slice, ordered, running, loop, branch),
]


class SymbolicCase(NamedTuple):
    export: bytes
    calls: list  # of an argument and its results


def symbolic_case(seed):
    b = Builder(seed)
    shape = b.sample(["b", "n", "3", "n"], b.randint(1, 4))
    shape = (
        b.choice([shape, ["b", "n", "8"], ["b", "n", "n", "8"]])
        if {"b", "n"} <= {*shape}
        else ["b", "n"]
    )
    is_gradient = b.random() < 0.3

    def function(x):
        b.values = [x]
        return b.extend(x, b.randint(2, 6))

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape(", ".join(shape)), np.float32)
    whole = jax.grad(lambda x: (function(x) ** 2).sum()) if is_gradient else function
    try:
        exported = jax.export.export(jax.jit(whole), platforms=["cpu", "cuda", "rocm"])(spec)
        shapes = (
            [{"b": batch, "n": n}.get(size) or int(size) for size in shape] for batch, n in SIZES
        )
        arguments = [b.numbers(*each) for each in shapes]
        results = [np.asarray(jax.jit(exported.call)(x)) for x in arguments]
    except Exception:  # JAX cannot export or run it
        return symbolic_case(seed + 10**9)
    return SymbolicCase(bytes(exported.serialize()), list(zip(arguments, results, strict=True)))


def symbolic_difference(platform, folder, case):
    """Returns what is wrong, or None. Every operation's padding is poisoned in half the runs."""
    (path := Path(folder, "model.jaxexport")).write_bytes(case.export)
    buckets, options = (
        {name: [n] for name, n in BOUNDS.items()},
        CompileOptions(matmul_precision="highest"),
    )
    with mock.patch.dict(
        os.environ, PJRTCTX_POISON_PADDING=["all", "inputs"][len(case.export) % 2]
    ):
        model = platform.load(path, buckets=buckets, options=options)
        for x, expected in case.calls:
            try:
                actual = model.run(x)
            except Error as error:
                return f"refused: {x.shape}: {str(error)[:300]}"
            scale = np.abs(expected).max(initial=1)
            if actual.shape != expected.shape or not np.allclose(actual, expected, 0, 1e-5 * scale):
                return f"wrong: {x.shape}: {actual.ravel()[:12]} should be {expected.ravel()[:12]}"
    return None
