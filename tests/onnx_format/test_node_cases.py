"""The node cases of the onnx package. Each must pass, or be refused by name."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

from pjrtctx import CompileError, LoadError

with warnings.catch_warnings(), np.errstate(all="ignore"):
    warnings.simplefilter("ignore")
    CASES = {case.name: case for case in load_model_tests(kind="node")}

# The reasons for which a case may be refused.
REASONS = re.compile(
    "must be tensors|PJRT has no arrays|random numbers|processes text|decodes an image|"
    "classical machine-learning|for training|DequantizePacked is not supported|disagree on"
)


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def tolerances(case, wanted):
    """The case's own, widened for bfloat16 as onnx's runner does, and for an inverse DFT."""
    rtol = max(case.rtol, 2**-6) if wanted.dtype.name == "bfloat16" else case.rtol
    # NumPy computes `wanted` here, and on some processors it gets 2e-7 for an exact zero.
    atol = 1e-6 if "dft_inverse" in case.name else case.atol
    return {"rtol": rtol, "atol": atol}


def run_case(platform, path, case):
    path.write_bytes(case.model.SerializeToString())
    model = platform.load(path)
    for inputs, expected in case.data_sets:
        results = model.run(*map(as_array, inputs))
        results = results if isinstance(results, tuple) else [results]
        for actual, wanted in zip(results, map(as_array, expected), strict=True):
            assert (actual.shape, actual.dtype) == (np.shape(wanted), wanted.dtype)
            if wanted.dtype.kind in "biu":
                np.testing.assert_array_equal(actual, wanted)
                continue
            wide = [each.astype(np.float64) for each in (actual, wanted)]
            np.testing.assert_allclose(*wide, **tolerances(case, wanted))


@pytest.mark.sampled(17)
@pytest.mark.parametrize("name", CASES)
def test_a_node_case(accelerator_or_cpu, tmp_path, name):
    try:
        run_case(accelerator_or_cpu, tmp_path / "model.onnx", CASES[name])
    except (LoadError, CompileError) as error:
        assert re.search("node|input or output", str(error))
        assert REASONS.search(str(error))
        pytest.xfail(str(error))
