"""The commands."""

import json
import logging
import sys
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import pjrtctx
from pjrtctx._cli import options as o
from pjrtctx._cli.output import harmless, show
from pjrtctx._context.report import format_inventory
from pjrtctx._process import records
from pjrtctx._tools import caches

app = typer.Typer(
    help="Runs ONNX and StableHLO models on the best device of this machine.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"pjrtctx {pjrtctx.__version__}")
        raise typer.Exit


@app.callback()
def _common(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


@app.command()
def devices(
    ctx: typer.Context, platform: o.Platform = None, as_json: o.Json = False, _: o.Verbose = False
) -> None:
    """List every target, its status, plugin and devices, and the one that would be selected."""
    context = o.open_context(ctx, platform)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the inventory gives the reasons
        selected = o.select(context, platform).target
    if as_json:
        show({"selected": selected, "targets": json.loads(records.encode(context.report()))}, True)
    else:
        print(harmless(format_inventory(context.report(), selected)))


@app.command()
def doctor(ctx: typer.Context, as_json: o.Json = False, _: o.Verbose = False) -> None:
    """Try each step from hardware to a right answer, for every target, ready for a bug report."""
    report = pjrtctx.diagnose(ctx.with_resource(pjrtctx.Context(cache=False)))
    report["cache"] = caches.status(o.open_context(ctx, None))  # which the trials must not use
    if not as_json:
        targets = report.pop("targets")
        for each in targets:
            each["steps"] += [{"step": "remedy", "detail": each["remedy"]}] * bool(each["remedy"])
        report = {each["target"]: each["steps"] for each in targets} | report
    _finish(report, as_json, report["healthy"])


@app.command()
def inspect(
    ctx: typer.Context,
    model: o.ModelPath,
    weights: o.Weights = None,
    function: o.Function = None,
    compile: Annotated[bool, typer.Option("--compile", help="Add the plugin's figures.")] = False,
    dims: o.Dims = None,
    platform: o.Platform = None,
    as_json: o.Json = False,
    _: o.Verbose = False,
) -> None:
    """Show what a model takes, needs and contains, and whether it can run here."""
    sizes, opened = o.parse_dims(dims), o.Opened(ctx, platform, model, weights, function)
    report = opened.report
    if compile:  # the plugin cannot count what our own kernel does
        report["statistics"] = opened.load(optimize=False).statistics(**sizes)
    show(report, as_json)


@app.command()
def run(
    ctx: typer.Context,
    model: o.ModelPath,
    weights: o.Weights = None,
    function: o.Function = None,
    inputs: o.Inputs = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="An npz, npy or safetensors file.")
    ] = None,
    expect: Annotated[Path | None, typer.Option(help="The right results, as npy or npz.")] = None,
    rtol: o.Rtol = 1e-4,
    atol: o.Atol = 1e-5,
    buckets: o.Buckets = None,
    optimize: o.Optimize = True,
    trust_native: o.Trust = False,
    platform: o.Platform = None,
    as_json: o.Json = False,
    _: o.Verbose = False,
) -> None:
    """Run a model once. Its taps are printed."""
    o.protect(ctx, output, model, weights, expect, *inputs or ())
    opened, tap = o.Opened(ctx, platform, model, weights, function), partial(o.print_tap, as_json)
    loaded = opened.load(optimize=optimize, trust_native=trust_native, buckets=buckets, tap=tap)
    expected = pjrtctx.read_arrays(expect, loaded.outputs, prefix="out") if expect else None
    results = pjrtctx.run_flat(loaded, o.parse_inputs(loaded, inputs))
    report: dict[str, Any] = {"platform": opened.platform.target}
    if output is not None:
        pjrtctx.write_arrays(output, results)
        report["output"] = str(output)
    if output is None or as_json:
        report["results"] = [_summary(name, array) for name, array in results.items()]
    if expected is not None:
        report |= pjrtctx.compare(results, expected, rtol=rtol, atol=atol)
    _finish(report, as_json, report.get("matches", True))


@app.command()
def bench(
    ctx: typer.Context,
    model: o.ModelPath,
    weights: o.Weights = None,
    function: o.Function = None,
    inputs: o.Inputs = None,
    dims: o.Dims = None,
    seed: o.Seed = 0,
    calls: Annotated[
        int | None, typer.Option(min=1, help="By default, two seconds' worth.")
    ] = None,
    trace: Annotated[Path | None, typer.Option(help="Write a trace that Perfetto opens.")] = None,
    against: Annotated[
        str | None, typer.Option(metavar="onnxruntime", help="Run the same inputs there too.")
    ] = None,
    buckets: o.Buckets = None,
    optimize: o.Optimize = True,
    trust_native: o.Trust = False,
    platform: o.Platform = None,
    as_json: o.Json = False,
    _: o.Verbose = False,
) -> None:
    """Time loading, compiling and calls from NumPy to NumPy."""
    o.protect(ctx, trace, model, weights, *inputs or ())
    if against not in (None, "onnxruntime") or (against and weights):
        raise typer.BadParameter("it takes onnxruntime, without --weights", param_hint="--against")
    values, opened = (
        o.sampler(inputs, dims, seed),
        o.Opened(ctx, platform, model, weights, function),
    )
    load = partial(opened.load, optimize=optimize, trust_native=trust_native, buckets=buckets)
    more: dict[str, Any] = {"calls": calls, "trace": trace, "against_onnxruntime": bool(against)}
    show(pjrtctx.benchmark(opened.platform, load, values, **more), as_json)


