"""Weights that are held in fewer bits than their file has, and rows that are rounded for int4."""

import jax
import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from support import export, floats

import pjrtctx
from pjrtctx._kernels.native import INSTRUCTION_SET

pytestmark = pytest.mark.skipif(INSTRUCTION_SET is None, reason="only our kernels read these")

TIED = """g (int64[n] ids) => (float[] y, float[] whole) {
    rows = Gather(w, ids)  t = Transpose(w)  y = MatMul(rows, t)  whole = Add(w, w)
}"""


def exact_in(dtype, *shape):
    return floats(*shape).astype(dtype).astype(np.float32)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
@pytest.mark.parametrize("last", [0.5, 1 + 2**-20, 1e-44, -0.0])
def test_a_matrix_is_narrowed_only_if_every_element_is_exact(cpu, executor, written, dtype, last):
    w = exact_in(dtype, 4100, 130)
    w[-1, -1] = last
    path, is_exact = written(TIED, w=w), last in (0.5, 0)
    assert pjrtctx.inspect(cpu, path)["weights_bytes_saved"] == is_exact * w.nbytes // 2
    model = cpu.load(path)
    for ids in (np.arange(n) * 7 for n in (1, 40, 3)):
        y, whole = model.run(ids)
        np.testing.assert_allclose(y[:, :-1], w[ids].astype("f8") @ w[:-1].T, atol=1e-4)
        np.testing.assert_array_equal(whole[:-1], 2 * w[:-1])
        assert last == 1e-44 or whole[-1, -1].tobytes() == (2 * np.float32(last)).tobytes()


@pytest.mark.parametrize("is_constant", [False, True])
def test_stablehlo_reads_exact_matrices_in_16_bits(cpu, tmp_path, is_constant):
    w, x = exact_in(ml_dtypes.bfloat16, 256, 512), floats(3, 256)
    if is_constant:
        model = cpu.load(export(tmp_path / "m", lambda x: jax.numpy.dot(x, w), x))
    else:
        model = cpu.load(export(tmp_path / "m", lambda w, x: x @ w, w, x), weights={"w": w})
    np.testing.assert_allclose(model.run(x), x.astype("f8") @ w, atol=1e-4)
    (program,) = model._runner.programs()
    assert {form.dtype.name for form in program.info.plan.forms} == {"bfloat16"}


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize(("bits", "block", "zeros"), [(4, 32, ""), (4, 128, ", z"), (8, 16, "")])
def test_rows_are_rounded_as_in_onnx_runtime(cpu, executor, written, level, bits, block, zeros):
    node = f"MatMulNBits<K = 256, N = 70, bits = {bits}, block_size = {block}, accuracy_level = {level}>"
    random, count = np.random.default_rng(0), 256 // block
    path = written(
        f"g (float[n, 256] x) => (float[] y) {{ y = com.microsoft.{node}(x, b, s{zeros}) }}",
        b=random.integers(0, 256, (70, count, block * bits // 8), np.uint8),
        s=floats(70, count) / 2**bits,
        z=random.integers(0, 256, (70, count // 2), np.uint8),
    )
    model, peer = cpu.load(path), onnxruntime.InferenceSession(path)
    for x in (floats(n, 256) for n in (1, 37, 4)):  # rounding itself moves a result by about 0.03
        np.testing.assert_allclose(model.run(x), peer.run(None, {"x": x})[0], atol=1e-3)
