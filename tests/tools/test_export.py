import jax
import numpy as np
import pytest
from jax.experimental import io_callback
from support import floats

from pjrtctx import ArgumentError, export


@pytest.mark.parametrize("platforms", [["cpu"], ["cpu", "tpu"]])
@pytest.mark.parametrize(
    "callback",
    [
        lambda x: jax.pure_callback(np.sin, x, x),
        lambda x: io_callback(np.sin, x, x),
        lambda x: jax.debug.print("{}", x) or x,
        lambda x: jax.debug.callback(print, x) or x,
    ],
)
def test_a_refusal_says_where_the_host_callback_is(tmp_path, callback, platforms):
    def function(x):
        return jax.lax.fori_loop(0, 2, lambda _, x: callback(x), x)

    with pytest.raises(ArgumentError, match=rf"test_export.py:{callback.__code__.co_firstlineno}"):
        export.save(function, tmp_path / "m", floats(2), platforms=platforms)
