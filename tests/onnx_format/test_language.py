"""The operators of recent language models, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from support import floats

from pjrtctx import Error

RANDOM = np.random.default_rng(0)
LENGTHS = 5, 1, 7, 2


def octets(*shape):
    return RANDOM.integers(0, 256, shape, np.uint8)


@pytest.mark.parametrize(
    ("options", "q", "k", "decay", "beta"),
    [
        ('q_num_heads = 4, update_rule = "linear"', 16, 8, 2, 2),
        ('q_num_heads = 2, update_rule = "gated", scale = 0.3', 8, 8, 8, 2),
        ('q_num_heads = 1, update_rule = "delta"', 4, 4, 2, 1),
        ("q_num_heads = 2", 8, 4, 2, 2),
    ],
)
def test_linear_attention(agrees, written, options, q, k, decay, beta):
    widths = {"q": q, "k": k, "v": 12, "decay": decay, "beta": beta}
    inputs = ", ".join(f"float[2, n, {width}] {name}" for name, width in widths.items())
    text = f"""g ({inputs}, float[2, 2, 4, 6] past) => (float[] y, float[] s) {{
        y, s = com.microsoft.LinearAttention<kv_num_heads = 2, {options}>(q, k, v, past, decay, beta)
    }}"""
    feeds = [{name: floats(2, n, w, seed=w) / 3 for name, w in widths.items()} for n in LENGTHS]
    agrees(written(text), *(each | {"past": floats(2, 2, 4, 6)} for each in feeds))


@pytest.mark.parametrize(
    ("options", "x", "past"),
    [
        ('activation = "silu"', [2, 6, "n"], [2, 6, 2]),
        ("dilation = 2", [2, 6, "n"], [2, 6, 4]),
        ("channels_last = 1", [2, "n", 2, 3], [2, 2, 2, 3]),
    ],
)
def test_a_causal_convolution(agrees, written, options, x, past):
    text = f"""g (float[{", ".join(map(str, x))}] x, float{past} past) => (float[] y, float[] s) {{
        y, s = com.microsoft.CausalConvWithState<{options}>(x, w, b, past)
    }}"""
    shapes = ([n if size == "n" else size for size in x] for n in LENGTHS)
    path = written(text, w=floats(6, 1, 3), b=floats(6))
    agrees(path, *({"x": floats(*shape), "past": floats(*past)} for shape in shapes))


@pytest.mark.parametrize(
    ("node", "shape"),
    [
        ("CausalConvWithState<channels_last = 1{}>(x, w, , past)", (1, 2, 4)),
        ('LinearAttention<q_num_heads = 2, kv_num_heads = 2, update_rule = "linear"{}>(x, x, x, past)', (1, 2, 2, 2)),
    ],
)  # fmt: skip
def test_a_window_holds_the_state_after_each_token(accelerator_or_cpu, written, node, shape):
    """ONNX Runtime has windows only on CUDA, so shorter calls without one are the oracle."""
    text = (
        "g (float[1, n, 4] x, float{} past) => (float[] y, float[] s) {{ y, s = com.microsoft.{} }}"
    )
    weights, past = {"w": floats(4, 1, 3)} if "Conv" in node else {}, floats(3, *shape)
    plain = onnxruntime.InferenceSession(written(text.format([*shape], node.format("")), **weights))
    windowed = text.format([3, *shape], node.format(", state_window = 3"))
    model = accelerator_or_cpu.load(written(windowed, **weights))
    for x in (floats(1, n, 4) for n in LENGTHS):
        ends = range(x.shape[1] - 2, x.shape[1] + 1)
        states = [plain.run(None, {"x": x[:, :n], "past": past[2]})[1] if n > 0 else 0 * past[2] for n in ends]  # fmt: skip
        np.testing.assert_allclose(model.run(x, past)[1], states, atol=1e-5)


@pytest.mark.parametrize(
    "node",
    [
        'GatedRMSNorm<activation = "sigmoid">(x, w, x)',
        "GatedAdd(x, x, g)",
        "MRotaryEmbedding<mrope_section = [4, 2, 2], mrope_layout = 1, num_heads = 2, scale = 0.5>(x, at, cos, sin)",
        "MRotaryEmbedding<mrope_section = [1, 0, 3], interleaved = 1, num_heads = 2, rotary_embedding_dim = 8>(x, at, cos, sin)",
    ],
)
def test_gates_and_rotations(agrees, written, node):
    text = f"g (float[2, n, 32] x, float[2, n, 1] g, int64[3, 2, n] at) => (float[] y) {{ y = com.microsoft.{node} }}"
    pairs = 4 if "dim" in node else 8
    path = written(text, w=floats(8), cos=floats(9, pairs), sin=floats(9, pairs, seed=1))
    places = (RANDOM.integers(0, 9, (3, 2, n)) for n in LENGTHS)
    agrees(path, *({"x": floats(*at.shape[1:], 32), "g": floats(*at.shape[1:], 1), "at": at} for at in places))  # fmt: skip


def attention(written, options, later="", kind="float", **weights):
    text = f"""g (float[b, n, 128] x, {kind}[b, 2, p, s] pk, {kind}[b, 2, p, s] pv, int32[b] last, int32 total,
                  float[b, 1, n, t] bias) => (float[] y, {kind}[] k, {kind}[] v) {{
        y, k, v = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2, do_rotary = 1, {options}>(
            x, , , pk, pv, last, total, cos, sin{later})
    }}"""
    return written(text, cos=floats(900, 8), sin=floats(900, 8, seed=1), **weights)


def steps(path, cache, lengths, lag=0):
    """Yields the inputs of a decode, with ONNX Runtime's caches. Later items lose `lag` tokens."""
    session, k, v, total = onnxruntime.InferenceSession(path), cache, cache, 0
    for n in lengths:
        total, batch = total + n, len(cache)
        feed = {"x": floats(batch, n, 128, seed=total), "bias": floats(batch, 1, n, total)}
        feed |= {
            "last": total - 1 - lag * (n == 1) * np.arange(batch, dtype="i4"),
            "pk": k,
            "pv": v,
        }
        yield (feed := feed | {"total": np.array(total, "i4")})
        _, k, v = session.run(None, feed)


