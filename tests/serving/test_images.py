"""What is compiled where an image is built serves where it runs, with less installed."""

import json
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from dense import is_right
from support import SITE_PACKAGES, environment, export, linux_only, python

import pjrtctx
import pjrtctx.onnx as ort
from pjrtctx._runtime.cache import Cache

pytestmark = linux_only

LEFT_OUT = "jax", "scipy", "opt_einsum", "pjrtctx", "__editable__"
SERVE = """
    import importlib.util, os, subprocess, sys, pjrtctx, pjrtctx.onnx
    from dense import is_right
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    subprocess.Popen = None
    session = pjrtctx.onnx.InferenceSession(sys.argv[1], trust_native=True)
    while not session._model._runner.programs():
        assert is_right(session)
    assert is_right(session, 7)
    print(bool(importlib.util.find_spec("jax")), pjrtctx.__file__)
"""


def command(*arguments, **variables):
    words = [sys.executable, "-m", "pjrtctx", *map(str, arguments), "--json"]
    return json.loads(subprocess.check_output(words, env=environment(**variables)))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Runs code in a copy of pjrtctx, whose environment lacks jax and jaxlib."""
    folder = tmp_path_factory.mktemp("small install")
    shutil.copytree(Path(pjrtctx.__file__).parent, folder / "pjrtctx", copy_function=shutil.copy)
    for each in SITE_PACKAGES.iterdir():
        if not each.name.startswith(LEFT_OUT):
            (folder / each.name).symlink_to(each)
    start = f"    import sys; sys.path = [x for x in sys.path if x and x != {str(SITE_PACKAGES)!r}]"
    start += f"; sys.path.insert(0, {str(folder)!r})\n"
    return lambda code, *args, **rest: python(start + code, *args, **rest).stdout.strip(), folder


@pytest.mark.parametrize("bundle", [None, "m.pjrtx"])
def test_what_compile_made_serves_a_copy_without_jax_on_fewer_cores(path, tmp_path, small, bundle):
    output, cache = ["-o", tmp_path / bundle] if bundle else [], str(tmp_path / "cache")
    report = command("compile", path, "--bucket", "n=8", *output, PJRTCTX_CACHE_DIR=cache)
    assert report["executables"] == 1
    copied = tmp_path / "empty" if bundle else shutil.copytree(cache, tmp_path / "copied")
    served = small[0](SERVE, (output or [path])[-1], PJRTCTX_CACHE_DIR=copied)
    assert served == f"False {small[1] / 'pjrtctx/__init__.py'}"


def test_a_warm_cache_starts_no_helper_however_long_it_serves(path, tmp_path):
    command("compile", path, "--bucket", "n=8", PJRTCTX_CACHE_DIR=str(tmp_path / "cache"))
    eager = "    from pjrtctx._model.plans import improver as i; i.STAKE, i.LOOKS = 0, (0, 0)"
    more = "    assert all(is_right(session, 1 + n % 8) for n in range(500))"
    assert python(eager + SERVE + more, path, PJRTCTX_CACHE_DIR=tmp_path / "cache").stderr == ""


def test_without_jax_onnx_is_interpreted_and_stablehlo_needs_a_bundle(path, tmp_path, cpu, small):
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    model = cpu.load(export(tmp_path / "m", lambda x: x - x.mean(), rows), buckets={"n": [8]})
    model.specialize().save(tmp_path / "b")
    code = """
    import numpy as np, pjrtctx, pjrtctx.onnx
    from dense import is_right
    cpu, session = pjrtctx.Context().platform("cpu"), pjrtctx.onnx.InferenceSession(sys.argv[1])
    assert all(is_right(session, 1 + n % 9) for n in range(99))
    print(cpu.load(sys.argv[2], trust_native=True).run(np.float32([1, 2, 3])))
    for needs_jax in (lambda: cpu.load(sys.argv[2]), lambda: session._model.specialize(n=2)):
        try:
            needs_jax()
        except pjrtctx.Error as error:
            print("pip install jax jaxlib" in str(error))
    """
    printed = small[0](code, path, tmp_path / "b", PJRTCTX_CACHE_DIR=tmp_path / "empty")
    assert printed.splitlines() == ["[-1.  0.  1.]", "True", "True"]


@pytest.mark.parametrize(
    ("owner", "mode", "serves"), [(0, 0o755, True), (0, 0o775, False), (7, 0o755, False)]
)
def test_only_roots_cache_serves_another_user(tmp_path, monkeypatch, owner, mode, serves):
    def stat(path, real=Path.stat, **options):
        found = real(path, **options)
        return os.stat_result((*found[:4], owner, *found[5:]))

    (folder := tmp_path / "cache").mkdir()
    folder.chmod(0o755)
    monkeypatch.setattr(Path, "stat", stat)
    monkeypatch.setattr(os, "geteuid", lambda: owner)
    Cache(folder).put("key", b"code")
    assert [each.stat().st_mode & 0o044 for each in folder.iterdir()] == [0 if owner else 0o044]
    folder.chmod(mode)
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setattr(os, "access", lambda path, wanted: not wanted & os.W_OK)
    (cache := Cache(folder)).put("other", b"")
    assert (cache.get("key") == b"code", len(os.listdir(folder))) == (serves, 1)  # noqa: PTH208
    status = "in use, read-only" if serves else "not in use, because others can write to it"
    assert pjrtctx.cache_info(pjrtctx.Context(cache=folder))["status"] == status


def test_everything_runs_with_no_writable_folder(path):
    code = """
        import os, sys, tempfile, pjrtctx, pjrtctx.onnx
        from dense import is_right
        tempfile.tempdir = os.environ["TMPDIR"]
        assert is_right(pjrtctx.onnx.InferenceSession(sys.argv[1]))
        report = pjrtctx.diagnose(pjrtctx.Context())
        print(report["healthy"], report["cache"]["in_use"], report["cache"]["folder"])
    """
    nowhere = dict.fromkeys(["TMPDIR", "HOME", "PJRTCTX_CACHE_DIR"], path / "nowhere")
    done = python(code, path, PJRTCTX_EXECUTOR="compiled", **nowhere)
    assert (done.stdout.strip(), done.stderr) == (f"True False {path / 'nowhere'}", "")


def test_why_stored_code_is_not_used(path, tmp_path, cpu, caplog, monkeypatch):
    cpu.load(path).specialize(n=3).save(bundle := tmp_path / "b")
    assert pjrtctx.inspect(cpu, bundle)["native_code_fits"] is True
    assert pjrtctx.inspect(cpu, path)["native_code_fits"] is None
    with caplog.at_level(logging.INFO, "pjrtctx"):
        assert is_right(ort.InferenceSession(bundle))
    assert "is not used: trust_native is not set" in caplog.text

    monkeypatch.setattr("pjrtctx._targets.cpu._processor", lambda root: "another")
    assert is_right(ort.InferenceSession(bundle, trust_native=True))
    report, why = pjrtctx.inspect(cpu, bundle), "it was compiled for another kind of device"
    assert (report["native_code_fits"], report["native_code_misfit"]) == (False, why)
    assert why in caplog.text


def test_bench_against_onnx_runtime(path):
    against = "--against", "onnxruntime", "--dim", "n=4", "--calls", "9"
    report = command("bench", path, *against)["onnxruntime"]
    assert 0 <= report["largest_difference"] < 1e-5
    assert report["time_ratio"] == pytest.approx(report["our_ms"] / report["its_ms"])


def test_without_jax_the_probe_and_the_doctor_pass(path, tmp_path, small):
    code = """
    import pjrtctx, pjrtctx.onnx
    from dense import is_right
    print(is_right(pjrtctx.onnx.InferenceSession(sys.argv[1])))
    targets = pjrtctx.diagnose(pjrtctx.Context())["targets"]
    print(next(x for x in targets if x["target"] == "cpu")["steps"][-1])
    """
    flags = "--xla_cpu_enable_fast_math=false"
    answer, step = small[0](code, path, PJRTCTX_CACHE_DIR=tmp_path, XLA_FLAGS=flags).splitlines()
    assert answer == "True"
    assert "no program was tried', 'passed': True" in step


def test_a_cache_that_cannot_be_read_or_cleared_says_so(tmp_path, monkeypatch):
    (entry := tmp_path / "a.pjrtctx-entry").touch()
    monkeypatch.setattr("os.access", lambda path, mode: mode != os.W_OK)
    with pytest.raises(pjrtctx.ArgumentError, match="cannot clear"):
        pjrtctx.clear_cache(pjrtctx.Context(cache=tmp_path))
    monkeypatch.setattr("os.access", lambda path, mode: mode != os.W_OK and path != entry)
    assert "cannot read it" in pjrtctx.cache_info(pjrtctx.Context(cache=tmp_path))["status"]
