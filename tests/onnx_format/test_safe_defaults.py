"""With no options, nothing hangs, is lost or leaks, and what ONNX Runtime refuses is refused."""

import pickle
import shutil

import numpy as np
import pytest
from oracles import onnxruntime
from support import floats, python

import pjrtctx
import pjrtctx.onnx as ort

pytestmark = pytest.mark.usefixtures("executor")
both = pytest.mark.parametrize("runtime", [ort, onnxruntime], ids=["ours", "theirs"])
THEIRS = onnxruntime.capi.onnxruntime_pybind11_state
REFUSED = THEIRS.Fail, THEIRS.InvalidArgument, THEIRS.RuntimeException
X = np.ones((2, 3, 4), "f")


@both
@pytest.mark.parametrize(
    ("node", "shape"),
    [
        *((f"y = {kind}(x, three)", X.shape) for kind in ("ReduceSum", "ReduceMax", "Squeeze")),
        ("y = CumSum(x, three)", X.shape),
        ("y = Softmax<axis = 3>(x)", X.shape),
        ("y = Flatten<axis = 4>(x)", X.shape),
        ("y = Concat<axis = -4>(x, x)", X.shape),
        ("y = LayerNormalization<axis = 5>(x, x)", X.shape),
        ("y = Compress<axis = 3>(x, yes)", X.shape),
        ("i = ArgMax<axis = 1>(x)  y = Cast<to = 1>(i)", (2, 0, 4)),
        ("p = NonZero(x)  i = ArgMin<axis = 1>(p)  y = Cast<to = 1>(i)", (2, 0, 4)),
        ("y = GlobalMaxPool(x)", (2, 3, 0)),
        ("y = GlobalAveragePool(x)", (2, 3, 0)),
    ],
)
def test_a_bad_axis_is_refused(runtime, written, node, shape):
    constants = {"three": np.int64([3]), "yes": np.ones(2, bool)}
    path = written(f"g (float[a, b, c] x) => (float[] y) {{ {node} }}", **constants)
    with pytest.raises(REFUSED):
        runtime.InferenceSession(path).run(None, {"x": np.ones(shape, "f")})


@pytest.mark.parametrize("start", ["", "k = RandomUniform<shape = [1]>()"])
def test_a_loop_stops_at_its_first_failed_check(written, start):
    text = f"""g (int64[n] x) => (int64 y) {{
      y = Loop(most, yes, zero) <body = b (int64 it, bool c, int64 i) => (bool d, int64 j) {{
        {start}  v = Gather(x, i)  e = Equal(v, zero)  d = Not(e)  j = Add(i, one) }}> }}"""
    numbers = {"most": np.int64(2**63 - 1), "zero": np.int64(0), "one": np.int64(1)}
    session = ort.InferenceSession(written(text, yes=np.True_, **numbers))
    with pytest.raises(pjrtctx.ExecutionError, match="out of range"):
        session.run(None, {"x": np.int64([5, 6, 7, 8])})
    assert session.run(None, {"x": np.int64([5, 6, 0, 8])}) == [3]


@pytest.mark.parametrize("feed", [[[1, 2], [3]], [9], X])
def test_an_error_and_its_class_can_be_pickled(written, feed):
    path = written("g (int64[1] i) => (float[1] y) { y = Gather(w, i) }", w=floats(3))
    with pytest.raises(pjrtctx.Error) as caught:
        ort.InferenceSession(path).run(None, {"i": feed})
    again = pickle.loads(pickle.dumps(caught.value))
    assert pickle.loads(pickle.dumps(caught.type)) is type(again) is caught.type
    assert str(again) == str(caught.value)


