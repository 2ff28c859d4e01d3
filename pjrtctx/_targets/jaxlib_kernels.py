"""The kernels that JAX's programs call by name, from jaxlib and the plugins' companions."""

import importlib
from collections.abc import Iterable
from typing import Any

from pjrtctx._process.environment import LOG_LEVEL, default_variables
from pjrtctx._targets.system import logger


def find(name: str, modules: Iterable[str]) -> Any:
    """The capsule of an FFI handler, ready to be called; None if none of the modules has it."""
    for module_name in modules:
        try:
            with default_variables({LOG_LEVEL: "1"}):
                module = importlib.import_module(module_name)
        except ImportError as error:
            logger.info("no kernels from %s: %s", module_name, error)
            continue
        if (handler := module.registrations().get(name)) is not None:
            getattr(module, "initialize", lambda: None)()  # finds LAPACK, in SciPy
            # One with several stages cannot pass through a plugin's FFI extension.
            return None if isinstance(handler, dict) else handler
    return None
