"""Any pytree is an argument, a result or a checkpoint, with no registration."""

import collections
import dataclasses
import zipfile

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file
from support import floats, python

from pjrtctx import ArgumentError, LoadError, export, read_arrays, write_arrays

Pair = collections.namedtuple("Pair", "total parts")
X = floats(3, 4)


def rows(shape="batch, 4"):
    return jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.float32)


@dataclasses.dataclass(frozen=True)
class Layer:
    kernels: dict
    activation: object
    repeats: int

    def __call__(self, x):
        for _ in range(self.repeats):
            x = self.activation(x @ self.kernels[0] + self.kernels[1])
        return x


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class State:
    step: int
    moments: Pair


LAYER = Layer({0: floats(4, 4), 1: floats(4)}, jnp.tanh, 2)


def test_one_file_holds_a_model_and_its_weights(cpu, tmp_path):
    export.save(lambda model, x: model(x), tmp_path / "m", LAYER, x=rows(), weights="model")
    model = cpu.load(tmp_path / "m")
    assert [spec.name for spec in model.inputs] == ["x"]
    np.testing.assert_allclose(model.run(x=X), LAYER(X), atol=1e-5)
    np.testing.assert_allclose(model.run(X[:1]), LAYER(X[:1]), atol=1e-5)


@pytest.mark.parametrize("name", ["w.safetensors", "w.npz"])
def test_a_checkpoint_binds_by_key_paths(cpu, tmp_path, name):
    export.save(lambda model, x: model(x), tmp_path / "m", LAYER, X)
    write_arrays(tmp_path / name, LAYER)
    assert {"kernels.0", "kernels.1"} <= read_arrays(tmp_path / name).keys()
    for weights in (tmp_path / name, LAYER):
        result = cpu.load(tmp_path / "m", weights=weights).run(X)
        np.testing.assert_allclose(result, LAYER(X), atol=1e-5)
    np.testing.assert_allclose(cpu.load(tmp_path / "m").run(LAYER, X), LAYER(X), atol=1e-5)


def test_a_list_of_modules_binds_by_key_paths(cpu, tmp_path):
    export.save(lambda layers, x: layers[1](layers[0](x)), tmp_path / "m", [LAYER, LAYER], X)
    result = cpu.load(tmp_path / "m", weights=[LAYER, LAYER]).run(X)
    np.testing.assert_allclose(result, LAYER(LAYER(X)), atol=1e-5)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, lambda f: jax.jit(f, donate_argnums=0)])
def test_a_state_goes_round_a_loop_and_through_a_file(cpu, tmp_path, wrap):
    def step(state, unused, x):
        return State(state.step + 1, Pair(state.moments.total + x, state.moments.parts))

    state = State(0, Pair(X, [X[0], ()]))
    export.save(wrap(step), tmp_path / "m", state, X, X)
    model = cpu.load(tmp_path / "m")
    once = model(state, x=X, unused=X)
    write_arrays(tmp_path / "ck.safetensors", once)
    assert sorted(load_file(tmp_path / "ck.safetensors")) == [
        *("moments.parts.0", "moments.total", "step")
    ]
    twice = model.run(read_arrays(tmp_path / "ck.safetensors"), X, X)
    assert twice["step"] == 2
    np.testing.assert_allclose(twice["moments"]["total"], 3 * X, rtol=1e-6)


def test_a_jitted_function_keeps_its_donation(cpu, tmp_path):
    export.save(
        jax.jit(lambda p: Pair(p.total + 1, ()), donate_argnums=0), tmp_path / "m", Pair(X, ())
    )
    buffer = cpu.put(X)
    cpu.load(tmp_path / "m")({"total": buffer})
    with pytest.raises(ArgumentError, match="donated"):
        np.asarray(buffer)


def test_weights_may_still_be_the_functions_own_argument(cpu, tmp_path):
    export.save(lambda x, weights: x * weights, tmp_path / "m", X, weights=X)
    np.testing.assert_array_equal(cpu.load(tmp_path / "m").run(X, weights=X), X * X)
    assert jax.export.deserialize(bytearray((tmp_path / "m").read_bytes())).in_avals[0].ndim == 2


@pytest.mark.parametrize("weights", ["modle", True, ["x", 3]])
def test_weights_must_name_an_argument(tmp_path, weights):
    with pytest.raises(ArgumentError, match="which are model, x"):
        export.save(lambda model, x: model(x), tmp_path / "m", LAYER, X, weights=weights)


def test_a_missing_or_extra_leaf_is_refused(cpu, tmp_path):
    export.save(lambda p: p.total + p.parts, tmp_path / "m", Pair(X, X))
    for wrong in ({"total": X}, {"total": X, "parts": X, "scale": 2.0}, (X, X)):
        with pytest.raises(ArgumentError, match="a dict with the keys"):
            cpu.load(tmp_path / "m").run(wrong)


def test_an_error_uses_the_callers_names(cpu, tmp_path):
    size = rows()
    export.save(lambda w, a, b: a @ w + b, tmp_path / "m", floats(4, 4), size, size, weights="w")
    with pytest.raises(ArgumentError, match=r"b\.shape\[0\]") as caught:
        cpu.load(tmp_path / "m").run(X, X[:2])
    assert "args[" not in str(caught.value)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, bool, np.int64])
@pytest.mark.parametrize("name", ["a.safetensors", "a.npz", "a.npy", "a.other"])
def test_each_format_keeps_its_values(tmp_path, name, dtype):
    write_arrays(tmp_path / name, {"a": [array := (4 * X).astype(dtype).T]})
    (read,) = read_arrays(tmp_path / name).values()
    assert read.dtype == dtype and read.tolist() == array.tolist()
    assert zipfile.is_zipfile(tmp_path / name) == (name in ("a.npz", "a.other"))


def test_a_zip_file_that_an_earlier_release_called_safetensors_reads(tmp_path):
    write_arrays(tmp_path / "old.npz", {"a": X})
    np.testing.assert_array_equal(
        read_arrays((tmp_path / "old.npz").rename(tmp_path / "old.safetensors"))["a"], X
    )


def test_an_eqx_file_gets_its_conversion(cpu, tmp_path):
    export.save(lambda model, x: model(x), tmp_path / "m", LAYER, X)
    with (tmp_path / "w.eqx").open("wb") as file:
        for array in LAYER.kernels.values():
            np.save(file, array)
    with pytest.raises(LoadError, match="tree_deserialise_leaves"):
        cpu.load(tmp_path / "m", weights=tmp_path / "w.eqx")


def test_exporting_starts_no_back_end(tmp_path):
    code = """
        import sys, jax, numpy as np
        from pjrtctx import export
        x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 2"), np.float32)
        function = lambda w, x: jax.numpy.exp2(x @ w) + jax.numpy.ones(2)
        export.save(function, sys.argv[1], np.eye(2, dtype=np.float32), x, weights="w")
        print(jax._src.xla_bridge.backends_are_initialized())
    """
    assert python(code, tmp_path / "m").stdout.strip() == "False"
