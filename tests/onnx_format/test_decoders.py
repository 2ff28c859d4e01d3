"""The usual decoding loop, on small decoders of the three kinds that exporters write."""

import numpy as np
import pytest
from oracles import onnxruntime
from support import executables, floats, wait_for_background

import pjrtctx.onnx

I64 = np.int64
WEIGHTS = {
    "table": floats(50, 64),
    "wq": floats(64, 64) / 8,
    "wk": floats(64, 32) / 8,
    "wv": floats(64, 32)[::-1] / 8,
}
NUMBERS = {
    "heads": I64([0, 0, -1, 16]),
    "flat": I64([0, 0, 64]),
    "one": I64([1]),
    "two": I64([2]),
    "middle": I64([1, 2]),
}
NUMBERS |= {"group": I64([1, 1, 2, 1, 1]), "whole": I64([0, 4, -1, 16]), "last": I64(1)}
PROJECTIONS = "e = Gather(table, ids)  q = MatMul(e, wq)  k = MatMul(e, wk)  v = MatMul(e, wv)"
SPLIT = "  ".join(
    f"{n}4 = Reshape({n}, heads)  {n}h = Transpose<perm = [0, 2, 1, 3]>({n}4)" for n in "qkv"
)
REPEATED = "  ".join(
    f"{n}5 = Unsqueeze({n}1, two)  {n}g = Expand({n}5, group)  {n}r = Reshape({n}g, whole)"
    for n in "kv"
)
BY_CONCAT = f"""{PROJECTIONS} {SPLIT}
    k1 = Concat<axis = -2>(k0, kh)  v1 = Concat<axis = -2>(v0, vh)  {REPEATED}
    kt = Transpose<perm = [0, 1, 3, 2]>(kr)  ks = Mul(kt, half)  s = MatMul(qh, ks)
    seen = Cast<to = 9>(mask)  bias = Where(seen, zero, never)  b4 = Unsqueeze(bias, middle)  sb = Add(s, b4)
    p = Softmax(sb)  bad = IsNaN(p)  p0 = Where(bad, zero, p)  o = MatMul(p0, vr)
    ot = Transpose<perm = [0, 2, 1, 3]>(o)  y = Reshape(ot, flat)"""
BY_GROUPS = f"""{PROJECTIONS}
    sums = ReduceSum(mask, one)  ends = Sub(sums, one)  ends32 = Cast<to = 6>(ends)
    size = Shape(mask)  total = Gather(size, last)  total32 = Cast<to = 6>(total)
    y, k1, v1 = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>(q, k, v, k0, v0, ends32, total32)"""


@pytest.fixture
def decoder(written):
    def decoder(body, dtype="float32"):
        kind = {"float32": "float"}.get(dtype, dtype)
        caches = ", ".join(f"{kind}[b, 2, {size}, 16] {{}}" for size in ["past"] * 2)
        inputs = f"int64[b, new] ids, int64[b, all] mask, {caches.format('k0', 'v0')}"
        outputs = f"{kind}[b, new, 64] y, {caches.replace('past', 'all').format('k1', 'v1')}"
        numbers = {**WEIGHTS, "half": 0.25, "zero": 0, "never": -np.inf}
        numbers = {name: np.asarray(each, dtype) for name, each in numbers.items()}
        return str(written(f"g ({inputs}) => ({outputs}) {{ {body} }}", **NUMBERS, **numbers))

    return decoder


def conversation(dtype, batch, pads_left):
    """Yields feeds, and is sent their results. It passes 256 rows, and goes back once."""
    random, cache = np.random.default_rng(0), [np.zeros((batch, 2, 0, 16), dtype)] * 2
    for new in [9, 1, 1, 1, 241, 1, 1, 1, 1, 1] if batch == 1 else [253, 1, 1, 1, 1, 1]:
        mask = np.ones((batch, cache[0].shape[2] + new), I64)
        mask[1:, : 3 * pads_left] = 0
        _, *cache = yield {
            "ids": random.integers(0, 50, (batch, new)),
            "mask": mask,
            "k0": cache[0],
            "v0": cache[1],
        }
        if cache[0].shape[2] == 257:
            cache = [each[::-1, :, :250] for each in cache]


