import numpy as np
import onnx
import pytest
from oracles import onnxruntime


@pytest.fixture(autouse=True)
def _waiting_for_programs(monkeypatch):
    """Left to choose, a short test would never meet a program."""
    monkeypatch.setenv("PJRTCTX_EXECUTOR", "compiled")


@pytest.fixture(params=["compiled", "interpreted"])
def executor(request, monkeypatch, _waiting_for_programs):
    monkeypatch.setenv("PJRTCTX_EXECUTOR", request.param)
    return request.param


@pytest.fixture
def impatient(monkeypatch):
    """Any saving at all is worth a compile in the background, and every call looks for one."""
    monkeypatch.setattr("pjrtctx._model.plans.improver.STAKE", 0)
    monkeypatch.setattr("pjrtctx._model.plans.improver.LOOKS", (0, 0))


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
def agrees(accelerator_or_cpu, monkeypatch):
    """Checks both executors against ONNX Runtime on each feed, and returns the compiled model."""

    def agrees(path, *feeds, tolerance=1e-4, **keywords):
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        every = [session.run(None, feed) for feed in feeds]
        for executor in ("interpreted", "compiled")[accelerator_or_cpu.target != "cpu" :]:
            monkeypatch.setenv("PJRTCTX_EXECUTOR", executor)
            model = accelerator_or_cpu.load(path, **keywords)
            for feed, wanted in zip(feeds, every, strict=True):
                results = model.run(**feed)
                results = results if isinstance(results, tuple) else [results]
                for pair in zip(results, wanted, strict=True):
                    assert_near(
                        *pair, tolerance if pair[1].dtype.kind not in "iub" else 0, executor
                    )
        return model

    return agrees


def assert_near(actual, expected, tolerance, executor):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), executor
    if not tolerance:
        return np.testing.assert_array_equal(actual, expected, executor)
    most = tolerance * np.abs(expected.astype(float)).max(initial=0)
    return np.testing.assert_allclose(actual.astype(float), expected, 0, most, err_msg=executor)


@pytest.fixture
def as_for_cuda(monkeypatch):
    """Lowers in this process, so that the translator can be told of another target."""
    from pjrtctx._graph.traced import lowering
    from pjrtctx._process import helper
    from pjrtctx._runtime.cache import Cache

    monkeypatch.setattr(
        lowering, "Trace", lambda ledger, _, real=lowering.Trace: real(ledger, "cuda")
    )
    for method in ("get", "put"):  # the cache's keys would take these programs for the CPU's own
        monkeypatch.setattr(Cache, method, lambda *arguments: None)
    monkeypatch.setattr(
        helper,
        "call",
        lambda name, *given: helper._perform([name.encode(), *map(helper._frame, given)]),
    )