@pytest.mark.parametrize(("token", "place"), [(99, 2), (3, -5)])
def test_a_failed_run_keeps_a_bound_cache(written, token, place):
    text = """g (int64[1,1] ids, float[1,2,8,16] pk, float[1,2,8,16] pv, int32[1] at, int32 total)
        => (float[1,1,32] y, float[1,2,8,16] k, float[1,2,8,16] v) {
      q = Gather(table, ids)
      y, k, v = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 2>(
        q, q, q, pk, pv, at, total) }"""
    session = ort.InferenceSession(written(text, table=floats(10, 32)))

    def decode(steps):
        binding = session.io_binding()
        binding.bind_output("y")
        for past, present in (("pk", "k"), ("pv", "v")):
            cache = ort.OrtValue.ortvalue_from_shape_and_type([1, 2, 8, 16], np.float32)
            binding.bind_ortvalue_input(past, cache)
            binding.bind_ortvalue_output(present, cache)
        for step in steps:
            feed = np.int64([[step[0]]]), np.int32([step[1]]), np.array(step[2], np.int32)
            for pair in zip(("ids", "at", "total"), feed, strict=True):
                binding.bind_cpu_input(*pair)
            if step[:2] == (token, place):
                with pytest.raises(pjrtctx.ExecutionError):
                    session.run_with_iobinding(binding)
            else:
                session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()[0]

    good = [(1, 0, 1), (2, 1, 2), (4, 2, 3)]
    np.testing.assert_allclose(decode([*good[:2], (token, place, 3), good[2]]), decode(good), 1e-5)


@both
@pytest.mark.parametrize("view_of", [lambda value: value.numpy(), np.from_dlpack])
def test_a_view_of_a_value_is_live(runtime, written, view_of):
    session = runtime.InferenceSession(written("g (float[4] s) => (float[4] y) { y = Exp(s) }"))
    state, binding = runtime.OrtValue.ortvalue_from_shape_and_type([4], "f"), session.io_binding()
    state.update_inplace(np.zeros(4, "f"))
    binding.bind_ortvalue_input("s", state)
    binding.bind_ortvalue_output("y", state)
    session.run_with_iobinding(binding)
    view = view_of(state)
    session.run_with_iobinding(binding)
    np.testing.assert_allclose(view, np.e, 1e-6)
    state.numpy()[:] = 0
    session.run_with_iobinding(binding)
    np.testing.assert_allclose(view, 1, 1e-6)


def test_a_model_in_bytes_stays_off_the_disk(written, tmp_path):
    path = written("g (float[n, 80] x) => (float[n, 80] y) { y = MatMul(x, w) }", w=floats(80, 80))
    (home := tmp_path / "home").mkdir()
    code = """
        import os, sys, numpy as np, pjrtctx.onnx as ort
        session = ort.InferenceSession(open(sys.argv[1], "rb").read())
        session.run(None, {"x": np.ones((2, 80), "f")})
        os._exit(0)
    """
    folders = dict.fromkeys(["HOME", "TMPDIR", "XDG_CACHE_HOME"], home)
    python(code, path, PJRTCTX_CACHE_DIR="", **folders)
    assert not [each for each in home.rglob("*") if each.is_file() and each.stat().st_size > 256]


def test_a_branch_that_has_not_run_keeps_its_weights(cpu, written):
    text = """g (float[n, 640] x, bool c) => (float[n, 640] y) { y = If(c) <
      then_branch = t () => (float[] a) { u = Neg(w)  a = MatMul(x, u) },
      else_branch = e () => (float[] b) { v = Add(w, w)  b = MatMul(x, v) }> }"""
    paths = [written(text, name=f"{n}.onnx", w=np.full((640, 640), n, "f")) for n in (1, 5)]
    model, x = cpu.load(paths[0]), np.ones((1, 640), "f")
    assert model.run(x, np.True_)[0, 0] == -640
    shutil.copyfile(paths[1], paths[0])
    assert model.run(x, np.False_)[0, 0] == 1280


def test_onnx_runtimes_own_options_are_refused(written):
    path = written("g (float[3] x) => (float[3] y) { y = Neg(x) }")
    with pytest.raises(pjrtctx.ArgumentError, match=r"pjrtctx\.onnx\.SessionOptions"):
        ort.InferenceSession(path, onnxruntime.SessionOptions())
    with pytest.raises(pjrtctx.ArgumentError, match=r"pjrtctx\.onnx\.RunOptions"):
        ort.InferenceSession(path).run(None, {"x": floats(3)}, onnxruntime.RunOptions())
