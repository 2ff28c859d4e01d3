"""XLA's simplifier must not change a float by more than rounding. NumPy takes each step in turn."""

import jax.numpy as jnp
import numpy as np
import pytest
from support import export, floats

INF, NAN = np.inf, np.nan
SQUARED = np.linspace(0.1, 9, 64)

# A function of an array module and three arrays, and the numbers in those.
CASES = {
    "guard after a difference": (lambda xp, x, y, z: xp.log(1 - x + 1e-9), 1),
    "two shifts": (lambda xp, x, y, z: (x - 1.7e9) - 45, 1.7e9),
    "shifts across a move": (lambda xp, x, y, z: (x + 1e8).reshape(-1, 1).T * 1 - 1e8, 1),
    "rounding by a shift": (lambda xp, x, y, z: (x + 12582912) - 12582912, 1.3),
    "common factor": (lambda xp, x, y, z: x * 0.5 + y * 0.5, 3e38, 3e38),
    "sign of zero": (lambda xp, x, y, z: 1 / (x + 0), -0.0),
    "two factors": (lambda xp, x, y, z: x * 1e30 * 1e30, 1e-30),
    "factor and divisor": (lambda xp, x, y, z: x / 1e25 / 1e25, 1e30),
    "factor and broadcast": (lambda xp, x, y, z: x * 1e20 * y[0], 1e-20, 1e20),
    "mask": (lambda xp, x, y, z: x * (x > 0).astype("f"), -INF),
    "huge divisor": (lambda xp, x, y, z: x / 2e38, 2e38),
    "broadcast divisor": (lambda xp, x, y, z: x / y[0], 2e38, 2e38),
    "two divisors": (lambda xp, x, y, z: x / y / z, 1e30, 1e20, 1e20),
    "quotient as divisor": (lambda xp, x, y, z: x / (y / z), 1e30, 1e30, 1e20),
    "power as divisor": (lambda xp, x, y, z: x / y**z, 2e38, 2e38, 1),
    "exponential as divisor": (lambda xp, x, y, z: x / xp.exp(y), 1e38, 88),
    "root as divisor": (lambda xp, x, y, z: xp.floor(x / xp.sqrt(y)), 41, 1681),
    "two exponentials": (lambda xp, x, y, z: xp.exp(x) * xp.exp(y), 100, -200),
    "power of exponential": (lambda xp, x, y, z: xp.exp(x) ** y, -INF, 0),
    "log of power": (lambda xp, x, y, z: xp.log(x**y), -2, 3),
    "root of square": (lambda xp, x, y, z: xp.sqrt(x**2.0), 1e30),
    "NaN against zero": (lambda xp, x, y, z: abs(x) >= 0, NAN),
    "difference of squares": (lambda xp, x, y, z: xp.sqrt(x * x - y * y), SQUARED, SQUARED),
    "difference as divisor": (lambda xp, x, y, z: 1 / (x * z - y * z), SQUARED, SQUARED, 1.1),
    "own maximum": (
        lambda xp, x, y, z: ((w := (x * y + z).reshape(-1, 2)) == w.max(1, keepdims=True)).sum(1),
        floats(64),
        floats(64, seed=1),
        floats(64, seed=2),
    ),
    "subnormal before log": (lambda xp, x, y, z: xp.log(x + 1e-40), 0),
    "subnormal as divisor": (lambda xp, x, y, z: y / xp.maximum(x, 1e-39), 0, 1e-30),
    "subnormal before root": (lambda xp, x, y, z: y / xp.sqrt(x * x + 1e-42), 0, 0),
}


@pytest.mark.parametrize("name", CASES)
def test_a_rewrite_is_stopped(platform, tmp_path, name):
    function, *numbers = CASES[name]
    inputs = [np.full(64, each, np.float32) for each in (*numbers, 1, 1)[:3]]
    model = platform.load(export(tmp_path / "m", lambda *x: function(jnp, *x), *inputs))
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(model.run(*inputs), function(np, *inputs), rtol=1e-4)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_narrow_float_equals_its_own_maximum(platform, tmp_path, dtype):
    def function(x, y):
        scores = jnp.tanh(x * y + x)
        return (scores == scores.max(1, keepdims=True)).any(1)

    inputs = [floats(64, 33, seed=n).astype(dtype) for n in range(2)]
    assert platform.load(export(tmp_path / "m", function, *inputs)).run(*inputs).all()
