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


@both
def test_outputs_have_the_shapes_that_onnx_infers(runtime, written):
    text = "g (float[n, 80] x, float[1, 4] z) => (float[?, ?] y, float[a, b] t, int64[?, c] u) {"
    session = runtime.InferenceSession(
        written(f"{text} y = MatMul(x, w)  t = Neg(z)  u = NonZero(z) }}", w=W)
    )
    assert [each.shape for each in session.get_outputs()] == [["n", 80], [1, 4], [2, "c"]]
    assert (session._inputs_meta[0].name, session._model_meta.graph_name) == ("x", "g")


@both
@pytest.mark.filterwarnings("ignore::UserWarning")  # ONNX Runtime's, for the absent GPU
@pytest.mark.parametrize(
    ("providers", "options"),
    [
        (["CPUExecutionProvider"], {"device_id": "0"}),
        (("CUDAExecutionProvider", {"device_id": 0}), None),
        (["CUDAExecutionProvider", "CPUExecutionProvider"], [{"device_id": 0}]),
        (None, [{"device_id": 0}]),
    ],
)
def test_loose_forms_of_providers_and_none_in_a_feed(runtime, path, providers, options):
    session = runtime.InferenceSession(path, None, providers, options)
    assert_is_product(session.run(None, FEED | {"w": None, "unknown": None})[0])
    assert session._providers[-1] in session._provider_options


def test_the_cpu_before_a_gpu_means_the_cpu(path, monkeypatch):
    monkeypatch.setattr(ort._providers, "AUTO", "cuda")
    providers = ["CPUExecutionProvider", "CUDAExecutionProvider"]
    assert ort.InferenceSession(path, providers=providers).get_providers() == providers[:1]


@both
def test_external_data_that_is_given_needs_no_file(runtime, written, tmp_path):
    text = "g (float[n, 80] x, float s) => (float[n, 80] y) { p = MatMul(x, w)  y = Mul(p, s) }"
    model, file = onnx.load(written(text, w=W), "protobuf"), tmp_path / "m.onnx"
    onnx.save(model, file, save_as_external_data=True, location="data")
    (tmp_path / "data").unlink()
    options, value = runtime.SessionOptions(), runtime.OrtValue.ortvalue_from_numpy(W + 1)
    options.add_external_initializers(["w"], [value])
    options.optimized_model_filepath = str(tmp_path / "copy.onnx")
    assert_is_product(runtime.InferenceSession(file, options).run(None, FEED)[0], W + 1)
    copy = onnxruntime.InferenceSession(tmp_path / "copy.onnx")
    assert_is_product(copy.run(None, FEED)[0], W + 1)


@both
def test_one_value_bound_as_two_inputs(runtime, written):
    text = (
        "g (float[1, 2, n, 4] a, float[1, 2, n, 4] b) => (float[1, 2, n, 4] y, float[?, ?, ?, ?] z)"
    )
    session = runtime.InferenceSession(written(text + "{ z = Concat<axis = 2>(a, b) y = Neg(a) }"))
    x, binding = floats(1, 2, 3, 4), session.io_binding()
    feed = dict.fromkeys("ab", runtime.OrtValue.ortvalue_from_numpy(x))
    (value,) = session.run_with_ort_values(["y"], feed)
    for name in "ab":
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("z")
    for _ in range(2):
        session.run_with_iobinding(binding)
        np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], np.concat([-x, -x], 2))


@both
def test_objects_sequences_and_values_of_the_same_size(runtime, written):
    text = "g (string[n] s, float[3] x) => (string[n] t, seq(float[3]) y) {"
    session = runtime.InferenceSession(
        written(f"{text} t = Identity(s) y = SequenceConstruct(x) }}")
    )
    feed = {"s": np.array(["a", np.nan, 3], object), "x": floats(3)}
    assert session.run(["t"], feed)[0].tolist() == ["a", "nan", "3"]
    value = runtime.OrtValue.ortvalue_from_numpy(np.zeros(3, "f"))
    value.update_inplace(floats(1, 3))
    np.testing.assert_array_equal(value.numpy(), floats(3))
    session = runtime.InferenceSession(
        written("g (float[3] x) => (seq(float[3]) y) { y = SequenceConstruct(x) }")
    )
    assert session.run_with_ort_values(None, {"x": value})[0].data_type() == "seq(tensor(float))"


def test_an_unknown_operator_is_not_called_invalid_protobuf(written):
    with pytest.raises(pjrtctx.LoadError) as caught:
        ort.InferenceSession(written("g (float x) => (float y) { y = own.Unknown(x) }"))
    assert "InvalidProtobuf" not in [each.__name__ for each in caught.type.__mro__]
