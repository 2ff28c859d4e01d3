"""For those who export from JAX: callbacks that survive export. Importing this imports jax.

The functions that they call are chosen when the model is loaded, with `callbacks=`.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core, source_info_util

from pjrtctx._errors import ArgumentError
from pjrtctx._files import as_path, writing

__all__ = ["host_call", "save", "tap"]

_HOST_CALLBACKS = ("pure_callback", "io_callback", "debug_callback", "debug_print")


def tap(name: str, *arrays: Any) -> None:
    """Shows `arrays` to the callback `name`. Gradients pass it by."""
    host_call(name, (), *jax.lax.stop_gradient(arrays))


def host_call(name: str, result_specs: Any, *arrays: Any) -> Any:
    """What the callback `name` returns for `arrays`. Under `vmap` it is called for each element.

    `result_specs` is something with a shape and a dtype, or a sequence of such.
    """
    call = jax.ffi.ffi_call(name, result_specs, has_side_effect=True, vmap_method="sequential")
    return call(*map(jax.numpy.asarray, arrays))


def save(
    function: Callable[..., Any],
    path: str | os.PathLike[str],
    /,
    *args: Any,
    platforms: Sequence[str] = ("cpu", "cuda", "rocm", "tpu"),
    **kwargs: Any,
) -> None:
    """Exports `function` for arguments like these, which may be `jax.ShapeDtypeStruct`s."""
    destination = as_path(path, "the export")
    if isinstance(platforms, str) or "gpu" in platforms:
        raise ArgumentError(f"platforms must list targets, as ['cpu', 'cuda'], not {platforms!r}")
    jitted = function if isinstance(function, jax.stages.Wrapped) else jax.jit(function)
    equations = list(_equations(jitted.trace(*args, **kwargs).jaxpr))
    names = {each.params["target_name"] for each in equations if each.primitive.name == "ffi_call"}
    allowed = [jax.export.DisabledSafetyCheck.custom_call(name) for name in sorted(names)]
    exporter = jax.export.export(jitted, platforms=platforms, disabled_checks=allowed)
    try:
        serialized = exporter(*args, **kwargs).serialize()
    except (NotImplementedError, TypeError, ValueError) as error:
        # JAX drops a callback whose result is unused, so a callback alone is no reason to refuse.
        if callbacks := [each for each in equations if each.primitive.name in _HOST_CALLBACKS]:
            raise _HostCallbackError(_where(callbacks)) from error
        raise
    with writing(destination) as file:
        file.write(serialized)


class _HostCallbackError(ArgumentError, NotImplementedError):
    """Callers may still catch the NotImplementedError with which JAX refuses a callback."""


def _where(callbacks: Sequence[Any]) -> str:
    places = (
        f"{each.primitive.name} at {source_info_util.summarize(each.source_info)}"
        for each in callbacks
    )
    return (
        f"the function calls JAX's own host callbacks, which cannot be exported: "
        f"{', '.join(dict.fromkeys(places))}. Use pjrtctx.export.tap or host_call there instead"
    )


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from _equations(inner)
