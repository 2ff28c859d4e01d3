"""The forms that are written for accelerators, run on the CPU and compared with ONNX Runtime."""

import numpy as np
import pytest
from oracles import onnx_runtime
from support import REPOSITORY, floats

from pjrtctx import CompileOptions

RANDOM = np.random.default_rng(0)
CASES = [
    ("ConvInteger<pads = [1, 2, 0, 1], strides = [2, 1]>(x, w, a, b)", (6, 32, 3, 3)),
    ("ConvInteger<group = 2, dilations = [2, 1]>(x, w, a)", (6, 16, 2, 3)),
    ('ConvInteger<group = 32, auto_pad = "SAME_UPPER", strides = [2, 2]>(x, w)', (32, 1, 3, 3)),
    ("MatMulInteger(x, w, a, b)", (9, 5)),
    ("MatMulInteger(x, w, , each)", (9, 5)),
]


@pytest.mark.parametrize("kind", ["uint8", "int8"])
@pytest.mark.parametrize(("node", "shape"), CASES)
def test_products_of_bytes(cpu, written, as_for_cuda, node, shape, kind):
    def octets(*shape):
        return RANDOM.integers(0, 256, shape, "u1").view(kind)

    text = f"g ({kind}[n, 32, h, 9] x) => (int32[] y) {{ y = {node} }}"
    path = written(text, w=octets(*shape), a=octets(), b=octets(), each=octets(5))
    model, feeds = cpu.load(path), [{"x": octets(n, 32, h, 9)} for n, h in ((1, 5), (3, 8), (2, 7))]
    for feed, (wanted,) in zip(feeds, onnx_runtime(path, feeds), strict=True):
        np.testing.assert_array_equal(model.run(**feed), wanted, strict=True)


@pytest.mark.parametrize("rows", [1, 3])
def test_a_product_with_nibbles(cpu, written, as_for_cuda, rows):
    text = f"""g (float[1, {rows}, 70] x) => (float[] y) {{
        y = com.microsoft.MatMulNBits<K = 70, N = 60000, bits = 4, block_size = 32>(x, w, scales)
    }}"""
    path = written(text, w=RANDOM.integers(0, 256, (60000, 3, 16), "u1"), scales=floats(180000))
    feed = {"x": floats(1, rows, 70)}
    ((wanted,),) = onnx_runtime(path, [feed])
    np.testing.assert_allclose(cpu.load(path).run(**feed), wanted, atol=1e-4, strict=True)


@pytest.mark.parametrize("batch", [1, 3])
def test_a_cache_that_is_read_where_it_lies(cpu, written, monkeypatch, tmp_path, batch):
    monkeypatch.setattr(cpu._backend.target, "passes", ("hoist",))  # as on an accelerator
    text = """g (float[b, 2, past, 8] old, float[b, 2, 1, 8] new, float[b, 2, 3, 512] q)
              => (float[] y, float[b, 2, all, 8] keys) {
        keys = Concat<axis = 2>(old, new)
        turned = Transpose<perm = [0, 1, 3, 2]>(keys)
        scaled = MatMul(q, w)
        y = MatMul(scaled, turned)
    }"""
    path = written(text, w=floats(512, 8) / 20)
    model = cpu.load(path, options=CompileOptions(dump_to=tmp_path / "dump"))
    feed = {"old": floats(batch, 2, 5, 8), "new": floats(batch, 2, 1, 8)}
    feed["q"] = floats(batch, 2, 3, 512)
    ((wanted, _),) = onnx_runtime(path, [feed])
    np.testing.assert_allclose(model.run(**feed)[0], wanted, atol=1e-5, strict=True)
    assert "transpose" not in next((tmp_path / "dump").rglob("*final.mlir")).read_text()


@pytest.mark.parametrize("name", ["layer-norm-overflow", "rms-norm", "sum-overflow"])
def test_a_norm_that_is_spelled_out_does_not_overflow(cpu, as_for_cuda, name):
    folder = REPOSITORY / f"tests/data/onnx/wrong/float16-{name}"
    with np.load(folder / "case.npz") as case:
        y = cpu.load(folder / "model.onnx").run(case["in_x"])
        np.testing.assert_allclose(y, case["out_y"], atol=2e-2, strict=True)


def test_a_float32_result_of_a_narrow_operator_keeps_its_type(cpu, written, as_for_cuda):
    text = """g (float16[2, 8] x) => (float16[] y, float[] mean) {
        y, mean = LayerNormalization(x, scale)
    }"""
    _, mean = cpu.load(written(text, scale=np.ones(8, "f2"))).run(x := floats(2, 8).astype("f2"))
    np.testing.assert_allclose(mean, x.mean(1, "f", keepdims=True), rtol=1e-6, strict=True)
