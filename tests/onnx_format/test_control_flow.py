"""Branches, loops, functions and sizes that depend on data, against ONNX Runtime."""

import numpy as np
import pytest
from support import floats

from pjrtctx import CompileError, ExecutionError

X = floats(5, 4)


def test_a_condition_on_data_compiles_once(agrees, written):
    path = written("""g (float[5, 4] x, bool c) => (float[5, 4] y) {
        y = If(c) <then_branch = a () => (float[5, 4] p) { p = Neg(x) },
                   else_branch = b () => (float[5, 4] q) { q = Exp(x) }>
    }""")
    model = agrees(path, *({"x": X, "c": np.array(c)} for c in (True, False)))
    assert len(model._specializations._ready) == 1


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
    assert len(model._specializations._ready) == 1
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
    "t = Transpose(x)  y = MatMul(rows, t)",
    "c = Compress<axis = 0>(x, mask)  y = Mul(c, rows)",
    "s = Shape(rows)  y = Cast<to = 1>(s)",
    "s = Shape<end = 1>(rows)  t = Concat<axis = 0>(s, two)  y = ConstantOfShape(t)",
]
NUMBERS = {"zero": [0], "one": [1], "two": [2], "last": [-1]}


@pytest.mark.parametrize("afterwards", AFTERWARDS)
def test_a_size_that_depends_on_data_is_carried_to_the_end(agrees, written, afterwards):
    path = written(
        f"g (float[5, 4] x, float limit) => (float[] y) {{ {CHOSEN} {afterwards} }}", **NUMBERS
    )
    model = agrees(path, *({"x": X, "limit": np.array(n, "f")} for n in (-9, 0.5, 9)))
    assert len(model._specializations._ready) == 1


@pytest.mark.parametrize(
    "afterwards",
    [
        "y = Softmax<axis = 0>(rows)",
        "y = ReduceMean(rows, zero)",
        "y = Add(rows, x)",
        "t = Transpose(rows)  y = Reshape(t, last)",
    ],
)
def test_mixing_such_rows_is_refused(cpu, written, afterwards):
    path = written(
        f"g (float[5, 4] x, float limit) => (float[] y) {{ {CHOSEN} {afterwards} }}", **NUMBERS
    )
    with pytest.raises(CompileError, match=r"node 'y'.*extract_model"):
        cpu.load(path)
