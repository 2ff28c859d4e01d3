"""A forest of 100 trees, beside ONNX Runtime. This needs scikit-learn and skl2onnx."""

from functools import partial

import numpy as np
from skl2onnx import to_onnx
from sklearn.ensemble import RandomForestClassifier
from timing import keep_to_programs, onnx_runtime, race, report

import pjrtctx.onnx

x = np.random.default_rng(0).normal(size=(15_000, 20)).astype("f")
labels = np.digitize(x[:, 0] + x[:, 1] * x[:, 2], [-0.5, 0.5])
forest = RandomForestClassifier(100, random_state=0).fit(x[:5000], labels[:5000])
model = to_onnx(forest, x[:1], options={"zipmap": False}, target_opset=18).SerializeToString()
keep_to_programs()
runtimes = {"pjrtctx": pjrtctx.onnx, "ONNX Runtime": onnx_runtime()}
for rows in (10_000, 1):
    sessions = {name: each.InferenceSession(model) for name, each in runtimes.items()}
    calls = {name: partial(each.run, None, {"X": x[-rows:]}) for name, each in sessions.items()}
    np.testing.assert_allclose(*(call()[1] for call in calls.values()), atol=1e-5)
    report(f"{rows} rows", race(calls, 1 + 100 // rows))
