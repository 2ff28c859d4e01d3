"""Compiling a bundle for a device that this machine lacks."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pjrtctx import _errors as errors
from pjrtctx import _files as files
from pjrtctx._context import child
from pjrtctx._context.context import Context
from pjrtctx._drivers.device import Device
from pjrtctx._environment import default_variables
from pjrtctx._model import blueprint, reading, symbols
from pjrtctx._options import CompileOptions, CreateOptions
from pjrtctx._progress import progress
from pjrtctx._runtime import native_code
from pjrtctx._runtime.backend import Backend
from pjrtctx._runtime.cache import Cache
from pjrtctx._runtime.compiler import Compiler
from pjrtctx._runtime.executable import summary
from pjrtctx._targets.target import FLOAT32, Target

PathLike = str | os.PathLike[str]


def compile_for(
    ctx: Context,
    device: str,
    path: PathLike,
    output: PathLike,
    *,
    weights: PathLike | None = None,
    embed_weights: bool = False,
    dims: Mapping[str, int] | None = None,
    optimize: bool = True,
) -> dict[str, Any]:
    """Writes a bundle for such as "cuda:h100" or "tpu:v5e:2x2", and says whether it would fit.

    The plugin is loaded in a child process only.
    """
    target, _, name = device.partition(":")
    candidate = ctx._candidate(target)
    candidate.target.absent_device(name)
    if not (plugins := candidate.plugins()):
        remedy = candidate.target.install_remedy
        raise errors.PlatformUnavailable(f"the {target} plugin is not installed. {remedy}")
    paths = {"path": path, "output": output, "weights": weights}
    with progress("Compiling"):
        outcome = child.call(
            answer,
            candidate.target,
            plugins[0],
            None,
            **{key: value and str(files.as_path(value, key)) for key, value in paths.items()},
            name=name,
            embed=embed_weights,
            dims=dims or {},
            optimize=optimize,
        )
    if outcome.answer is None:
        raise errors.CompileError(outcome.explain(outcome.ending))
    report: dict[str, Any] = json.loads(outcome.answer)
    if "error" in report:
        raise getattr(errors, report["error"])(*report["arguments"])
    return {"device": device, **report}


def answer(target: Target, plugin: str, **request: Any) -> dict[str, Any]:
    """What the child runs."""
    try:
        with default_variables(target.variables(CreateOptions())):
            return _compile(target, plugin, **request)
    except errors.Error as error:
        return {"error": type(error).__name__, "arguments": [str(error), error.code]}


def _open(target: Target, plugin: str, name: str) -> Backend:
    absent, driver = target.absent_device(name), target.load_driver(plugin)
    client = driver.topology(absent.topology, absent.options)
    devices = [
        Device(
            target=target.name,
            id=f.id,
            kind=f.kind,
            memory=absent.memory,
            capability=absent.capability,
            preferred_dtype=FLOAT32,
            _client=client,
            _id=f.id,
            _dlpack=None,
        )
        for f in client.devices()
    ]
    return Backend(target, driver, client, list(devices), Cache(False), CreateOptions())


def _compile(
    target: Target,
    plugin: str,
    name: str,
    path: str,
    output: str,
    weights: str | None,
    embed: bool,
    dims: dict[str, int],
    optimize: bool,
) -> dict[str, Any]:
    read = reading.read(Path(path), weights, (), target.name, Cache(False))
    with files.reading(Path(path)):
        read.require(target.name)
    backend, source = _open(target, plugin, name), read.file.source
    compiler = Compiler(backend, options=CompileOptions(optimize=optimize))
    calls = source.contents(backend.cache, read.recipe.platform_index).calls
    compiler = replace(compiler, callbacks=dict.fromkeys(compiler.unresolved(calls), print))
    recipe = compiler.complete(read.recipe_for(symbols.resolve(read.passed, dims)))
    memory = backend.devices[0].memory
    try:
        traits, programs = compiler.obtain(source, recipe)
    except errors.CompileError as error:
        if error.code != "RESOURCE_EXHAUSTED":
            raise
        return {"output": None, "fits": False, "device_bytes": memory, "reason": str(error)[:500]}
    compiled = {compiler.native_key(source, recipe): b"".join(native_code.pack(traits, programs))}
    blueprint.save(read, Path(output), embed, compiled)
    figures = summary(programs[0].program)
    needed = sum(figures.get(f"{part}_size_in_bytes", 0) for part in ("argument", "output", "temp"))
    needed -= figures.get("alias_size_in_bytes", 0)
    return {
        "output": output,
        "fits": needed <= memory if memory and "temp_size_in_bytes" in figures else None,
        "needed_bytes": needed,
        "device_bytes": memory,
        "statistics": figures,
    }
