"""What one Python writes, another reads. OTHER_PYTHON has pjrtctx with another jaxlib release."""

import os
import subprocess
import sys
import textwrap

import pytest
from support import environment

pytestmark = pytest.mark.frameworks

COMMON = """
    import pathlib, sys
    import jax, jax.numpy as jnp, numpy as np, pjrtctx
    from pjrtctx import export
    folder, platform = pathlib.Path(sys.argv[1]), pjrtctx.Context(cache=False).platform("cpu")
    w, x = np.random.default_rng(0).uniform(0.5, 1, (2, 4, 4)).astype(np.float32)
    functions = {
        "double": lambda w, x: x * 2 + w[0],
        "newer operations": lambda w, x: jnp.exp2(x @ w) + jnp.log2(x) + jnp.tan(x) + jnp.expm1(x),
        "composites": lambda w, x: jax.scipy.special.erf(x @ w) + jnp.sinh(x) + jnp.arccos(x),
        "ordering": lambda w, x: jax.lax.top_k(jnp.cumsum(x @ w, 0), 2)[0] + jnp.sort(x)[:, :2],
        "loop": lambda w, x: jax.lax.fori_loop(0, 3, lambda _, y: jax.nn.softmax(y @ w), x),
    }
"""
WRITE = """
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4"), np.float32)
    for name, function in functions.items():
        export.save(function, folder / f"{name}.export", w, rows)
        export.save(function, folder / f"{name}.whole", w, rows, weights="w")
        theirs = jax.export.export(jax.jit(function))(w, rows).serialize()
        (plain := folder / "plain").write_bytes(theirs)
        platform.load(plain).specialize(n=4).save(folder / f"{name}.bundle")
"""
READ = """
    for name, function in functions.items():
        for suffix, args in {"export": (w, x), "whole": (x,), "bundle": (w, x)}.items():
            result = platform.load(folder / f"{name}.{suffix}", trust_native=True).run(*args)
            np.testing.assert_allclose(result, function(w, x), rtol=1e-5)
"""


@pytest.mark.sampled(2)
@pytest.mark.parametrize("order", [1, -1])
def test_exports_and_bundles_cross_between_pythons(tmp_path, order):
    writer, reader = [os.environ["OTHER_PYTHON"], sys.executable][::order]
    for python, code in ((writer, WRITE), (reader, READ)):
        command = [python, "-P", "-c", textwrap.dedent(COMMON + code), tmp_path]
        subprocess.run(command, env=environment(), check=True)
