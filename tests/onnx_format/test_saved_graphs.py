"""Small graphs that ONNX Runtime has run, whose results are saved beside them."""

import numpy as np
import pytest
from support import REPOSITORY

from pjrtctx.onnx import InferenceSession

GRAPHS = REPOSITORY / "tests/data/onnx"


@pytest.mark.parametrize("name", sorted(str(p.relative_to(GRAPHS)) for p in GRAPHS.glob("*/*")))
def test_a_graph_gives_its_saved_results(accelerator_or_cpu, executor, name):
    provider = f"{accelerator_or_cpu.target.upper()}ExecutionProvider", {"use_tf32": 0}
    session = InferenceSession(GRAPHS / name / "model.onnx", providers=[provider])
    with np.load(GRAPHS / name / "case.npz") as case:
        results = session.run(None, {key[3:]: case[key] for key in case if key.startswith("in_")})
        named = dict(zip((spec.name for spec in session.get_outputs()), results, strict=True))
        for key in (key for key in case if key.startswith("out_")):
            actual, wanted = named[key[4:]], case[key]
            if wanted.dtype.kind != "f":
                wanted = wanted.astype(object) if wanted.dtype.kind == "U" else wanted
                np.testing.assert_array_equal(actual, wanted, strict=True)
                continue
            tolerance = {"float16": 2e-2, "float32": 1e-3}.get(wanted.dtype.name, 0)
            scale = min(np.abs(wanted[np.isfinite(wanted)]).max(initial=0), 1)
            np.testing.assert_allclose(actual, wanted, tolerance, tolerance * scale, strict=True)