@pytest.mark.parametrize("later", ["", ", , bias", ", , , sinks"])
@pytest.mark.parametrize(
    ("room", "batch", "lengths"),
    [(4, 1, [2, 1, 1, 1, 6, 1]), (7, 1, [9, 1, 1, 1, 3, 1, 1]), (6, 2, [8, 1, 1, 1, 1])],
)
def test_a_sliding_cache(accelerator_or_cpu, executor, written, later, room, batch, lengths):
    path = attention(written, "local_window_size = 4, sliding_window_cache = 1", later, sinks=floats(4))  # fmt: skip
    model, peer = accelerator_or_cpu.load(path), onnxruntime.InferenceSession(path)
    k = v = np.zeros((batch, 2, room, 16), "f4")
    for feed in steps(path, k, lengths, lag=3):
        (y, k, v), wanted = model.run(**feed | {"pk": k, "pv": v}), peer.run(None, feed)
        for item, count in enumerate(feed["last"] + 1):
            np.testing.assert_allclose(y[item, :count], wanted[0][item, :count], atol=1e-4)
            while count > room:  # the later rows hold nothing in particular
                count -= room - 3
            np.testing.assert_allclose(k[item, :, :count], wanted[1][item, :, :count], atol=1e-5)


@pytest.mark.parametrize("kind", ["PER_TENSOR", "PER_CHANNEL"])
@pytest.mark.parametrize(("bits", "dtype"), [(8, "int8"), (4, "uint8")])
def test_a_quantized_cache(agrees, written, kind, bits, dtype):
    options = f'k_quant_type = "{kind}", v_quant_type = "{kind}", kv_cache_bit_width = {bits}'
    scale = (abs(floats(*[1, 2, 1, 16] if kind == "PER_CHANNEL" else [1])) + 1) / 2 ** (bits - 2)
    path = attention(written, options, ", , , , ks, vs", dtype, ks=scale, vs=scale / 2)
    agrees(path, *steps(path, np.zeros((1, 2, 0, 2 * bits), dtype), [5, 1, 3, 1]), tolerance=1e-3)


