import asyncio

import numpy as np
import onnx
import pytest
from oracles import onnxruntime
from support import executables, floats, linux_only, python

import pjrtctx
import pjrtctx.onnx as ort
from pjrtctx import ArgumentError, ExecutionError, LoadError

W, B, X = floats(64, 32), floats(32), floats(3, 64)
LINEAR = """
    linear (float[rows, 64] x) => (float[rows, 32] y, float[rows, 32] z) {
        y = Gemm(x, w, b)
        z = Neg(y)
    }"""


@pytest.fixture
def linear(written):
    return written(LINEAR, w=W, b=B)


def test_inputs_and_outputs_go_by_position_or_by_name(cpu, linear):
    model = cpu.load(linear)
    assert [str(spec) for spec in model.outputs] == ["y: float32[rows, 32]", "z: float32[rows, 32]"]
    for result in (model.run(X), model.run(x=X), model(cpu.put(X))):
        np.testing.assert_allclose(result["y"], X @ W + B, atol=1e-4)
        assert result["z"] is result[1]
    with pytest.raises(KeyError, match="no output 'w'; it has y, z"):
        result["w"]


def test_odd_names_and_sizes_without_a_name(cpu, tmp_path):
    info, node = (
        onnx.helper.make_tensor_value_info,
        onnx.helper.make_node("Add", ["in.1", "x:0"], ["y"]),
    )
    inputs = [info("in.1", 1, [-1, "?", "a + b"]), info("x:0", 1, None)]
    graph = onnx.helper.make_graph([node], "g", inputs, [info("y", 1, [7])])
    onnx.save(onnx.helper.make_model(graph), tmp_path / "m.onnx")
    model = cpu.load(tmp_path / "m.onnx")
    assert [spec.shape for spec in model.inputs] == [("in.1_0", "in.1_1", "a + b"), ("...",)]
    np.testing.assert_array_equal(model.run(**{"in.1": X[None], "x:0": X}), 2 * X[None])


def test_weights_replace_initializers_by_name(cpu, linear, tmp_path):
    model = cpu.load(linear, weights={"w": -W, "b": -B, "unused": B})
    model.save(tmp_path / "b")
    for each in (model, cpu.load(tmp_path / "b")):
        np.testing.assert_allclose(each.run(X)[1], X @ W + B, atol=1e-4)
    with pytest.raises(LoadError, match=r"w must be float32\[64, 32\], not float32\[32\]"):
        cpu.load(linear, weights={"w": B})
    with pytest.raises(LoadError, match="no argument takes any of the weights"):
        cpu.load(linear, weights={"other": B})


def test_a_bundle_keeps_the_graph_and_specialises_again(cpu, linear, tmp_path):
    cpu.load(linear).specialize(rows=3).save(tmp_path / "b")
    linear.unlink()
    assert pjrtctx.inspect(cpu, tmp_path / "b")["executables"] == 1
    model = cpu.load(tmp_path / "b", trust_native=True)
    for x in (X, X[:2]):
        np.testing.assert_allclose(model.run(x=x)["y"], x @ W + B, atol=1e-4)


@pytest.mark.parametrize(
    "dtype", ["float16", "int8", "int64", "float64", "int4", "bool", "bfloat16"]
)
@pytest.mark.parametrize("storage", ["raw", "typed", "external"])
def test_every_way_to_store_a_tensor(cpu, written, dtype, storage):
    array = (floats(31, 37) * 3).clip(-8, 7).astype(dtype)
    model = onnx.load(
        path := written("g () => (double[31, 37] y) { y = Cast<to = 11>(w) }", w=array), "protobuf"
    )
    if storage == "typed":
        tensor = model.graph.initializer[0]
        tensor.CopyFrom(onnx.helper.make_tensor("w", tensor.data_type, array.shape, array.ravel()))
    onnx.save(
        model, path, "protobuf", save_as_external_data=storage == "external", size_threshold=0
    )
    np.testing.assert_array_equal(cpu.load(path).run(), array.astype(np.float64))
    assert len(pjrtctx.inspect(cpu, path)["weights"]) == 1


