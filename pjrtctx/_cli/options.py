"""The options that commands share, and what they mean."""

import ast
import json
import logging
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import pjrtctx
from pjrtctx._cli.output import harmless
from pjrtctx._files.paths import sparing
from pjrtctx._tools.values import from_literal

JAXLIB, UNOPTIMIZED = "jaxlib", "unoptimized"


def _log_everything(verbose: bool) -> bool:
    if verbose:
        logging.basicConfig(format="%(name)s: %(message)s")
        logging.getLogger("pjrtctx").setLevel(logging.DEBUG)
    return verbose


ModelPath = Annotated[
    Path,
    typer.Argument(
        metavar="MODEL", help="An ONNX file, an export or a bundle; or hf://owner/repo/path."
    ),
]
Weights = Annotated[
    Path | None, typer.Option(help="A safetensors or npz file, an index, or a folder.")
]
Function = Annotated[str | None, typer.Option(help="The function, in a file that has several.")]
Platform = Annotated[
    str | None, typer.Option(help="This target or an error; jaxlib is the CPU's second driver.")
]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", "-i", help="x.npy, a literal, or an npz; name=… says which input."),
]
Dims = Annotated[list[str] | None, typer.Option("--dim", help="A symbolic size, such as batch=8.")]
Buckets = Annotated[
    list[str] | None,
    typer.Option("--bucket", help="The bounds to compile, such as sequence_length=16,32,64."),
]
Seed = Annotated[int, typer.Option(min=0, help="For the inputs that are not given.")]
Optimize = Annotated[bool, typer.Option(help="Whether to run pjrtctx's passes.")]
Precision = Annotated[
    Any, typer.Option(metavar="default|high|highest", parser=str, help="That of float32 products.")
]
Trust = Annotated[bool, typer.Option("--trust-native", help="Run a bundle's native code.")]
Rtol = Annotated[float, typer.Option(min=0, help="The relative tolerance.")]
Atol = Annotated[float, typer.Option(min=0, help="The absolute tolerance.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else.")]
Verbose = Annotated[
    bool,
    typer.Option("--verbose", "-v", callback=_log_everything, help="Show tracebacks and all logs."),
]


def open_context(ctx: typer.Context, name: str | None) -> pjrtctx.Context:
    return ctx.with_resource(pjrtctx.Context(plugins={"cpu": JAXLIB} if name == JAXLIB else None))


def select(context: pjrtctx.Context, name: str | None, cpu_devices: int = 1) -> pjrtctx.Platform:
    options = pjrtctx.CreateOptions(cpu_device_count=cpu_devices)
    if name is None:
        return context.auto_platform(options)
    return context.platform("cpu" if name == JAXLIB else name, options)


class Opened:
    """A platform for one model, and its `inspect` report. A CPU presents the devices it needs."""

    def __init__(
        self,
        ctx: typer.Context,
        name: str | None,
        path: Path,
        weights: Path | None,
        function: str | None,
    ) -> None:
        self._path, self._weights, self._function = path, weights, function
        self._open(ctx, name, 1)
        if self.platform.target == "cpu" and self.report["device_count"] > 1:
            self._open(ctx, name or "cpu", self.report["device_count"])

    def _open(self, ctx: typer.Context, name: str | None, cpu_devices: int) -> None:
        self.platform = select(open_context(ctx, name), name, cpu_devices)
        self.report = pjrtctx.inspect(
            self.platform, self._path, weights=self._weights, function=self._function
        )

    def load(
        self,
        *,
        optimize: bool = True,
        precision: Any = None,
        trust_native: bool = False,
        buckets: Sequence[str] | None = None,
        tap: Callable[..., None] = lambda name, *arrays: None,
    ) -> pjrtctx.Model:
        """Nobody can bind callbacks from here, so `tap` gets each call without results."""
        return self.platform.load(
            self._path,
            weights=self._weights,
            callbacks={name: partial(tap, name) for name in self.report["taps"]},
            options=pjrtctx.CompileOptions(optimize=optimize, matmul_precision=precision),
            trust_native=trust_native,
            function=self._function,
            buckets=parse_sizes(buckets, "--bucket") or None,
        )


def sampler(
    inputs: Sequence[str] | None, dims: Sequence[str] | None, seed: int
) -> Callable[[pjrtctx.Model], dict[str, Any]]:
    sizes = parse_dims(dims)
    return lambda model: pjrtctx.sample_inputs(
        model, parse_inputs(model, inputs), dims=sizes, seed=seed
    )


def print_tap(as_json: bool, name: str, *arrays: Any) -> None:
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        print(f"{harmless(name)}:", end=" " if arrays else "\n")
        pjrtctx.print_callback(*arrays)


def parse_sizes(texts: Sequence[str] | None, option: str) -> dict[str, list[int]]:
    """Returns the sizes for each name. A name may be repeated, or have several with commas."""
    sizes: dict[str, list[int]] = {}
    for name, _, listed in (each.rpartition("=") for each in texts or ()):
        if not name or not all(n.isdecimal() and len(n) < 20 for n in listed.split(",")):
            raise typer.BadParameter("each must be such as batch=8", param_hint=option)
        sizes.setdefault(name, []).extend(map(int, listed.split(",")))
    return sizes


def parse_dims(dims: Sequence[str] | None) -> dict[str, int]:
    sizes = parse_sizes(dims, "--dim")
    if any(len(set(listed)) > 1 for listed in sizes.values()):
        raise typer.BadParameter("this command takes one size for each name", param_hint="--dim")
    return {name: listed[0] for name, listed in sizes.items()}


def parse_inputs(model: pjrtctx.Model, texts: Sequence[str] | None) -> dict[str, Any]:
    """Those with a name first; the others then go, in order, to the inputs that remain."""
    specs = {spec.name: spec for spec in model.inputs}
    found: dict[str, Any] = {}
    unnamed = []
    for text in texts or ():
        name, equals, value = text.partition("=")
        if name in found:
            raise pjrtctx.ArgumentError(f"the input {name!r} is given twice")
        if equals and name in specs:
            found |= _value(value, [specs[name]])
        elif equals and not Path(text).exists():
            known = ", ".join(list(specs)[:9]) or "none"
            raise pjrtctx.ArgumentError(f"the model has no input {name!r}; it has {known}")
        else:
            unnamed.append(text)
    for text in unnamed:
        if not (remaining := [spec for name, spec in specs.items() if name not in found]):
            raise pjrtctx.ArgumentError(
                f"the model takes {len(specs)} inputs, so none is left for {text}"
            )
        found |= _value(text, remaining)
    return found


def _value(text: str, specs: list[pjrtctx.TensorSpec]) -> dict[str, Any]:
    for parse in (ast.literal_eval, json.loads, float):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            literal = parse(text)
            break
    else:
        return pjrtctx.read_arrays(text, specs, prefix="in")
    return {specs[0].name: from_literal(literal, specs[0])}


def protect(ctx: typer.Context, output: Path | None, *read: Path | str | None) -> None:
    """Refuses to write over a file that the command reads."""
    ctx.with_resource(sparing(output))
    paths = [Path(text) for each in read if each for text in (each, str(each).partition("=")[2])]
    for path in paths:
        with suppress(OSError):  # a literal is no file
            if output and output.samefile(path):
                raise typer.BadParameter("the output would replace a file that the command reads")
