"""The order of the passes, which turn a source's StableHLO into what a plugin compiles."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pjrtctx._compiler import planning
from pjrtctx._compiler.gpu import attention, grouping, libraries
from pjrtctx._compiler.ir import mlir
from pjrtctx._compiler.ir.constants import (
    ConstantAnalysis,
    drop_unused,
    lift_large_constants,
    movable_weights,
)
from pjrtctx._compiler.ir.mlir import Module, Operation, Value
from pjrtctx._compiler.ir.parse import parse
from pjrtctx._compiler.kernels import profile
from pjrtctx._compiler.kernels.table import KERNELS, Kernel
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
    subnormals,
    versions,
)
from pjrtctx._compiler.optimize import (
    batch_norm,
    channels_last,
    loops,
    matmuls,
    narrowed,
    needed_rows,
    outline,
    planar,
    regions,
    simplify,
    transposed,
)
from pjrtctx._compiler.spec import CompileSpec, Lowered, ProgramInfo
from pjrtctx._kernels.parameters import PLACEHOLDERS
from pjrtctx._types.errors import ArgumentError, CompileError
from pjrtctx._types.spec import Signature


class Pass(NamedTuple):
    name: str
    group: str  # it runs on the targets that list this among their `passes`
    operations: tuple[str, ...]  # it is skipped for a program that has none of these
    rewrite: Callable[[Operation, ConstantAnalysis], None]


def _use_kernel(kernel: Kernel, main: Operation, constants: ConstantAnalysis) -> None:
    # A rewrite leaves the operations that a later turn looks at, even if nothing uses them now.
    for op in mlir.walk(main, *kernel.operations):
        if any(map(mlir.is_used, op.results)):
            kernel.rewrite(op, constants)


_FOR_GPUS = {"cudnn", "grouping", "libraries"}  # which also help a program that has no weights
_MATMULS = ("stablehlo.dot", "stablehlo.dot_general")
OPTIMIZATIONS = (
    Pass("loops", "hoist", ("stablehlo.while",), loops.apply),
    Pass(
        "simplify",
        "kernels",
        (*_MATMULS, "stablehlo.convolution", "stablehlo.reduce"),
        simplify.apply,
    ),
    Pass("needed-rows", "kernels", _MATMULS, needed_rows.apply),
    Pass("convert-late", "kernels", ("stablehlo.convert",), narrowed.convert_late),
    Pass("batch-norm", "convolutions", ("stablehlo.batch_norm_inference",), batch_norm.expand),
    Pass("channels-last", "convolutions", ("stablehlo.convolution",), channels_last.apply),
    Pass("transposed", "kernels", ("stablehlo.convolution",), transposed.apply),
    Pass("planar", "kernels", ("stablehlo.convolution",), planar.apply),
    Pass("normalize-matmuls", "matrices", _MATMULS, matmuls.normalize),
    *(Pass(each.name, "kernels", each.operations, partial(_use_kernel, each)) for each in KERNELS),
    Pass("widen", "kernels", ("stablehlo.convert",), narrowed.widen_the_rest),
    Pass("simplify", "cudnn", _MATMULS, simplify.apply),
    Pass("cudnn", "cudnn", _MATMULS, attention.apply),
    Pass("grouping", "grouping", _MATMULS, grouping.apply),
    Pass("caches", "hoist", ("stablehlo.dynamic_update_slice",), matmuls.read_in_place),
    Pass("store-weights", "libraries", _MATMULS, libraries.store_weights),
    Pass("store-filters", "filters", ("stablehlo.convolution",), libraries.store_filters),
    Pass("inputs-once", "libraries", _MATMULS, libraries.compute_inputs_once),
    Pass("single-rows", "libraries", _MATMULS, libraries.keep_single_rows),
    Pass("store-by-row", "matrices", _MATMULS, matmuls.store_by_row),
)


class Output(NamedTuple):
    info: ProgramInfo
    programs: list[bytes]  # the model's, then those of its weight plan
    constants: list[bytes]  # those of its weight plan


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


def run(lowered: Lowered, spec: CompileSpec, dump_to: Path | None = None) -> Output:
    """Runs every pass, and returns bytecode that the plugin can compile."""
    dump, on_cpu = _Dump(dump_to), spec.target == "cpu"
    with mlir.new_context():
        module = parse(lowered.code, lowered.function)
        dump("original", module)
        entry.normalize(module, lowered.platform_index)
        if lowered.shapes is not None:
            module = shapes.specialize(module, lowered.shapes)
        signature = entry.signature(module)
        _check(signature, spec)
        if on_cpu:
            host_placement.drop(module)
        inline.apply(module)
        if on_cpu:
            subnormals.apply(module)
        custom_calls.refuse_reserved(module)
        sites = callbacks.bind(module, spec.callbacks)
        if spec.matmul_precision is not None:
            precision.apply(module, spec.matmul_precision)
        version = versions.version_for(spec.stablehlo_version)
        compatibility.apply(module, plugin_is_older=version != mlir.stablehlo.get_current_version())
        donated = donation.mark(module, spec.donate, spec.weights, lowered.aliases)
        has_masks = lowered.contract is not None and lowered.shapes is None
        if has_masks:
            mlir.functions(module)["main"].attributes["pjrtctx.ranges"] = mlir.ir.UnitAttr.get()
        dump("inlined", module)
        plan, steps, constants = _optimize(module, spec, dump)
        if has_masks:
            del mlir.functions(module)["main"].attributes["pjrtctx.ranges"]
        is_tuned = "libraries" in spec.passes and signature.device_count == 1
        xla_options = libraries.xla_options(module) if is_tuned else {}
        for each in (module, *steps):
            xla_options |= errata.apply(each, spec.stablehlo_version, spec.target)
        kernel_calls = profile.number_calls(module) if spec.instruction_set else ()
        dump("errata", module)
        if on_cpu and signature.device_count == 1:
            outline.apply(module)

        names = {operation.name for operation in mlir.walk(module)}
        free = sorted(set(range(len(signature.inputs))) - set(spec.weights))
        info = ProgramInfo(
            signature=signature._replace(
                inputs=tuple(signature.inputs[at] for at in free),
                donated=tuple(index for index, at in enumerate(free) if at in donated),
            ),
            loops="stablehlo.while" in names,
            convolves="stablehlo.convolution" in names,
            shardy="sdy.mesh" in names,
            sites=sites,
            calls=custom_calls.needed(module),
            plan=plan,
            xla_options=xla_options,
            kernel_calls=kernel_calls,
            contract=lowered.contract,
        )
        programs = [versions.serialize(each, version) for each in (module, *steps)]
        return Output(info, programs, constants)


def _optimize(module: Module, spec: CompileSpec, dump: _Dump) -> planning.Planned:
    """Runs the optimisations, which need to know the weights, and plans those weights."""
    main = mlir.functions(module)["main"]
    inputs, groups = list(mlir.body(main).arguments), set(spec.passes)
    if entry.device_counts(module) != (1, 1):
        # XLA cannot partition our kernels, and no one device keeps whole weights for later shapes.
        groups -= {"kernels", "constants", *_FOR_GPUS} if spec.shapes is None else groups
    if spec.instruction_set is None:
        groups.discard("kernels")
    weights: dict[Value, int | bytes] = {inputs[at]: at for at in sorted(spec.weights)}
    elements = {inputs[at]: element for at, element in spec.narrowed}
    if "constants" in groups:
        lifted = lift_large_constants(main)
        elements |= narrowed.contents(lifted) if {"kernels", "hoist"} <= groups else {}
        weights |= lifted
    if elements:
        narrowed.retype(main, elements)
    movable = movable_weights(module, weights) if "hoist" in groups else []
    in_place, on_cpu = {inputs[at] for at in spec.in_place}, spec.target == "cpu"
    analyse = partial(ConstantAnalysis, main, movable, in_place, for_libraries=not on_cpu)
    needs_kernels = any(mlir.target(each) in PLACEHOLDERS for each in mlir.custom_calls(main))
    if movable or needs_kernels or groups & _FOR_GPUS:
        mlir.run_passes(module, "cse")
        for each in _applicable(main, groups):
            each.rewrite(main, analyse())
            drop_unused(main)
            mlir.run_passes(module, "cse")
            dump(each.name, module)
        regions.close(main)
    planned = planning.extract(main, weights, analyse() if movable else None, on_cpu)
    for name, program in (("final", module), *(("weights", step) for step in planned.programs)):
        program.operation.verify()
        dump(name, program)
    return planned


def _applicable(main: Operation, groups: set[str]) -> Iterator[Pass]:
    present = {op.name for op in mlir.walk(main)}
    for each in OPTIMIZATIONS:
        if each.group in groups and present.intersection(each.operations):
            yield each
            present = {op.name for op in mlir.walk(main)}


def _check(signature: Signature, spec: CompileSpec) -> None:
    for array in (*signature.inputs, *signature.outputs):
        if "?" in array.shape:
            raise CompileError(
                f"the program's shapes must be static, but it has {array}. "
                "platform.load specialises a file's symbolic inputs"
            )
    for position in spec.donate:
        if position >= len(signature.inputs):
            count = len(signature.inputs)
            raise ArgumentError(f"cannot donate argument {position}: the program takes {count}")
