"""`hf://` downloads only what it will use. A stand-in for the Hub's client notes each download."""

import shutil
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from huggingface_hub.errors import EntryNotFoundError
from support import python

from pjrtctx import LoadError, write_arrays


@pytest.fixture
def hub(tmp_path, monkeypatch):
    remote, fetched = tmp_path / "remote", []

    def add(*names):
        for name in names:
            (remote / name).parent.mkdir(parents=True, exist_ok=True)
            (remote / name).touch()

    def download(repository, name, **_):
        if not (remote / name).is_file():
            raise EntryNotFoundError(name)
        fetched.append(name)
        (local := tmp_path / "c0ffee" / name).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(remote / name, local)

    def about(repository, **_):
        names = (str(x.relative_to(remote)) for x in remote.rglob("*") if x.is_file())
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=each) for each in names])

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.repo_info", about)
    add("model.safetensors", "pytorch_model.bin", "data/train.npy", "step-9/model.safetensors")
    return SimpleNamespace(add=add, remote=remote, fetched=fetched)


@pytest.mark.parametrize("name", ["", "/model.safetensors", "/pytorch_model.bin"])
def test_a_repository_is_not_downloaded_to_be_refused(cpu, hub, name):
    with pytest.raises(LoadError, match="`optimum-cli export onnx --model o/r folder`"):
        cpu.load(f"hf://o/r{name}")
    hub.add("onnx/a.onnx", "onnx/b.onnx")
    with pytest.raises(LoadError, match=r"hf://o/r@v1/onnx/a\.onnx\n  hf://o/r@v1/onnx/b\.onnx$"):
        cpu.load(f"hf://o/r@v1{name}")
    assert hub.fetched == []


def test_a_folder_of_weights_gets_only_its_own_checkpoint(cpu, hub):
    write_arrays(hub.remote / "model.safetensors", {"w": np.ones(2)})
    write_arrays(hub.remote / "step-9/part.safetensors", {"v": np.ones(2)})
    index = hub.remote / "step-9/model.safetensors.index.json"
    index.write_text('{"weight_map": {"v": "part.safetensors"}}')
    assert [*cpu.load_weights("hf://o/r"), *cpu.load_weights("hf://o/r/step-9")] == ["w", "v"]
    assert hub.fetched == ["model.safetensors", f"step-9/{index.name}", "step-9/part.safetensors"]


def test_the_data_of_a_graph_that_cannot_run_is_not_downloaded(cpu, hub, path):
    (model := onnx.load(path)).graph.node[1].op_type = "Unknown"
    onnx.save(model, hub.remote / "m.onnx", save_as_external_data=True, location="weights")
    with pytest.raises(LoadError, match="Unknown is not supported"):
        cpu.load("hf://o/r/m.onnx")
    assert hub.fetched == ["m.onnx"]


def test_offline_a_file_is_said_not_to_be_cached(tmp_path):
    code = """
        import pjrtctx
        for address in ("hf://o/r/m.onnx", "hf://o/r", "hf://o/cached/m.onnx"):
            try:
                pjrtctx.Context().platform("cpu").load(address)
            except pjrtctx.LoadError as error:
                print("not cached" in str(error))
    """
    (snapshot := tmp_path / "models--o--cached/snapshots" / ("a" * 40)).mkdir(parents=True)
    (snapshot / "other.onnx").touch()
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text("a" * 40)
    assert python(code, HF_HUB_OFFLINE=1, HF_HUB_CACHE=tmp_path).stdout.split() == ["True"] * 3
