import json
import os
import pty
import shutil
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest
from support import EXPORTS, LOOP, environment, floats, identity, linux_only, python

import pjrtctx
from pjrtctx import export

pytestmark = pytest.mark.sampled(4)

MLP = EXPORTS / "jax-0.12.1/mlp-weights"
MODEL = MLP / "model.jaxexport", "--weights", MLP / "model.safetensors"
SYMBOLIC = EXPORTS / "jax-0.8.1/symbolic-batch/model.jaxexport"
COMMAND = sys.executable, "-m", "pjrtctx"


def cli(*args, status=0, **variables):
    env = environment(**{"PJRTCTX_PLATFORM": "cpu", **variables})
    done = subprocess.run([*COMMAND, *map(str, args)], env=env, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    assert ("Traceback" in done.stderr) == ("--verbose" in args and status == 1)
    return done


def report(*args, **keywords):
    return json.loads(cli(*args, "--json", **keywords).stdout, parse_constant=pytest.fail)


def test_help_imports_no_jaxlib_and_loads_no_plugin():
    done = python("""
        import atexit, sys
        from pjrtctx._cli.app import main
        from pjrtctx._drivers.pjrt.driver import _loaded
        atexit.register(lambda: print("jaxlib" in sys.modules, _loaded))
        main()
    """, "--help")  # fmt: skip
    assert "doctor" in done.stdout
    assert done.stdout.endswith("False {}\n")


def test_devices():
    assert "* cpu" in cli("devices").stdout
    listed = report("devices")
    assert (listed["selected"], len(listed["targets"])) == ("cpu", 5)


@linux_only
def test_doctor_gives_the_remedy_for_the_first_failure(standin):
    plugins = f"acme:{standin('CANNOT_COMPILE')},zeta:{standin('ABORT_IN_CREATE')}"
    found = report("doctor", status=1, PJRTCTX_PLUGINS=plugins)
    steps = {t["target"]: [(s["step"], s["passed"]) for s in t["steps"]] for t in found["targets"]}
    assert steps["cpu"][-2:] == [("known answer", True), ("callback", True)]
    assert steps["acme"][3:5] == [("devices", True), ("known answer", False)]
    assert steps["zeta"][-1] == ("child process", False)
    assert all(t["remedy"] for t in found["targets"] if t["target"] in ("acme", "zeta"))
    assert found["variables"]["PJRTCTX_PLUGINS"] == plugins
    assert jax.__version__ in cli("doctor").stdout


def test_inspect():
    found = report("inspect", *MODEL, "--compile")
    assert (found["format"], found["platforms"], found["can_run"]) == ("jax.export", ["cpu"], True)
    assert found["inputs"] == [{"name": "x", "dtype": "float32", "shape": [3, 8]}]
    assert found["weights_bytes"] == 4 * (16 * 9 + 4 * 17)
    assert found["operations"]["stablehlo.dot_general"] == 2
    assert found["statistics"]["flops"] > 2 * 3 * (8 * 16 + 16 * 4)
    assert "fc1.weight" in cli("inspect", MODEL[0]).stdout
    assert isinstance(report("inspect", SYMBOLIC)["inputs"][0]["shape"][0], str)


def test_inspect_says_why_a_model_cannot_run(tmp_path):
    export.save(lambda x: export.host_call("f", x, x), tmp_path / "call", floats(2))
    export.save(lambda x: -x, tmp_path / "tpu", floats(2), platforms=["tpu"])
    for name, words in (("call", "'f' needs a callback"), ("tpu", "exported for tpu")):
        found = report("inspect", tmp_path / name)
        (obstacle,) = found["obstacles"]
        assert not found["can_run"]
        assert words in obstacle


@pytest.mark.parametrize(
    "model",
    [
        MODEL,
        [SYMBOLIC],
        [EXPORTS / "jax-0.8.1/top-k/model.jaxexport"],
        [EXPORTS / "torch_xla/model"],
        [EXPORTS / "torchax/model.jaxexport", "--weights", EXPORTS / "torchax/weights.npz"],
    ],
    ids=lambda model: model[0].parent.name,
)
def test_run_gives_the_frameworks_results(model):
    case = model[0].parent / "case.npz"
    assert report("run", *model, "--input", case, "--expect", case)["matches"]


def test_a_mismatch_has_status_1(tmp_path):
    np.save(tmp_path / "y.npy", np.load(MLP / "case.npz")["out0"] + np.float32(0.5))
    command = "run", *MODEL, "-i", MLP / "case.npz", "--expect", tmp_path / "y.npy"
    (difference,) = report(*command, status=1)["differences"]
    assert difference["max_absolute_error"] == pytest.approx(0.5, abs=1e-4)
    cli(*command, "--atol", 0.6)


def test_literals_names_taps_and_narrow_dtypes(tmp_path):
    def function(x, scale, *, flags):
        export.tap("\x1b[31m[bold]seen", scale)
        return {"y": x * scale.astype(x.dtype), "tiny": x.astype("float8_e5m2"), "not": ~flags}

    x = np.array([1, np.nan], "bfloat16")
    export.save(function, model := tmp_path / "a model", x, np.float32(0), flags=np.ones(2, bool))
    np.save(tmp_path / "x=1.npy", x)
    inputs = "-i", "flags=[true, false]", "-i", tmp_path / "x=1.npy", "-i", "-2"
    text = cli("run", model, *inputs).stdout
    assert "\\x1b[31m[bold]seen: float32[] -2.0" in text
    assert "-2, nan" in text
    assert report("run", model, *inputs, "-o", tmp_path / "out.npz")["results"][2]["min"] == "nan"
    with np.load(tmp_path / "out.npz") as saved:
        assert {name: array.dtype.name for name, array in saved.items()} == {
            "result.not": "bool",
            "result.tiny": "float8_e5m2",
            "result.y": "bfloat16",
        }
    cli("run", model, *inputs, "--expect", tmp_path / "out.npz")


@pytest.mark.parametrize(
    ("args", "status", "words"),
    [
        (["run", "absent"], 1, "absent: No such file"),
        (["run", "absent", "--verbose"], 1, "LoadError"),
        (["run", *MODEL], 1, "also needs the inputs x: float32[3, 8]"),
        (["run", *MODEL, "-i", "y=1"], 1, "no input 'y'; it has x"),
        (["run", *MODEL, "-i", "[[1, 2], [3]]"], 1, "not list"),
        (["run", *MODEL, "-i", "1", "-i", "2"], 1, "none is left"),
        (["run", *MODEL, "--platform", "neuron"], 1, "cannot open neuron"),
        (["bench", SYMBOLIC], 1, "needs a value, as in --dim"),
        (["bench", SYMBOLIC, "--dim", "b"], 2, "batch=8"),
        (["compile", *MODEL, "-o", "b", "--for", "cuda:x"], 1, "there are a100, h100"),
        (["run", MODEL[0], "-i", MLP / "case.npz"], 1, "are its weights missing?"),
        (["compile", MODEL[0], "-o", "b", "--embed-weights"], 1, "no weights were given"),
        (["run"], 2, "MODEL"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_one_message(args, status, words):
    done = cli(*args, "--json", status=status)
    assert done.stdout == ""
    assert words in done.stderr


def test_an_output_never_replaces_an_input(tmp_path):
    weights = shutil.copy(MODEL[2], tmp_path)
    cli("compile", MODEL[0], "--weights", weights, "-o", weights, status=2)
    cli("run", *MODEL, "-i", f"x={weights}", "-o", weights, status=2)
    assert (tmp_path / "model.safetensors").read_bytes() == MODEL[2].read_bytes()


def test_bench_and_its_trace(tmp_path):
    (size,) = report("inspect", SYMBOLIC)["inputs"][0]["shape"][:1]
    found = report("bench", SYMBOLIC, "--dim", f"{size}=8", "--calls", 7, "--trace", tmp_path / "t")
    assert found["calls"] == 7
    assert "calls per second" in cli("bench", *MODEL, "--calls", 1).stdout
    assert 0 < found["latency_ms"]["p50"] <= found["latency_ms"]["p99"]
    events = json.loads((tmp_path / "t").read_text())["traceEvents"]
    assert {"read", "compile", "first call", "call"} <= {event["name"] for event in events}


@pytest.mark.parametrize("against", ["unoptimized", "jaxlib"])
def test_compare(tmp_path, against):
    weights = {"w": floats(300, 64)}
    export.save(lambda ws, x: x @ ws["w"], tmp_path / "m", weights, floats(9, 300))
    np.savez(tmp_path / "w.npz", **weights)
    command = "compare", tmp_path / "m", "--weights", tmp_path / "w.npz", "--against", against
    assert report(*command, "--atol", 1e-3)["differences"][0]["max_absolute_error"] < 1e-3


def test_compile_then_run_and_the_cache(tmp_path):
    bundle, cache = tmp_path / "m.pjrtx", {"PJRTCTX_CACHE_DIR": str(tmp_path / "cache")}
    assert report("compile", *MODEL, "-o", bundle, "--embed-weights", **cache)["bytes"] > 848
    assert report("cache", **cache)["count"] > 0
    assert report("cache", "--clear", **cache)["entries"] == []
    cli(
        "run",
        bundle,
        "--trust-native",
        "-i",
        MLP / "case.npz",
        "--expect",
        MLP / "case.npz",
        **cache,
    )
    assert not any("program" in entry["name"] for entry in report("cache", **cache)["entries"])


@linux_only
def test_ctrl_c_leaves_the_old_output(tmp_path):
    tap = "stablehlo.custom_call @started() {has_side_effect = true} : () -> ()\n%end:2"
    (tmp_path / "loop").write_text(LOOP.replace("%end:2", tap))
    (tmp_path / "out.npz").write_text("old")
    command = [
        "env",
        "--default-signal=INT",
        *COMMAND,
        "run",
        tmp_path / "loop",
        "-i",
        str(10**12),
        "-o",
        tmp_path / "out.npz",
    ]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment(PYTHONUNBUFFERED="1"), **streams) as child:
        assert child.stdout.readline() == b"started:\n"
        child.send_signal(signal.SIGINT)
        assert b"Traceback" not in child.stderr.read()
    assert child.returncode != 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["loop", "out.npz"]
    assert (tmp_path / "out.npz").read_text() == "old"


@linux_only
def test_a_narrow_terminal_without_colour(tmp_path):
    name = "[red]" + "long" * 20 + r"\1b[2J"
    (tmp_path / "m").write_text(identity("tensor<f32>").replace(">)", f'> loc("{name}"))', 1))
    reader, writer = pty.openpty()
    env = environment(COLUMNS="40", NO_COLOR="1", TERM="xterm")
    subprocess.run([*COMMAND, "inspect", tmp_path / "m"], env=env, stdout=writer, check=True)
    text = os.read(reader, 2**16).decode()
    os.close(reader), os.close(writer)
    assert "\x1b" not in text
    assert max(map(len, text.splitlines())) <= 40


def test_version():
    assert cli("--version").stdout == f"pjrtctx {pjrtctx.__version__}\n"


@pytest.fixture
def doubler(tmp_path):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("seq"), np.float32)
    export.save(lambda x: x * 2, tmp_path / "doubler", x)
    return tmp_path / "doubler"


@pytest.mark.parametrize(
    ("flags", "count"), [("--dim seq=16 --dim seq=32", 2), ("--bucket seq=4,8,16", 3), ("", 0)]
)
def test_compile_takes_every_size_and_says_when_it_has_none(doubler, tmp_path, flags, count):
    written = report("compile", doubler, "-o", tmp_path / "b", *flags.split())
    assert written["executables"] == count
    assert ("no size was compiled" in written.get("note", "")) == (count == 0)


def test_run_pads_to_a_bucket_and_cuts_back(doubler):
    (result,) = report("run", doubler, "--bucket", "seq=8", "-i", "[1, 2, 3]")["results"]
    assert result["values"] == ["2.0", "4.0", "6.0"]


@pytest.mark.parametrize("command", ["inspect", "run", "bench", "compare", "compile"])
def test_every_command_takes_an_onnx_file(tmp_path, command):
    import onnx

    text = '<ir_version: 10, opset_import: ["": 21]> g (float[n] x) => (float[n] y) { y = Neg(x) }'
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "m.onnx")
    flags, key, expected = {
        "inspect": ([], "can_run", True),
        "run": (["-i", "[1]", "--expect", tmp_path / "y.npy"], "matches", True),
        "bench": (["--dim", "n=3", "--calls", 2], "calls", 2),
        "compare": (["--dim", "n=3"], "matches", True),
        "compile": (["--dim", "n=3", "-o", tmp_path / "b"], "executables", 1),
    }[command]
    np.save(tmp_path / "y.npy", np.float32([-1]))
    assert report(command, path, *flags)[key] == expected


def test_an_output_never_replaces_a_file_that_only_another_one_names(tmp_path):
    import onnx
    from operator_cases import case, x

    model, data = tmp_path / "m.onnx", tmp_path / "m.data"
    onnx.save(
        case("Add", x(2, 999), floats(999)).model,
        model,
        save_as_external_data=True,
        location=data.name,
    )
    folder = shutil.copytree(MLP, tmp_path / "mlp")
    weights, loading = (
        folder / "model.safetensors",
        (folder / "model.jaxexport", "--weights", folder),
    )
    before = data.read_bytes(), weights.read_bytes()
    assert "would replace" in cli("compile", model, "-o", data, status=1).stderr
    assert (
        "would replace"
        in cli("run", *loading, "--input", MLP / "case.npz", "-o", weights, status=1).stderr
    )
    assert (data.read_bytes(), weights.read_bytes()) == before
    for _ in range(2):
        cli("compile", model, "-o", tmp_path / "m.pjrtx")
