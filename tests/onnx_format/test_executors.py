"""The interpreter, the programs from the background, and the way from the one to the other."""

import gc
import logging
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import (
    REPOSITORY,
    before_each_compile,
    executables,
    floats,
    linux_only,
    python,
    wait_for_background,
)

import pjrtctx
import pjrtctx.onnx as ort

W = floats(256, 256) / 16


@pytest.fixture(autouse=True)
def _left_to_choose(monkeypatch, _waiting_for_programs):
    monkeypatch.delenv("PJRTCTX_EXECUTOR")


@pytest.fixture
def layer(written, request):
    """The test's name is in the graph, so that no other test's programs are in the cache."""
    nodes = f"{request.node.originalname} = MatMul(x, w)  y = Tanh({request.node.originalname})"
    return written(f"g (float[n, 256] x) => (float[n, 256] y) {{ {nodes} }}", w=W)


def check(model, rows):
    x = floats(rows, 256, seed=rows)
    np.testing.assert_allclose(model.run(x), np.tanh(x @ W), atol=1e-5)


def test_the_saved_graphs_run_where_jax_cannot_be_imported(tmp_path):
    (tmp_path / "jax.py").write_text("raise ImportError")
    (tmp_path / "jaxlib.py").write_text("raise ImportError")
    code = """
        import sys, types, test_saved_graphs as saved
        cpu = types.SimpleNamespace(target="cpu")
        for path in saved.GRAPHS.glob("*/*"):
            saved.test_a_graph_gives_its_saved_results(cpu, "", path)
    """
    folders = tmp_path, REPOSITORY / "tests", REPOSITORY / "tests/onnx_format"
    assert python(code, PYTHONPATH=":".join(map(str, folders))).stderr == ""


@pytest.mark.usefixtures("impatient")
def test_no_call_waits_for_a_compile(cpu, layer, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "pjrtctx")
    has_begun, may_end = threading.Event(), threading.Event()
    before_each_compile(monkeypatch, lambda spec: (has_begun.set(), may_end.wait(60)))
    model = cpu.load(layer)
    for rows in (5, 5, 5):
        check(model, rows)
    assert has_begun.wait(60)
    for rows in (5, 700, 1, 0):
        check(model, rows)
    assert not executables(model)
    may_end.set()
    wait_for_background()
    check(model, 5)
    assert model._runner.plan.steps[0].how != "interpreted"
    assert "for x[5, 256], because it would have saved" in caplog.text
    assert "compiled 2 nodes, for x[5, 256], in" in caplog.text


@linux_only
def test_one_call_starts_neither_a_thread_nor_a_process(layer):
    code = """
        import sys, threading, numpy as np, pjrtctx.onnx
        pjrtctx.onnx.InferenceSession(sys.argv[1]).run(None, {"x": np.ones((3, 256), "f")})
        print(threading.active_count(), *{"jax", "jaxlib", "onnx"} & sys.modules.keys())
        print(open(f"/proc/self/task/{threading.get_native_id()}/children").read())
    """
    assert python(code, layer).stdout.split() == ["1"]


def test_a_process_may_end_while_it_compiles(layer):
    code = """
        import sys, numpy as np, pjrtctx.onnx
        from pjrtctx._model.plans import improver
        improver.STAKE = 0
        session = pjrtctx.onnx.InferenceSession(sys.argv[1])
        print([session.run(None, {"x": np.zeros((3, 256), "f")})[0].sum() for _ in range(999)][-1])
    """
    done = python(code, layer)
    assert (done.stdout, done.stderr) == ("0.0\n", "")


def test_the_cache_remembers_a_compile_that_was_cut_short(layer, tmp_path):
    code = """
        import os, sys, numpy as np, pjrtctx.onnx
        from pjrtctx._model.plans import improver, library
        improver.STAKE, library.Library.load = 0, lambda *arguments: os._exit(0)
        session = pjrtctx.onnx.InferenceSession(sys.argv[1])
        print(session._model._runner.plan.steps[0].library.catalogue.attempts, flush=True)
        while True:
            session.run(None, {"x": np.zeros((3, 256), "f")})
    """
    outputs = [python(code, layer, PJRTCTX_CACHE_DIR=str(tmp_path)).stdout for _ in range(2)]
    assert outputs == ["0\n", "1\n"]


@pytest.mark.usefixtures("impatient")
def test_a_brief_call_takes_a_shortcut_only_with_arrays_that_fit(cpu, layer, monkeypatch):
    monkeypatch.setattr("pjrtctx._process.helper.can_compile", lambda: False)
    model, x = cpu.load(layer), floats(3, 256)
    for _ in range(20):
        check(model, 3)
    np.testing.assert_allclose(model._runner.run((x,))[0], np.tanh(x @ W), atol=1e-5)
    for other in (x.astype("f8"), x[:2], np.asfortranarray(x), x.tolist(), None):
        assert model._runner.run((other,)) is None


