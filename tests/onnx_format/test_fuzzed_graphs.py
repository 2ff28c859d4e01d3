"""A sample of the ONNX fuzzer's graphs. `make fuzz` runs as many as it is given time for."""

import pytest
from fuzz_onnx.check import case, difference
from fuzz_onnx.generator import graph


@pytest.mark.sampled(10)
@pytest.mark.parametrize("seed", [*range(300), 12203])
def test_a_random_graph_agrees_with_onnx_runtime(accelerator_or_cpu, tmp_path, seed):
    assert difference(accelerator_or_cpu, tmp_path, case(*graph(seed))) is None
