import errno
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import ADD, before_each_compile, floats, linux_only, python, write_tree

from pjrtctx import CompileOptions, Context, CreateOptions, export
from pjrtctx._runtime import cache

A, B = floats(2, 4)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "my cache"


@pytest.fixture
def compiles(folder, monkeypatch):
    """Runs a sum in a new context, and says whether it had to be compiled."""
    prepared = []
    before_each_compile(monkeypatch, lambda spec: prepared.append(1))

    def compiles(program=ADD, plugins=None, threads=2, **keywords):
        prepared.clear()
        with Context(cache=folder, plugins=plugins) as ctx:
            platform = ctx.platform("cpu", CreateOptions(cpu_device_count=2, threads=threads))
            (result,) = platform.compile(program, **keywords).run(A, B)
        np.testing.assert_array_equal(result, A + B)
        return bool(prepared)

    return compiles


@pytest.mark.parametrize(
    "change",
    [
        {"program": ADD.replace("%a, %b", "%b, %a")},
        {"plugins": {"cpu": "jaxlib"}},
        {"device": 1},
        {"donate": [0]},
        {"callbacks": {"f": print}},
        {"options": CompileOptions(optimize=False)},
        {"options": CompileOptions(matmul_precision="high")},
        {"options": CompileOptions(xla={"xla_cpu_enable_fast_math": False})},
    ],
    ids=lambda change: next(iter(change)),
)
def test_each_argument_is_in_the_key(compiles, change):
    assert [compiles(), compiles(**change), compiles(**change), compiles()] == [1, 1, 0, 0]


@linux_only
def test_the_plugins_contents_are_in_the_key_and_no_path_or_threads(compiles, standin, tmp_path):
    plugins = {"cpu": standin()}
    assert [compiles(plugins=plugins), compiles(plugins=plugins)] == [True, False]
    copy = {"cpu": Path(shutil.copy(plugins["cpu"], tmp_path))}
    assert not compiles(plugins=copy, threads=3)
    with copy["cpu"].open("ab") as file:
        file.write(b"patched")
    assert compiles(plugins=copy)


def test_the_processor_is_in_the_key(compiles, machine):
    from pjrtctx._targets import cpu

    for flags, expected in (("avx2", True), ("avx2 hypervisor", False), ("avx2 avx512f", True)):
        write_tree(machine, {"proc/cpuinfo": f"cpu MHz: {os.urandom(4).hex()}\nflags: {flags}\n"})
        cpu._processor.cache_clear()
        assert compiles() == expected


def test_the_passes_are_in_the_key(compiles, monkeypatch):
    compiles()
    monkeypatch.setattr(cache, "_own_identity", lambda: "another build")
    assert compiles()


SUM = """
    import sys, pjrtctx
    from support import ADD, floats
    a, b = floats(2, 4)
    platform = pjrtctx.Context(cache=sys.argv[1]).platform("cpu")
    assert (platform.compile(ADD).run(a, b) == a + b).all()
"""


def test_the_libraries_versions_are_in_the_key(compiles, monkeypatch):
    compiles()
    assert all(cache._libraries())
    monkeypatch.setattr(cache, "_libraries", lambda: ("1", "2", "3"))
    assert compiles()


def test_our_files_are_in_the_key_by_their_contents(monkeypatch):
    before, read = cache._own_identity(), Path.read_bytes
    monkeypatch.setattr(cache, "own_source", cache.own_source.__wrapped__)
    for name in ("_native", "pipeline"):
        monkeypatch.setattr(Path, "read_bytes", lambda p, n=name: read(p) + b" " * (n in p.stem))
        assert cache._own_identity.__wrapped__() != before


def test_flags_are_in_the_key(folder):
    python(SUM, folder)
    python(SUM, folder, XLA_FLAGS="--xla_cpu_enable_fast_math=false")
    assert len(list(folder.glob("program-*"))) == 2


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda data: data[:-9] + b"x" * 9, lambda data: b""],
)
def test_a_damaged_entry_is_replaced(compiles, folder, damage):
    compiles()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


