"""One program for many sizes. The padding is poisoned, and ONNX Runtime has the exact answers."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import before_each_compile, executables, floats, wait_for_background

import pjrtctx

I64 = np.int64
WEIGHTS = {
    "k": floats(16, 16, 3, 3), "one": floats(24, 16, 1, 1), "deep": floats(16, 1, 5, 5), "t": floats(16, 8, 4, 4),
    "s": floats(16), "m": floats(16, 32), "w": floats(2, 12, 16), "r": floats(2, 12, 3), "q": (floats(16, 16, 3, 3) * 30).astype("i1"),
    "twice": np.float32([1, 1, 2, 2]), "odd": np.float32([1, 1, 1.7, 1.3]), "pads": I64([0, 0, 2, 1, 0, 0, 1, 3]),
    "flat": I64([0, 16, -1]), "two": I64([2]), "back": I64([-1]), "far": I64([-(2**62)]), "axis": I64(3),
}  # fmt: skip
TOKENS = "f = Reshape(x, flat)  u = Transpose<perm = [0, 2, 1]>(f)"
LAYERS = [
    "y = Conv<pads = [1, 1, 1, 1]>(x, k)",
    "a = Conv(x, one)  b = Relu(a)  y = GlobalAveragePool(b)",
    'y = Conv<strides = [2, 3], auto_pad = "SAME_UPPER">(x, k)',
    "a = Conv<pads = [2, 2, 2, 2], group = 16, strides = [2, 2]>(x, deep)  y = Conv<pads = [1, 1, 1, 1]>(a, k)",
    "y = ConvTranspose<strides = [2, 2], pads = [1, 1, 1, 1]>(x, t)",
    "a = Conv(x, one)  y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1>(a)",
    "a = Conv(x, one)  y = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(a)",
    "y = InstanceNormalization(x, s, s)",
    "a, b, z = DynamicQuantizeLinear(x)  c = ConvInteger<pads = [1, 1, 1, 1]>(a, q, z)  y = Cast<to = 1>(c)",
    "y = Resize(x, , twice)",
    'y = Resize<mode = "linear">(x, , odd)',
    'a = Resize(x, , twice)  n = Shape(x)  y = Resize<mode = "cubic">(a, , , n)',
    'a = Resize(x, , twice)  b = Resize(a, , twice)  y = Pad<mode = "reflect">(b, pads)',
    "a = Slice(x, back, far, two, back)  b = Concat<axis = 2>(a, x, a)  y = CumSum<reverse = 1>(b, axis)",
    f"{TOKENS}  a = MatMul(u, m)  y = Softmax<axis = 1>(a)",
    f"{TOKENS}  a = LayerNormalization(u, s)  b = MatMul(a, f)  c = Softmax(b)  d = MatMul(c, u)  y = MatMul(d, m)",
    f'{TOKENS}  a = Transpose<perm = [1, 0, 2]>(u)  y = LSTM<hidden_size = 3, direction = "bidirectional">(a, w, r)',
]  # fmt: skip
IMAGE = "g (float[n, 16, h, w_] x) => (float[] y)"


@pytest.mark.sampled(2)
@pytest.mark.parametrize("poison", ["inputs", "all"])
@pytest.mark.parametrize("layers", LAYERS)
def test_one_program_serves_every_size_within_its_bounds(
    agrees, written, monkeypatch, layers, poison
):
    monkeypatch.setenv("PJRTCTX_POISON_PADDING", poison)
    path = written(f"{IMAGE} {{ {layers} }}", **WEIGHTS)
    sizes = (2, 13, 21), (3, 24, 32), (1, 23, 4), (3, 5, 31), (1, 1, 1), (2, 25, 33)
    feeds = [{"x": floats(n, 16, h, w)} for n, h, w in sizes]
    bounds = {"n": [3], "h": [24], "w_": [32]}
    assert len(executables(agrees(path, *feeds[:4], buckets=bounds))) == 1
    agrees(path, *feeds[4:], buckets=bounds)


@pytest.fixture
def mean(written):
    text = "g (float[n, 16] x) => (float[n, 32] y, float[1, 1] z) { y = MatMul(x, m)  z = ReduceMean(y) }"
    return written(text, m=WEIGHTS["m"])


@pytest.fixture
def compiles(monkeypatch):
    before_each_compile(monkeypatch, (specs := []).append)
    return specs


def test_sizes_settle_and_a_later_process_starts_there(accelerator_or_cpu, agrees, mean, compiles):
    accelerator_or_cpu._backend.cache.clear()
    agrees(mean, *({"x": floats(n, 16)} for n in (100, 70, 128, 1, 33, 100, 129, 200)))
    assert len(compiles) == 3  # for 100 rows, up to 128 and up to 256
    agrees(mean, *({"x": floats(n, 16)} for n in (7, 250, 0)))
    assert len(compiles) == 4


def test_buffers_show_their_real_shape_and_go_back_in(accelerator_or_cpu, written):
    path = written("g (float[a, b] x) => (float[b, a] y) { y = Transpose(x) }")
    model, x = accelerator_or_cpu.load(path, buckets={"a": [8], "b": [16]}), floats(3, 5)
    y = model(accelerator_or_cpu.put(x))
    assert y.shape == (5, 3)
    np.testing.assert_array_equal(np.from_dlpack(y, device="cpu"), x.T)
    np.testing.assert_array_equal(model(y), x)
    np.testing.assert_array_equal(accelerator_or_cpu.load(path).run(y), x)
    y.delete()
    with pytest.raises(pjrtctx.ArgumentError, match="deleted"):
        model(y)


def test_an_accelerators_buffer_is_padded_by_a_program(cpu):
    from pjrtctx._runtime.padded import resizer

    x = floats(3, 5)
    (y,) = resizer(cpu._backend, buffer := cpu.put(x), (4, 2))(buffer)
    np.testing.assert_array_equal(np.asarray(y)[:3], x[:, :2])


def test_a_bundle_holds_native_code_for_its_ranges(cpu, mean, tmp_path, compiles):
    model = cpu.load(mean)
    for n in (9, 20):
        model.run(floats(n, 16))
    model.save(tmp_path / "b")
    cpu._backend.cache.clear()
    compiles.clear()
    y, _ = cpu.load(tmp_path / "b", trust_native=True).run(x := floats(31, 16))
    np.testing.assert_allclose(y, x @ WEIGHTS["m"], atol=1e-4)
    assert not compiles


def test_specialize_gives_an_exact_program(cpu, mean):
    (executable,) = executables(cpu.load(mean, buckets={}).specialize(n=37))
    assert executable.inputs[0].shape == (37, 16)


@pytest.mark.usefixtures("impatient")
def test_waste_brings_a_tighter_program_without_a_stall(cpu, mean, monkeypatch):
    model, release = cpu.load(mean, buckets={"n": [4, 1000]}), threading.Event()
    model.run(floats(1000, 16))
    before_each_compile(monkeypatch, lambda spec: release.wait(60))
    for _ in range(3):
        model.run(floats(3, 16))
    release.set()
    wait_for_background()
    assert min(each.inputs[0].shape[0] for each in executables(model)) <= 4


@pytest.mark.usefixtures("impatient")
def test_a_model_works_where_no_thread_can_start(cpu, mean, monkeypatch):
    """As for a worker that outlives the main thread."""

    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    def work():
        monkeypatch.setattr(threading.Thread, "start", refuse)
        model = cpu.load(mean, buckets={"n": [4, 1000]})
        return [model.run(floats(n, 16))[0] for n in (1000, 3, 3, 3)]

    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(work)
    for y in outcome.result():
        np.testing.assert_allclose(y, floats(len(y), 16) @ WEIGHTS["m"], atol=1e-4)


def test_another_thread_never_sees_a_launcher_that_ignores_the_shape(cpu, written, monkeypatch):
    from pjrtctx._model.plans.library import Library

    path = written("g (float[6] x, int64[2] shape) => (float[a, b] y) { y = Reshape(x, shape) }")
    model, seen = cpu.load(path), []

    def given(*arguments, real=Library._given):
        seen.append(model._runner.plan.only_stage().shortcuts)
        return real(*arguments)

    monkeypatch.setattr(Library, "_given", given)
    assert model.run(floats(6), I64([2, 3])).shape == (2, 3)
    assert seen == [None, None]


def test_an_operator_without_a_rule_gets_exact_sizes_and_is_named(agrees, written, cpu):
    path = written("g (float[n, 2, 2] x) => (float[n] y) { y = Det(x) }")
    assert pjrtctx.inspect(cpu, path)["plan"][0]["exact_sizes"] == ["the Det node 'y'"]
    with pytest.warns(RuntimeWarning, match="the Det node 'y' needs exact sizes"):
        agrees(path, *({"x": floats(n, 2, 2)} for n in range(1, 13)))


def test_padding_fails_no_check_but_real_values_do(cpu, written):
    path = written(
        "g (int64[n] x) => (int64[n] y) { a = Div(x, x)  y = Gather(two, a) }", two=I64([5, 6])
    )
    model = cpu.load(path, buckets={"n": [8]})
    assert model.run(I64([3, 4])).tolist() == [6, 6]
    with pytest.raises(pjrtctx.ExecutionError, match="divided by zero"):
        model(I64([3, 0]))


def test_sizes_that_do_not_match_are_refused_within_a_range(cpu, written):
    path = written("g (float[a] x, float[b] z) => (float[a] y) { y = Add(x, z) }")
    model = cpu.load(path, buckets={"a": [8], "b": [16]})
    np.testing.assert_array_equal(model.run(floats(5), floats(5)), 2 * floats(5))
    np.testing.assert_array_equal(model.run(floats(5), floats(1)), floats(5) + floats(1))
    with pytest.raises(pjrtctx.CompileError, match="the Add node"):
        model.run(floats(5), floats(6))


def test_an_absurd_bound_is_not_taken(cpu, written):
    path = written(
        "g (float[n, 1] x) => (float[1, 1] y) { t = Transpose(x)  a = Add(x, t)  y = ReduceMax(a) }"
    )
    model = cpu.load(path, buckets={"n": [2**20]})
    assert model.run(x := floats(5, 1)) == 2 * x.max()


def test_negative_values_become_ranges_too(agrees, written):
    path = written(
        "g (float[100] x, int64[1] a) => (float[m] y) { y = Slice(x, a, end) }", end=I64([999])
    )
    model = agrees(path, *({"x": floats(100), "a": I64([-n])} for n in (40, 60, 17, 1, 64)))
    assert len(executables(model)) == 2


def test_a_sequence_of_varying_length_is_left_to_the_host(agrees, written):
    nodes = (
        "q = SplitToSequence<keepdims = 0>(x)  y = ConcatFromSequence<axis = 1, new_axis = 1>(q)"
    )
    path = written(f"g (float[n, 2] x) => (float[2, n] y) {{ {nodes} }}")
    assert len(executables(agrees(path, *({"x": floats(n, 2)} for n in (3, 500, 17, 4))))) == 1


def test_attention_with_ranges_goes_to_its_kernel(agrees, written):
    text = """g (float[n, 2, t, 80] x) => (float[n, 2, t, 80] y) {
        q = MatMul(x, m)  k = Transpose<perm = [0, 1, 3, 2]>(x)  s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, x)
    }"""
    path = written(text, m=floats(80, 80) / 80)
    model = agrees(path, {"x": floats(3, 2, 21, 80)}, buckets={"n": [4], "t": [64]})
    calls = model._runner.programs()[0].info.kernel_calls
    assert ("attention" in str(calls)) == (model.device.target == "cpu")
