"""Random layers that reach each CPU kernel, with odd sizes, and sometimes infinities and NaNs.

Their results are not exact, so each is written twice: in JAX to get its StableHLO, and in NumPy.
"""

import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.lib.stride_tricks import sliding_window_view

from fuzz.graph import Case

SIZES = [8, 9, 15, 16, 17, 24, 31, 32, 33, 40, 67, 130]


def _softmax(xp, x):
    if xp is jnp:
        return jax.nn.softmax(x)
    terms = np.exp(x - x.max(-1, keepdims=True))
    return terms / terms.sum(-1, keepdims=True)


def softmax(r):
    return (
        "softmax",
        [(r.randint(1, 3), r.randint(1, 40), r.choice(SIZES))],
        lambda xp, w, x: _softmax(xp, x * 3) * w,
    )


def normalization(r):
    shape, style = (r.randint(1, 40), r.choice(SIZES)), r.randrange(3)

    def layer(xp, w, x):
        centred = x - x.mean(-1, keepdims=True) if style else x
        variance = x.var(-1, keepdims=True) if style == 2 else (centred**2).mean(-1, keepdims=True)
        return centred / xp.sqrt(variance + 1e-3) * w + x

    return "normalize", [shape], layer


def reduction(r):
    shape, name = (
        (r.randint(1, 3), r.randint(7, 30), 19, r.choice(SIZES[7:])),
        r.choice(["sum", "max", "min"]),
    )
    axes = r.choice([(1, 2), 3, 1, None])
    return "reduce", [shape], lambda xp, w, x: getattr(xp, name)(x, axes) * w


def attention(r):
    b, h, m, n = r.randint(1, 2), r.randint(1, 3), r.choice([6, 7, *SIZES]), r.choice(SIZES)
    shapes, selects = (
        [
            (b, m, h, d := r.choice(SIZES[:9])),
            (b, n, h, d),
            (b, n, h, r.choice(SIZES)),
            (b, 1, 1, n),
        ],
        r.random() < 0.5,
    )

    def layer(xp, w, q, k, v, mask):
        scores = xp.einsum("bqhd,bkhd->bhqk", q, k) * w
        shares = _softmax(xp, xp.where(mask > -0.5, scores, -np.inf) if selects else scores + mask)
        return xp.einsum("bhqk,bkhd->bqhd", shares, v)

    return "attention", shapes, layer


def _windows(x, taps, strides, padding, fill=0):
    """Returns [images, y, x, channels, taps_y, taps_x]."""
    padded = np.pad(x, [(0, 0), *padding, (0, 0)], constant_values=fill)
    return sliding_window_view(padded, taps, (1, 2))[:, :: strides[0], :: strides[1]]


def _geometry(r, channels):
    image = r.randint(1, 2), r.randint(5, 23), r.randint(5, 41), channels
    taps, strides = [r.choice([1, 2, 3, 3, 5]) for _ in "yx"], [r.choice([1, 1, 2]) for _ in "yx"]
    return image, taps, strides, [(r.randrange(n), r.randrange(n)) for n in taps]


def pool(r):
    (image, taps, strides, padding), is_max = _geometry(r, r.choice(SIZES)), r.random() < 0.5
    start = -np.inf if is_max else 0.0

    def layer(xp, w, x):
        if xp is np:
            return (
                getattr(_windows(x, taps, strides, padding, start), "max" if is_max else "sum")(
                    (4, 5)
                )
                * w
            )
        geometry = (1, *taps, 1), (1, *strides, 1), [(0, 0), *padding, (0, 0)]
        return lax.reduce_window(x, start, lax.max if is_max else lax.add, *geometry) * w

    return "window", [image], layer


def _convolution(r, kind):
    inputs, outputs = (
        r.choice({"picture": [1, 3, 4], "winograd": [16, 32, 80]}.get(kind, SIZES)),
        r.choice(SIZES[3:]),
    )
    image, taps, strides, padding = _geometry(r, inputs)
    if kind == "winograd":
        taps, strides, padding = [3, 3], [1, 1], [(r.randint(0, 2), r.randint(0, 2)) for _ in "yx"]
    groups, factors = inputs if kind == "depthwise" else 1, [1, 1]
    if kind == "transposed":
        factors, strides = [r.randint(1, 3), 2], [1, 1]
        taps = [n * r.randint(1, 2) for n in factors]
        padding = [(r.randrange(n), r.randrange(n)) for n in taps]

    def layer(xp, w, x):
        if xp is jnp:
            numbers = "NCHW", "HWIO", "NCHW"
            y = lax.conv_general_dilated(x, w, strides, padding, factors, None, numbers, groups)
            return jnp.maximum(y, -1)
        x = np.moveaxis(x, 1, 3)
        dilated = np.zeros(
            (len(x), *((n - 1) * f + 1 for n, f in zip(x.shape[1:3], factors, strict=True)), inputs)
        )
        dilated[:, :: factors[0], :: factors[1]] = x
        equation = "nyxcij,ijkc->ncyx" if groups > 1 else "nyxcij,ijco->noyx"
        return np.maximum(np.einsum(equation, _windows(dilated, taps, strides, padding), w), -1)

    weight = *taps, inputs // groups, inputs if groups > 1 else outputs
    return "window" if groups > 1 else "matmul", [(image[0], inputs, *image[1:3])], layer, weight


LAYERS = [softmax, normalization, reduction, attention, pool]
LAYERS += [
    lambda r, kind=kind: _convolution(r, kind)
    for kind in ("picture", "winograd", "depthwise", "transposed")
]


def layer_case(seed):
    """Returns a Case, and the kernel that it should reach."""
    r, draw = random.Random(seed), np.random.default_rng(seed)
    kernel, shapes, layer, *weight = LAYERS[seed % len(LAYERS)](r)
    w = draw.standard_normal(weight[0] if weight else ()).astype(np.float32) / 2
    inputs = [draw.standard_normal(shape).astype(np.float32) for shape in shapes]
    for special in (np.inf, -np.inf, np.nan) if r.random() < 0.3 else ():
        inputs[0].flat[r.randrange(inputs[0].size)] = r.choice([special, 0])
    with np.errstate(all="ignore"):
        expected = np.float32(layer(np, *(np.float64(each) for each in (w, *inputs))))
    traced = jax.jit(lambda *arrays: layer(jnp, *arrays)).trace(w, *inputs)
    text = traced.lower(lowering_platforms=("cpu",)).as_text()
    return Case(text, [np.asarray(w)], inputs, [np.asarray(expected)], tolerance=2e-5), kernel