def test_an_entry_under_another_name_is_not_served(compiles, folder):
    compiles()
    (entry,) = folder.iterdir()
    with Context(cache=folder) as ctx:
        ctx.platform("cpu").compile(ADD.replace("add", "subtract"))
    (other,) = set(folder.iterdir()) - {entry}
    other.replace(entry)
    assert compiles()


def test_eight_writers(folder):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: python(SUM, folder), range(8)))
    assert [path.suffix for path in folder.iterdir()] == [cache.ENTRY]


@linux_only
def test_what_a_killed_writer_leaves_is_cleared_away(compiles, folder):
    kill = "    import os, pathlib; pathlib.Path.replace = lambda *_: os.kill(os.getpid(), 9)"
    python(kill + SUM, folder, status=-signal.SIGKILL)
    for orphan in folder.iterdir():
        os.utime(orphan, (0, 0))
    assert compiles()
    assert [path.suffix for path in folder.iterdir()] == [cache.ENTRY]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
@pytest.mark.parametrize("step", ["mkdir", "touch", "replace"])
def test_a_full_or_read_only_disk(compiles, folder, monkeypatch, step, code):
    def fail(*args, **keywords):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, step, fail)
    assert [compiles(), compiles()] == [True, True]
    assert not list(folder.glob("*"))


@linux_only
def test_the_folder_is_private(compiles, folder):
    compiles()
    assert [path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())] == [0o700, 0o600]
    folder.chmod(0o777)
    assert compiles()


def test_the_least_recently_used_entries_go_first(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 2500)
    store = cache.Cache(folder)
    for age, key in enumerate("ab"):
        store.put(key, bytes(1000))
        os.utime(folder / cache._file_name(key), (age, age))
    (folder / "notes.txt").write_bytes(bytes(9000))
    store.get("a")
    store.put("c", bytes(1000))
    assert sorted(path.name[0] for path in folder.iterdir()) == ["a", "c", "n"]


@linux_only
def test_a_warm_start_imports_no_jaxlib_and_callbacks_work(folder, tmp_path):
    import jax

    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 2"), np.float32)
    export.save(lambda x: export.host_call("f", x, x) + 1, tmp_path / "m", rows)
    code = """
        import sys, numpy as np, pjrtctx
        platform = pjrtctx.Context(cache=sys.argv[1]).platform("cpu")
        model = platform.load(sys.argv[2], callbacks={"f": np.negative})
        print(model.run(np.float32([[3, 4]])), sorted({"jax", "jaxlib"} & sys.modules.keys()))
    """
    cold, warm = (python(code, folder, tmp_path / "m") for _ in range(2))
    assert cold.stdout.strip() == "[[-2. -3.]] []"
    assert (warm.stdout.strip(), warm.stderr) == ("[[-2. -3.]] []", "")


@pytest.mark.sampled(2)
@pytest.mark.parametrize("plugins", [{}, {"cpu": "jaxlib"}])
def test_linear_algebra_against_numpy_in_fresh_processes(folder, tmp_path, plugins):
    from jax.numpy import linalg

    def everything(m, b):
        q, r = linalg.qr(m)
        values, vectors = linalg.eigh(m)
        u, s, vt = linalg.svd(m)
        factors = q @ r, (vectors * values) @ vectors.T, (u * s) @ vt
        return linalg.solve(m, b), linalg.cholesky(m), abs(r), values, s, *factors

    export.save(everything, tmp_path / "m", floats(5, 5), floats(5))
    code = f"""
        import sys, numpy as np, pjrtctx
        from numpy import linalg
        from support import floats
        m, b = floats(5, 5) @ floats(5, 5).T + np.eye(5, dtype=np.float32), floats(5)
        platform = pjrtctx.Context(cache=sys.argv[1], plugins={plugins}).platform("cpu")
        expected = [linalg.solve(m, b), linalg.cholesky(m), abs(linalg.qr(m).R)]
        expected += [linalg.eigvalsh(m), linalg.svdvals(m), m, m, m]
        for pair in zip(platform.load(sys.argv[2]).run(m, b), expected, strict=True):
            np.testing.assert_allclose(*pair, atol=1e-4)
    """
    assert [python(code, folder, tmp_path / "m").stderr for _ in ("cold", "warm")] == ["", ""]
