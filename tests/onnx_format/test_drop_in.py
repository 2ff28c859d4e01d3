"""The parts of ONNX Runtime's interface that libraries use, side by side with the real ones."""

import queue

import numpy as np
import onnx
import pytest
from oracles import onnxruntime
from support import floats, python

import pjrtctx
import pjrtctx.onnx as ort

X, W = floats(3, 80), floats(80, 80)
pytestmark = pytest.mark.usefixtures("executor")
both = pytest.mark.parametrize("runtime", [ort, onnxruntime], ids=["ours", "theirs"])


@pytest.fixture
def path(written):
    text = 'g (float["n + 1", 80] x, float s, float[80, 80] w) => (float[?, 80] y, float[] t) {'
    return str(written(f"{text} p = MatMul(x, w)  y = Mul(p, s)  t = Neg(s) }}", w=W))


def assert_is_product(y, w=W):
    np.testing.assert_allclose(y, 2 * X @ w, atol=1e-3)


FEED = {"x": X, "s": np.array(2, "f")}


@both
def test_feeds_that_differ_from_what_is_declared(runtime, path):
    session = runtime.InferenceSession(path)
    assert [(x.name, x.shape) for x in session.get_inputs()] == [("x", ["n + 1", 80]), ("s", [])]
    assert [x.name for x in session.get_overridable_initializers()] == ["w"]
    assert session._model_path == path
    assert_is_product(session.run(["y"], FEED | {"w": W.T.copy()})[0], W.T)
    assert_is_product(session.run(["y"], FEED)[0])
    assert session.run(["t"], FEED | {"s": np.float32([2])})[0].tolist() == [-2]


@both
def test_options_that_change_results_are_honoured(runtime, written):
    path = written(
        "g (float[n, 80] x, float s) => (float[n, 80] y) { p = MatMul(x, w)  y = Mul(p, s) }", w=W
    )
    options, other = runtime.SessionOptions(), runtime.OrtValue.ortvalue_from_numpy(W + 1)
    options.add_initializer("w", other)
    options.add_free_dimension_override_by_name("n", 3)
    session = runtime.InferenceSession(path, options)
    assert session.get_inputs()[0].shape == [3, 80]
    assert_is_product(session.run(None, FEED)[0], W + 1)
    with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument):
        session.run(None, FEED | {"x": X[:2]})


def test_a_model_in_bytes_finds_its_external_data(path, tmp_path):
    onnx.save(onnx.load(path, "protobuf"), tmp_path / "m.onnx", save_as_external_data=True)
    options = ort.SessionOptions()
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(tmp_path)
    )
    session = ort.InferenceSession((tmp_path / "m.onnx").read_bytes(), options)
    assert_is_product(session.run(None, FEED)[0])


@both
def test_values_and_bindings(runtime, path):
    session, x, y = runtime.InferenceSession(path), X * 0, np.zeros_like(X)
    values = {name: runtime.OrtValue.ortvalue_from_numpy(each) for name, each in FEED.items()}
    (result,) = session.run_with_ort_values(["y"], values)
    assert (result.shape(), result.data_type(), result.device_name()) == (
        [3, 80],
        "tensor(float)",
        "cpu",
    )
    assert_is_product(session.run(["y"], values)[0])

    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_ortvalue_input("s", values["s"])
    binding.bind_output("t")
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    x[...] = X
    session.run_with_iobinding(binding)
    assert_is_product(y)
    assert binding.copy_outputs_to_cpu()[0] == -2


@both
def test_an_output_is_written_into_memory_that_the_user_holds(runtime, path):
    session, given = runtime.InferenceSession(path), np.zeros_like(X)
    made = runtime.OrtValue.ortvalue_from_shape_and_type([3, 80], np.float32)
    for value, view in ((runtime.OrtValue.from_dlpack(given), given), (made, made.numpy())):
        binding = session.io_binding()
        for name, each in FEED.items():
            binding.bind_cpu_input(name, each)
        binding.bind_ortvalue_output("y", value)
        session.run_with_iobinding(binding)
        assert_is_product(view)


