"""Branches, loops, functions and sizes that depend on data, against ONNX Runtime."""

import numpy as np
import pytest
from support import executables, floats

import pjrtctx
from pjrtctx import ExecutionError
from pjrtctx._graph.planning import planner
from pjrtctx._model.plans.run import Run

X = floats(5, 4)


def test_a_condition_that_is_an_input_chooses_a_program(agrees, written):
    path = written("""g (float[5, 4] x, bool c) => (float[5, 4] y) {
        y = If(c) <then_branch = a () => (float[5, 4] p) { p = Neg(x) },
                   else_branch = b () => (float[5, 4] q) { q = Exp(x) }>
    }""")
    model = agrees(path, *({"x": X, "c": np.array(c)} for c in (True, False)))
    assert len(executables(model)) == 2  # one for each branch


def test_branches_of_different_shapes(agrees, written):
    path = written("""g (float[5, 4] x, bool c) => (float[a, b] y) {
        y = If(c) <then_branch = a () => (float[a, b] p) { p = Transpose(x) },
                   else_branch = b () => (float[a, b] q) { q = Exp(x) }>
    }""")
    agrees(path, *({"x": X, "c": np.array(c)} for c in (True, False, True)))


def test_a_loop_that_data_ends_and_that_checks_its_indices(agrees, written):
    text = """g (float[20] x, float limit) => (float total, float[n] steps) {
        total, steps = Loop(most, yes, zero)
        <body = b (int64 i, bool go, float sum) => (bool more, float next, float seen) {
            item = Gather(x, i)
            next = Add(sum, item)
            more = Less(next, limit)
            seen = Neg(next)
        }>
    }"""
    path, x = written(text, most=30, yes=True, zero=np.float32(0)), abs(floats(20))
    model = agrees(path, *({"x": x, "limit": np.array(n, "f")} for n in (0, 3, 7)))
    assert len(executables(model)) == 1
    with pytest.raises(ExecutionError, match="index is out of range"):
        model.run(x, 1e9)


def test_a_loop_whose_state_grows(agrees, written):
    text = """g (float[5, 4] x) => (float[n, 4] y) {
        y = Loop(most, , x)
        <body = b (int64 i, bool go, float[n, 4] a) => (bool more, float[m, 4] b) {
            more = Identity(go)
            b = Concat<axis = 0>(a, x)
        }>
    }"""
    agrees(written(text, most=6), {"x": X})


def test_a_models_own_functions(agrees, written):
    text = """g (float[5, 4] x) => (float[5, 4] y) {
        a = own.leak<slope = 0.5>(x)
        y = own.leak(a)
    }
    <domain: "own", opset_import: ["": 21]>
    leak <slope: float = 0.25> (x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }"""
    agrees(written(text), {"x": X})


CHOSEN = """
    best = ReduceMax<keepdims = 0>(x, one)
    mask = Greater(best, limit)
    found = NonZero(mask)
    places = Squeeze(found, zero)
    rows = Gather(x, places)
"""
AFTERWARDS = [
    "y = Transpose(rows)",
    "y = Reshape(rows, last)",
    "y = Softmax(rows)",
    "y = Slice(rows, zero, two, zero)",
    "y = Concat<axis = 0>(rows, x, rows)",
    "y = ReduceSum(rows, zero)",
    "s = Shape(rows)  y = Cast<to = 1>(s)",
    "s = Shape<end = 1>(rows)  t = Concat<axis = 0>(s, two)  y = ConstantOfShape(t)",
]
NUMBERS = {"zero": [0], "one": [1], "two": [2], "last": [-1]}


@pytest.mark.parametrize("afterwards", AFTERWARDS)
def test_a_size_that_depends_on_data_is_carried_to_the_end(
    agrees, written, afterwards, monkeypatch
):
    def as_on_an_accelerator(graph, model, kinds, _, apart, steps=planner.steps):
        return steps(graph, model, kinds, False, apart)

    monkeypatch.setattr(planner, "steps", as_on_an_accelerator)
    path = written(
        f"g (float[5, 4] x, float limit) => (float[] y) {{ {CHOSEN} {afterwards} }}", **NUMBERS
    )
    model = agrees(path, *({"x": X, "limit": np.array(n, "f")} for n in (-9, 0.5, 9)))
    assert len(executables(model)) == 1


@pytest.mark.parametrize(
    "afterwards",
    [
        "y = Softmax<axis = 0>(rows)",
        "y = ReduceMean(rows, zero)",
        "t = Transpose(x)  y = MatMul(rows, t)",
        "c = Compress<axis = 0>(x, mask)  y = Mul(c, rows)",
        "t = Transpose(rows)  y = Reshape(t, last)",
        "t = Reshape(rows, last)  y = Unique(t)",
    ],
)
def test_such_rows_can_be_mixed(agrees, written, afterwards):
    path = written(
        f"g (float[5, 4] x, float limit) => (float[] y) {{ {CHOSEN} {afterwards} }}", **NUMBERS
    )
    agrees(path, *({"x": X, "limit": np.array(n, "f")} for n in (-9, 0.5, 1.2, 9)))


def test_a_computed_size_cuts_the_graph_and_becomes_a_range(agrees, written):
    text = """g (float[100] x) => (float[n] y) {
        total = ReduceSum<keepdims = 0>(x)
        y = Range(zero, total, one)
    }"""
    path = written(text, zero=np.float32(0), one=np.float32(1))
    model = agrees(path, *({"x": (np.arange(100) < n).astype("f")} for n in (40, 60, 8, 1, 33)))
    assert len(executables(model)) == 3
    first, second = pjrtctx.inspect(pjrtctx.Context().platform("cpu"), path)["plan"]
    assert (first["kind"], first["reason"]) == ("stage", "")
    assert second["reason"] == "'total' decides a shape in the Range node 'y'"


def test_a_loop_on_the_host_lets_go_of_earlier_states(cpu, written, monkeypatch):
    text = """g (int64 n, float[1, p, 64] past, float[1, 1, 64] row) => (float[1, q, 64] y) {
        y = Loop(n, yes, past)
        <body = b (int64 i, bool go, float[1, t, 64] old) => (bool more, float[1, u, 64] new) {
            more = Identity(go)
            new = Concat<axis = 1>(old, row)
        }>
    }"""
    held, row = [], floats(1, 1, 64)
    monkeypatch.setattr(Run, "__exit__", lambda run, *_: held.append(len(run.spares)))
    y = cpu.load(written(text, yes=True)).run(np.array(50), row, row)
    np.testing.assert_array_equal(y, row.repeat(51, 1))
    assert max(held) <= 1


def test_suppression_among_none_few_and_many_candidates(agrees, written):
    text = """g (float[2, n, 4] boxes, float[2, 4, n] scores) => (int64[k, 3] y) {
        y = NonMaxSuppression(boxes, scores, most, half, half)
    }"""
    random, feeds = np.random.default_rng(0), []
    for size in (1100, 1300):
        corners, scores = random.random((2, size, 2), "f") * 40, np.zeros((2, 4, size), "f")
        for kind, count in enumerate((0, 9, 256, 257)):
            scores[:, kind, random.permutation(size)[:count]] = random.integers(1, 50, (2, count))
        feeds.append({"boxes": np.concatenate([corners, corners + 9], -1), "scores": scores})
    agrees(written(text, most=np.int64([70]), half=np.float32([0.5])), *feeds)
