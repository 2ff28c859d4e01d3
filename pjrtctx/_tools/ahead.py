"""Compiling a bundle for a device that this machine lacks."""

import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pjrtctx._context import child
from pjrtctx._context.context import Context
from pjrtctx._drivers.device import Device
from pjrtctx._files import paths as files
from pjrtctx._formats.model_file import Request
from pjrtctx._model.binding import Binding
from pjrtctx._model.loader import Loader, program_count
from pjrtctx._model.runner import Runner
from pjrtctx._process.progress import progress
from pjrtctx._runtime.backend import Backend
from pjrtctx._runtime.cache import Cache
from pjrtctx._runtime.compiler import Compiler
from pjrtctx._runtime.executable import needed_bytes, summary
from pjrtctx._runtime.linker import Linker
from pjrtctx._targets.target import FLOAT32, Target
from pjrtctx._types import errors
from pjrtctx._types.options import CompileOptions, CreateOptions

PathLike = str | os.PathLike[str]


def compile_for(
    ctx: Context,
    device: str,
    path: PathLike,
    output: PathLike,
    *,
    weights: PathLike | None = None,
    embed_weights: bool = False,
    dims: Mapping[str, int | Sequence[int]] | None = None,
    optimize: bool = True,
    function: str | None = None,
    buckets: Mapping[str, Sequence[int]] | None = None,
    matmul_precision: Literal["default", "high", "highest"] | None = None,
) -> dict[str, Any]:
    """Writes a bundle with native code for a device that this machine need not have.

    The vendor's plugin must be installed. It is loaded in a child process only.

    Args:
        ctx: The Context that says where the plugins are.
        device: The device, such as "cuda:h100" or "tpu:v5e:2x2".
        path: The model, as for `Platform.load`.
        output: The bundle to write.
        weights: The file of weights that the model will be loaded with.
        embed_weights: Whether to store those weights in the bundle.
        dims: A size, or a list of sizes, for each symbolic dimension that has no buckets.
        optimize: Whether to run pjrtctx's own optimisations.
        function: The function to compile, from a file that has several.
        buckets: The buckets to compile and to store, as for `Platform.load`.
        matmul_precision: As in CompileOptions. The bundle must be loaded with the same.

    Returns:
        A report. Its `fits` says whether the program fits the device's memory, or is None if that
        is unknown, and its `output` is None if the compiler itself ran out of that memory.

    Raises:
        PlatformUnavailable: The plugin is not installed.
        LoadError: The model or the weights cannot be read.
        CompileError: The plugin cannot compile the model.
    """
    target, _, name = device.partition(":")
    candidate = ctx._candidate(target)
    candidate.target.absent_device(name)
    if not (plugins := candidate.plugins()):
        remedy = candidate.target.install_remedy
        raise errors.PlatformUnavailable(f"the {target} plugin is not installed. {remedy}")
    with progress("Compiling"):
        outcome = child.call(
            answer,
            candidate.target,
            plugins[0],
            None,
            path=str(files.as_path(path, "the model")),
            output=str(files.as_path(output, "the bundle")),
            weights=weights and str(files.as_path(weights, "the weights")),
            name=name,
            embed=embed_weights,
            dims=dims or {},
            optimize=optimize,
            function=function,
            buckets=buckets,
            precision=matmul_precision,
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
        os.environ.update({**target.variables(CreateOptions()), **os.environ})
        # The bundle gets its native code from this cache.
        with tempfile.TemporaryDirectory() as cache, files.sparing(Path(request["output"])):
            return _compile(target, plugin, Cache(cache), **request)
    except errors.Error as error:
        public = next(each for each in type(error).__mro__ if hasattr(errors, each.__name__))
        return {"error": public.__name__, "arguments": [str(error), error.code]}


def _open(target: Target, plugin: str, name: str, cache: Cache) -> Backend:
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
    return Backend(target, driver, client, list(devices), cache, CreateOptions())


def _compile(
    target: Target,
    plugin: str,
    cache: Cache,
    name: str,
    path: str,
    output: str,
    weights: str | None,
    embed: bool,
    dims: dict[str, Any],
    optimize: bool,
    function: str | None,
    buckets: dict[str, list[int]] | None,
    precision: Any,
) -> dict[str, Any]:
    binding = Binding(
        files.to_read(path, files.MODEL), Request(target.name, cache, function), weights
    )
    with files.reading(Path(path)):
        binding.require(target.name)
    backend, source = _open(target, plugin, name, cache), binding.file.source
    callbacks = dict.fromkeys(Linker(backend).unresolved(source.survey().calls), print)
    compiler = Compiler(
        backend,
        options=CompileOptions(optimize=optimize, matmul_precision=precision),
        callbacks=callbacks,
    )
    memory, summaries = backend.devices[0].memory, []
    try:
        runner = Runner(Loader(binding, compiler, None), buckets)
        for shapes in runner.buckets.every_call(dims)[0]:
            summaries += [summary(each.program) for each in runner.prepare(shapes, keep=True)]
    except errors.CompileError as error:
        if error.code != "RESOURCE_EXHAUSTED":
            raise
        return {"output": None, "fits": False, "device_bytes": memory, "reason": str(error)[:500]}
    if not summaries:
        raise errors.CompileError(
            "the model's path depends on the values of its inputs, so it can be compiled only by a "
            "call. Call it on the device, and then use Model.save"
        )
    needs_card = target.tunes_convolutions and any(p.info.convolves for p in runner.programs())
    native = {} if needs_card else runner.native_code()
    note = "a convolution can be compiled only on the card itself, so no native code was stored"
    binding.save(Path(output), embed, native, runner.buckets.sizes)
    needed = needed_bytes(figures := max(summaries, key=needed_bytes))
    return {
        "output": output,
        "fits": needed <= memory if memory and "temp_size_in_bytes" in figures else None,
        "needed_bytes": needed,
        "device_bytes": memory,
        "executables": program_count(native),
        "statistics": figures,
        **({"note": note} if needs_card else {}),
    }
