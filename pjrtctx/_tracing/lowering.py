"""Traces and lowers with JAX without taking any accelerator. Importing this imports jax."""

import io
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import jax
from jax.interpreters import mlir

from pjrtctx._process import jax_internals

_convert: ContextVar[Callable[[bytes], bytes] | None] = ContextVar("convert", default=None)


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
    _hook_serializer()
    token = _convert.set(convert)
    try:
        yield
    finally:
        _convert.reset(token)


@cache
def _hook_serializer() -> None:
    """JAX has no parameter for its serializer. Exports in other threads still get JAX's own."""
    original = jax_internals.module_to_bytecode

    def serialize(module: Any) -> Any:
        if (convert := _convert.get()) is None:
            return original(module)
        with io.BytesIO() as bytecode:
            module.operation.write_bytecode(bytecode)
            return convert(bytecode.getvalue())

    jax_internals.exporter._module_to_bytecode = serialize


@cache
def _own_cpu() -> Any:
    return jax_internals.make_cpu_client().local_devices()[0]
