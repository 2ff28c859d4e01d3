"""Random operators: their distributions, and their sequences."""

import numpy as np
import pytest

pytestmark = pytest.mark.usefixtures("executor")

N = 40_000
SAMPLES = [
    ("RandomUniformLike<low = 2.0, high = 5.0>(x)", 3.5, 0.75**0.5),
    ("RandomNormalLike<mean = -1.0, scale = 3.0>(x)", -1, 3),
    (f"RandomUniform<shape = [{N}]>()", 0.5, 12**-0.5),
    (f"RandomNormal<shape = [200, {N // 200}]>()", 0, 1),
    ("Bernoulli(x)", 0.25, (0.25 * 0.75) ** 0.5),
    ("Dropout(x, half, yes)", 0.25, 0.25),
    (f"Multinomial<sample_size = {N}>(logits)", 1.6, 0.44**0.5),
]


@pytest.mark.parametrize(("node", "mean", "deviation"), SAMPLES)
def test_a_distribution(accelerator_or_cpu, written, node, mean, deviation):
    constants = {"half": np.float32(0.5), "yes": True, "logits": np.log(np.float32([[1, 2, 7]]))}
    path = written(f"g (float[n] x) => (y) {{ y = {node} }}", **constants)
    model, x = accelerator_or_cpu.load(path), np.full(N, 0.25, "f")
    first, second = (model.run(x).ravel() for _ in range(2))
    error = 6 / N**0.5  # six standard errors
    assert first.mean() == pytest.approx(mean, abs=error * deviation)
    assert first.std() == pytest.approx(deviation, rel=error)
    assert abs(np.corrcoef(first, second)[0, 1]) < error
    assert abs(np.corrcoef(first[1:], first[:-1])[0, 1]) < error


def test_a_seed_repeats_a_sequence_whatever_the_padding(accelerator_or_cpu, written):
    path = written("g (float[a, b] x) => (y) { y = RandomNormalLike<seed = 3.0>(x) }")
    models = [accelerator_or_cpu.load(path, buckets=each) for each in (None, {"a": [8], "b": [9]})]
    plain, padded = ([model.run(np.zeros((3, 5), "f")) for _ in range(2)] for model in models)
    np.testing.assert_allclose(plain, padded, 1e-6)
    assert (plain[0] != plain[1]).all()
