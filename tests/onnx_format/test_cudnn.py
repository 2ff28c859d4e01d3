"""Attention as it is compiled for CUDA. On a CPU, plain StableHLO stands in for cuDNN."""

import logging
import math

import ml_dtypes
import numpy as np
import pytest
from oracles import onnx_runtime
from support import export, floats, lower

from pjrtctx import CompileOptions
from pjrtctx._compiler.gpu import attention, cudnn
from pjrtctx._compiler.ir import arrays, mlir
from pjrtctx._compiler.kernels import live

I64 = np.int64
DTYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16, "float": np.float32}
NUMBERS = {"heads": I64([0, 0, -1, 32]), "flat": I64([0, 0, -1]), "two": I64([2])}
NUMBERS |= {"group": I64([1, 1, 2, 1, 1]), "whole": I64([0, 4, -1, 32]), "ones": np.int32([1, 1])}
SPLIT = "  ".join(
    f"{n}4 = Reshape({n}, heads)  {n}h = Transpose<perm = [0, 2, 1, 3]>({n}4)" for n in "qkv"
)
SCORES = f"""{SPLIT}
    k5 = Unsqueeze(kh, two)  kg = Expand(k5, group)  kr = Reshape(kg, whole)
    v5 = Unsqueeze(vh, two)  vg = Expand(v5, group)  vr = Reshape(vg, whole)
    kt = Transpose<perm = [0, 1, 3, 2]>(kr)  ks = Mul(kt, half)  s0 = MatMul(qh, ks)  s = Div(s0, three)"""
MERGE = "ot = Transpose<perm = [0, 2, 1, 3]>(o)  y = Reshape(ot, flat)"
CLEARED = "p0 = Softmax(t)  bad = IsNaN(p0)  p = Where(bad, zero, p0)"
BODIES = {
    name: f"{SCORES}  {middle}  o = MatMul(p, vr)  {MERGE}"
    for name, middle in {
        "plain": "p = Softmax(s)",
        "added": "bias = Where(seen, zero, lowest)  t = Add(s, bias)  p = Softmax(t)",
        "cleared": f"bias = Where(seen, zero, never)  t = Add(bias, s)  {CLEARED}",
        "not cleared": "bias = Where(seen, zero, never)  t = Add(s, bias)  p = Softmax(t)",
        "selected": "u = Add(s, slopes)  t = Where(seen, u, lowest)  p = Softmax(t)",
    }.items()
} | {
    "operator": "y = Attention<q_num_heads = 4, kv_num_heads = 2>(q, k, v, seen)",
    "causal operator": "y = Attention<q_num_heads = 4, kv_num_heads = 2, is_causal = 1>(q, k, v)",
}
CONTRIBUTED = {
    "groups": """n = Shape<start = 1, end = 2>(q)  n32 = Cast<to = 6>(n)  ends = Sub(n32, ones)
        y, k1, v1 = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>(q, k, v, , , ends, n32)""",
    "heads": "y = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>(v, k, v)",
}