@app.command()
def compare(
    ctx: typer.Context,
    model: o.ModelPath,
    against: Annotated[
        str, typer.Option(help="The reference: a target, jaxlib, or unoptimized (passes off).")
    ] = o.UNOPTIMIZED,
    weights: o.Weights = None,
    function: o.Function = None,
    inputs: o.Inputs = None,
    dims: o.Dims = None,
    seed: o.Seed = 0,
    buckets: o.Buckets = None,
    rtol: o.Rtol = 1e-4,
    atol: o.Atol = 1e-5,
    platform: o.Platform = None,
    as_json: o.Json = False,
    _: o.Verbose = False,
) -> None:
    """Run the same inputs in two ways, and show each output's largest errors."""
    sample, opened = (
        o.sampler(inputs, dims, seed),
        o.Opened(ctx, platform, model, weights, function),
    )
    reference = (
        opened if against == o.UNOPTIMIZED else o.Opened(ctx, against, model, weights, function)
    )
    first, second = opened.load(buckets=buckets), reference.load(optimize=against != o.UNOPTIMIZED)
    values = sample(first)
    results = (pjrtctx.run_flat(each, values) for each in (first, second))
    report = {"platform": platform or opened.platform.target, "against": against}
    report |= pjrtctx.compare(*results, rtol=rtol, atol=atol)
    _finish(report, as_json, report["matches"])


@app.command()
def compile(
    ctx: typer.Context,
    model: o.ModelPath,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A bundle to write, FILE.pjrtx.")
    ] = None,
    weights: o.Weights = None,
    function: o.Function = None,
    embed: Annotated[bool, typer.Option("--embed-weights", help="Put the weights in.")] = False,
    device: Annotated[
        str | None, typer.Option("--for", help="An absent device: cuda:h100, tpu:v5e:2x2, …")
    ] = None,
    dims: o.Dims = None,
    buckets: o.Buckets = None,
    optimize: o.Optimize = True,
    precision: o.Precision = None,
    platform: o.Platform = None,
    as_json: o.Json = False,
    _: o.Verbose = False,
) -> None:
    """Compile a model into the cache, and with -o into one file that also has the model."""
    o.protect(ctx, output, model, weights)
    sizes = o.parse_sizes(dims, "--dim")
    if device is not None and platform is not None:
        raise typer.BadParameter("it cannot go with --platform", param_hint="--for")
    if device is not None and output is None:
        raise typer.BadParameter("it needs --output", param_hint="--for")
    if device is not None and output is not None:
        context = o.open_context(ctx, None)
        report = pjrtctx.compile_for(
            context,
            device,
            model,
            output,
            weights=weights,
            embed_weights=embed,
            dims=sizes,
            optimize=optimize,
            function=function,
            matmul_precision=precision,
            buckets=o.parse_sizes(buckets, "--bucket") or None,
        )
    else:
        opened = o.Opened(ctx, platform, model, weights, function)
        loaded = opened.load(optimize=optimize, precision=precision, buckets=buckets)
        if sizes or buckets or opened.report["buckets"]:
            loaded.specialize(**sizes)
        else:
            with suppress(pjrtctx.ArgumentError):  # it needs sizes, as the note will say
                loaded.specialize()
        report = {"device": str(loaded.device), "output": output and str(output)}
        if output is None:
            cache = loaded._runner.loader.compiler.cache
            if cache.refusal or cache.is_read_only:
                raise pjrtctx.ArgumentError(f"the cache in {cache.place} cannot be written to")
            report |= {"cache": str(cache.place), "executables": len(loaded._runner.programs())}
        else:
            loaded.save(output, weights=embed)
            written = pjrtctx.inspect(opened.platform, output)
            report |= {"executables": written["executables"]}
            report |= {"has_weights": written["weights_found"]}
        if not report["executables"]:
            report["note"] = "no size was compiled; give --dim or --bucket to store native code"
    report["bytes"] = output.stat().st_size if output and report["output"] else None
    _finish(report, as_json, report.get("fits") is not False)


@app.command()
def cache(
    ctx: typer.Context,
    clear: Annotated[bool, typer.Option("--clear", help="Remove every entry.")] = False,
    as_json: o.Json = False,
    _: o.Verbose = False,
) -> None:
    """Show the cache's folder, size and entries."""
    context = o.open_context(ctx, None)
    if clear:
        pjrtctx.clear_cache(context)
    show(pjrtctx.cache_info(context), as_json)


def _summary(name: str, array: np.ndarray[Any, Any]) -> dict[str, Any]:
    real = (abs(array) if array.dtype.kind == "c" else array).astype(np.float64)
    first = [str(value) for value in array.flat[:6]] + ["..."] * (array.size > 6)
    with np.errstate(all="ignore"):
        figures = {f.__name__: float(f(real)) for f in (np.min, np.mean, np.max) if array.size}
    return {
        "name": name,
        "dtype": array.dtype.name,
        "shape": list(array.shape),
        **figures,
        "values": first,
    }


def _finish(report: dict[str, Any], as_json: bool, succeeded: object) -> None:
    show(report, as_json)
    raise typer.Exit(0 if succeeded else 1)


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {harmless(str(message))}\n"
    try:
        app(prog_name="pjrtctx")
    except (pjrtctx.Error, MemoryError, OSError) as error:
        if logging.getLogger("pjrtctx").isEnabledFor(logging.DEBUG):
            raise
        sys.exit(f"error: {harmless(str(error))}")