def test_run_async_reports_results_and_errors(path):
    session, answers = ort.InferenceSession(path), queue.Queue()
    session.run_async(["y"], FEED, lambda *answer: answers.put(answer), "first")
    (y,), data, error = answers.get(timeout=60)
    assert_is_product(y)
    assert (data, error) == ("first", "")
    session.run_async(["z"], FEED, lambda *answer: answers.put(answer), None)
    assert "no output 'z'" in answers.get(timeout=60)[2]


def test_errors_are_ours_and_theirs(path):
    theirs = onnxruntime.capi.onnxruntime_pybind11_state
    with pytest.raises(theirs.NoSuchFile) as caught:
        ort.InferenceSession(path + "x")
    assert isinstance(caught.value, pjrtctx.LoadError)
    with pytest.raises(theirs.InvalidProtobuf):
        ort.InferenceSession(b"not a model")
    with pytest.raises(theirs.Fail, match="terminate"):
        ort.InferenceSession(path).run(None, FEED, ort.RunOptions(terminate=True))


@both
def test_numbers_become_the_same_text(runtime, written):
    session = runtime.InferenceSession(
        written("g (float[n] x) => (string[n] y) { y = Cast<to = 8>(x) }")
    )
    (y,) = session.run(None, {"x": np.float32([2, 1e6, 76718.8, np.nan, -np.inf])})
    assert y.tolist() == ["2", "1000000", "76718.797", "NaN", "-INF"]


def test_providers(path):
    session = ort.InferenceSession(path, providers=[("CUDAExecutionProvider", {"device_id": 0})])
    session.set_providers(["CPUExecutionProvider"])
    assert session.get_provider_options() == {"CPUExecutionProvider": {}}
    assert_is_product(session.run(None, FEED)[0])


@pytest.mark.parametrize("has_the_real_one", [True, False])
def test_install(path, tmp_path, has_the_real_one):
    code = """
        import importlib.metadata, importlib.util, sys, numpy as np, pjrtctx.onnx
        find_spec = importlib.util.find_spec
        if sys.argv[2] == "False":
            importlib.util.find_spec = lambda n: None if n == "onnxruntime" else find_spec(n)
        pjrtctx.onnx.install("cpu")
        import onnxruntime
        from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
        assert find_spec("onnxruntime") and importlib.metadata.version("onnxruntime")
        try:
            onnxruntime.InferenceSession(sys.argv[1]).run(None, {})
        except InvalidArgument as error:
            print(isinstance(error, pjrtctx.ArgumentError), "jax" in sys.modules)
        if sys.argv[2] == "True":
            from onnxruntime.quantization import quantize_dynamic
            from onnxruntime.capi._pybind_state import quantize_matmul_4bits
    """
    done = python(code, path, has_the_real_one)
    assert (done.stdout, done.stderr) == ("True False\n", "")


def test_install_comes_too_late_after_the_real_import():
    with pytest.raises(pjrtctx.ArgumentError, match="already been imported"):
        ort.install()


@pytest.mark.parametrize(
    ("address", "wanted"),
    [
        ("o/r@refs/pr/1/v1.5/m.onnx", ("o/r", "v1.5/m.onnx", "model", "refs/pr/1")),
        ("models/o/r/m.onnx", ("o/r", "m.onnx", "model", "main")),
        ("datasets/o/r@a%2Fb/m.onnx", ("o/r", "m.onnx", "dataset", "a/b")),
    ],
)
def test_the_hubs_addresses_and_the_commit_of_external_data(
    cpu, path, tmp_path, monkeypatch, address, wanted
):
    folder, asked = (tmp_path / "c0ffee" / wanted[1]).parent, []
    folder.mkdir(parents=True)
    onnx.save(
        onnx.load(path, "protobuf"),
        tmp_path / "m.onnx",
        save_as_external_data=True,
        location="data",
    )

    def download(repository, name, repo_type, revision):
        asked.append((repository, name, repo_type, revision))
        return (tmp_path / name.rpartition("/")[2]).rename(tmp_path / "c0ffee" / name)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert_is_product(cpu.load(f"hf://{address}").run(**FEED)[0])
    assert asked == [wanted, (wanted[0], wanted[1].replace("m.onnx", "data"), wanted[2], "c0ffee")]
