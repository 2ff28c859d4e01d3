import numpy as np
import onnx
import pytest
from oracles import onnxruntime


@pytest.fixture
def written(tmp_path):
    """Writes a graph in ONNX's text syntax, with these initializers, and returns its path."""

    def written(text, opset=21, name="my model.bin", **initializers):
        header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "own": 1]>'
        model = onnx.parser.parse_model(header + text)
        for key, array in initializers.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), key))
        (path := tmp_path / name).write_bytes(model.SerializeToString())
        return path

    return written


@pytest.fixture
def agrees(accelerator_or_cpu):
    """Checks a model against ONNX Runtime on each feed, and returns the model."""

    def agrees(path, *feeds, tolerance=1e-4, **keywords):
        model = accelerator_or_cpu.load(path, **keywords)
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        for feed in feeds:
            results = model.run(**feed)
            results = results if isinstance(results, tuple) else [results]
            for actual, expected in zip(results, session.run(None, feed), strict=True):
                assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
                if expected.dtype.kind in "iub":
                    np.testing.assert_array_equal(actual, expected)
                    continue
                scale = np.abs(expected.astype(float)).max(initial=0)
                np.testing.assert_allclose(
                    actual.astype(float), expected, rtol=0, atol=tolerance * scale
                )
        return model

    return agrees


@pytest.fixture
def as_for_cuda(monkeypatch):
    """Lowers in this process, so that the translator can be told of another target."""
    from pjrtctx._formats.onnx import lowering
    from pjrtctx._process import helper
    from pjrtctx._runtime.cache import Cache

    def translator(model, weights, ledger, platform, *rest, real=lowering.Translator):
        return real(model, weights, ledger, "cuda", *rest)

    monkeypatch.setattr(lowering, "Translator", translator)
    for method in ("get", "put"):  # the cache's keys would take these programs for the CPU's own
        monkeypatch.setattr(Cache, method, lambda *arguments: None)
    monkeypatch.setattr(
        helper,
        "call",
        lambda name, *given: helper._perform([name.encode(), *map(helper._frame, given)]),
    )
