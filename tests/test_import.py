import pytest
from support import EXPORTS, linux_only, python

import pjrtctx


def test_import_is_inert():
    done = python("""
        import os, sys, threading
        before = dict(os.environ)
        import pjrtctx
        pjrtctx.Context()
        assert dict(os.environ) == before
        assert threading.active_count() == 1
        assert not {"jax", "jaxlib", "safetensors", "subprocess"} & sys.modules.keys()
        assert sys.platform != "linux" or "xla_cpu_pjrt" not in open("/proc/self/maps").read()
    """)
    assert (done.stdout, done.stderr) == ("", "")


@linux_only
def test_running_a_model_is_quiet_and_needs_no_jax():
    code = """
        import os, sys
        before = dict(os.environ)
        import numpy as np, pjrtctx
        model = pjrtctx.Context(cache=False).platform("cpu").load(sys.argv[1])
        model.run(np.ones(6, np.float32))
        assert "jax" not in sys.modules
        assert dict(os.environ) == before
    """
    done = python(code, EXPORTS / "jax-0.12.1/multi-platform/model.jaxexport")
    assert (done.stdout, done.stderr) == ("", "")


def test_every_error_is_ours_and_a_builtin():
    errors = [getattr(pjrtctx, name) for name in pjrtctx.__all__ if name != "Error"]
    errors = [each for each in errors if isinstance(each, type) and issubclass(each, Exception)]
    assert pjrtctx.ExchangeError in errors
    for error in errors:
        assert issubclass(error, pjrtctx.Error)
        assert issubclass(error, ValueError | RuntimeError | TypeError)


@pytest.mark.parametrize("first", ["import jax", "pass"])
def test_jax_works_after_a_cold_compile_and_exit_is_silent(first):
    code = f"""
        {first}
        import sys, numpy as np, pjrtctx
        model = pjrtctx.Context(cache=False).platform("cpu").load(sys.argv[1])
        sys.kept_until_the_modules_are_gone = model
        import jax.numpy as jnp
        print(jnp.linalg.solve(2 * np.eye(2), np.ones(2)))
    """
    done = python(code, EXPORTS / "jax-0.12.1/multi-platform/model.jaxexport")
    assert (done.stdout, done.stderr) == ("[0.5 0.5]\n", "")
