"""A fixed sample of the fuzzer's layers. Each must reach its kernel, and agree with NumPy."""

import pytest
from fuzz.layers import layer_case
from fuzz.runner import difference


@pytest.mark.sampled(8)
@pytest.mark.parametrize("seed", range(180))
def test_a_random_layer(cpu, tmp_path, seed):
    case, kernel = layer_case(seed)
    assert difference(cpu, tmp_path, case, dump_to=tmp_path) is None
    assert f"pjrtctx_kernel_{kernel}" in next(tmp_path.glob("*-final.mlir")).read_text()
