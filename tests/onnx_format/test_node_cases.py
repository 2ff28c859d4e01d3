"""The node cases of the onnx package. Each must pass, or be refused by name."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

from pjrtctx import Error

with warnings.catch_warnings(), np.errstate(all="ignore"):
    warnings.simplefilter("ignore")
    CASES = {case.name: case for case in load_model_tests(kind="node")}

# The reasons for which a case may be refused.
REASONS = re.compile(
    "PJRT has no arrays|training.* is not supported|Packed is not supported|disagree on"
)
# Their saved results are one draw. test_random.py checks the distributions.
RANDOM = re.compile("test_bernoulli|test_training_dropout(?!_zero)|test_random")


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def tolerances(case, wanted, narrows):
    """The case's own, widened for bfloat16 as onnx's runner does, and for an inverse DFT.

    An accelerator `narrows` after each node, so a float16 result may be off by two last places.
    """
    rtol = max(case.rtol, {"bfloat16": 2**-6, "float16": 2**-9 * narrows}.get(wanted.dtype.name, 0))
    # NumPy computes `wanted` here, and on some processors it gets 2e-7 for an exact zero.
    atol = 1e-6 if "dft_inverse" in case.name else case.atol
    return {"rtol": rtol, "atol": atol}


def compare(case, actual, wanted, narrows):
    if isinstance(wanted, list) or wanted is None:
        assert type(actual) is type(wanted)
        for pair in zip(actual or (), wanted or (), strict=True):
            compare(case, *pair, narrows)
        return
    wanted = np.asarray(as_array(wanted))
    wanted = wanted.astype(object) if wanted.dtype.kind == "U" else wanted
    assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
    if RANDOM.match(case.name):
        return
    if wanted.dtype.kind in "biuO":
        np.testing.assert_array_equal(actual, wanted)
    else:
        wide = [each.astype(np.float64) for each in (actual, wanted)]
        np.testing.assert_allclose(*wide, **tolerances(case, wanted, narrows))


def has_narrow_input(name):
    types = {each.type.tensor_type.elem_type for each in CASES[name].model.graph.input}
    return not types.isdisjoint((onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16))


def with_ranges(model, room):
    """Names the sizes of the first input wherever they occur, and returns bounds for them."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    shapes = [each.type.tensor_type.shape.dim for each in model.graph.input]
    varying = {size.dim_value for shape in shapes[:1] for size in shape} - {0}
    bounds = {f"n{size}": [size + room] for size in varying}
    for size in (size for shape in shapes for size in shape if size.dim_value in varying):
        size.dim_param = f"n{size.dim_value}"
    return model, bounds


@pytest.mark.sampled(29)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("sizes", ["exact", "ranged"])
def test_a_node_case(accelerator_or_cpu, tmp_path, name, sizes, monkeypatch):
    monkeypatch.setenv("PJRTCTX_POISON_PADDING", "all")
    check(accelerator_or_cpu, tmp_path, name, sizes, narrows=accelerator_or_cpu.target != "cpu")


@pytest.mark.parametrize("name", CASES)
def test_an_interpreted_node_case(cpu, tmp_path, name, monkeypatch):
    monkeypatch.setenv("PJRTCTX_EXECUTOR", "interpreted")
    check(cpu, tmp_path, name, "exact", narrows=False)


@pytest.mark.sampled(10)
@pytest.mark.parametrize("name", [*filter(has_narrow_input, CASES)])
def test_a_narrow_node_case_as_it_is_written_for_cuda(cpu, as_for_cuda, tmp_path, name):
    check(cpu, tmp_path, name, "exact", narrows=True)


def check(platform, tmp_path, name, sizes, narrows):
    case, path = CASES[name], tmp_path / "model.onnx"
    graph, bounds = with_ranges(case.model, 3) if sizes == "ranged" else (case.model, None)
    path.write_bytes(graph.SerializeToString())
    try:
        model = platform.load(path, buckets=bounds)
        every = [model.run(*map(as_array, inputs)) for inputs, _ in case.data_sets]
    except Error as error:
        assert re.search("node|input or output", str(error))
        assert REASONS.search(str(error))
        pytest.xfail(str(error))
    for results, (_, expected) in zip(every, case.data_sets, strict=True):
        for pair in zip(
            results if isinstance(results, tuple) else [results], expected, strict=True
        ):
            compare(case, *pair, narrows)
