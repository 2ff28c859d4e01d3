"""The matmul kernel and its epilogue, against NumPy in float64."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from support import floats, held_bytes

from pjrtctx._kernels.native import HAS_QUADS

SIZES = [(1, 333, 1001), (3, 700, 250), (13, 67, 130), (301, 100, 161)]


def integers(dtype, *shape, low=None, high=None):
    limits = jnp.iinfo(dtype)
    ends = limits.min if low is None else low, limits.max if high is None else high
    return np.random.default_rng(len(shape)).integers(*ends, shape, endpoint=True).astype(dtype)


@pytest.mark.parametrize("stored", ["panels", "rows", "columns"])
@pytest.mark.parametrize(("m", "k", "n"), SIZES)
def test_each_layout(cpu, load, stored, m, k, n):
    w, bias, x, residual = floats(k, n), floats(n), floats(m, k, seed=1), floats(m, n, seed=2)
    x[-1, -1], x[m // 2, 0] = (np.nan, np.inf) if m > 1 else (0, 0)
    weights = {"w": w.T.copy() if stored == "columns" else w, "b": bias}

    def layer(weights, inputs):
        matrix = weights["w"].T if stored == "columns" else weights["w"]
        return nn.relu(inputs[0] @ matrix + weights["b"] + inputs[1])

    model, text = load(layer, weights, (x, residual), stored != "panels" and cpu.put(weights))
    assert "pjrtctx_kernel_matmul" in text
    assert "maximum" not in text
    assert held_bytes(model) < 1.25 * (w.nbytes + bias.nbytes)  # the matrix is kept once
    with np.errstate(invalid="ignore"):
        expected = np.maximum(x.astype(np.float64) @ w + bias + residual, 0)
    np.testing.assert_allclose(model.run((x, residual)), expected, atol=1e-4)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int8", "uint8"])
@pytest.mark.parametrize(("m", "k", "n"), SIZES)
def test_narrow_weights_stay_narrow(cpu, load, m, k, n, dtype, in_place):
    w = integers(dtype, n, k) if "int" in dtype else floats(n, k).astype(dtype)
    weights, x = {"w": w, "s": floats(n, 1) / 100}, floats(m, k)

    def layer(ws, x):
        wide = ws["w"].astype(x.dtype)
        return x @ (wide * ws["s"] if "int" in dtype else wide).T

    model, text = load(layer, weights, x, in_place and cpu.put(weights))
    assert "pjrtctx_kernel_matmul" in text
    assert held_bytes(model) < 1.4 * w.nbytes
    np.testing.assert_allclose(model.run(x), layer(weights, x.astype(np.float64)), atol=5e-4)


@pytest.mark.parametrize("dtype", ["int4", "uint4", "int8"])
@pytest.mark.parametrize(("m", "in_place"), [(1, False), (11, False), (1, True)])
def test_weights_that_are_quantised_in_groups(cpu, load, dtype, m, in_place):
    weights = {"q": integers(dtype, 70, 5, 32), "z": integers(dtype, 70, 5, 1, low=0, high=7)}
    weights["s"], x = floats(70, 5, 1) / 9, floats(m, 160)

    def layer(ws, x):
        w = (ws["q"].astype(x.dtype) - ws["z"].astype(x.dtype)) * ws["s"]
        return x @ w.reshape(70, 160).T

    model, text = load(layer, weights, x, in_place and cpu.put(weights))
    assert "pjrtctx_kernel_matmul" in text
    assert "70x160xf32" not in text
    assert held_bytes(model) < 2 * weights["q"].size
    np.testing.assert_allclose(model.run(x), layer(weights, x.astype(np.float64)), atol=5e-4)


@pytest.mark.parametrize(("left", "right"), [("uint8", "int8"), ("int8", "uint8")])
@pytest.mark.parametrize(("m", "k", "n"), [*SIZES[::2], (20, 3301, 40)])
def test_integers_do_not_saturate(load, left, right, m, k, n):
    weights = {"w": integers(right, k, n), "z": integers(right, n)}
    x = integers(left, m, k), integers(left)
    x[0][0], weights["w"][:, 0] = np.iinfo(left).max, np.iinfo(right).max

    def layer(ws, x):
        centred = lambda q, zero: q.astype(np.int32) - zero.astype(np.int32)  # noqa: E731
        return centred(*x) @ centred(ws["w"], ws["z"])

    model, text = load(layer, weights, x)
    assert "pjrtctx_kernel_matmul" in text
    np.testing.assert_array_equal(model.run(x), layer(weights, x), strict=True)


@pytest.mark.parametrize("zero_shape", [None, (), (13, 1)])
@pytest.mark.parametrize(("left", "right"), [("int8", "uint8"), ("uint8", "int8")])
def test_integers_with_any_zero_points_on_the_left_alone(load, left, right, zero_shape):
    weights = {"w": integers(right, 67, 130)}
    x = integers(left, 13, 67), integers(left, *zero_shape or ())

    def layer(ws, x):
        a, zero = (each.astype(np.int32) for each in x)
        return (a if zero_shape is None else a - zero) @ ws["w"].astype(np.int32)

    model, text = load(layer, weights, x)
    assert "pjrtctx_kernel_matmul" in text
    assert ("tensor<13x68xui8>" in text) == (HAS_QUADS and not zero_shape)
    np.testing.assert_array_equal(model.run(x), layer(weights, x), strict=True)


@pytest.mark.parametrize("in_place", [False, True])
def test_integers_at_the_edge_of_saturation(cpu, load, in_place):
    edges = np.int8([-128, -127, -65, -64, -63, -1, 0, 1, 2, 63, 64, 65, 127])
    w = np.zeros((1700, len(edges) ** 2), np.int8)  # most rows of which need no second pass
    w[2:4] = w[1600:1602] = np.reshape(np.meshgrid(edges, edges), (2, -1))
    x = np.tile(np.uint8([[255, 255], [255, 0], [0, 255]]), 850)

    def layer(ws, x):
        return x.astype(np.int32) @ ws["w"].astype(np.int32)

    model, text = load(layer, {"w": w}, x, in_place and cpu.put({"w": w}))
    assert "pjrtctx_kernel_matmul" in text
    np.testing.assert_array_equal(model.run(x), layer({"w": w}, x), strict=True)


EPILOGUES = {
    "silu": nn.silu,
    "gelu": nn.gelu,
    "exact gelu": lambda y: nn.gelu(y, approximate=False),
    "erf": lambda y: y * (lax.erf(y / np.float32(2**0.5)) + 1) * 0.5,
    "hard swish": nn.hard_swish,
    "leaky": nn.leaky_relu,
    "clamp": lambda y: jnp.round(jnp.clip(y, -2.5, 6)),
    "logistic": lambda y: 1 - nn.sigmoid(y),
    "by row": lambda y: jnp.exp(-abs(y)) / np.arange(1, 14, dtype="f")[:, None],
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_epilogues(load, name):
    weights, x = {"w": np.eye(37, dtype="f")}, floats(13, 37) * 4
    x[0], x[1, :6] = np.nan, [0, 1e-20, 99, -99, 1e15, -1e15]
    model, text = load(lambda ws, x: EPILOGUES[name](x @ ws["w"]), weights, x)
    assert text.split("pjrtctx_kernel_matmul")[1].split("return")[0].count("stablehlo.") == 0
    np.testing.assert_allclose(model.run(x), EPILOGUES[name](x), rtol=2e-6, atol=2e-6)


def test_stacked_weights_and_constants_get_the_kernel_too(load):
    weights, constant, x = {"w": floats(3, 96, 96) / 9}, floats(96, 96, seed=1) / 9, floats(5, 96)

    def function(ws, x):
        return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, ws["w"])[0] @ constant

    model, text = load(function, weights, x)
    assert text.count("pjrtctx_kernel_matmul") == 2
    assert "dynamic_slice" not in text
    assert held_bytes(model) == weights["w"].nbytes + constant.nbytes
    np.testing.assert_allclose(model.run(x), jax.jit(function)(weights, x), atol=1e-5)


def test_threads_share_the_pool(load):
    weights, inputs = {"w": floats(256, 256)}, floats(40, 64, 256)
    model, _ = load(lambda ws, x: x @ ws["w"], weights, inputs[0])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(model.run, inputs))
    np.testing.assert_allclose(results, inputs.astype(np.float64) @ weights["w"], atol=2e-4)
