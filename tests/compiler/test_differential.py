"""Each function as an export and as lowered text, and again from the cache, against JAX itself."""

import jax
import numpy as np
import pytest
from functions import FUNCTIONS
from support import export, floats, lower


@pytest.mark.sampled(7)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_same_results_as_jax(cpu, tmp_path, name):
    function, args = FUNCTIONS[name]

    def flat(*args):
        return jax.tree.leaves(function(*args))

    expected = jax.jit(flat)(*args)
    (tmp_path / "text").write_text(lower(flat, *args))
    export(tmp_path / "export", flat, *args, platforms=["cpu"])
    for form in ("export", "text", "text"):
        results = jax.tree.leaves(cpu.load(tmp_path / form).run(*args))
        for actual, wanted in zip(results, map(np.asarray, expected), strict=True):
            assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
            tolerance = {"V": 2e-2, "f": 1e-4, "c": 1e-4}.get(wanted.dtype.kind, 0)
            pair = actual.astype(np.complex128), wanted.astype(np.complex128)
            np.testing.assert_allclose(*pair, rtol=tolerance, atol=tolerance / 10, err_msg=form)


@pytest.mark.skipif(not hasattr(jax.lax, "fma"), reason="only newer JAX writes it")
def test_fma_rounds_once(cpu):
    x = floats(40)
    (error,) = cpu.compile(lower(lambda x: jax.lax.fma(x, x, -(x * x)), x)).run(x)
    np.testing.assert_array_equal(error, x.astype(np.float64) ** 2 - x * x)


@pytest.mark.skipif(not hasattr(jax.lax, "log2"), reason="only newer JAX writes it")
def test_log2_of_every_bfloat16_power(cpu):
    exponents = np.arange(-126, 128)
    powers = np.exp2(exponents).astype("bfloat16")
    np.testing.assert_array_equal(
        cpu.compile(lower(jax.lax.log2, powers)).run(powers)[0], exponents
    )


@pytest.mark.skipif(not hasattr(jax.lax, "log2"), reason="only newer JAX writes it")
def test_exp2_and_log2_are_exact_for_integers(cpu):
    """Only as lowered text, because `jax.export` itself writes them with exp and log."""
    x = np.arange(-20, 20, dtype=np.float32)
    program = lower(lambda x: (jax.lax.exp2(x), jax.lax.log2(jax.lax.exp2(x))), x)
    np.testing.assert_array_equal(cpu.compile(program).run(x), [np.ldexp(1.0, x.astype(int)), x])