@pytest.mark.parametrize(("dtype", "batch"), [("float32", 1), ("float32", 2), ("float16", 2)])
@pytest.mark.parametrize("body", [BY_CONCAT, BY_GROUPS], ids=["concat", "groups"])
@pytest.mark.parametrize("holds", ["arrays", "buffers"])
def test_the_usual_loop(accelerator_or_cpu, decoder, monkeypatch, body, dtype, batch, holds):
    monkeypatch.setenv("PJRTCTX_POISON_PADDING", "inputs" * (holds == "buffers"))
    path, feeds = decoder(body, dtype), conversation(dtype, batch, body is BY_CONCAT)
    model = accelerator_or_cpu.load(path, donate=(2, 3) if holds == "buffers" else ())
    session, feed, ours = onnxruntime.InferenceSession(path), next(feeds), None
    while feed:
        wanted = session.run(None, feed)
        is_kept = holds == "buffers" and ours and ours[1].shape == feed["k0"].shape
        own = feed | {"k0": ours[1], "v0": ours[2]} if is_kept else feed
        ours = model(**own) if holds == "buffers" else model.run(**own)
        for actual, expected in zip(ours, wanted, strict=True):
            np.testing.assert_allclose(actual, expected, atol=2e-2 if dtype == "float16" else 1e-4)
        try:
            feed = feeds.send(wanted)
        except StopIteration:
            feed = None
    assert len(executables(model)) <= 4


@pytest.mark.parametrize("body", [BY_CONCAT, BY_GROUPS], ids=["concat", "groups"])
def test_a_donated_cache_is_updated_in_place_and_read_where_it_lies(cpu, decoder, body):
    from pjrtctx._runtime.executable import summary

    model, cache = cpu.load(decoder(body), donate=(2, 3)), [floats(1, 2, 5000, 16)] * 2
    addresses = set()
    for past in range(5000, 5003):
        _, *cache = model(I64([[7]]), np.ones((1, past + 1), I64), *cache)
        addresses.add(np.from_dlpack(cache[0].whole).ctypes.data)
    (program,) = model._runner.programs()
    assert len(addresses) == 1
    assert summary(program.program)["temp_size_in_bytes"] < 2 * 5000 * 16 * 4


def test_a_stored_program_for_tokens_is_loaded_during_the_first_prompt(cpu, decoder, monkeypatch):
    path, cache = decoder(BY_GROUPS), [floats(1, 2, 9, 16)] * 2
    token = I64([[7]]), np.ones((1, 10), I64), *cache
    wanted = cpu.load(path).run(*token)
    monkeypatch.delenv("PJRTCTX_EXECUTOR")
    model = cpu.load(path)
    model.run(np.ones((1, 9), I64), np.ones((1, 9), I64), *(each[:, :, :0] for each in cache))
    wait_for_background()
    np.testing.assert_array_equal(model.run(*token)[0], wanted[0])
    assert model._runner.plan.steps[0].how == "a program with ranges"


def test_a_cache_of_fixed_size_is_shared_through_a_binding(decoder):
    results = []
    for runtime in (pjrtctx.onnx, onnxruntime):
        session, outputs = runtime.InferenceSession(decoder(BY_GROUPS)), []
        cache = [
            runtime.OrtValue.ortvalue_from_shape_and_type([1, 2, 40, 16], np.float32) for _ in "kv"
        ]
        for past, new in [(0, 6), *((n, 1) for n in range(6, 12))]:
            binding = session.io_binding()
            binding.bind_cpu_input("ids", np.arange(past, past + new)[None])
            binding.bind_cpu_input("mask", np.ones((1, past + new), I64))
            binding.bind_output("y")
            for name, value in zip("kv", cache, strict=True):
                binding.bind_ortvalue_input(f"{name}0", value)
                binding.bind_ortvalue_output(f"{name}1", value)
            session.run_with_iobinding(binding)
            outputs.append(binding.get_outputs()[0].numpy()[0, -1].copy())
        results.append(outputs)
    np.testing.assert_allclose(*results, atol=1e-4)
