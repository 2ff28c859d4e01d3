"""Exports JAX functions and models to files that pjrtctx loads. Importing this imports jax."""

import dataclasses
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.extend import core, source_info_util

from pjrtctx._compiler import survey
from pjrtctx._compiler.spec import Lowered
from pjrtctx._files.paths import as_path, writing
from pjrtctx._formats.model_file import Request
from pjrtctx._model.binding import Binding
from pjrtctx._runtime.cache import Cache
from pjrtctx._tracing import lowering
from pjrtctx._tracing.plain_call import PlainCall
from pjrtctx._types.errors import ArgumentError

__all__ = ["host_call", "save", "tap"]

_HOST_CALLBACKS = ("pure_callback", "io_callback", "debug_callback", "debug_print")


def tap(name: str, *arrays: Any) -> None:
    """Passes `arrays` to the callback `name`, and has no effect on gradients.

    The function behind that name is chosen when the model is loaded, with `callbacks=`.
    """
    host_call(name, (), *jax.lax.stop_gradient(arrays))


def host_call(name: str, result_specs: Any, *arrays: Any) -> Any:
    """Returns what the callback `name` gives for `arrays`. `vmap` calls it for each element.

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
    """Exports `function` to a file that every installation of pjrtctx can load.

    Arguments and results may be any pytrees or dataclasses, such as Flax and Equinox modules. In
    the file, a class becomes a dict of its fields, and leaves that are not arrays are fixed.

    Args:
        function: A function that JAX can trace, which may already be jitted.
        path: The file to write.
        *args: Example arguments. An array may be a `jax.ShapeDtypeStruct` with symbolic sizes.
        platforms: The targets that the file can run on.
        **kwargs: More example arguments, by name. In addition, `weights="model"` stores the values
            of the parameter `model` in the file, so that callers leave it out. It may be a list
            of names. With `weights` the file is a bundle, and otherwise it is a `jax.export` file.

    Raises:
        ArgumentError: The function uses JAX's own host callbacks, `weights` names no argument that
            has values, or the file cannot be written.
    """
    destination = as_path(path, "the export")
    if isinstance(platforms, str) or "gpu" in platforms:
        raise ArgumentError(f"platforms must list targets, as ['cpu', 'cuda'], not {platforms!r}")
    with lowering.without_back_ends():
        call = PlainCall(function, args, kwargs)
        serialized = _serialize(call, platforms)
    if not call.weights:
        with writing(destination) as file:
            file.write(serialized)
        return
    with tempfile.TemporaryDirectory() as folder:
        (program := Path(folder, destination.name)).write_bytes(serialized)
        binding = Binding(program, Request(platforms[0], Cache(False)), call.weights)
        binding.save(destination, with_weights=True, native={}, buckets={})


def _serialize(call: PlainCall, platforms: Sequence[str]) -> bytes:
    equations = list(_equations(call.traced.jaxpr))
    names = {each.params["target_name"] for each in equations if each.primitive.name == "ffi_call"}
    allowed = [jax.export.DisabledSafetyCheck.custom_call(name) for name in sorted(names)]
    exporter = jax.export.export(call.jitted, platforms=platforms, disabled_checks=allowed)
    try:
        with lowering.serializing_with(lambda bytecode: survey.portable(Lowered(bytecode))):
            exported = exporter(*call.args, **call.kwargs)
        # The format has no field for the parameters' names, and the program lacks the unused ones.
        name = f"{exported.fun_name}({', '.join(call.names)})"
        return bytes(dataclasses.replace(exported, fun_name=name).serialize())
    except (NotImplementedError, TypeError, ValueError) as error:
        # JAX drops a callback whose result is unused, so a callback alone is no reason to refuse.
        if callbacks := [each for each in equations if each.primitive.name in _HOST_CALLBACKS]:
            raise _HostCallbackError(_where(callbacks)) from error
        raise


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
