"""The edges of operators: what ONNX Runtime answers there, and where it refuses to."""

import numpy as np
import pytest
from oracles import onnx_runtime
from support import floats, held_bytes

import pjrtctx

F, H, I32, I64 = np.float32, np.float16, np.int32, np.int64
BIG, LARGE = H([[300, 1, 2, 3]]), np.full((1, 2, 20, 20), 300, H)
ONES, CELL = np.ones(8, F), {"w": floats(1, 12, 2), "r": floats(1, 12, 3)}
LOOP_BODY = """<body = b (int64 i, bool go, float s) => (bool more, float next) {
    next = Add(s, s)  more = Less(next, limit) }>"""

# The opset, the nodes, the input `x` and the initializers.
ANSWERED = [
    (10, "y = ArgMax<axis = 0, keepdims = 0>(x)", floats(0, 0, 3), {}),
    (13, "y, i = MaxPool<kernel_shape = [3, 3]>(x)", floats(1, 2, 7, 2), {}),
    *((opset, "y = QuantizeLinear(x, s)", H([0.25, 1.25]), {"s": H(0.1)}) for opset in (21, 23)),
    (13, "s = Mul(x, x)  y = Cast<to = 1>(s)", BIG, {}),
    (13, "s = Mul(x, x)  t = Transpose(s)  y = Sqrt(t)", BIG, {}),
    (13, "s = Mul(x, x)  t = Cast<to = 10>(s)  y = Sqrt(t)", BIG, {}),
    (13, "y = GlobalLpPool(x)", LARGE, {}),
    (18, "y = LpPool<kernel_shape = [2, 2]>(x)", LARGE, {}),
    (13, "y = Mean(x, x, x)", H([4e4]), {}),
    (13, "y = Clip(x)", H([np.inf, -np.inf, 1]), {}),
    (7, "y = Clip<min = 0.0>(x)", F([np.inf, -np.inf]), {}),
    (13, "y = Clip(x, nan, nan)", F([1, -2]), {"nan": F(np.nan)}),
    (13, "y = ReduceMean(x)", I32([2**31 - 1, 2**31 - 3]), {}),
    (13, "y = ReduceMean(x)", I32([-3, -4]), {}),
    (13, "y = ReduceMean(x)", F([]), {}),
    (13, "y = ReduceL2(x)", I32([2**24 + 1, 0]), {}),
    (13, "y = ReduceSum(x)", I32([2**31 - 1, 5]), {}),
    (13, "y = Pow(x, e)", F([-1]), {"e": I64([2**24 + 1])}),
    (13, "y = Pow(x, e)", I32([2, -1, -1]), {"e": I32([-1, -2, -3])}),
    (13, "d = Div(x, k)  t = Transpose(d)  y = Cast<to = 7>(t)", F([41, 82, 164]), {"k": F(41)}),
    (13, "m = MatMul(x, w)  d = Div(m, k)  y = Round(d)", np.arange(256, dtype=F).reshape(4, 64) * 20.5, {"w": np.eye(64, dtype=F), "k": F(41)}),
    (13, "y = QuantizeLinear(x, s)", (np.arange(200, dtype=F) + 0.5) * 41, {"s": F(41)}),
    (13, "v, y = TopK<largest = 0>(x, k)", F([0, -0.0, np.nan, 0, 1]), {"k": I64([4])}),
    (11, "y = AveragePool<kernel_shape = [4], strides = [3], count_include_pad = 1>(x)", floats(1, 2, 3), {}),
    (13, "y = MaxPool<kernel_shape = [4], strides = [3]>(x)", floats(1, 2, 3), {}),
    (13, "y = Resize<nearest_mode = \"round_prefer_ceil\">(x, , , s)", np.arange(14, dtype=F), {"s": I64([19])}),
    (13, "a, y = GRU<hidden_size = 4>(x, w, r, , n, h)", floats(3, 2, 2), {"w": CELL["w"], "r": floats(1, 12, 4), "n": I32([0, 2]), "h": floats(1, 2, 4)}),
    (13, f"y = Loop(, , x) {LOOP_BODY}", F(1), {"limit": F(99)}),
]  # fmt: skip
REFUSED = [
    (13, "y = BatchNormalization(x, s, s, s, s)", floats(2, 1, 3), {"s": ONES}),
    (13, "y = InstanceNormalization(x, s, s)", floats(2, 1, 3), {"s": ONES}),
    (17, "y = LayerNormalization(x, s)", floats(2, 1), {"s": ONES}),
    (23, "y = RMSNormalization(x, s)", floats(2, 1), {"s": ONES}),
    (21, "y = com.microsoft.SkipLayerNormalization(x, x, s)", floats(1, 2, 1), {"s": ONES}),
    (13, "y = Gemm(x, w, c)", floats(1, 3), {"w": floats(3, 2), "c": floats(4, 2)}),
    (13, "y = LSTM<hidden_size = 3>(v, w, r, , x)", I32([5]), CELL | {"v": floats(4, 1, 2)}),
    (13, "y = ReverseSequence(v, x)", I64([5]), {"v": floats(4, 1)}),
    (13, "y = Mod(n, x)", I32([1, 0]), {"n": I32(7)}),
    (21, "y, m = com.microsoft.EmbedLayerNormalization(x, , t, t, , s, s)", I32([[-1]]), {"t": floats(9, 8), "s": ONES}),
    (13, "y, z = Split(x)", floats(5), {}),
    (18, "y, b, c, d = Split<num_outputs = 4>(x)", floats(5), {}),
    (13, 'y = Pad<mode = "reflect">(x, p)', floats(3), {"p": I64([0, 3])}),
    (13, "y = MaxPool<kernel_shape = [5]>(x)", floats(1, 1, 2), {}),
    (13, "y = ScatterND(x, i, u)", floats(3, 4), {"i": I64([[0]]), "u": floats(1, 1)}),
]  # fmt: skip


