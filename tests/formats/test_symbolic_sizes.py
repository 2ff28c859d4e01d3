"""JAX exports with symbolic sizes get ranges, and give what JAX gives at every size."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import REPOSITORY, before_each_compile, export, floats

import pjrtctx
import pjrtctx.export

B, N = jax.export.symbolic_shape("b, n")
X = jax.ShapeDtypeStruct((B, N, 8), np.float32)
BUCKETS = {"b": [4], "n": [8]}
SIZES = [(3, 5), (1, 1), (4, 8), (2, 4), (1, 7), (4, 9)]  # the last is one past the bound
W, KERNEL, WHC = floats(16, 16), floats(3, 8, 8, seed=1), ("NWC", "WIO", "NWC")


def convolve(x, stride=1, padding="SAME", kernel=KERNEL, **options):
    return lax.conv_general_dilated(x, kernel, [stride], padding, dimension_numbers=WHC, **options)


def pool(x, start, combine, window, stride, padding):
    return lax.reduce_window(x, start, combine, (1, window, 1), (1, stride, 1), padding)


def place(x):
    """Returns an index that depends on the data, and may be out of range."""
    return (x[0, 0, 0] * 4 + 3).astype(np.int32)


def attend(x, **options):
    heads = x.reshape(*x.shape[:2], 2, 4)
    return jax.nn.dot_product_attention(heads, heads * 2, heads + 1, **options)


def recur(x, **options):
    def step(state, row):
        return (state := jnp.tanh(state @ KERNEL[0] + row)), state / state.shape[0]

    return lax.scan(step, x[:, 0], x.swapaxes(0, 1), **options)[::-1]


def halve(x):
    return lax.while_loop(lambda y: abs(y).mean() > 0.1, lambda y: y / 2, x)


DIFFERENTIABLE = {
    "mean": lambda x: x.mean((0, 1)),
    "variance": lambda x: x.var(1),
    "extremes": lambda x: x.max(1) - x.min(0).max(0),
    "logsumexp": lambda x: jax.nn.logsumexp(x, 1),
    "layer norm": lambda x: jax.nn.standardize(x),
    "gram": lambda x: jnp.einsum("bni,bnj->ij", x, x),
    "sort": lambda x: jnp.sort(x, 1, descending=True),
    "median": lambda x: jnp.median(x, 1),
    "top of the features": lambda x: lax.top_k(x, 3)[0],
    "top of the rows": lambda x: lax.top_k(x.swapaxes(1, 2), 1)[0],
    "top of all rows": lambda x: lax.top_k(x.swapaxes(1, 2), x.shape[1])[0],
    "cumsum": lambda x: x.cumsum(1),
    "backward cumsum": lambda x: lax.cumsum(x, 1, reverse=True),
    "convolution": convolve,
    "dilated convolution": lambda x: convolve(x, 1, [(4, 0)], rhs_dilation=[2]),
    "transposed convolution": lambda x: convolve(x, 1, [(2, 2)], lhs_dilation=[2]),
    "depthwise": lambda x: convolve(x, kernel=KERNEL[:, :1], feature_group_count=8),
    "max pool": lambda x: pool(x, -jnp.inf, lax.max, 3, 2, [(0, 0), (1, 1), (0, 0)]),
    "sum pool": lambda x: pool(x, 0.0, lax.add, 3, 1, "SAME"),
    "last": lambda x: x[:, -1],
    "tail": lambda x: x[:, 1:],
    "every other": lambda x: x[:, ::2],
    "reversed": lambda x: x[::-1, ::-1],
    "take": lambda x: x[:, jnp.array([0, -1, 5, 100])],
    "take with fill": lambda x: jnp.take(x, jnp.array([0, 6, 100]), 1, fill_value=7),
    "take along": lambda x: jnp.take_along_axis(x, x.argsort(1), 1),
    "embedding": lambda x: jnp.asarray(KERNEL[0])[x.argmax(2)] * x,
    "set": lambda x: x.at[:, 4].set(1.0).at[-1].multiply(2.0, unique_indices=True),
    "set the tail": lambda x: x.at[:, 1:].set(2 * x[:, :-1]),
    "set the head": lambda x: x.at[:, :-1].set(2 * x[:, 1:]),
    "segments": lambda x: jax.ops.segment_sum(x, x[:, 0].argmax(1) % 4, 3),
    "scatter to rows": lambda x: x.at[:, x[0].argmax(1)].add(x),
    "dynamic slice": lambda x: lax.dynamic_slice_in_dim(x, place(x), 1, 1),
    "long dynamic slice": lambda x: lax.dynamic_slice_in_dim(
        jnp.tile(x, (1, 2, 1)), place(x), x.shape[1], 1
    ),
    "dynamic update": lambda x: lax.dynamic_update_slice_in_dim(
        jnp.tile(x, (1, 2, 1)), -x, place(x), 1
    ),
    "flatten": lambda x: x.reshape(-1, 4).cumsum(0),
    "fold": lambda x: x.reshape(x.shape[1], 2, x.shape[0], 4),
    "pad": lambda x: lax.pad(x, 3.0, [(1, 0, 0), (2, -1, 1), (0, 1, 0)]),
    "pad to a multiple": lambda x: jnp.pad(x, [(0, 0), (0, -x.shape[1] % 4), (0, 0)]).mean(1),
    "concatenate": lambda x: jnp.concatenate([x, x[:, :1], 2 * x], 1),
    "roll": lambda x: jnp.roll(x, 1, 1),
    "resize": lambda x: jax.image.resize(x, (x.shape[0], 2 * x.shape[1], 8), "linear"),
    "triangle": lambda x: jnp.tril(x @ x.mT),
    "attention": attend,
    "causal attention": lambda x: attend(x, is_causal=True),
    "scan": recur,
    "backward scan": lambda x: recur(x, reverse=True),
    "branch": lambda x: lax.cond(x.sum() > 0, lambda: x.cumsum(1), lambda: -x),
    "branch on a size": lambda x: lax.cond(jnp.array(x.shape[1]) > 4, lambda: x, lambda: -x),
    "checkpoint": lambda x: jax.checkpoint(lambda y: jnp.sin(y).mean(1))(x),
    "special functions": lambda x: lax.erf(x) + jax.nn.gelu(x, approximate=False) + jnp.arcsinh(x),
    "dropout": lambda x: x * jax.random.bernoulli(jax.random.key(1), 0.5, x.shape),
    "fft": lambda x: abs(jnp.fft.rfft(x)),
}
OTHERS = {
    "arg extremes": lambda x: (x.argmax(1), x.argmin(0), (x > 0).all(1), (x > 1).any(1)),
    "argsort": lambda x: jnp.argsort(x.round(), 1),
    "running maximum": lambda x: (lax.cummax(x, 1, reverse=True), lax.cumlogsumexp(x, 1)),
    "same padding": lambda x: convolve(convolve(x, 2), 3),
    "global pool": lambda x: pool(x, -jnp.inf, lax.max, x.shape[1], 1, "VALID"),
    "product": lambda x: (1 + x / 9).prod((0, 1)),
    "strided convolution": lambda x: convolve(x, 2, [(1, 2)]),
    "gradient of a kernel": lambda x: jax.grad(lambda k: (convolve(x, kernel=k) ** 2).sum())(KERNEL),
    "gradient of a depthwise kernel": lambda x: jax.grad(lambda k: (convolve(x, kernel=k, feature_group_count=8) ** 2).sum())(KERNEL[:, :1]),
    "kernel as long as the image": lambda x: convolve(x, 1, [(2, 1)], x[0, :, :, None] * KERNEL[0]),
    "while": halve,
    "counted loop": lambda x: lax.fori_loop(0, x.shape[1], lambda at, y: y + x[:, at], x[:, 0]),
    "bits": lambda x: lax.bitcast_convert_type(x, np.uint8).astype(np.int32).sum(1),
    "same pool": lambda x: pool(x, -jnp.inf, lax.max, 3, 2, "SAME"),
    "its own mask": lambda x: jnp.where(jnp.arange(x.shape[1], dtype=np.uint32)[:, None] < 2, x, 1) @ floats(8, 256),
    "NaN with a sign": lambda x: lax.top_k(jnp.where(x > 0, x, -np.nan).mT, x.shape[1]),
}  # fmt: skip


def gradient(function):
    return jax.grad(lambda x: jnp.sin(jax.tree.leaves(function(x))[0]).sum())


FUNCTIONS = DIFFERENTIABLE | OTHERS
FUNCTIONS |= {f"gradient of {name}": gradient(each) for name, each in DIFFERENTIABLE.items()}


@pytest.fixture
def load_for(accelerator_or_cpu, tmp_path):
    def load(function, *specs, **keywords):
        pjrtctx.export.save(function, tmp_path / "m", *specs)
        options = pjrtctx.CompileOptions(matmul_precision="highest")
        return accelerator_or_cpu.load(tmp_path / "m", options=options, **keywords)

    return load


@pytest.fixture
def compiles(monkeypatch):
    monkeypatch.setattr("pjrtctx._model.plans.improver.Improver.look", lambda self: None)
    before_each_compile(monkeypatch, (specs := []).append)
    return specs


def assert_agrees(results, expected):
    for ours, theirs in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
        tolerance = 2e-5 * np.abs(np.nan_to_num(theirs * 1.0)).max(initial=1)
        np.testing.assert_allclose(ours, theirs, rtol=2e-4, atol=tolerance, strict=True)


@pytest.mark.sampled(6)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_program_gives_what_jax_does_at_any_size(load_for, compiles, monkeypatch, name):
    monkeypatch.setenv("PJRTCTX_POISON_PADDING", "all")
    model, function = load_for(FUNCTIONS[name], X, buckets=BUCKETS), jax.jit(FUNCTIONS[name])
    for size in SIZES:
        assert_agrees(model.run(x := floats(*size, 8, seed=sum(size))), function(x))
    assert len(compiles) == 2


def test_varying_sizes_settle_on_a_few_programs_unasked(load_for, compiles):
    model = load_for(lambda x: x.mean(1) + x.shape[0], X)
    for n in range(1, 31):
        assert_agrees(model.run(x := floats(2, n, 8)), x.mean(1) + 2)
    assert len(compiles) <= 4


def test_attention_and_norms_reach_the_kernels_with_ranges(cpu, tmp_path):
    def layer(weights, x):
        heads = jax.nn.standardize(x @ weights["w"], algorithm="stable").reshape(*x.shape[:2], 2, 8)
        return jax.nn.dot_product_attention(heads, heads, heads)

    spec = jax.ShapeDtypeStruct((B, N, 16), np.float32)
    model = cpu.load(
        export(tmp_path / "m", layer, {"w": W}, spec),
        weights={"w": W},
        buckets={"b": [4], "n": [32]},
    )
    assert_agrees(model.run(x := floats(3, 19, 16)), layer({"w": W}, x))
    (program,) = model._runner.programs()
    assert [call.kernel for call in program.info.kernel_calls] == [
        "matmul",
        "normalize",
        "attention",
        "",
    ]


def test_a_callback_gets_the_real_sizes_once_for_each_run(load_for, compiles):
    def function(x):
        pjrtctx.export.tap("seen", x[:, 1:], x.sum())
        twice = jax.ShapeDtypeStruct((2 * x.shape[0], x.shape[1]), np.float32)
        return pjrtctx.export.host_call("twice", twice, x.max(2)).mean(0)

    seen = []
    callbacks = {"seen": lambda *x: seen.append(x), "twice": lambda x: np.concatenate([x, 3 * x])}
    model = load_for(function, X, buckets=BUCKETS, callbacks=callbacks)
    for size in SIZES:
        assert_agrees(model.run(x := floats(*size, 8)), 2 * x.max(2).mean(0))
        assert_agrees(seen.pop(), (x[:, 1:], x.sum()))
        assert not seen
    assert len(compiles) == 2


@pytest.mark.parametrize("by_exporter", [False, True])
def test_donation_consumes_the_argument_and_keeps_the_state_right(
    accelerator_or_cpu, load_for, by_exporter
):
    def step(rows, total):
        return rows / 2, total + rows.mean((0, 1))

    function = jax.jit(step, donate_argnums=(0, 1)) if by_exporter else step
    model = load_for(
        function, X, total := floats(8), buckets=BUCKETS, donate=[0, 1] * (not by_exporter)
    )
    expected = floats(3, 5, 8), total
    state = accelerator_or_cpu.put(expected)
    for _ in range(3):
        old, state, expected = state, model(*state), step(*expected)
        assert_agrees(tuple(map(np.asarray, state)), expected)
        for each in old:
            with pytest.raises(pjrtctx.ArgumentError, match="deleted"):
                np.asarray(each)


def test_the_exporters_constraints_hold_within_a_range(load_for, compiles):
    (n,) = jax.export.symbolic_shape("n", constraints=["n >= 2", "n <= 6"])
    specs = [jax.ShapeDtypeStruct((size,), np.float32) for size in (n, 2 * n + 1)]
    model = load_for(lambda x, y: y[1:].reshape(-1, 2).sum(1) + x, *specs, buckets={"n": [6]})
    model.specialize()
    for size in (2, 5, 6):
        x, y = floats(size), floats(2 * size + 1)
        assert_agrees(model.run(x, y), y[1:].reshape(-1, 2).sum(1) + x)
    assert len(compiles) == 1
    for sizes, words in (((1, 3), "n >= 2"), ((7, 15), "n <= 6"), ((3, 8), "inconsistency")):
        with pytest.raises(pjrtctx.ArgumentError, match=words):
            model.run(*map(floats, sizes))


def test_only_the_size_that_has_no_rule_stays_exact(cpu, tmp_path, compiles, caplog):
    def function(x):
        return jnp.linalg.inv(x[0] @ x[0].T + 9 * jnp.eye(x.shape[1])), x.mean(0)

    path = export(tmp_path / "m", function, X, platforms=["cpu"])
    model = cpu.load(path, buckets=BUCKETS)
    with caplog.at_level(logging.INFO, "pjrtctx"):
        for size in [(3, 5), (2, 5), (4, 5), (2, 6)]:
            assert_agrees(model.run(x := floats(*size, 8)), function(x))
    assert len(compiles) == 2
    assert "getrf_ffi has no rule for a size that varies" in caplog.text


def test_a_model_that_keeps_compiling_names_the_custom_call(cpu, tmp_path):
    path = export(
        tmp_path / "m", lambda x: jnp.linalg.cholesky(x.mT @ x + jnp.eye(8)), X, platforms=["cpu"]
    )
    (name,) = pjrtctx.inspect(cpu, path)["plan"][0]["exact_sizes"]
    model = cpu.load(path)
    with pytest.warns(RuntimeWarning, match=f"because {name} needs exact sizes"):
        for size in range(1, 12):
            factors = model.run(x := floats(size, 3, 8))
            assert_agrees(factors @ factors.mT, x.mT @ x + np.eye(8, dtype="f"))


def test_a_released_bundle_with_buckets_now_gives_the_right_mean(cpu):
    model = cpu.load(REPOSITORY / "tests/data/bundles/v2-buckets.pjrtx", trust_native=True)
    assert model.run(np.ones((3, 2), np.float32)).tolist() == [1, 1]
