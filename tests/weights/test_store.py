"""Each form of a weight is made once, and shared by everything that asks for it."""

import gc
import os
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file
from support import export, floats, held_bytes, linux_only

ROWS = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 256"), np.float32)
WEIGHTS = {"a": floats(256, 256), "b": floats(256, 256, seed=1), "bias": floats(256)}
SIZE = sum(array.nbytes for array in WEIGHTS.values())


def layers(ws, x):
    return jax.numpy.tanh(x @ ws["a"].T / 16) @ ws["b"] + ws["bias"]


@pytest.fixture
def files(tmp_path):
    save_file(WEIGHTS, tmp_path / "w")
    return export(tmp_path / "m", layers, WEIGHTS, ROWS), tmp_path / "w"


def stored_bytes(platform):
    gc.collect()
    return sum(np.asarray(entry.buffer).nbytes for entry in set(platform._store.entries.values()))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("from_file", [True, False])
def test_specialisations_share_one_copy(cpu, tmp_path, dtype, from_file):
    weights = {name: array.astype(dtype) for name, array in WEIGHTS.items()}
    save_file(weights, tmp_path / "w")
    path = export(tmp_path / "m", layers, weights, ROWS.update(dtype=dtype))
    before = stored_bytes(cpu)
    model = cpu.load(path, weights=tmp_path / "w" if from_file else weights)
    for n in (1, 2, 5, 40):
        x = floats(n, 256).astype(dtype)
        actual, expected = (np.float32(y) for y in (model.run(x), jax.jit(layers)(weights, x)))
        np.testing.assert_allclose(actual, expected, atol=1e-3 if dtype == "float32" else 0.6)
    assert stored_bytes(cpu) - before == sum(array.nbytes for array in weights.values())
    del model
    assert stored_bytes(cpu) == before


def test_models_share_the_weights_of_one_unchanged_file(cpu, files, tmp_path):
    path, weights = files
    (link := tmp_path / "link").symlink_to(weights)
    step = export(tmp_path / "step", layers, WEIGHTS, x := floats(1, 256))
    first, second = cpu.load(path, weights=weights).specialize(n=9), cpu.load(step, weights=link)
    assert held_bytes(first, second) == SIZE

    changed = {name: -array for name, array in WEIGHTS.items()}
    save_file(changed, weights)
    third = cpu.load(step, weights=weights)
    np.testing.assert_allclose(third.run(x), layers(changed, x), atol=1e-3)
    np.testing.assert_allclose(first.run(x), layers(WEIGHTS, x), atol=1e-3)  # a new shape


def test_the_users_buffers_are_never_copied(cpu, files):
    buffers = cpu.load_weights(files[1])
    model = cpu.load(files[0], weights=buffers)
    for n in (1, 30):
        held = {entry.buffer for _, entry in model._sized({"n": n})[0].executable._weights}
        assert set(map(id, held)) == set(map(id, buffers.values()))


@linux_only
@pytest.mark.parametrize("name", ["w", "w.npz"])
def test_a_model_does_not_keep_its_weights_open(cpu, files, tmp_path, name):
    np.savez(tmp_path / "w.npz", **WEIGHTS)
    model = cpu.load(files[0], weights=tmp_path / name).specialize(n=2)
    paths = (os.path.realpath(each) for each in Path("/proc/self/fd").iterdir())
    assert not [each for each in paths if each.startswith(str(tmp_path))]
    assert held_bytes(model) == SIZE
