"""A fixed sample of the fuzzer's programs. `make fuzz` runs as many as it is given time for."""

import pytest
from fuzz.generator import program
from fuzz.graph import case
from fuzz.runner import difference
from fuzz.symbolic import symbolic_case


@pytest.mark.sampled(10)
@pytest.mark.parametrize("seed", range(300))
def test_a_random_program_agrees_with_numpy(cpu, tmp_path, seed):
    assert difference(cpu, tmp_path, case(program(seed))) is None


@pytest.mark.sampled(20)
@pytest.mark.parametrize("seed", range(120))
def test_a_random_program_with_ranges_agrees_with_jax(accelerator_or_cpu, tmp_path, seed):
    assert difference(accelerator_or_cpu, tmp_path, symbolic_case(seed)) is None