@pytest.mark.usefixtures("impatient")
def test_threads_get_right_answers_while_programs_arrive(cpu, layer):
    model = cpu.load(layer)
    with ThreadPoolExecutor(4) as pool:
        while not executables(model):
            list(pool.map(check, [model] * 40, range(40)))
        list(pool.map(check, [model] * 80, range(80)))
    wait_for_background()


def test_both_executors_read_one_packed_copy(cpu, layer):
    model = cpu.load(layer)
    check(model, 9)
    model._runner.catch_up()
    check(model, 9)
    ((_, entry),) = executables(model)[0]._weights
    packed = model._runner._setting.constants["w"]._forms.values()
    assert any(np.shares_memory(np.from_dlpack(entry.buffer), each.array) for each in packed)


def test_a_model_that_is_dropped_is_freed(cpu, layer):
    model = cpu.load(layer)
    check(model, 9)
    constants = weakref.ref(model._runner._setting.constants)
    del model
    gc.collect()
    assert constants() is None


@pytest.mark.usefixtures("impatient")
def test_deterministic_compute_gives_the_same_bits_throughout(layer):
    options = ort.SessionOptions()
    options.use_deterministic_compute = True
    session, seen = ort.InferenceSession(layer, options), set()
    for rows in range(30):
        session.run(None, {"x": floats(rows, 256)})
        wait_for_background()
        seen.add(session.run(None, {"x": floats(99, 256)})[0].tobytes())
    assert len(seen) == 1
    assert not executables(session._model)


def test_an_invalid_call_is_not_remembered(cpu, written):
    model = cpu.load(written("g (float[a] x, float[b] z) => (float[a] y) { y = Add(x, z) }"))
    with pytest.raises(pjrtctx.ExecutionError, match="the Add node"):
        model.run(floats(5), floats(6))
    np.testing.assert_array_equal(model.run(floats(5), floats(5)), 2 * floats(5))
    model._runner.catch_up()
    assert not model._runner.plan.steps[0].finer
    assert executables(model)


def test_a_result_is_the_callers_own(cpu, written):
    text = "g (float[256, 256] x) => (float[256, 256] a, float[256, 256] b, float[256, 256] c) {"
    model = cpu.load(written(f"{text} a = Identity(x)  b = Identity(w)  c = Identity(a) }}", w=W))
    x = floats(256, 256)
    for each in model.run(x):
        each += 1
    for actual, wanted in zip(model.run(x), (floats(256, 256), W, x), strict=True):
        np.testing.assert_array_equal(actual, wanted)


def test_the_variable_names_an_executor(cpu, layer, monkeypatch):
    monkeypatch.setenv("PJRTCTX_EXECUTOR", "quick")
    with pytest.raises(pjrtctx.ArgumentError, match="compiled or interpreted, not 'quick'"):
        cpu.load(layer)


@pytest.mark.parametrize("start", ["Identity(x)", "MatMul(x, w)"])
def test_an_expression_with_more_values_than_a_kernel_has_slots(agrees, written, start):
    steps = (f"c{n} = Less(y0, t{n})  y{n + 1} = Where(c{n}, t{n}, y{n})" for n in range(15))
    text = f"g (float[64, 256] x) => (float[64, 256] y15) {{ y0 = {start}  {'  '.join(steps)} }}"
    whole = {"w": np.rint(16 * W), **{f"t{n}": np.float32(7.5 - n) for n in range(15)}}
    agrees(written(text, **whole), {"x": np.rint(3 * floats(64, 256))})


def test_a_packed_weight_is_read_again_by_a_node_that_made_its_form(agrees, written):
    nodes = "t = Transpose(w)  v = CastLike(t, w)  h = MatMul(x, v)  y = MatMul(h, w)"
    path = written(f"g (float[n, 256] x) => (float[n, 256] y) {{ {nodes} }}", w=W)
    agrees(path, {"x": floats(3, 256)})


@pytest.mark.parametrize("rows", [1, 200])
@pytest.mark.parametrize(
    ("nodes", "x", "constant", "wanted"),
    [
        ("a = Relu(x)  m = Max(a, c)  y = Div(a, m)", -1, [1e-40] * 160, 0),
        ("y = Pow(x, c)", -np.inf, 0.5, np.inf),
    ],
)
def test_edges_do_not_depend_on_the_size(cpu, written, rows, nodes, x, constant, wanted):
    path = written(
        f"g (float[n, 160] x) => (float[n, 160] y) {{ {nodes} }}", c=np.float32(constant)
    )
    assert (cpu.load(path).run(np.full((rows, 160), x, "f")) == wanted).all()


def test_transposed_bytes_are_padded_to_words_in_order(agrees, written):
    text = "g (uint8[3, n] x) => (int32[n, 33] y) { t = Transpose(x)  y = MatMulInteger(t, w) }"
    x = np.arange(48, dtype="u1").reshape(3, 16)
    agrees(written(text, w=(floats(3, 33) * 20).astype("i1")), {"x": x})
