"""ONNX Runtime's own operators, against it, or against NumPy where it has them only for CUDA."""

import numpy as np
import pytest
from support import floats

RANDOM = np.random.default_rng(0)


def octets(*shape):
    return RANDOM.integers(0, 256, shape, np.uint8)


SWIGLU = 'activation_type = "swiglu", swiglu_fusion = 1, swiglu_limit = 1.5, activation_alpha = 1.7, activation_beta = 1.0'
ROWS = [{"x": floats(n, 32), "r": floats(n, 4) * 3} for n in (1, 7, 5)]
EXPERTS = {
    "MoE<k = 2, activation_type = \"gelu\">(x, r, a, b, c, d)": (floats(4, 16, 32), floats(4, 16), floats(4, 32, 16), floats(4, 32)),
    f"MoE<k = 2, normalize_routing_weights = 1, {SWIGLU}>(x, r, a, b, c)": (floats(4, 32, 32), floats(4, 32), floats(4, 32, 16)),
    f"QMoE<k = 2, normalize_routing_weights = 1, {SWIGLU}>(x, r, a, b, , c, d)": (octets(4, 64, 16), floats(4, 64) / 9, octets(4, 32, 16), floats(4, 32) / 9),
    f"QMoE<expert_weight_bits = 8, block_size = 16, {SWIGLU}>(x, r, a, b, , c, d)": (octets(4, 64, 32), floats(4, 64, 2) / 99, octets(4, 32, 32), floats(4, 32, 2) / 99),
    f"QMoE<k = 3, block_size = 16, {SWIGLU}>(x, r, a, b, , c, d, , , , , e, f)": (octets(4, 64, 16), floats(4, 64, 2) / 9, octets(4, 32, 16), floats(4, 32, 2) / 9, octets(4, 64, 1), octets(4, 32, 1)),
    "MatMulBnb4<K = 32, N = 8, block_size = 16, quant_type = 0>(x, a, b)": (octets(128), floats(16)),
    "MatMulBnb4<K = 32, N = 8, block_size = 64, quant_type = 1>(x, a, b)": (octets(128), floats(4)),
    "CDist<metric = \"euclidean\">(x, a)": (floats(3, 32) + 1,),
}  # fmt: skip


@pytest.mark.parametrize("node", EXPERTS)
def test_an_operator_on_rows(agrees, written, node):
    text = f"g (float[n, 32] x, float[n, 4] r) => (float[] y) {{ y = com.microsoft.{node} }}"
    path = written(text, **dict(zip("abcdef", EXPERTS[node], strict=False)))
    # ONNX Runtime also rounds the activations for blocks of 8-bit weights.
    agrees(path, *ROWS, tolerance=5e-2 if "bits = 8" in node else 1e-4)


@pytest.mark.parametrize(
    "options",
    [
        "qk_output = 1",
        "qk_output = 2",
        "causal = 0, qk_output = 2",
        "local_window_size = 2, softcap = 2.0, qk_output = 1",
    ],
)
def test_the_options_of_grouped_attention(agrees, written, options):
    node = f"com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2, {options}>"
    text = f"""g (float[1, n, 64] q, float[1, n, 32] k, int32[1] end, int32 total) => (float[] y, float[] s) {{
        y, a, b, s = {node}(q, k, k, , , end, total)
    }}"""
    lengths = ({"end": np.int32([n - 1]), "total": np.array(n, "i4")} for n in (4, 7, 6))
    agrees(
        written(text),
        *({"q": floats(1, x["total"], 64), "k": floats(1, x["total"], 32), **x} for x in lengths),
    )


def test_attention_follows_beams_through_a_shared_cache(agrees, written):
    text = """g (float[4, 1, 16] q, float[4, 2, 6, 8] past, int32[1] used, int32[2, 2, 6] beams) => (float[] y) {
        y, k, v = com.microsoft.MultiHeadAttention<num_heads = 2>(q, q, q, , , , past, past, used, beams)
    }"""
    feed = {
        "q": floats(4, 1, 16),
        "past": floats(4, 2, 6, 8),
        "beams": RANDOM.integers(0, 2, (2, 2, 6), "i4"),
    }
    agrees(written(text), *(feed | {"used": np.int32([n])} for n in (3, 4, 2)))


def test_skip_group_norm(accelerator_or_cpu, written):
    text = """g (float[2, 3, 5, 8] x, float[2, 8] skip) => (float[] y, float[] s) {
        y, s = com.microsoft.SkipGroupNorm<groups = 2, activation = 1>(x, w, w, skip, w)
    }"""
    x, skip, w = floats(2, 3, 5, 8), floats(2, 8), floats(8)
    y, total = accelerator_or_cpu.load(written(text, w=w)).run(x, skip)
    np.testing.assert_allclose(total, x + skip[:, None, None] + w, atol=1e-5)
    groups = total.reshape(2, 15, 2, 4)
    normal = (groups - groups.mean((1, 3), keepdims=True)) / groups.std((1, 3), keepdims=True)
    normal = normal.reshape(x.shape) * w + w
    np.testing.assert_allclose(y, normal / (1 + np.exp(-normal)), atol=1e-4)


@pytest.mark.parametrize(
    ("is_bidirectional", "buckets"),
    [
        (1, {0: 0, -7: 7, -8: 8, -16: 10, -199: 15, 1: 17, 64: 30}),
        (0, {5: 0, -15: 15, -32: 21, -199: 31}),
    ],
)
def test_relative_position_bias_has_the_buckets_of_t5(
    accelerator_or_cpu, written, is_bidirectional, buckets
):
    node = f"com.microsoft.RelativePositionBias<max_distance = 128, is_bidirectional = {is_bidirectional}>"
    path = written(
        f"g (int64[1] n) => (float[] y) {{ y = {node}(table, n, n) }}", table=floats(32, 3)
    )
    (y,) = accelerator_or_cpu.load(path).run(np.array([200]))
    for gap, bucket in buckets.items():
        np.testing.assert_array_equal(y[:, max(-gap, 0), max(gap, 0)], floats(32, 3)[bucket])
