"""Statically quantised models, whose sums of bytes must be exact."""

from functools import partial

import numpy as np
import onnx
import pytest
import zoo
from onnx_models import Graph
from oracles import onnx_runtime
from support import floats

from pjrtctx import CompileOptions

F32 = np.float32
QUANTIZATIONS = {
    "default": {},
    "by channel": {"per_channel": True},
    "symmetric": {"extra_options": {"ActivationSymmetric": True, "DedicatedQDQPair": True}},
    "float weights": {"extra_options": {"AddQDQPairToWeight": True, "QuantizeBias": False}},
}


@pytest.fixture(params=["interpreted", "compiled", "ranged"])
def run(request, cpu, tmp_path, monkeypatch):
    """Returns a model's results for one picture."""
    monkeypatch.setenv("PJRTCTX_EXECUTOR", request.param.replace("ranged", "compiled"))
    monkeypatch.setenv("PJRTCTX_POISON_PADDING", "all")

    def run(data, x):
        model, bounds = onnx.load_from_string(data), {}
        sizes = model.graph.input[0].type.tensor_type.shape.dim
        for axis in (0, 2, 3) if request.param == "ranged" else ():
            sizes[axis].dim_param, bounds[f"n{axis}"] = f"n{axis}", [x.shape[axis] + 3]
        (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
        return cpu.load(tmp_path / "model.onnx", buckets=bounds).run(x)

    return run


def requantized(g, x, scale, zero):
    return g("DequantizeLinear", g("QuantizeLinear", x, F32(scale), zero), F32(scale), zero)


@pytest.mark.parametrize(
    ("inputs", "outputs", "taps", "groups", "stride"),
    [
        (3, 40, 7, 1, 2),
        (18, 33, 3, 1, 1),
        (64, 64, 1, 1, 1),
        (40, 40, 3, 40, 1),
        (40, 40, 5, 40, 2),
        (20, 20, 4, 20, 3),
        (16, 32, 3, 4, 1),
    ],
)
@pytest.mark.parametrize(("image", "weights"), [("i1", "i1"), ("u1", "u1")])
def test_integer_sums_are_exact(run, inputs, outputs, taps, groups, stride, image, weights):
    """With scales that are powers of two, float32 is exact too, so every bit must agree."""
    g, random, limits = Graph({}), np.random.default_rng(0), np.iinfo(weights)
    zero = np.array(np.iinfo(image).min + 100, image)
    w = random.integers(
        limits.min, limits.max + 1, (outputs, inputs // groups, taps, taps), weights
    )
    zeros = random.integers(120, 136, outputs).astype(weights) * (weights == "u1")
    scales = (2.0 ** random.integers(-9, -6, outputs)).astype(F32)
    w, bias = g("DequantizeLinear", w, scales, zeros, axis=0), np.rint(floats(outputs) * 8) / 8
    how = {"group": groups, "strides": [stride] * 2, "pads": [taps // 2] * 4}
    y = requantized(g, g("Conv", requantized(g, "x", 1 / 32, zero), w, bias, **how), 1 / 8, zero)
    pooled = g("MaxPool", y, kernel_shape=[3, 3], pads=[1] * 4)
    y = requantized(g, g("Add", y, requantized(g, pooled, 1 / 8, zero)), 1 / 4, zero)
    x = floats(2, inputs, 45, 43) * 2
    model = g.serialize({"x": x}, [y])
    np.testing.assert_array_equal(run(model, x), onnx_runtime(model, [{"x": x}])[0][0])


def network(x):
    g = Graph({})

    def conv(x, *shape, **how):
        w = floats(*shape, seed=len(g.nodes)) / F32(np.prod(shape[1:]) ** 0.5)
        return g("Conv", x, w, floats(shape[0]) / 9, pads=[shape[-1] // 2] * 4, **how)

    y = g("MaxPool", g("Relu", conv("x", 32, 3, 3, 3)), kernel_shape=[2, 2], strides=[2, 2])
    inner = g("Clip", conv(conv(y, 96, 32, 1, 1), 96, 1, 3, 3, group=96), F32(0), F32(6))
    y = g("Relu", g("Add", y, conv(inner, 32, 96, 1, 1)))
    rows = g("MatMul", g("Transpose", y, perm=[0, 2, 3, 1]), floats(32, 48) / 6)
    y = g("Gemm", g("Flatten", g("GlobalAveragePool", y)), floats(10, 32), floats(10), transB=1)
    return g.serialize({"x": x}, [rows, y])


@pytest.mark.parametrize("options", QUANTIZATIONS.values(), ids=QUANTIZATIONS)
def test_a_model_from_quantize_static(run, options):
    """A result may be a step off where another was a hair from a tie, so only a few are."""
    x = floats(2, 3, 40, 44)
    model = zoo.quantized(network(x), {"x": x}, **options)
    for ours, theirs in zip(run(model, x), onnx_runtime(model, [{"x": x}])[0], strict=True):
        assert abs(ours - theirs).max() < 0.02 * np.ptp(theirs)
        assert ours.size < 100 or (ours != theirs).mean() < 0.02


def test_only_bytes_lie_between_the_layers(cpu, tmp_path):
    x, options = floats(1, 3, 40, 44), CompileOptions(dump_to=tmp_path)
    (tmp_path / "model.onnx").write_bytes(zoo.quantized(network(x), {"x": x}))
    cpu.load(tmp_path / "model.onnx", options=options).run(x)
    program = next(tmp_path.rglob("*-final.mlir")).read_text()
    assert "1x20x22x96xui8" in program
    assert "1x20x22x96xf32" not in program
    assert "stablehlo.convolution" not in program


def test_signed_bytes_that_are_returned_stay_signed(run):
    g, zero, x = Graph({}), np.int8(-3), floats(1, 8, 64, 64)
    x[0, 0, 0, :4] = np.inf, -np.inf, 1e9, -0.25
    q = g("QuantizeLinear", "x", F32(0.5), zero)
    y = g("Add", g("DequantizeLinear", q, F32(0.5), zero), g("Cast", q, to=1))
    wanted = np.clip(np.rint(2 * x) - 3, -128, 127)
    np.testing.assert_array_equal(run(g.serialize({"x": x}, [y]), x), (wanted + 3) / 2 + wanted)


@pytest.mark.parametrize("dtype", ["i1", "u1"])
@pytest.mark.parametrize("is_centred", [False, True])
def test_padding_is_never_the_largest_integer(run, dtype, is_centred):
    g, x = Graph({}), np.rint(-abs(floats(1, 8, 50, 50)) * 9) - 1
    q = g("QuantizeLinear", "x", F32(1), np.array(100 * (dtype == "u1"), dtype))
    pool = partial(g, "MaxPool", kernel_shape=[3, 3], pads=[1] * 4)
    y = pool(g("Sub", g("Cast", q, to=1), F32(100))) if is_centred else g("Cast", pool(q), to=1)
    model = g.serialize({"x": x}, [g("Mul", y, floats(8, 1, 1))])
    np.testing.assert_array_equal(run(model, x), onnx_runtime(model, [{"x": x}])[0][0])


@pytest.mark.parametrize(("depth", "scale", "value"), [(33026, 1, 255), (8, 1e30, 0)])
def test_neither_a_sum_nor_its_factor_overflows(run, depth, scale, value):
    g, zero, x = Graph({}), np.uint8(0), np.full((1, depth, 1, 1), value, F32)
    w = g("DequantizeLinear", np.full((8, depth, 1, 1), 255, "u1"), F32(scale), zero)
    y = g("Conv", requantized(g, "x", 1, zero), w)
    model = g.serialize({"x": x}, [requantized(g, y, 2**24 if value else 1e-10, np.uint8(3))])
    np.testing.assert_array_equal(run(model, x), onnx_runtime(model, [{"x": x}])[0][0])
