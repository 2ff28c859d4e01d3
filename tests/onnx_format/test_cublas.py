"""Products and convolutions as they are arranged for CUDA, and what a card has got wrong."""

import numpy as np
import pytest
from support import floats, lower

from pjrtctx import CompileOptions
from pjrtctx._compiler.legalize import errata


@pytest.fixture
def arranged(accelerator_or_cpu, as_for_cuda, monkeypatch):
    if accelerator_or_cpu.target == "cpu":
        passes = "hoist", "libraries", "filters"
        monkeypatch.setattr(accelerator_or_cpu._backend.target, "passes", passes)


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("kind", ["float", "float16"])
def test_products_with_weights(arranged, agrees, written, tmp_path, rows, kind):
    graph = f"""g ({kind}[1, {rows}, 300] x) => ({kind}[] y, {kind}[] z) {{
        h = Tanh(x)  p = MatMul(h, w)  q = Add(p, b)  r = Relu(q)  s = MatMul(r, v)  y = Add(s, h)
        flat = Flatten<axis = 2>(h)  z = Gemm<transB = 1>(flat, u, b)
    }}"""
    dtype = np.float32 if kind == "float" else np.float16
    shapes = {"w": (300, 250), "b": (250,), "v": (250, 300), "u": (250, 300)}
    weights = {n: (floats(*s, seed=ord(n)) / 16).astype(dtype) for n, s in shapes.items()}
    feed, options = {"x": floats(1, rows, 300).astype(dtype)}, CompileOptions(dump_to=tmp_path)
    agrees(
        written(graph, **weights),
        feed,
        tolerance=1e-4 if kind == "float" else 3e-3,
        options=options,
    )
    (program,) = (each.read_text() for each in tmp_path.glob("*-final.mlir"))
    assert program.count("x [1]") == 3  # each weight is contracted along its last axis
    assert ("(tensor<8x300x" in program) == (rows == 1)


@pytest.mark.parametrize("group", [1, 4, 16])
def test_a_convolutions_weights_are_stored_channels_last(
    arranged, agrees, written, tmp_path, group
):
    graph = f"g (float[2, 16, 9, 11] x) => (float[] y) {{ c = Conv<group = {group}, strides = [1, 2]>(x, w)  y = Relu(c) }}"
    path, options = (
        written(graph, w=floats(256, 16 // group, 3, 2)),
        CompileOptions(dump_to=tmp_path),
    )
    agrees(path, {"x": floats(2, 16, 9, 11)}, options=options)
    assert any("[o, 0, 1, i]" in each.read_text() for each in tmp_path.glob("*-final.mlir"))


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "shape", [(4, 3, 2), (5, 7, 6), (33, 45, 70), (128, 200, 96), (1, 100, 300)]
)
@pytest.mark.parametrize("dtype", ["int8", "int32", "float16", "bfloat16", "float32"])
def test_a_product_that_does_not_fill_its_tiles(accelerator_or_cpu, shape, dtype):
    import jax.numpy as jnp

    def product(a, b):
        wide = np.int32 if "int" in dtype else np.float32
        return jnp.matmul((a - 3).astype(dtype), (b - 5).astype(dtype), preferred_element_type=wide)

    a, b = ((floats(*shape[at : at + 2]) * 4).astype(np.int32) for at in (0, 1))
    given = [x if "int" in dtype else np.asarray(jnp.asarray(x, dtype)) for x in (a, b)]
    (result,) = accelerator_or_cpu.compile(lower(product, *given)).run(*given)
    np.testing.assert_array_equal(result, (a - 3) @ (b - 5))


def test_a_quotient_or_a_root_that_is_rounded_is_exact(agrees, written):
    graph = "g (float[n] x, float[n] n) => (float[] y, float[] z) { q = Div(x, n)  y = Floor(q)  r = Sqrt(x)  z = Floor(r) }"
    n = np.arange(1, 4096, dtype=np.float32)
    agrees(written(graph), *({"x": n * n - less, "n": n} for less in (0, 1)), tolerance=0)


@pytest.mark.parametrize("target", ["cpu", "cuda", "rocm"])
def test_a_plugin_of_no_known_version_gets_no_option(target):
    assert any(each.options for each in errata.needed("1.17.0", target))
    assert not any(each.options for each in errata.needed(None, target))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"])
def test_a_convolution_of_integers_wraps(accelerator_or_cpu, as_for_cuda, monkeypatch, dtype):
    import jax

    needed = errata.needed
    monkeypatch.setattr(
        errata,
        "needed",
        lambda version, _: [
            e
            for e in needed(version, "cuda")
            if accelerator_or_cpu.target != "cpu" or not e.options
        ],
    )
    limits, random = np.iinfo(dtype), np.random.default_rng(0)
    x, w = (
        random.integers(limits.min, limits.max, s, dtype, True) for s in ((1, 40, 9), (5, 40, 3))
    )
    with jax.enable_x64():
        program = lower(lambda x, w: jax.lax.conv(x, w, [1], "VALID"), x, w)
    windows = np.lib.stride_tricks.sliding_window_view(x, 3, 2)
    wanted = (windows[:, None] * w[:, :, None]).sum((2, 4), dtype)
    np.testing.assert_array_equal(
        accelerator_or_cpu.compile(program).run(x, w)[0], wanted, strict=True
    )