def plainly(q, k, v, scale, key_count, bias=None, is_causal=False):
    items, heads, queries, _ = q.type.shape
    shape = [items, heads, queries, k.type.shape[2]]

    def product(a, b, contracted, shape):
        own = b.type.shape[1]
        b = arrays.broadcast(b, [0, 1, 3, 4], [items, own, heads // own, *b.type.shape[2:]])
        b = arrays.reshape(b, [items, heads, *b.type.shape[3:]])
        axes = mlir.stablehlo.DotDimensionNumbers.get([0, 1], [0, 1], [3], [contracted])
        a, b = (arrays.cast(each, "f32") for each in (a, b))
        type = arrays.shaped(a, shape)
        return mlir.create(
            "stablehlo.dot_general", [a, b], [type], dot_dimension_numbers=axes
        ).result

    def by_row(name, x, reduction, identity):
        rows = arrays.reduce(x, reduction, identity, [3])
        return mlir.elementwise(name, x, arrays.broadcast(rows, range(3), shape))

    s = product(q, k, 3, shape)
    s = mlir.elementwise("multiply", s, arrays.filled(scale, s))
    if bias is not None:
        s = mlir.elementwise("add", s, arrays.broadcast(arrays.cast(bias, "f32"), range(4), shape))
    masks = [mlir.compare("LE", *(arrays.iota(shape, n, "i32") for n in (3, 2)))] * is_causal
    for seen in [*masks, *([] if key_count is None else [live.is_real(shape, 3, key_count)])]:
        s = arrays.select(seen, s, arrays.filled(-math.inf, s))
    terms = mlir.elementwise("exponential", by_row("subtract", s, "maximum", -math.inf))
    return mlir.convert(product(by_row("divide", terms, "add", 0), v, 2, q.type.shape), q.type)


@pytest.fixture
def calls(accelerator_or_cpu, as_for_cuda, monkeypatch, caplog):
    """The calls of cuDNN that have been compiled. It must refuse none of them."""
    made, is_real = [], accelerator_or_cpu.target != "cpu"

    def attend(*operands, inner=cudnn.attend if is_real else plainly, **rest):
        made.append(rest)
        return inner(*operands, **rest)

    monkeypatch.setattr(cudnn, "attend", attend)
    monkeypatch.setattr(attention, "LEAST_FLOAT32", 0)
    if not is_real:
        monkeypatch.setattr(
            accelerator_or_cpu._backend.target, "passes", ("hoist", "grouping", "cudnn")
        )
    with caplog.at_level(logging.INFO, "pjrtctx"):
        yield made
    assert not [each.message for each in caplog.get_records("call") if "cuDNN" in each.message]


@pytest.fixture
def compare(accelerator_or_cpu, written):
    """Checks a graph against what ONNX Runtime makes of the same numbers in float32."""

    def compare(body, kind, cases, sizes=("b", "m", "n"), **options):
        def graph(kind, dtype):
            b, m, n = sizes
            inputs = f"{kind}[{b}, {m}, 128] q, {kind}[{b}, {n}, 64] k, {kind}[{b}, {n}, 64] v"
            numbers = {"half": 0.5, "three": 3, "zero": 0, "never": -np.inf}
            numbers |= {"slopes": np.arange(4).reshape(4, 1, 1), "lowest": ml_dtypes.finfo(own).min}
            constants = {name: np.asarray(x).astype(dtype) for name, x in numbers.items()}
            text = f"g ({inputs}, bool[{b}, 1, {m}, {n}] seen) => ({kind}[] y) {{ {body} }}"
            return written(text, 23, f"{kind}.onnx", **constants, **NUMBERS)

        own = DTYPES[kind]
        feeds = [
            {n: x if n == "seen" else x.astype(own) for n, x in each.items()} for each in cases
        ]
        wide = [{n: x if n == "seen" else x.astype("f") for n, x in each.items()} for each in feeds]
        expected = onnx_runtime(graph("float", np.float32), wide)
        options = CompileOptions(**{"matmul_precision": "default", **options})
        model = accelerator_or_cpu.load(graph(kind, own), options=options)
        for feed, (wanted,) in zip(feeds, expected, strict=True):
            allowed = (2e-2 if kind == "bfloat16" else 5e-3) * np.nanmax(abs(wanted))
            np.testing.assert_allclose(model.run(**feed).astype("f"), wanted, rtol=0, atol=allowed)

    return compare


def case(items, queries, keys, mask):
    seen = {
        "open": np.ones((queries, keys), bool),
        "causal": np.tri(queries, keys, dtype=bool),
        "after a past": np.tri(queries, keys, max(keys - queries, 0), dtype=bool),
        "holes": (floats(items, 1, queries, keys) > 0) | (np.arange(keys) == 1),
        "empty rows": np.tri(queries, keys, dtype=bool) & (np.arange(keys) > 2),
    }[mask]
    k, v = (floats(items, keys, 64, seed=seed) for seed in (1, 2))
    seen = np.broadcast_to(seen, (items, 1, queries, keys)).copy()
    return {"q": floats(items, queries, 128), "k": k, "v": v, "seen": seen}


MASKS = ("open", "causal", "after a past", "holes", "empty rows")


@pytest.mark.sampled(7)
@pytest.mark.parametrize("chooses", [False, True])
@pytest.mark.parametrize("kind", DTYPES)
@pytest.mark.parametrize("name", BODIES)
def test_exact_sizes(compare, calls, monkeypatch, name, kind, chooses):
    monkeypatch.setattr(attention, "LEAST_CHOOSING", 0 if chooses else math.inf)
    compare(BODIES[name], kind, [case(2, 37, 75, mask) for mask in MASKS], (2, 37, 75))
    assert len(calls) == (3 if chooses and name != "plain" else 1)


@pytest.mark.sampled(7)
@pytest.mark.parametrize("chooses", [False, True])
@pytest.mark.parametrize("kind", ["float16", "float"])
@pytest.mark.parametrize("name", BODIES)
def test_ranges(compare, calls, monkeypatch, name, kind, chooses):
    monkeypatch.setattr(attention, "LEAST_CHOOSING", 0 if chooses else math.inf)
    sizes = (2, 40, 200), (3, 131, 141), (3, 100, 100), (4, 90, 33), (2, 20, 5)
    compare(BODIES[name], kind, [case(*each, mask) for each in sizes for mask in MASKS])
    assert any(each["key_count"] is not None for each in calls)


@pytest.mark.parametrize("name", CONTRIBUTED)
def test_onnx_runtimes_operators(compare, calls, monkeypatch, name):
    monkeypatch.setattr(attention, "LEAST_CHOOSING", 0)
    cases = [case(2, length, length, "open") for length in (40, 70, 50)]
    compare(CONTRIBUTED[name], "float16", cases, (2, "n", "n"), matmul_precision=None)
    assert any(each["key_count"] is not None for each in calls)


def test_float32_keeps_its_range(compare, calls):
    feed = case(2, 32, 32, "open")
    scales = [(1e-9, 1e9, 1e20), (1e8, 1e-8, 1e-20), (1, 0, 1)]
    cases = [feed | {n: feed[n] * x for n, x in zip("qkv", each, strict=True)} for each in scales]
    compare(BODIES["plain"], "float", cases, (2, 32, 32))
    assert calls


def test_the_highest_precision_is_left_to_xla(compare, calls):
    compare(BODIES["plain"], "float", [case(2, 32, 32, "open")], matmul_precision="highest")
    assert not calls


@pytest.mark.parametrize("kind", ["float16", "float"])
def test_few_queries_read_their_shared_heads_once(compare, calls, tmp_path, kind):
    cases = [case(2, 1, keys, "holes") for keys in (20, 45, 50)]
    compare(BODIES["added"], kind, cases, (2, 1, "n"), dump_to=tmp_path)
    (program,) = {each.read_text() for each in tmp_path.glob("*-final.mlir")}
    assert "(tensor<2x2x2x32x" in program  # two items, two shared heads, and two queries for each
    assert not calls


@pytest.mark.parametrize("is_causal", [False, True])
def test_jaxs_attention(accelerator_or_cpu, calls, tmp_path, is_causal):
    import jax

    def attend(weights, x):
        k, v = x[:, :, :2] * weights["w"], x[:, :, 2:]
        return jax.nn.dot_product_attention(x, k, v, is_causal=is_causal)

    x = floats(2, 48, 4, 32).astype(ml_dtypes.bfloat16)
    weights = {"w": floats(32).astype(x.dtype)}
    model = accelerator_or_cpu.load(export(tmp_path / "m", attend, weights, x), weights=weights)
    np.testing.assert_allclose(model.run(x).astype("f"), attend(weights, x).astype("f"), atol=0.05)
    assert calls


@pytest.mark.sampled(10)
@pytest.mark.parametrize("seed", range(60))
def test_axes_in_any_order(accelerator_or_cpu, calls, monkeypatch, seed):
    import jax
    import jax.numpy as jnp

    random, sizes = np.random.default_rng(seed), {"m": 16, "n": 16, "d": 16}
    sizes |= {letter: int(random.integers(1 if seed % 4 == 0 else 2, 4)) for letter in "bhg"}
    monkeypatch.setattr(attention, "LEAST_CHOOSING", random.choice([0, math.inf]))

    def shuffled(letters):
        return "".join(random.permutation(list(letters)))

    def array(letters, can_be_flat=False):
        shape = [1 if can_be_flat and random.random() < 0.5 else sizes[n] for n in letters]
        return random.standard_normal(shape, "f")

    q, k, v, y = map(shuffled, ("bhgmd", "bhnd", "bhnd", "bhgmd"))
    s = (shuffled("bhg") + "m" if seed % 4 else shuffled("bhgm")) + "n"
    order = random.permutation(3)[: random.integers(4)]
    inputs = array(q), array(k), array(v), array(s, True), array(s, True) < 1

    def attend(queries, keys, values, bias, seen):
        scores = jnp.einsum(f"{q},{k}->{s}", queries, keys / 2)
        steps = lambda x: x / 3, lambda x: bias + x, lambda x: jnp.where(seen, x, -1e30)
        for step in order:
            scores = steps[step](scores)
        return jnp.einsum(f"{s},{v}->{y}", jax.nn.softmax(scores), values * 3)

    (result,) = accelerator_or_cpu.compile(lower(attend, *inputs)).run(*inputs)
    np.testing.assert_allclose(result, attend(*inputs), atol=0.02, strict=True)
    assert calls or seed % 4 == 0  # those need not be recognised


Q, K, V = (floats(2, 2, 32, 32, seed=seed) for seed in range(3))
IS_EARLY, IS_CAUSAL, BFLOAT16 = np.arange(32) < 20, np.tri(32, dtype=bool), ml_dtypes.bfloat16


def with_tail(x, tail):
    return np.where(IS_EARLY[:, None], x, np.float32(tail))


def early(jnp, s, k):
    return jnp.where(IS_EARLY, s / 6, -np.inf)


EXTREMES = {
    "NaN in hidden keys": (early, Q, with_tail(K, np.nan), V),
    "large hidden keys": (early, *(x.astype("f2") for x in (Q, with_tail(K, 6e4), V))),
    "large hidden values": (early, Q, K, with_tail(V, 1e12)),
    "an infinite value": (early, Q, K, np.where((np.arange(32) == 1) & ~IS_CAUSAL[:, 1:2], np.inf, V)),
    "a small scale": (lambda jnp, s, k: s / 6e7, Q * 3e3, K * 3e3, V),
    "a large scale": (lambda jnp, s, k: s * 1e5, Q / 1e3, K / 1e3, V),
    "wide queries": (lambda jnp, s, k: s / 6e5, Q * 1e5, K.astype("f2"), V.astype("f2")),
    "a bias that cancels": (lambda jnp, s, k: 2 * s + (-k * k).sum(-1)[:, :, None], *(x.astype(BFLOAT16) for x in (Q / 4 + 0.7, K / 4 + 0.7, V))),
    "a scaled mask on whole rows": (lambda jnp, s, k: (s + np.float32(-1e9) * ~IS_EARLY[:, None]) / 6, Q, K, V),
    "a weak mask on whole rows": (lambda jnp, s, k: jnp.where(IS_CAUSAL, s / 6, -np.inf) + np.float32(-6e4) * IS_EARLY, Q, K, V),
}  # fmt: skip


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", EXTREMES)
def test_extreme_values(accelerator_or_cpu, calls, name):
    import jax
    import jax.numpy as jnp

    adjust, *inputs = EXTREMES[name]

    def attend(*operands):
        q, k, v = (x.astype("f") for x in operands)
        return jax.nn.softmax(adjust(jnp, q @ k.mT, k)) @ v

    (result,) = accelerator_or_cpu.compile(lower(attend, *inputs)).run(*inputs)
    np.testing.assert_allclose(result, attend(*inputs), atol=0.02)
    assert calls