@pytest.fixture
def prepared(written):
    def prepared(opset, nodes, x, initializers):
        kind = {"float32": "float"}.get(x.dtype.name, x.dtype.name)
        path = written(f"g ({kind}[] x) => (y) {{ {nodes} }}", opset, **initializers)
        return path, {"x": np.asarray(x)}

    return prepared


@pytest.mark.parametrize("case", ANSWERED, ids=lambda case: case[1][:40])
def test_an_edge_has_onnx_runtimes_answer(accelerator_or_cpu, prepared, case):
    path, feed = prepared(*case)
    if accelerator_or_cpu.target != "cpu" and case[1].startswith("s = Mul"):
        pytest.skip("an accelerator narrows float16 after each node")
    ((wanted,),) = onnx_runtime(path, [feed])
    actual = accelerator_or_cpu.load(path).run(**feed)
    np.testing.assert_allclose(actual, wanted, 2e-3 * (wanted.dtype.kind == "f"), strict=True)


@pytest.mark.parametrize("case", REFUSED, ids=lambda case: case[1][:40])
def test_where_onnx_runtime_raises_there_is_no_answer(accelerator_or_cpu, prepared, case):
    path, feed = prepared(*case)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        onnx_runtime(path, [feed])
    with pytest.raises(pjrtctx.Error, match="node 'y'"):
        accelerator_or_cpu.load(path).run(**feed)


def test_float16_weights_stay_in_float16(agrees, written):
    weights = {"k": H(floats(64, 32, 3, 3) / 9), "w": H(floats(64, 512) / 9)}
    text = """g (float16[1, 32, 9, 9] x) => (float16[] y) {
        c = Conv(x, k)  t = Transpose<perm = [0, 2, 3, 1]>(c)  y = MatMul(t, w)
    }"""
    model = agrees(written(text, **weights), {"x": H(floats(1, 32, 9, 9))}, tolerance=2e-3)
    assert held_bytes(model) == sum(each.nbytes for each in weights.values())


def test_a_negative_bin_has_the_phase_that_vocoders_were_trained_with(cpu, written):
    path = written("g (float[1, 8] x) => (float[] y) { y = STFT(x, n, , n) }", n=np.int64(8))
    real, imaginary = cpu.load(path).run(np.float32([[-3, -1] * 4]))[0, 0].T
    np.testing.assert_allclose(real, [-16, 0, 0, 0, -8], atol=1e-9)
    assert (np.where(real < 0, imaginary, real) > 0).all()


@pytest.mark.parametrize("kind", ["MaxPool", "AveragePool"])
def test_a_large_pool(agrees, written, kind):
    node = f"{kind}<kernel_shape = [9, 7], strides = [1, 2], pads = [4, 3, 2, 1], ceil_mode = 1>"
    path = written(f"g (float[1, 2, h, w] x) => (float[] y) {{ y = {node}(x) }}")
    agrees(path, *({"x": floats(1, 2, *sizes)} for sizes in ((12, 9), (7, 20), (6, 17))))


def test_concat_counts_empty_inputs_when_a_varying_one_is_empty_too(agrees, written):
    text = """g (float[2, n] x, float[3, m] z) => (float[] y) {
        cut = Slice(x, two, end, one)  y = Concat<axis = 0>(cut, z)
    }"""
    path = written(text, two=I64([2]), end=I64([99]), one=I64([1]))
    agrees(path, *({"x": floats(2, n), "z": floats(3, n - 2)} for n in (5, 7, 2)))
