"""The kernels' shortcuts must leave zeros, whole numbers and finite results as they are."""

import jax.numpy as jnp
import numpy as np
import pytest
from fuzz.layers import layer_case
from fuzz.runner import difference
from jax import lax, nn
from support import export, floats

from pjrtctx import Context, CreateOptions

LAST = "NHWC", "HWIO", "NHWC"


def convolution(ws, x):
    return lax.conv_general_dilated(x, ws[0], (1, 1), "SAME", dimension_numbers=LAST)


@pytest.mark.parametrize("faint", [0, 1e-6])
def test_a_faint_window_gets_no_residue_from_its_neighbours(load, faint):
    w, x = [abs(floats(3, 3, 32, 32))], abs(floats(1, 32, 32, 32, seed=1))
    x[:, 6:23, 5:26] *= faint
    model, _ = load(convolution, w, x)
    np.testing.assert_allclose(model.run(x), convolution(w, x), rtol=1e-4)


def test_whole_numbers_have_whole_sums(load):
    w, x = [np.rint(floats(3, 3, 32, 32) * 3)], np.rint(floats(1, 32, 32, 32, seed=1) * 3)
    np.testing.assert_array_equal(load(convolution, w, x)[0].run(x), convolution(w, x))


@pytest.mark.parametrize(("size", "stride"), [(3, 2), (5, 3), (1, 2), (4, 2)])
def test_an_infinity_stays_within_its_transposed_window(load, size, stride):
    def layer(w, x):
        edges, spread = [(size - 1, size - 1)] * 2, (stride, stride)
        return lax.conv_general_dilated(x, w[0], (1, 1), edges, spread, dimension_numbers=LAST)

    w, x = [abs(floats(size, size, 16, 16))], abs(floats(1, 8, 8, 16, seed=1))
    expected = np.array(layer(w, x))
    x[0, 1, 1, 0] = expected[0, stride : stride + size, stride : stride + size] = np.inf
    np.testing.assert_allclose(load(layer, w, x)[0].run(x), expected, rtol=1e-4)


def test_one_row_is_not_rounded_for_weights_of_four_bits(load):
    weights = {"q": np.ones((64, 4, 32), jnp.uint4), "s": np.ones((64, 4, 1), "f")}
    weights["q"][:, 0, 0], x = 0, np.ones((1, 128), "f")
    x[0, 0] = 1e5

    def layer(ws, x):
        return x @ (ws["q"].astype("f") * ws["s"]).reshape(64, 128).T

    np.testing.assert_array_equal(load(layer, weights, x)[0].run(x), np.full((1, 64), 127))


@pytest.fixture(scope="module", params=[3, 7, 16])
def many_threads(request):
    with Context() as ctx:
        yield ctx.platform("cpu", CreateOptions(threads=request.param))


@pytest.mark.sampled(6)
@pytest.mark.parametrize("seed", range(200, 224))
def test_a_random_layer_on_many_threads(many_threads, tmp_path, seed):
    assert difference(many_threads, tmp_path, layer_case(seed)[0]) is None


def test_large_layers_on_many_threads(many_threads, tmp_path):
    def layers(ws, x):
        y = lax.reduce_window(convolution(ws, x), -np.inf, lax.max, *[(1, 2, 2, 1)] * 2, "SAME")
        y = nn.standardize(y.reshape(2, -1, 64) @ ws[1]).reshape(2, -1, 3, 32)
        return nn.softmax(nn.dot_product_attention(y, y, y).reshape(2, -1, 96))

    weights, x = [floats(3, 3, 32, 64) / 9, floats(64, 96)], floats(2, 37, 41, 32, seed=1)
    model = many_threads.load(export(tmp_path / "m", layers, weights, x), weights=weights)
    np.testing.assert_allclose(model.run(x), layers(weights, x), rtol=1e-3, atol=1e-6)


def along_a_line(dilation, padding="SAME"):
    def layer(ws, x):
        names = "NWC", "WIO", "NWC"
        return lax.conv_general_dilated(x, ws[0], (1,), padding, None, (dilation,), names)

    return layer


@pytest.mark.parametrize(
    ("taps", "dilation", "padding", "outputs"),
    [(3, 1, "SAME", 32), (4, 2, "VALID", 40), (7, 12, [(72, 0)], 70), (11, 5, "SAME", 48)],
)
def test_a_long_convolution_along_a_line(load, taps, dilation, padding, outputs):
    w, x = [floats(taps, 48, outputs)], floats(2, 701, 48, seed=1)
    layer = along_a_line(dilation, padding)
    wanted = layer(w, x)
    np.testing.assert_allclose(load(layer, w, x)[0].run(x), wanted, atol=5e-6 * abs(wanted).max())


@pytest.mark.parametrize("odd", [0, 1e-6, np.inf, "whole"])
def test_a_line_keeps_its_zeros_and_its_infinities_where_they_are(load, odd):
    w, x = [np.ceil(abs(floats(7, 32, 32)))], abs(floats(1, 600, 32, seed=1))
    if odd == "whole":
        x = np.rint(9 * x)
    else:
        x[:, 201:302] *= odd
    y = load(along_a_line(3), w, x)[0].run(x)
    np.testing.assert_allclose(y, along_a_line(3)(w, x), rtol=0 if odd == "whole" else 1e-4)


@pytest.mark.parametrize("shape", [(1, 900, 900), (1, 90, 90, 70)])
def test_threads_share_one_long_reduction(many_threads, tmp_path, shape):
    def layer(ws, x):
        return x.sum((1, 2)) * ws[0], x.max((1, 2))

    weights, x = [floats(1)], abs(floats(*shape))
    model = many_threads.load(export(tmp_path / "m", layer, weights, x), weights=weights)
    np.testing.assert_allclose(model.run(x), layer(weights, x.astype(float)), rtol=1e-5)
