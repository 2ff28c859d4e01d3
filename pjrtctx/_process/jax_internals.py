"""The private names of jax and jaxlib, which move between releases.

Each is imported when it is first used. Only the jaxlib driver has more of them, in its own module.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from pjrtctx._process.environment import LOG_LEVEL, default_variables
from pjrtctx._types.errors import PlatformUnavailable

SUPPORTED = "0.10.2 to 0.12"

_PLACES = {
    "chlo": "jaxlib.mlir._mlir_libs._chlo",
    "dialects": "jaxlib.mlir._mlir_libs._jax_mlir_ext",
    "mhlo": "jaxlib.mlir._mlir_libs._mlirHlo",
    "sdy": "jaxlib.mlir._mlir_libs._sdy",
    "stablehlo": "jaxlib.mlir._mlir_libs._stablehlo",
    "xla_passes": "jaxlib._jax:mlir",
    "make_cpu_client": "jaxlib.xla_client:make_cpu_client",
    "coordination_service": "jaxlib._jax:get_distributed_runtime_service",
    "coordination_client": "jaxlib._jax:get_distributed_runtime_client",
    "ProfileData": "jaxlib._profile_data:ProfileData",
    "exporter": "jax._src.export._export",
    "module_to_bytecode": "jax._src.export._export:_module_to_bytecode",
    "serialization_registry": "jax._src.export._export:serialization_registry",
}


@contextmanager
def required() -> Iterator[None]:
    """Explains a private name that is missing."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise PlatformUnavailable(
            f"the installed jax or jaxlib lacks something that pjrtctx needs ({error}). "
            f"Install matching versions of both; pjrtctx supports {SUPPORTED}"
        ) from error


def __getattr__(name: str) -> Any:
    if name not in _PLACES:
        raise AttributeError(name)
    path, _, attribute = _PLACES[name].partition(":")
    with required(), default_variables({LOG_LEVEL: "2"}):  # errors only; jax would set it for good
        module = import_module(path)
        globals()[name] = getattr(module, attribute) if attribute else module
    return globals()[name]