@pytest.mark.parametrize("options", ["softcap = 3.0", "local_window_size = 3"])
def test_sinks_with_a_bias(agrees, written, options):
    path = attention(written, options, ", , bias, sinks", sinks=floats(4) * 3)
    agrees(path, *steps(path, np.zeros((1, 2, 0, 16), "f4"), [9, 1, 7, 1, 12]))


@pytest.mark.parametrize("options", ["smooth_softmax = 1", "local_window_size = 150"])
@pytest.mark.parametrize("later", ["", ", , , sinks"])
def test_long_runs_of_keys_are_skipped_and_split(agrees, written, options, later):
    path = attention(written, options, later, sinks=floats(4) * 3)
    agrees(path, *steps(path, np.zeros((1, 2, 0, 16), "f4"), [700, 1, 3, 1, 130, 5]))


@pytest.mark.parametrize(
    ("dtype", "items", "complaint"), [("float32", 1, "seqlens_k"), ("int8", 2, "do not suit")]
)
def test_attention_refuses_what_its_kernel_would_misread(
    cpu, executor, written, dtype, items, complaint
):
    kind, cache = dtype.removesuffix("32"), np.zeros((2, 2, 3, 16), dtype)
    text = f"""g (float[2, 1, 128] x, {kind}[2, 2, 3, 16] past, int32[m] last, int32 total) => (float[] y) {{
        y, k, v = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>(x, , , past, past, last, total)
    }}"""
    with pytest.raises(Error, match=complaint):
        cpu.load(written(text)).run(floats(2, 1, 128), cache, np.int32([3] * items), np.int32(4))


def experts(written, options, later="", bits=(4, 4), blocks=(2, 4), swapped=False):
    text = f"""g (float[n, 64] x, float[n, 6] r, float[n, 6] shares) => (float[] y) {{
        y = com.microsoft.QMoE<k = 2, activation_type = "swiglu", swiglu_fusion = 1, {options}>(x, r, a, b, c, d, e, f{later})
    }}"""
    a, d = octets(6, 256, 8 * bits[0]), octets(6, 64, 16 * bits[1])
    a, d = (a.reshape(6, 64, -1), d.reshape(6, 128, -1)) if swapped else (a, d)
    b, e = (floats(6, n, count).squeeze() / 50 for n, count in zip((256, 64), blocks, strict=True))
    zeros = {"za": octets(6, 256, 1), "zd": octets(6, 64, 2)}
    return written(text, a=a, b=b, c=floats(6, 256), d=d, e=e, f=floats(6, 64), **zeros)


def tokens(*counts):
    return [
        {"x": floats(n, 64), "r": floats(n, 6) + np.float32([2, 0, 0, -9, 0, 0]), "shares": abs(floats(n, 6, seed=1))}
        for n in counts
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("options", "later", "sizes"),
    [
        ("block_size = 32", "", {}),
        ("block_size = 32", ", , , , za, zd", {}),
        ("block_size = 32, normalize_routing_weights = 1", ", , , , , , , shares", {}),
        ("block_size = 32", ", , , , , , , shares", {}),
        ("fc2_expert_weight_bits = 4", "", {"blocks": (1, 1)}),
        ("block_size = 32, expert_weight_bits = 2", "", {"bits": (2, 2)}),
    ],
)
def test_quantized_experts(agrees, written, options, later, sizes):
    agrees(experts(written, options, later, **sizes), *tokens(1, 40, 3, 300, 17), tolerance=1e-3)


def test_experts_that_were_prepacked_for_cuda_are_refused(cpu, written):
    with pytest.raises(Error, match="prepacked for CUDA"):
        cpu.load(experts(written, "block_size = 32", swapped=True)).run(**tokens(1)[0])
