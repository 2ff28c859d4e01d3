"""How each input and output of a program for several devices is split among them."""

from collections.abc import Sequence

from pjrtctx._compiler.spec import ProgramInfo
from pjrtctx._drivers.device import Device
from pjrtctx._drivers.interface import Program
from pjrtctx._runtime.callbacks import RUN_NUMBER
from pjrtctx._runtime.sharded import Placement
from pjrtctx._types.errors import CompileError
from pjrtctx._types.spec import TensorSpec, Tiling


def tilings(info: ProgramInfo, program: Program) -> tuple[Tiling, ...]:
    """As the compiled program asks. Empty for one device."""
    count, ranks = info.signature.device_count, [len(spec.shape) for spec in _arrays(info)]
    if count == 1:
        return ()
    if info.signature.replicated:
        return tuple(Tiling((count, *[1] * (rank - 1)), tuple(range(count))) for rank in ranks)
    from pjrtctx._drivers.shardings import tiling

    inputs, outputs = program.shardings()
    every = inputs + outputs[: len(info.signature.outputs)]
    if len(every) != len(ranks):
        raise CompileError("the plugin does not say how it has split the inputs and outputs")
    return tuple(tiling(each, rank, count) for each, rank in zip(every, ranks, strict=True))


def placements(info: ProgramInfo, devices: Sequence[Device]) -> list[Placement]:
    return [
        Placement(spec._sizes, spec.dtype, tiling, tuple(devices), info.signature.replicated)
        for spec, tiling in zip(_arrays(info), info.tilings, strict=False)
    ]


def _arrays(info: ProgramInfo) -> list[TensorSpec]:
    """The whole arrays of the program's inputs, and then of its outputs."""
    signature = info.signature
    added = [*[RUN_NUMBER] * bool(info.sites), *info.plan.input_specs()]
    if signature.replicated:
        added = [spec._replace(shape=(signature.device_count, *spec.shape)) for spec in added]
    return [*signature.inputs, *added, *signature.outputs]
