"""Operators at sizes where our kernels do their work, and the edges of those kernels."""

import numpy as np
import operator_cases
import operators
import pytest
from operator_cases import Fed, case, normal
from oracles import onnx_runtime
from support import floats

from pjrtctx import CompileError, Context
from pjrtctx._graph.operators import TABLE

I64, F32 = np.int64, np.float32
CASES = {each.name: each for each in operator_cases.written()}


@pytest.fixture(params=["interpreted", "compiled", "ranged"])
def run(request, cpu, tmp_path, monkeypatch):
    """Returns a case's results. With ranges, the sizes that `varying` names have padding."""
    monkeypatch.setenv("PJRTCTX_EXECUTOR", request.param.replace("ranged", "compiled"))
    monkeypatch.setenv("PJRTCTX_POISON_PADDING", "all")

    def run(one, varying=("x00",)):
        (tmp_path / "model.onnx").write_bytes(one.model.SerializeToString())
        sizes = {f"{key}{n}": size for key, x in one.feed.items() for n, size in enumerate(x.shape)}
        bounds = {name: [sizes[name] + 3] for name in varying if name in sizes}
        model = cpu.load(
            tmp_path / "model.onnx", buckets=bounds if request.param == "ranged" else {}
        )
        results = model.run(**one.feed)
        return results if isinstance(results, tuple) else (results,)

    return run


def check(results, one):
    for ours, theirs in zip(
        results, onnx_runtime(one.model.SerializeToString(), [one.feed])[0], strict=True
    ):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert ours.flags.c_contiguous
        share = {"f": 1e-3 if theirs.dtype == np.float16 else 1e-4}.get(theirs.dtype.kind, 0)
        most = share * abs(theirs.astype(float)).max(initial=0)
        np.testing.assert_allclose(ours.astype(float), theirs.astype(float), 0, most)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", CASES)
def test_a_case_of_the_benchmark(run, name):
    check(run(CASES[name]), CASES[name])


def test_a_new_operator_appears_in_the_benchmark(monkeypatch):
    monkeypatch.setitem(TABLE, ("", "Mish"), TABLE["", "Relu"])
    monkeypatch.setitem(TABLE, ("com.microsoft", "Untested"), TABLE["", "Relu"])
    listed = dict(operators.by_operator())
    assert operators.first_that_runs(listed["", "Mish"])
    assert listed["com.microsoft", "Untested"] == []


@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "i8"])
@pytest.mark.parametrize(("largest", "k"), [(1, 5), (0, 60), (1, 700)])
def test_the_best_among_ties_zeros_and_nans(run, dtype, largest, k):
    random = np.random.default_rng(k)
    limits = [np.nan, -np.nan, np.inf, -np.inf, -0.0] if "f" in dtype else [np.iinfo(dtype).min]
    x = random.integers(-40, 40, (3, 1000)).astype(dtype)
    x.flat[random.integers(0, x.size, 60)] = np.resize(np.array(limits, dtype), 60)
    x[2] = limits[0]
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    wanted = np.argsort(-ranks if largest else ranks, kind="stable")[:, :k]
    one = case("TopK", Fed(x.T.copy()), I64([k]), outputs=2, axis=0, largest=largest)
    values, places = run(one)
    np.testing.assert_array_equal(places.T, wanted)
    np.testing.assert_array_equal(values.T, np.take_along_axis(x, wanted, 1))


@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize("least", [None, F32([0.5])])
@pytest.mark.parametrize("has_kernels", [True, False])
def test_boxes_that_tie_and_touch(cpu, tmp_path, monkeypatch, centred, least, has_kernels):
    monkeypatch.setenv("PJRTCTX_EXECUTOR", "interpreted")
    monkeypatch.setattr("pjrtctx._graph.operators.table.Context.has_kernels", has_kernels)
    random = np.random.default_rng(0)
    boxes, scores = random.integers(0, 12, (2, 300, 4)), random.integers(-2, 9, (2, 3, 300)) / 8
    inputs = Fed(F32(boxes)), Fed(F32(scores)), I64([70]), F32([0.25]), least
    one = case("NonMaxSuppression", *inputs, center_point_box=centred)
    (tmp_path / "model.onnx").write_bytes(one.model.SerializeToString())
    check([cpu.load(tmp_path / "model.onnx").run(**one.feed)], one)


