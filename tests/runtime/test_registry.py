"""A stand-in driver plays the plugin that drops or refuses a handler."""

from types import SimpleNamespace

import pytest

from pjrtctx import PlatformUnavailable
from pjrtctx._runtime.registry import Registry

CALLS = {"lapack_sgetrf_ffi": True}


def test_a_kernel_that_the_plugin_dropped_is_unresolved(cpu):
    registry = Registry(SimpleNamespace(register_kernel=lambda *_: None), "Host")
    assert registry.unresolved(CALLS, cpu._backend.target, lambda name: False) == list(CALLS)


def test_a_kernel_that_the_plugin_refused_is_not_remembered(cpu):
    def refuse(*args):
        raise PlatformUnavailable("refused")

    registry = Registry(SimpleNamespace(register_kernel=refuse), "Host")
    for _ in range(2):
        with pytest.raises(PlatformUnavailable):
            registry.unresolved(CALLS, cpu._backend.target, lambda name: False)
