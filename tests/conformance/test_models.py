import jax
import numpy as np
import pytest
from safetensors.numpy import save_file
from support import EXPORTS, assert_gives_saved_results, export, floats

from pjrtctx import ArgumentError, Buffer, CompileOptions, LoadError

X = floats(3)


def affine(params, x):
    return x * params["fc"]["scale"] + params["fc"]["bias"]


PARAMS = {"fc": {"scale": floats(3, seed=1), "bias": floats(3, seed=2)}}
FLAT = {f"fc.{name}": value for name, value in PARAMS["fc"].items()}


@pytest.fixture(scope="module")
def affine_file(tmp_path_factory):
    return export(tmp_path_factory.mktemp("a folder") / "affine.bin", affine, PARAMS, X)


def test_weights_bind_from_a_file_or_any_dict(platform, affine_file, tmp_path):
    save_file({**FLAT, "unused": np.zeros(2)}, tmp_path / "w.safetensors")
    for weights in (tmp_path / "w.safetensors", FLAT, PARAMS, platform.put(PARAMS)):
        model = platform.load(affine_file, weights=weights)
        assert [spec.name for spec in model.inputs] == ["x"]
        np.testing.assert_allclose(model.run(X), affine(PARAMS, X), rtol=1e-6)
    assert isinstance(model(X), Buffer)


def test_without_weights_the_signature_is_whole(platform, affine_file):
    model = platform.load(affine_file)
    np.testing.assert_allclose(model.run(PARAMS, X), affine(PARAMS, X), rtol=1e-6)
    with pytest.raises(ArgumentError, match=r"'params.fc' must be a dict with the keys"):
        model.run({"fc": X}, X)
    with pytest.raises(ArgumentError, match=r"takes 2 arguments \(params, x\)"):
        model.run(X)


def test_missing_and_mismatched_weights_are_listed_together(platform, affine_file):
    with pytest.raises(LoadError) as raised:
        platform.load(affine_file, weights={"fc.scale": np.zeros(3), "fc.bais": X})
    assert "fc.scale must be float32[3], not float64[3]" in str(raised.value)
    assert "fc.bias (float32[3]) is missing; near names: fc.bais" in str(raised.value)
    with pytest.raises(LoadError, match="no argument takes any of the weights"):
        platform.load(affine_file, weights={"other": X})


def test_nested_arguments_keywords_and_results(platform, tmp_path):
    def function(pair, ignored, *, shift):
        return {"sum": pair[0] + pair[1] + shift, "rest": [pair[0], None, (shift,)]}

    model = platform.load(export(tmp_path / "m", function, (X, X), X, shift=X))
    result = model.run((X, 2 * X), X, shift=-X)
    np.testing.assert_equal(result, function((X, 2 * X), X, shift=-X))
    *args, keywords = model.put((X, 2 * X), X, shift=-X)
    np.testing.assert_equal(model.run(*args, **keywords), result)
    with pytest.raises(ArgumentError, match=r"must be float32\[3\]"):
        model.run((X, X), X[:2], shift=X)


def test_donation_spares_bound_weights(platform, tmp_path):
    step = jax.jit(lambda w, x: (w["w"] + 1, x + w["w"]), donate_argnums=(0, 1))
    exported = jax.export.export(step, platforms=[platform.target])({"w": X}, X)
    (tmp_path / "m").write_bytes(exported.serialize())
    weight = platform.put(X)
    model = platform.load(tmp_path / "m", weights={"w": weight})
    for _ in range(2):
        argument = platform.put(X)
        np.testing.assert_array_equal(model.run(argument), (X + 1, X + X))
    np.testing.assert_array_equal(weight, X)
    with pytest.raises(ArgumentError, match="donated"):
        model.run(argument)


def test_donation_spares_weights_that_later_specialisations_need(platform, tmp_path):
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), np.float32)
    weights = platform.put({"w": X})
    model = platform.load(
        export(tmp_path / "m", lambda w, x: x * abs(w["w"]), {"w": X}, rows), weights=weights
    )
    platform.load(export(tmp_path / "other", lambda x: -x, X), donate=[0]).run(weights["w"])
    np.testing.assert_array_equal(model.run(X[None]), [X * abs(X)])


def test_a_deleted_weight_is_named(platform, affine_file):
    weights = platform.put(FLAT)
    model = platform.load(affine_file, weights=weights)
    weights["fc.bias"].delete()
    with pytest.raises(ArgumentError, match=r"fc\.bias.* was deleted"):
        model.run(X)


@pytest.mark.parametrize("version", ["jax-0.12.1", "jax-0.8.1"])
@pytest.mark.parametrize("name", [folder.name for folder in sorted(EXPORTS.glob("jax-0.8.1/*"))])
def test_saved_exports_give_their_frameworks_results(platform, version, name):
    folder = EXPORTS / version / name
    (path,) = (each for each in folder.glob("model.*") if each.suffix != ".safetensors")
    oldest = {"solve": (0, 11), "symbolic-batch": (0, 11), "lowered-text": (0, 12)}.get(name, ())
    too_new = jax.__version_info__ < oldest and version == "jax-0.12.1"
    if platform.target != "cpu" and name not in ("multi-platform", "lowered-text"):
        with pytest.raises(LoadError, match="exported for cpu"):
            platform.load(path)
    elif too_new:
        with pytest.raises(LoadError, match=r"(?s)jaxlib.*Upgrade jaxlib"):
            platform.load(path)
    else:
        weights = next(folder.glob("*.safetensors"), None)
        assert_gives_saved_results(platform.load(path, weights=weights), folder)


def test_torch_xla(platform):
    model = platform.load(
        EXPORTS / "torch_xla/model", options=CompileOptions(matmul_precision="highest")
    )
    assert [spec.shape for spec in model.inputs] == [(2, 3, 8, 8), (2, 5), (2, 5)]
    assert_gives_saved_results(model, EXPORTS / "torch_xla")


def test_symbolic_sizes(platform, tmp_path):
    (b,) = jax.export.symbolic_shape("b", constraints=["b <= 6"])
    rows, longer = (jax.ShapeDtypeStruct((size, 3), np.float32) for size in (b, 2 * b + 1))

    def function(params, x, y, z):
        return affine(params, x + y), jax.lax.top_k(z, 2)[0]

    path = export(tmp_path / "m", function, PARAMS, rows, rows, longer)
    model = platform.load(path, weights=PARAMS)
    assert [spec.shape[0] for spec in model.inputs] == ["b", "b", "2*b + 1"]
    for length in (3, 5, 3, 3):
        x, z = floats(length, 3), floats(2 * length + 1, 3)
        results = model.run(x, platform.put(x), z)
        np.testing.assert_allclose(results[0], affine(PARAMS, x + x), rtol=1e-6)
        np.testing.assert_array_equal(results[1], np.sort(z)[:, :0:-1])
    with pytest.raises(ArgumentError, match=r"y.shape\[0\] \(= 5\) and .*'b' \(= 3\)"):
        model.run(x, floats(5, 3), z)
    with pytest.raises(ArgumentError, match="constraint b <= 6"):
        model.specialize(b=7)
    with pytest.raises(ArgumentError, match=r"'x' must be float32\[b, 3\], not float32\[3\]"):
        model.run(X, x, z)
