"""Traces and lowers with JAX without taking any accelerator. Importing this imports jax."""

from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import jax
from jax.interpreters import mlir
from jaxlib import xla_client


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


@cache
def _own_cpu() -> Any:
    return xla_client.make_cpu_client().local_devices()[0]
