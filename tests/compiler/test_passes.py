"""Small random programs must give the same results with the passes as without."""

import gc
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from support import WHOLE, executables, floats, held_bytes

from pjrtctx import CompileOptions, export
from pjrtctx._compiler.optimize import outline
from pjrtctx._targets.cpu import Cpu

WITHOUT_KERNELS = tuple(name for name in Cpu.passes if name != "kernels")
sizes = st.sampled_from([1, 2, 3, 7, 16, 17, 32, 40, 64, 70, 150])


class Network:
    """Makes weights as a function asks for them, the first time that it is traced."""

    def __init__(self, draw):
        self.draw, self.weights = draw, {"unused": floats(1)}

    def weight(self, *shape):
        name = f"w{len(self.weights)}"
        self.weights[name] = floats(*shape, seed=len(self.weights)) / np.float32(
            max(shape, default=1) ** 0.5
        )
        return lambda weights: weights[name]

    def choose(self, *choices):
        return self.draw(st.sampled_from(choices))


def product(net, shape):
    n, k = net.draw(sizes), shape[-1]
    w, turned, other = net.weight(k, n), net.weight(n, k), net.weight(k, n)
    square, heads = net.weight(k, k), net.weight(*shape[:1], k, n)
    forms = [
        lambda ws, x: x @ w(ws),
        lambda ws, x: x @ turned(ws).T,
        lambda ws, x: x @ (w(ws) * 2 + jnp.tanh(other(ws))),
        lambda ws, x: jnp.einsum("nk,...k->n...", turned(ws), x),
        lambda ws, x: x @ square(ws) @ square(ws),
        lambda ws, x: x @ w(ws) @ w(ws).T + w(ws).sum(),
        lambda ws, x: x @ w(ws)[:, : n // 2 + 1],
        lambda ws, x: x @ square(ws) + x,
        lambda ws, x: x @ (w(ws) * 9).astype(np.int8).astype(np.float32),
    ]
    if len(shape) == 3:
        forms += [
            lambda ws, x: x @ heads(ws),
            lambda ws, x: x @ x.mT / k,
            lambda ws, x: x.mT @ x / 9,
        ]
    return net.choose(*forms)


def convolution(net, shape):
    if len(shape) < 3:
        return product(net, shape)
    spatial, choose = len(shape) - 2, net.choose
    axes = "HW"[:spatial]
    layout, stored = choose(f"NC{axes}", f"N{axes}C"), choose(f"OI{axes}", f"{axes}IO")
    channels = shape[layout.index("C")]
    groups = choose(1, 1, channels, 2 if channels % 2 == 0 else 1)
    extents = {"O": groups * choose(1, 3, 16, 20), "I": channels // groups}
    kernel = net.weight(*(extents.get(axis) or choose(1, 2, 3) for axis in stored))
    each = lambda *choices: [choose(*choices) for _ in axes]  # noqa: E731
    convolve = partial(
        lax.conv_general_dilated,
        window_strides=each(1, 1, 2),
        padding=each((0, 0), (1, 1), (2, 2), (0, 3), (3, -1)),
        lhs_dilation=each(1, 1, 1, 1, 2),
        rhs_dilation=each(1, 1, 2),
        dimension_numbers=(layout, stored, layout),
        feature_group_count=groups,
    )
    per_channel = [extents["O"] if axis == "C" else 1 for axis in layout]
    mean, variance, normalizes = net.weight(*per_channel), net.weight(*per_channel), choose(0, 1, 1)

    def layer(ws, x):
        y = convolve(x, kernel(ws) / 3)
        return (y - mean(ws)) / jnp.sqrt(variance(ws) ** 2 + 1) * 1.5 if normalizes else y

    return layer


def other(net, shape):
    axis, order = (
        net.draw(st.integers(0, len(shape) - 1)),
        net.draw(st.permutations(range(len(shape)))),
    )
    bias, whole, square = (
        net.weight(shape[-1]),
        net.weight(*shape),
        net.weight(shape[-1], shape[-1]),
    )
    along = net.weight(*(size if at == axis else 1 for at, size in enumerate(shape)))
    window = [2 if at == axis else 1 for at in range(len(shape))]
    return net.choose(
        lambda ws, x: jnp.maximum(x + bias(ws), 0),
        lambda ws, x: jax.nn.relu(x) + x,
        lambda ws, x: x * along(ws) + along(ws),
        lambda ws, x: along(ws) - x,
        lambda ws, x: x + whole(ws),
        lambda ws, x: x.transpose(order),
        lambda ws, x: jnp.concatenate([x, lax.slice_in_dim(x, 0, 1, axis=axis)], axis),
        lambda ws, x: jnp.pad(x, [(size - 1, 0) for size in window]),
        lambda ws, x: lax.reduce_window(x, -np.inf, lax.max, window, window, "SAME"),
        lambda ws, x: lax.fori_loop(
            0, 3, lambda i, x: jnp.tanh(x @ square(ws).T + i * bias(ws)), x
        ),
        lambda ws, x: lax.cond(
            x.size % 2 == jnp.ndim(x) % 2 + 0 * x.sum(),
            lambda: x @ (square(ws) / 2),
            lambda: x - bias(ws),
        ),
        lambda ws, x: (
            export.host_call("double", x, x) + export.host_call("double", bias(ws), bias(ws))
        ),
    )


@st.composite
def programs(draw, kinds, shapes):
    net, x, layers = Network(draw), floats(*draw(shapes)), []
    current = x
    for kind in [kinds[0], *draw(st.lists(st.sampled_from(kinds), max_size=4))]:
        layer = kind(net, current.shape)
        following = jax.eval_shape(layer, net.weights, current)
        if 0 < following.size < 50_000:
            layers.append(layer)
            current = following
    returned, tapped = net.choose(*net.weights), net.choose(*range(5))

    def function(weights, x):
        history = [x]
        for layer in layers:
            history.append(layer(weights, history[-1]))
        return history[-1], history[tapped:][:1], weights[returned], weights[returned] * 2

    return function, net.weights, x


def assert_passes_change_nothing(platform, path, program, sharing, passes):
    function, weights, x = program
    export.save(function, path, weights, x, platforms=["cpu"])
    calls = []
    load = partial(platform.load, path, callbacks={"double": lambda x: calls.append(1) or x * 2})
    expected = load(weights=weights, options=CompileOptions(optimize=False)).run(x)
    count = len(calls)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Cpu, "passes", passes)
        model = load(weights=platform.put(weights) if sharing else weights)
    for _ in range(2):
        for pair in zip(*map(jax.tree.leaves, (model.run(x), expected)), strict=True):
            np.testing.assert_allclose(
                *pair, rtol=0, atol=1e-4 * max(1, abs(pair[1]).max()), strict=True
            )
    assert len(calls) == 3 * count


matrix_shapes = st.tuples(st.sampled_from([1, 3]), sizes, sizes).flatmap(
    lambda shape: st.sampled_from([shape, shape[1:], shape[2:]])
)
image_shapes = st.lists(st.sampled_from([1, 2, 5, 8, 13]), min_size=3, max_size=4)
either_passes = st.sampled_from([Cpu.passes, Cpu.passes, WITHOUT_KERNELS])


@settings(max_examples=100 if WHOLE else 10)
@given(programs([product, other, other], matrix_shapes), st.booleans(), either_passes)
def test_products(cpu, tmp_path, program, sharing, passes):
    assert_passes_change_nothing(cpu, tmp_path / "m", program, sharing, passes)


@settings(max_examples=100 if WHOLE else 10)
@given(programs([convolution, other, other], image_shapes), st.booleans(), either_passes)
def test_convolutions(cpu, tmp_path, program, sharing, passes):
    assert_passes_change_nothing(cpu, tmp_path / "m", program, sharing, passes)


def test_work_on_weights_leaves_calls_and_loops(load):
    @jax.jit
    def step(w, x):
        return x * jnp.cos(w)

    weights, x = {"w": floats(9)}, floats(9)
    model, text = load(
        lambda ws, x: lax.fori_loop(0, 3, lambda _, x: step(ws["w"], x), x), weights, x
    )
    assert "cosine" not in text
    np.testing.assert_allclose(model.run(x), x * np.cos(weights["w"]) ** 3, rtol=1e-5)


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_weights_do_not_grow(load, dtype):
    weights = {"q": floats(256, 256).astype(dtype), "s": floats(256), "tied": floats(256, 256)}

    def function(ws, x):
        tied = ws["tied"][x.argmax()] @ ws["tied"].T
        return (
            x @ (ws["q"].astype(np.float32) * ws["s"]) + jnp.exp(jnp.tile(ws["s"], (99, 1))) + tied
        )

    model, _ = load(function, weights, floats(256))
    assert held_bytes(model) <= 1.01 * sum(array.nbytes for array in weights.values())


def test_a_network_is_transposed_once_and_its_normalisation_folded(load):
    weights = {"a": floats(16, 3, 3, 3), "b": floats(16, 16, 3, 3), "v": abs(floats(16, 1, 1))}

    def function(ws, x):
        x = jax.nn.relu(lax.conv(x, ws["a"], (1, 1), "SAME") / jnp.sqrt(ws["v"] + 1e-5))
        x = lax.reduce_window(x, -np.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
        return lax.conv(x, ws["b"], (1, 1), "SAME") + x

    model, text = load(function, weights, image := floats(1, 3, 8, 8))
    np.testing.assert_allclose(model.run(image), function(weights, image), rtol=1e-4, atol=1e-2)
    assert text.count("stablehlo.transpose") == 1  # the first kernel reads the image as it lies
    assert "divide" not in text


def test_axes_of_size_one_do_not_part_a_convolution_from_its_activation(load):
    weights = {"w": floats(24, 16, 5, 1), "b": floats(24, 1)}

    def function(ws, x):
        y = lax.conv(x.mT[..., None], ws["w"], (1, 1), "VALID")
        return jnp.tanh(y[..., 0] / 16 + ws["b"]).mT

    model, text = load(function, weights, x := floats(2, 40, 16))
    np.testing.assert_allclose(model.run(x), function(weights, x), atol=1e-5)
    assert "stablehlo.tanh" not in text


def test_a_zero_divisor_is_not_folded(load):
    weights, image = (
        {"k": floats(2, 1, 1, 1), "s": np.float32([0, 2]).reshape(2, 1, 1)},
        floats(1, 1, 2, 2),
    )
    model, _ = load(
        lambda ws, x: jnp.tanh(lax.conv(x, ws["k"], (1, 1), "SAME") / ws["s"]), weights, image
    )
    np.testing.assert_array_equal(model.run(image)[0, 0], np.sign(image[0, 0] * weights["k"][0, 0]))


def test_a_reducer_keeps_what_it_computes_from_constants(load):
    def function(ws, x):
        scaled = x * ws["w"] * jnp.power(2.0, 0.5)
        return scaled.at[np.array([1])].apply(lambda value: value / jnp.power(2.0, 0.5))

    model, _ = load(function, weights := {"w": floats(4)}, x := floats(4))
    np.testing.assert_allclose(model.run(x), function(weights, x), rtol=1e-6)


def test_originals_are_freed_but_never_the_callers(cpu, load, monkeypatch):
    weights, x, uploaded = {"w": floats(64, 64)}, floats(64), []
    function, put = (lambda ws, x: x * jnp.sin(ws["w"])), cpu._backend.put
    monkeypatch.setattr(
        cpu._backend, "put", lambda *args: uploaded.append(put(*args)) or uploaded[-1]
    )
    model, _ = load(function, weights, x)
    original = weakref.ref(uploaded.pop())
    gc.collect()
    assert original() is None

    own = cpu.put(weights)
    first, second = (load(function, weights, x, own)[0] for _ in range(2))
    assert executables(first)[0]._weights[0][1] is executables(second)[0]._weights[0][1]
    np.testing.assert_array_equal(own["w"], weights["w"])
    del own["w"]
    np.testing.assert_array_equal(first.run(x), model.run(x))


def test_an_infinite_scale_gives_infinity_and_not_nan(load):
    weights = {"k": floats(16, 3, 3, 3), "v": np.zeros((16, 1, 1), "f"), "b": floats(16, 1, 1)}

    def function(ws, x):
        return (lax.conv(x, ws["k"], (1, 1), "SAME") - ws["b"]) * lax.rsqrt(ws["v"])

    model, _ = load(function, weights, image := floats(1, 3, 8, 8))
    np.testing.assert_array_equal(model.run(image), function(weights, image))


def test_a_convolution_with_one_output_channel_keeps_its_size(load):
    weights, image = {"k": floats(1, 512, 3, 3)}, floats(1, 512, 5, 5)
    model, _ = load(lambda ws, x: lax.conv(x, ws["k"], (1, 1), "SAME"), weights, image)
    assert held_bytes(model) == weights["k"].nbytes
    expected = lax.conv(image, weights["k"], (1, 1), "SAME")
    np.testing.assert_allclose(model.run(image), expected, atol=1e-3)


def test_a_long_program_is_cut_into_functions(cpu, tmp_path):
    weights, x, seen = list(floats(12, 8, 8) / 3), floats(2, 8), []

    def function(ws, x, tap=lambda x: export.tap("seen", x)):
        first = x
        for w in ws:
            x = lax.fori_loop(0, 2, lambda _, x, w=w: jnp.tanh(x @ w + 1), x) + first * 2
            tap(x)
            x = jnp.abs(x * 1j + 1)
            for _ in range(outline.LONG_PROGRAM // len(ws) + 1):
                x = (x - first) / 2  # Whatever reads an argument counts as a step.
        return x, first

    export.save(function, tmp_path / "m", weights, x)
    model, expected = cpu.load(tmp_path / "m", weights=weights, callbacks={"seen": seen.append}), []
    np.testing.assert_allclose(model.run(x), function(weights, x, expected.append), atol=1e-4)
    np.testing.assert_allclose(seen, expected, atol=1e-4)


@pytest.mark.parametrize("rows", [slice(0, 1), slice(37, 40), slice(None)])
def test_only_the_rows_that_are_kept_are_computed(load, rows):
    def layer(ws, x):
        q, k, v = ((x @ w).reshape(2, 40, 4, 16) for w in ws[:3])
        shares = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) + ws[4])
        y = jnp.einsum("bhqk,bkhd->bqhd", shares, v).reshape(x.shape)
        return jax.nn.gelu(jax.nn.standardize(x + y) @ ws[3])[:, rows]

    weights = [
        floats(*n, seed=at) / 8 for at, n in enumerate([(64, 64)] * 3 + [(64, 96), (40, 40)])
    ]
    x = floats(2, 40, 64, seed=9)
    model, program = load(layer, weights, x)
    np.testing.assert_allclose(model.run(x), layer(weights, x), atol=1e-5)
    assert ("2x40x96x" in program) == (rows == slice(None))


def test_rows_that_something_else_reads_are_all_computed(load):
    def layer(ws, x):
        y = jnp.tanh(x @ ws[0])
        return y[:1] + y[-1:], (jnp.cumsum(y, 0) @ ws[0])[5:6], (y.T @ x)[:2]

    weights, x = [floats(64, 64) / 8], floats(64, 64, seed=1)
    for pair in zip(load(layer, weights, x)[0].run(x), layer(weights, x), strict=True):
        np.testing.assert_allclose(*pair, atol=1e-4)
