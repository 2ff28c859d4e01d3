import json
import os
import pty
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import environment, export, floats, linux_only, write_tree

from pjrtctx import Context, LoadError

WEIGHTS = {"a": floats(600, 500), "b": floats(500, seed=1).astype("bfloat16")}


def function(weights, x):
    return weights["a"] * x, weights["b"]


@pytest.fixture(scope="module")
def check(cpu, tmp_path_factory):
    path = export(tmp_path_factory.mktemp("model") / "m", function, WEIGHTS, np.float32(2))

    def check(weights):
        product, b = cpu.load(path, weights=weights).run(2.0)
        np.testing.assert_array_equal(product, WEIGHTS["a"] * 2)
        np.testing.assert_array_equal(b, WEIGHTS["b"], strict=True)

    return check


def write_shards(folder, **renamed):
    for name, array in WEIGHTS.items():
        save_file({name: array}, folder / f"{name}.safetensors")
    shards = {name: f"{name}.safetensors" for name in WEIGHTS} | renamed
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": shards}, indent=1), "utf-8-sig", newline="\r\n")
    return index


def test_a_sharded_checkpoint_by_its_index_or_its_folder(check, tmp_path):
    check(write_shards(tmp_path))
    check(tmp_path)


def test_a_snapshot_folder_of_links(check, tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshots/abc").mkdir(parents=True)
    write_shards(blobs)
    for number, file in enumerate(sorted(blobs.iterdir())):
        file.rename(blobs / str(number))
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    check(snapshot)


@pytest.mark.parametrize(
    ("shard", "words"),
    [
        ("../a.safetensors", "not a file inside"),
        ("/tmp/a.safetensors", "not a file inside"),
        ("absent.safetensors", r"absent\.safetensors: No such file"),
        ("b.safetensors", "does not have it"),
    ],
)
def test_a_bad_index(check, tmp_path, shard, words):
    with pytest.raises(LoadError, match=words):
        check(write_shards(tmp_path, a=shard))


def test_a_folder_that_is_ambiguous_or_has_only_pickles(check, tmp_path):
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(LoadError, match="no safetensors file"):
        check(tmp_path)
    write_shards(tmp_path).unlink()
    with pytest.raises(LoadError, match=r"name one of a\.safetensors, b\.safetensors"):
        check(tmp_path)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_by_name_and_by_position(check, tmp_path, save):
    awkward = np.asfortranarray(WEIGHTS["a"]).astype(">f4")
    save(tmp_path / "named.npz", a=awkward, b=WEIGHTS["b"], unused=np.array([{}]))
    save(tmp_path / "listed.npz", *WEIGHTS.values())
    check(tmp_path / "named.npz")
    check(tmp_path / "listed.npz")


def test_a_sequence(check):
    check(list(WEIGHTS.values()))
    with pytest.raises(LoadError, match="1 weights are given by position, and the model takes 2"):
        check([WEIGHTS["a"]])


def test_pickles_are_never_loaded(check, tmp_path):
    np.savez(tmp_path / "w.npz", a=np.array([{}]), b=WEIGHTS["b"])
    with pytest.raises(LoadError, match="pickled objects, which are never loaded"):
        check(tmp_path / "w.npz")


def test_models_share_loaded_weights(cpu, check, tmp_path):
    weights = cpu.load_weights(write_shards(tmp_path))
    check(weights)
    check(weights)
    np.testing.assert_array_equal(weights["a"], WEIGHTS["a"])
    assert cpu.load_weights(weights)["a"] is weights["a"]


@linux_only
def test_weights_that_cannot_fit_are_refused_before_the_upload(standin, machine, tmp_path):
    small = Context(plugins={"acme": standin(MEMORY=2**20)}).platform("acme")
    with pytest.raises(LoadError, match="take 1 MiB, and acme:0 has 1 MiB free"):
        small.load_weights(WEIGHTS)
    limit = {"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": "1000"}
    write_tree(machine, {"proc/meminfo": "MemAvailable: 9999999 kB", **limit})
    with pytest.raises(LoadError, match="cpu:0 has 0 MiB free"):
        Context().platform("cpu").load_weights(WEIGHTS)


@pytest.mark.parametrize("on_a_terminal", [True, False])
def test_a_long_load_shows_progress_only_on_a_terminal(on_a_terminal):
    code = """if True:
        import time, numpy, pjrtctx
        platform = pjrtctx.Context().platform("cpu")
        put = platform._backend.put
        platform._backend.put = lambda *args: time.sleep(0.4) or put(*args)
        platform.load_weights([numpy.ones(2)] * 5)
    """
    reader, writer = pty.openpty() if on_a_terminal else os.pipe()
    subprocess.run(
        [sys.executable, "-c", code], stderr=writer, check=True, env=environment(TERM="xterm")
    )
    os.write(writer, b".")
    assert (b"Loading weights" in os.read(reader, 4096)) == on_a_terminal
    os.close(reader), os.close(writer)


def test_arguments_with_the_same_keys_are_told_apart(cpu, tmp_path):
    first, second = {"w": floats(2)}, {"w": floats(2, seed=1)}
    path = export(tmp_path / "m", lambda enc, dec: enc["w"] - dec["w"], first, second)
    with pytest.raises(LoadError, match="enc and dec both have a tensor 'w'"):
        cpu.load(path, weights=first)
    expected = first["w"] - second["w"]
    np.testing.assert_array_equal(
        cpu.load(path, weights={"enc": first, "dec": second}).run(), expected
    )
    np.testing.assert_array_equal(
        cpu.load(path, weights={"dec.w": second["w"]}).run(first), expected
    )
