import onnx
import pytest
from dense import WEIGHTS


@pytest.fixture
def path(tmp_path):
    """A model that `dense.is_right` checks."""
    text = "g (float[n, 128] x) => (float[n, 128] y) { p = MatMul(x, w)  y = Tanh(p) }"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "w"))
    onnx.save(model, path := tmp_path / "my model.onnx")
    return path
