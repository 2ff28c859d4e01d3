"""What was released keeps working: names, signatures, flags and stored bundles."""

import json

import numpy as np
import pytest
from public_api import describe
from support import REPOSITORY, floats

DATA = REPOSITORY / "tests/data"
RELEASED, CURRENT = json.loads((DATA / "released-api.json").read_text()), describe()


@pytest.mark.parametrize("name", RELEASED["python"])
def test_a_released_signature_gains_only_optional_parameters(name):
    released, current = RELEASED["python"][name], CURRENT["python"][name]
    required = [name for name, _, default in released if default is None]
    # A required parameter may become optional.
    current = [[name, kind, None if name in required else value] for name, kind, value in current]
    added = [each for each in current if each not in released]
    assert [each for each in current if each in released] == released
    assert [n for n, kind, default in added if kind != "KEYWORD_ONLY" or default is None] == []


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_released_command_keeps_its_flags(command):
    assert set(RELEASED["commands"][command]) <= set(CURRENT["commands"][command])


@pytest.mark.parametrize("trust_native", [False, True])
@pytest.mark.parametrize(
    "name",
    ["v1", "v1-native", "v1-weights", "v1-weights-native", "v2-native", "v2-weights-native"],
)
def test_released_bundles_open(cpu, name, trust_native):
    file, x = DATA / "bundles/weights.npz", floats(2, 16)
    given = None if "weights" in name else file
    model = cpu.load(DATA / f"bundles/{name}.pjrtx", weights=given, trust_native=trust_native)
    with np.load(file) as weights:
        expected = (x @ weights["w"] + weights["b"]) * 2
    np.testing.assert_allclose(model.run(x, scale=2.0)["y"], expected, atol=1e-4)


@pytest.mark.parametrize("trust_native", [False, True])
def test_a_released_bundle_of_an_onnx_model_opens(cpu, trust_native):
    model, x = cpu.load(DATA / "bundles/v2-onnx.pjrtx", trust_native=trust_native), floats(3, 16)
    with np.load(DATA / "bundles/weights.npz") as weights:
        np.testing.assert_allclose(model.run(x), x @ weights["w"] + weights["b"], atol=1e-4)