@pytest.mark.parametrize(
    ("name", "how"), [("RNN", {}), ("GRU", {}), ("GRU", {"linear_before_reset": 1}), ("LSTM", {})]
)
@pytest.mark.parametrize(
    ("direction", "items", "size"), [("bidirectional", 6, 70), ("reverse", 1, 45)]
)
def test_sequences_of_different_lengths(run, name, how, direction, items, size):
    ways, width = 1 + (direction != "reverse"), {"RNN": 1, "GRU": 3, "LSTM": 4}[name] * size
    weights = normal(ways, width, 9) / 3, normal(ways, width, size) / 9, normal(ways, 2 * width)
    lengths = Fed(np.int32([7, 0, 11, 1, 11, 4])) if items > 1 else None
    states = [Fed(normal(ways, items, size)) for _ in range(1 + (name == "LSTM"))]
    inputs = Fed(normal(11, items, 9)), *weights, lengths, *states
    one = case(name, *inputs, outputs=1 + len(states), hidden_size=size, direction=direction, **how)
    check(run(one, ["x00", "x01", "x40", "x51", "x61"]), one)


def test_a_logarithm_of_a_share_near_one_keeps_its_digits(run):
    x = floats(4, 300)
    x[0, 7], x[1, :2], x[2, 5:], x[3, 9] = 25, 30, -np.inf, np.nan
    shifted = x.astype(np.longdouble) - x.max(1, keepdims=True)
    wanted = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
    np.testing.assert_allclose(run(case("LogSoftmax", Fed(x)), ["x01"])[0], F32(wanted), 1e-5)


@pytest.mark.parametrize("ratio", [0, 2])
def test_regions_of_many_sizes(run, ratio):
    boxes = np.sort(np.random.default_rng(0).uniform(-4, 34, (30, 2, 2)), 1).reshape(-1, 4)
    boxes[3, 2:] = boxes[3, :2]
    inputs = Fed(floats(2, 70, 25, 30)), Fed(F32(boxes)), Fed(np.arange(30) % 2)
    one = case("RoiAlign", *inputs, output_height=3, output_width=5, sampling_ratio=ratio)
    check(run(one, ["x02", "x03", "x10", "x20"]), one)


@pytest.mark.parametrize("node", ["GatherElements(x, every)", "ScatterElements(x, every, rows)"])
def test_indices_that_are_repeated_along_rows(agrees, written, node):
    body = f"every = Expand(places, shape)  y = {node}"
    text = f"g (float[9, 4, 5] x, int64[3, 1, 1] places) => (float[a, b, c] y) {{ {body} }}"
    path = written(text, shape=I64([3, 4, 5]), rows=floats(3, 4, 5))
    agrees(path, {"x": floats(9, 4, 5), "places": I64([7, -8, 2]).reshape(3, 1, 1)})


def test_a_file_cannot_give_a_kernel_arrays_that_do_not_fit(cpu):
    code = """func.func @main(%x: tensor<4xf32>) -> tensor<4000xf32> {
        %y = stablehlo.custom_call @pjrtctx_plain_log_softmax(%x) {mhlo.backend_config = {}}
            : (tensor<4xf32>) -> tensor<4000xf32>
        return %y : tensor<4000xf32>
    }"""
    with pytest.raises(CompileError, match="reserved"):
        cpu.compile(code)


@pytest.mark.parametrize("offset", [0, 4])
def test_a_large_result_is_the_callers_for_good(written, offset):
    path = written(
        "g (float[999, 99] x) => (float[a, b] y, float[a, b] z) { y = Neg(x) z = Identity(x) }"
    )
    memory = np.zeros(10**6, np.uint8)
    x = np.ndarray((999, 99), F32, memory, -memory.ctypes.data % 64 + offset)
    with Context() as ctx:
        model, every = ctx.platform("cpu").load(path), []
        for number in range(4):
            x[...] = number
            every.append(model.run(x))
    x[...] = 9
    for number, (y, z) in enumerate(every):
        y -= 1
        np.testing.assert_array_equal(
            [y, z], np.broadcast_to([[[-1 - number]], [[number]]], (2, 999, 99))
        )
