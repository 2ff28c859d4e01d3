"""The order of the passes."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pjrtctx._compiler.ir import matmuls, mlir
from pjrtctx._compiler.ir.constants import ConstantAnalysis, drop_unused, movable_weights
from pjrtctx._compiler.ir.mlir import Module, Operation
from pjrtctx._compiler.ir.parse import parse
from pjrtctx._compiler.legalize import (
    callbacks,
    compatibility,
    custom_calls,
    donation,
    entry,
    errata,
    host_placement,
    inline,
    precision,
    shapes,
    versions,
)
from pjrtctx._compiler.optimize import batch_norm, channels_last, hoist, loops, regions
from pjrtctx._compiler.spec import CompileSpec, Preparation, ProgramInfo
from pjrtctx._errors import ArgumentError, CompileError
from pjrtctx._kernels import matmul
from pjrtctx._spec import Signature


class Prepared(NamedTuple):
    info: ProgramInfo
    programs: list[bytes]  # the model's, then those that prepare its weights


class _Dump:
    def __init__(self, folder: Path | None) -> None:
        self._folder, self._count = folder, 0

    def __call__(self, name: str, module: Module) -> None:
        if self._folder is not None:
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                (self._folder / f"{self._count:02}-{name}.mlir").write_text(str(module), "utf-8")
            except OSError as error:
                raise ArgumentError(f"cannot write to dump_to: {error}") from error
            self._count += 1


def prepare(program: str | bytes, recipe: CompileSpec, dump_to: Path | None = None) -> Prepared:
    """Bytecode that the plugin can compile."""
    dump = _Dump(dump_to)
    with mlir.new_context():
        module = parse(program)
        dump("original", module)
        entry.normalize(module, recipe.platform_index)
        if recipe.shapes is not None:
            module = shapes.specialize(module, recipe.shapes)
        signature = entry.signature(module)
        _check(signature, recipe)
        if recipe.on_cpu:
            host_placement.drop(module)
        inline.apply(module)
        custom_calls.refuse_reserved(module)
        sites = callbacks.bind(module, recipe.callbacks)
        if recipe.matmul_precision is not None:
            precision.apply(module, recipe.matmul_precision)
        version = versions.version_for(recipe.stablehlo_version)
        compatibility.apply(module, plugin_is_older=version != mlir.stablehlo.get_current_version())
        donated = donation.mark(module, recipe.donate, never=recipe.weights)
        dump("inlined", module)
        preparation, steps = _bind_weights(module, recipe, dump)
        xla_options = {}
        for each in (module, *steps):
            xla_options |= errata.apply(each, recipe.stablehlo_version, recipe.on_cpu)
        dump("errata", module)

        names = {operation.name for operation in mlir.walk(module)}
        free = [at for at in range(len(signature.inputs)) if at not in recipe.weights]
        info = ProgramInfo(
            signature=signature._replace(
                inputs=tuple(signature.inputs[at] for at in free),
                donated=tuple(index for index, at in enumerate(free) if at in donated),
            ),
            loops="stablehlo.while" in names,
            shardy="sdy.mesh" in names,
            sites=sites,
            calls=custom_calls.needed(module),
            preparation=preparation,
            xla_options=xla_options,
        )
        return Prepared(info, [versions.serialize(each, version) for each in (module, *steps)])


def _bind_weights(
    module: Module, recipe: CompileSpec, dump: _Dump
) -> tuple[Preparation, list[Module]]:
    main = mlir.functions(module)["main"]
    weights = {at: mlir.body(main).arguments[at] for at in sorted(recipe.weights)}
    is_spread = entry.device_counts(module) != (1, 1)
    # A later specialisation needs the originals again, and no one device keeps them for it.
    hoists = "hoist" in recipe.passes and not (is_spread and recipe.shapes)
    movable = movable_weights(module, weights) if hoists else []
    analyse = partial(ConstantAnalysis, main, movable, {weights[at] for at in recipe.shared})
    optimizes = bool(movable)
    if is_spread:
        recipe = replace(recipe, panel_width=None)  # XLA cannot partition our kernel
    for name, rewrite in _optimizations(main, recipe) if optimizes else ():
        rewrite(main, analyse())
        drop_unused(main)
        mlir.run_passes(module, "cse")
        dump(name, module)
    if optimizes:
        regions.close(main)
    preparation, steps = hoist.apply(main, weights, analyse() if optimizes else None)
    for name, each in (("final", module), *(("weights", step) for step in steps)):
        each.operation.verify()
        dump(name, each)
    return preparation, steps


def _optimizations(
    main: Operation, recipe: CompileSpec
) -> Iterator[tuple[str, Callable[[Operation, ConstantAnalysis], None]]]:
    present = {op.name.removeprefix("stablehlo.") for op in mlir.walk(main)}
    if "while" in present:
        yield "loops", loops.apply
    if "convolution" in present and "convolutions" in recipe.passes:
        yield "expand-batch-norm", batch_norm.expand
        yield "channels-last", channels_last.apply
        yield "fold-batch-norm", batch_norm.fold
    yield "normalize-products", matmuls.normalize
    if "kernels" in recipe.passes and recipe.panel_width:
        yield "kernels", partial(matmul.apply, width=recipe.panel_width)
    if "matrices" in recipe.passes:
        yield "store-matrices", matmuls.store


def _check(signature: Signature, recipe: CompileSpec) -> None:
    for spec in (*signature.inputs, *signature.outputs):
        if "?" in spec.shape:
            raise CompileError(
                f"the program's shapes must be static, but it has {spec}. "
                "platform.load specialises a file's symbolic inputs"
            )
    for position in recipe.donate:
        if position >= len(signature.inputs):
            count = len(signature.inputs)
            raise ArgumentError(f"cannot donate argument {position}: the program takes {count}")