def test_only_an_input_that_decides_a_shape_is_specialised(cpu, written):
    text = """g (float[6] x, int64[2] shape, int64 at) => (float[a, b] y) {
        picked = Gather(x, at)
        sum = Add(x, picked)
        y = Reshape(sum, shape)
    }"""
    model, x = cpu.load(written(text)), floats(6)
    for at, shape in enumerate([(2, 3), (3, 2), (2, 3), (2, 3)]):
        np.testing.assert_array_equal(
            model.run(x, np.array(shape), -at), (x + x[-at]).reshape(shape)
        )
    assert len(executables(model)) == 2
    with pytest.raises(ExecutionError, match="Gather node 'picked': an index is out of range"):
        model.run(x, np.array([2, 3]), 6)
    with pytest.raises(ArgumentError, match="the value of 'shape' decides a shape"):
        model.specialize()


@linux_only
def test_neither_jax_nor_onnx_enters_the_users_process(linear):
    code = """
        import sys, numpy as np, pjrtctx
        pjrtctx.Context().platform("cpu").load(sys.argv[1]).run(np.ones((5, 64), "f"))
        print(sorted({"jax", "jaxlib", "onnx"} & sys.modules.keys()))
    """
    cold, warm = (python(code, linear, PJRTCTX_CACHE_DIR=linear.parent / "c") for _ in range(2))
    assert (cold.stdout, cold.stderr, warm.stdout) == ("[]\n", "", "[]\n")


@pytest.mark.parametrize("from_bytes", [False, True])
def test_a_session_answers_as_onnx_runtimes_does(linear, from_bytes):
    model = onnx.load(linear, "protobuf")
    onnx.helper.set_model_props(model, {"labels": "a b"})
    onnx.save(model, linear, "protobuf")
    source = linear.read_bytes() if from_bytes else str(linear)
    ours, theirs = (
        each.InferenceSession(source, each.SessionOptions(), providers=["CPUExecutionProvider"])
        for each in (ort, onnxruntime)
    )
    for method in ("get_inputs", "get_outputs"):
        a, b = ([(n.name, n.shape, n.type) for n in getattr(s, method)()] for s in (ours, theirs))
        assert a == b
    assert ours.get_modelmeta().custom_metadata_map == theirs.get_modelmeta().custom_metadata_map
    assert ours.get_providers() == theirs.get_providers()
    for names in (None, ["z"], ["z", "y"]):
        np.testing.assert_allclose(
            ours.run(names, {"x": X}), theirs.run(names, {"x": X}), atol=1e-4
        )
    with pytest.raises(ArgumentError, match="no output 'q'"):
        ours.run(["q"], {"x": X})


def test_the_backend_interface(linear):
    assert ort.supports_device("CPU")
    assert not ort.supports_device("NOTHING")
    np.testing.assert_allclose(
        ort.run_model(onnx.load(linear, "protobuf"), [X])["y"], X @ W + B, atol=1e-4
    )
    np.testing.assert_array_equal(
        ort.run_node(onnx.helper.make_node("Abs", ["x"], ["y"]), [X]), [abs(X)]
    )


def test_an_input_that_changes_during_its_compile_is_filed_under_its_old_value(cpu, written):
    model = cpu.load(written("g (float[8] x, int64[1] k) => (float[n] y) { y, i = TopK(x, k) }"))
    x, k = floats(8), np.int64([1])

    async def give_up_and_change():
        running = asyncio.ensure_future(model.run_async(x, k))
        await asyncio.sleep(0.01)
        k[0] = 6
        await running

    asyncio.run(give_up_and_change())
    assert [len(model.run(x, np.int64([n]))) for n in (6, 1)] == [6, 1]


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_model_outlives_its_file(cpu, written, is_replaced):
    w = floats(1024, 512)
    text = "g (float[n, 1024] x) => (float[n, 512] y) { s = Sin(w)  y = MatMul(x, s) }"
    model = cpu.load(path := written(text, w=w))
    model.run(floats(9, 1024))
    path.unlink()
    if is_replaced:
        written(text, w=-w)
    for rows in (0, 1, 40):
        x = floats(rows, 1024)
        np.testing.assert_allclose(model.run(x), x @ np.sin(w), atol=1e-3)
