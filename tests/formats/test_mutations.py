"""Whatever happens to a file, our readers give a model or our own error."""

import hashlib
import shutil
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import EXPORTS, WHOLE, python

from pjrtctx import Error, _formats
from pjrtctx._formats.model_file import Request
from pjrtctx._model.binding import Binding
from pjrtctx._runtime.source import StableHloSource
from pjrtctx._weights.checkpoints import open_checkpoint

edits = st.lists(
    st.tuples(
        st.floats(0, 1, exclude_max=True),
        st.integers(0, 4),
        st.binary(max_size=4)
        | st.sampled_from([b"\xff" * 4, b"9" * 4, b"-1", b"null", b"[]", b"{}"]),
        st.sampled_from(["overwrite", "overwrite", "overwrite", "splice", "truncate"]),
    ),
    min_size=1,
    max_size=4,
)


def mutate(data, edits):
    for where, removed, added, how in edits:
        at = int(where * len(data))
        rest = {"overwrite": at + len(added), "splice": at + removed, "truncate": len(data)}[how]
        data = data[:at] + added + data[rest:]
    return data


def survives(path, read):
    original = path.read_bytes()
    read()

    @settings(max_examples=300 if WHOLE else 30)
    @given(edits)
    def check(edits):
        path.write_bytes(mutate(original, edits))
        tracemalloc.reset_peak()
        with suppress(Error):
            read()
        assert tracemalloc.get_traced_memory()[1] < 50 * 2**20

    tracemalloc.start()
    try:
        check()
    finally:
        tracemalloc.stop()


@pytest.fixture
def exports(tmp_path):
    return shutil.copytree(EXPORTS, tmp_path / "exports")


def fix_the_program(cpu, path, monkeypatch):
    """The program inside a file goes to jaxlib's reader, not ours, so it counts as unchanged."""
    request = Request("cpu", cpu._backend.cache)
    signature = _formats.read(path, request).source.signature()
    monkeypatch.setattr(StableHloSource, "signature", lambda _: signature)
    return request


@pytest.mark.parametrize("name", ["jax-0.8.1/symbolic-batch", "jax-0.12.1/mlp-weights", "torchax"])
def test_jax_export(cpu, exports, name, monkeypatch):
    request = fix_the_program(cpu, path := exports / name / "model.jaxexport", monkeypatch)
    survives(path, lambda: Binding(path, request))


@pytest.mark.parametrize("file", ["functions/forward.meta", "data/fc.bias"])
def test_torch_xla(cpu, exports, file):
    survives(exports / "torch_xla/model" / file, lambda: cpu.load(exports / "torch_xla/model"))


@pytest.mark.parametrize("file", ["torchax/weights.npz", "jax-0.8.1/mlp-weights/model.safetensors"])
def test_weights(cpu, exports, file):
    survives(exports / file, lambda: cpu.load_weights(exports / file))


def test_a_compressed_archive(cpu, tmp_path):
    np.savez_compressed(tmp_path / "w.npz", a=np.ones((2, 3)))
    survives(tmp_path / "w.npz", lambda: cpu.load_weights(tmp_path / "w.npz"))


def test_an_index(exports):
    path = exports / "jax-0.8.1/mlp-weights/index.json"
    path.write_text('{"weight_map": {"fc1.bias": "model.safetensors"}}')
    survives(path, lambda: open_checkpoint(path))


def test_a_bundle_whose_checksum_was_made_to_fit(cpu, tmp_path, monkeypatch):
    data = (EXPORTS.parent / "version-1.pjrtx").read_bytes()
    size = int.from_bytes(data[-40:-32], "little")
    (manifest := tmp_path / "manifest").write_bytes(data[-40 - size : -40])

    def load():
        text = manifest.read_bytes()
        content = data[: -40 - size] + text + len(text).to_bytes(8, "little")
        (tmp_path / "b").write_bytes(content + hashlib.sha256(content).digest())
        file = _formats.read(tmp_path / "b", request)
        if file.source.code == program:  # or it is for jaxlib's reader
            cpu.load(tmp_path / "b")

    request = fix_the_program(cpu, original := EXPORTS.parent / "version-1.pjrtx", monkeypatch)
    program = _formats.read(original, request).source.code
    survives(manifest, load)


@pytest.mark.parametrize(("at", "value"), [(885, 5), (726, 29), (1510, 240)])
def test_bytecode_that_is_damaged_in_the_middle(tmp_path, at, value):
    """The first two crash the reader of jaxlib 0.12.2, and the third makes it take all memory."""
    data = bytearray((EXPORTS / "jax-0.8.1/mlp-weights/model.jaxexport").read_bytes())
    data[data.index(b"ML\xefR") + at] = value
    (tmp_path / "m").write_bytes(data)
    code = """
        import sys, pytest, pjrtctx
        with pytest.raises(pjrtctx.LoadError, match="damaged"):
            pjrtctx.Context().platform("cpu").load(sys.argv[1])
    """
    python(code, tmp_path / "m")
