"""Traces and lowers with JAX without taking any accelerator. Importing this imports jax."""

from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import jax
from jaxlib import xla_client


def without_back_ends() -> AbstractContextManager[Any]:
    """Without a default device, JAX would start every back end and take a GPU's memory."""
    context: AbstractContextManager[Any] = jax.default_device(_own_cpu())
    return context


@cache
def _own_cpu() -> Any:
    return xla_client.make_cpu_client().local_devices()[0]
