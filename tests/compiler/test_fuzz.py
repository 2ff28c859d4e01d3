"""A fixed sample of the fuzzer's programs. `make fuzz` runs as many as it is given time for."""

import pytest
from fuzz.generator import program
from fuzz.graph import case
from fuzz.runner import difference


@pytest.mark.sampled(10)
@pytest.mark.parametrize("seed", range(300))
def test_a_random_program_agrees_with_numpy(cpu, tmp_path, seed):
    assert difference(cpu, tmp_path, case(program(seed))) is None
