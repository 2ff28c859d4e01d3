"""Traces and lowers with JAX without taking any accelerator. Importing this imports jax."""

import io
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import jax
from jax.interpreters import mlir
from jaxlib import xla_client

_serializer_lock = threading.RLock()


def without_back_ends() -> AbstractContextManager[Any]:
    """Without a default device, JAX would start every back end and take a GPU's memory."""
    context: AbstractContextManager[Any] = jax.default_device(_own_cpu())
    return context


def lower(traced: Any, platform: str) -> str:
    """Returns StableHLO text. By default, JAX would turn large constants into extra inputs."""
    keeps_constants = mlir.LoweringParameters(hoist_constants_as_args=False)
    return str(
        traced.lower(lowering_platforms=(platform,), _private_parameters=keeps_constants).as_text()
    )


@contextmanager
def serializing_with(convert: Callable[[bytes], bytes]) -> Iterator[None]:
    """Makes `jax.export` store what `convert` returns for a program's bytecode.

    JAX's own serializer starts every back end, and writes a StableHLO that older jaxlibs lack.
    """
    from unittest.mock import patch

    def serialize(module: Any) -> bytes:
        with io.BytesIO() as bytecode:
            module.operation.write_bytecode(bytecode)
            return convert(bytecode.getvalue())

    with _serializer_lock, patch("jax._src.export._export._module_to_bytecode", serialize):
        yield


@cache
def _own_cpu() -> Any:
    return xla_client.make_cpu_client().local_devices()[0]
