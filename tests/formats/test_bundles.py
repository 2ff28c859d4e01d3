import jax
import numpy as np
import pytest
from support import EXPORTS, assert_gives_saved_results, before_each_compile, export, floats

from pjrtctx import ArgumentError, CompileOptions, Context, CreateOptions, LoadError

VERSION_1 = EXPORTS.parent / "version-1.pjrtx"
MLP = EXPORTS / "jax-0.8.1/mlp-weights"


@pytest.mark.parametrize("trust_native", [False, True])
def test_version_1_opens_for_good(cpu, trust_native):
    assert_gives_saved_results(cpu.load(VERSION_1, trust_native=trust_native), MLP)


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("jax-0.8.1/mlp-weights/model.jaxexport", "model.safetensors"),
        ("jax-0.8.1/lowered-text/model.mlir", None),
        ("jax-0.8.1/symbolic-batch/model.jaxexport", None),
        ("jax-0.8.1/unused-argument/model.jaxexport", None),
        ("jax-0.8.1/multi-platform/model.jaxexport", None),
        ("torchax/model.jaxexport", "weights.npz"),
        ("torch_xla/model", None),
    ],
)
def test_every_format_survives_being_bundled_twice(cpu, tmp_path, name, weights):
    folder = (EXPORTS / name).parent
    original = cpu.load(EXPORTS / name, weights=weights and folder / weights)
    original.save(tmp_path / "b", weights=True)
    cpu.load(tmp_path / "b").save(tmp_path / "b", weights=True)
    model = cpu.load(tmp_path / "b")
    assert (model.inputs, model.outputs) == (original.inputs, original.outputs)
    assert_gives_saved_results(model, folder)


def test_weights_go_in_only_when_asked_for(cpu, tmp_path):
    cpu.load(VERSION_1).save(tmp_path / "b")
    assert len(cpu.load(tmp_path / "b").inputs) == 5
    assert_gives_saved_results(cpu.load(tmp_path / "b", weights=MLP / "model.safetensors"), MLP)


def test_saving_weights_that_were_prepared_and_then_changed(cpu, tmp_path):
    weights, x = {"w": floats(64, 64)}, floats(64)
    model = cpu.load(
        export(tmp_path / "m", lambda ws, x: x * abs(ws["w"]), weights, x), weights=weights
    )
    model.save(tmp_path / "b", weights=True)
    weights["w"][0] = 0
    model.save(tmp_path / "b", weights=True)  # with the values that it was loaded with
    np.testing.assert_array_equal(cpu.load(tmp_path / "b").run(x), x * abs(floats(64, 64)))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["b", "m"]
    with pytest.raises(ArgumentError, match="cannot write"):
        model.save(tmp_path / "absent/b")


def test_native_code_needs_trust_and_a_match(cpu, tmp_path, monkeypatch):
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    cpu.load(export(tmp_path / "m", lambda x: -x, rows)).specialize(n=2).save(tmp_path / "b")
    prepared = []
    before_each_compile(monkeypatch, lambda spec: prepared.append(1))

    def compiles(n=2, plugins=None, threads=None, **keywords):
        prepared.clear()
        ctx = Context(cache=False, plugins=plugins)
        model = ctx.platform("cpu", CreateOptions(threads=threads)).load(tmp_path / "b", **keywords)
        np.testing.assert_array_equal(model.run(floats(n)), -floats(n))
        return bool(prepared)

    assert not compiles(trust_native=True)
    assert compiles()
    assert not compiles(threads=97, trust_native=True)
    assert compiles(n=3, trust_native=True)
    assert compiles(trust_native=True, options=CompileOptions(matmul_precision="high"))
    assert compiles(trust_native=True, plugins={"cpu": "jaxlib"}) == (
        cpu._backend.plugin.path != "jaxlib"
    )


def test_damage_anywhere_is_noticed(cpu, tmp_path):
    data = VERSION_1.read_bytes()
    for at in (*range(16, len(data), 997), len(data) - 35, len(data) - 1):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            (tmp_path / "b").write_bytes(damaged)
            with pytest.raises(LoadError, match="truncated"):
                cpu.load(tmp_path / "b")
    (tmp_path / "b").write_bytes(data[:8] + b"\3" + data[9:])
    with pytest.raises(LoadError, match="version 3, and this pjrtctx reads those up to 2; upgrade"):
        cpu.load(tmp_path / "b")


class Foreign:
    """Another library's array, such as PyTorch's, which offers only DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("wrap", [jax.numpy.asarray, Foreign])
@pytest.mark.parametrize("change", [abs, jax.numpy.transpose, jax.numpy.asarray])
def test_saving_weights_that_came_from_another_library(cpu, tmp_path, wrap, change):
    w, x = floats(128, 128), floats(128)
    path = export(tmp_path / "m", lambda ws, x: x @ change(ws["w"]), {"w": w}, x)
    weights = {"w": wrap(w)}
    cpu.load(path, weights=weights).save(tmp_path / "b", weights=True)
    np.testing.assert_allclose(cpu.load(tmp_path / "b").run(x), x @ change(w), atol=1e-4)
