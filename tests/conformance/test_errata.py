"""Each known fault of a compiler gives the right values, or a refusal that names the operation."""

import jax
import numpy as np
import pytest
from support import REPOSITORY, export, floats, saved_case

from pjrtctx import ArgumentError, CompileError, CompileOptions

FAULTS = REPOSITORY / "tests/data/faults"
MAY_BE_REFUSED = {
    "bounded-cumsum": "stablehlo.reduce_window",
    "bounded-single-loop-state": "while",
    "reduce-in-comparator": "stablehlo.sort",
    "scatter-in-comparator": "stablehlo.sort",
    "reducer-with-effect": "outfeed",
}


def assert_within_8_ulp(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind != "f":
        return np.testing.assert_array_equal(actual, expected)
    return np.testing.assert_allclose(actual, expected, rtol=8 * np.finfo(expected.dtype).eps)


@pytest.mark.parametrize("name", sorted(folder.name for folder in FAULTS.iterdir()))
@pytest.mark.parametrize("as_weights", [False, True])
def test_a_known_fault(platform, name, as_weights):
    (path,), (inputs, expected) = (FAULTS / name).glob("model.*"), saved_case(FAULTS / name)
    with np.load(FAULTS / name / "case.npz") as case:
        inputs = [case[key] for key in case if key.startswith("weight")] + inputs
        bound = sum(key.startswith("weight") for key in case) or "symbolic" not in name
    weights = inputs[:bound] if as_weights else []
    options = CompileOptions(optimize=as_weights)
    if platform.target != "cpu" and name == "symbolic-composite":
        pytest.skip("it was exported for the CPU alone")
    try:
        model = platform.load(path, weights=weights or None, options=options)
    except CompileError as error:
        assert MAY_BE_REFUSED[name] in str(error)
        return
    results = model.run(*inputs[len(weights) :])
    for pair in zip(results if isinstance(results, tuple) else [results], expected, strict=True):
        assert_within_8_ulp(*pair)


def test_a_bound_is_checked(platform):
    model = platform.load(FAULTS / "bounded-dimension/model.mlir")
    np.testing.assert_array_equal(model.run(floats(8), floats(8)), 2 * floats(8))
    with pytest.raises(ArgumentError, match=r"has the size 9, and the program's bound for it is 8"):
        model.run(floats(9), floats(9))


def test_functions_that_are_built_on_log1p(platform, tmp_path):
    x = np.linspace(-0.7, 0.7, 201)
    with jax.enable_x64():
        path = export(tmp_path / "m", lambda x: (jax.lax.atanh(x), jax.lax.log1p(x)), x)
    for pair in zip(platform.load(path).run(x), (np.arctanh(x), np.log1p(x)), strict=True):
        assert_within_8_ulp(*pair)


def test_a_function_that_asks_to_compute_on_the_host(platform, tmp_path):
    from jax.experimental.compute_on import compute_on

    if platform.target != "cpu":
        pytest.skip("an accelerator's own compiler honours the request")
    if jax.__version_info__ < (0, 12):
        on_host = compute_on("device_host")(jax.jit(lambda x: x * 2))
    else:
        spaces = jax.memory.Space.Device
        on_host = compute_on(lambda x: x * 2, compute_type="device_host", out_memory_spaces=spaces)
    path = export(tmp_path / "m", lambda x: on_host(x + 1) - 3, x := floats(5))
    np.testing.assert_allclose(platform.load(path).run(x), (x + 1) * 2 - 3, rtol=1e-6)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_row_that_is_copied_within_an_array(platform, tmp_path, axis):
    def function(x, at):
        rows = x.reshape(4, 1, 4)
        row = jax.lax.dynamic_slice_in_dim(x, at + 1, 1, axis).reshape(1, 1, 4)
        return jax.lax.dynamic_update_slice(rows, row[..., ::-1], (at, 0, 0))

    x, at = floats(4, 4), np.int32(1)
    expected = x.copy()
    expected[1] = x.take(2, axis)[::-1]
    model = platform.load(export(tmp_path / "m", function, x, at))
    np.testing.assert_array_equal(model.run(x, at)[:, 0], expected)
