import gzip

import pytest
from support import ADD, EXPORTS, export, floats

from pjrtctx import ArgumentError, LoadError

MLP = EXPORTS / "jax-0.12.1/mlp-weights"
MODEL, WEIGHTS = ((MLP / name).read_bytes() for name in ("model.jaxexport", "model.safetensors"))
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (MODEL[:60], "truncated"),
        (MODEL[:-200], "truncated"),
        (LFS, "git lfs pull"),
        (b"<!DOCTYPE html>" + b" " * 200, "web page"),
        (WEIGHTS, "holds only weights"),
        (b'```json\n{"a": 1}\n```' * 20, "begins with b'```json"),
        (gzip.compress(MODEL), "compressed"),
        (b"\x80\x04" + b"." * 200, "pickle"),
        (b"\x08\x08\x12\x07pytorch" + bytes(200), "truncated or damaged ONNX"),
        (b"\x1c\0\0\0TFL3" + bytes(200), "tf2onnx.convert --tflite"),
        (b"\x08\x01\x12\xa0" + bytes(200), "tf2onnx.convert --saved-model"),
        (b"PK\x03\x04" + bytes(26) + b"archive/data.pkl" + bytes(200), "torch.onnx.export"),
        (b"PK\x03\x04" + bytes(26) + b'{"keras_version"' + bytes(200), "load_model.*'onnx'"),
        (ADD.encode("utf-16"), "UTF-16"),
        (ADD[:-30].encode(), "expected"),
        (b"module {" * 100_000, "nested more than 200"),
        (b"\xff" * 200, "unknown format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_model_names_the_file_and_the_cause(cpu, tmp_path, content, message):
    (tmp_path / "my model").write_bytes(content)
    with pytest.raises(LoadError, match=f"(?s)my model: .*{message}"):
        cpu.load(tmp_path / "my model")


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "empty"), (WEIGHTS[:-1], "truncated"), (LFS, "git lfs pull"), (b"\x80\x02.", "pickle")],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_weights_name_the_file_and_the_cause(cpu, tmp_path, content, message):
    (tmp_path / "my weights").write_bytes(content)
    with pytest.raises(LoadError, match=f"my weights: .*{message}"):
        cpu.load(MLP / "model.jaxexport", weights=tmp_path / "my weights")


def test_what_is_no_file(cpu, tmp_path):
    with pytest.raises(LoadError, match="absent: No such file"):
        cpu.load(tmp_path / "absent")
    with pytest.raises(ArgumentError, match="must be a path"):
        cpu.load(MODEL)
    for path in (MLP / "model.jaxexport", "model.jaxexport"):
        with pytest.raises(ArgumentError, match=r"platform\.load takes a path"):
            cpu.compile(path)


def test_an_export_for_other_platforms_gives_the_remedy(cpu, tmp_path):
    path = export(tmp_path / "m", lambda x: -x, floats(2), platforms=["tpu"])
    with pytest.raises(LoadError, match=r"exported for tpu.*platforms=\['tpu', 'cpu'\]"):
        cpu.load(path)
