"""What goes into the passes and what comes out. Importing this needs no jaxlib."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from pjrtctx._compiler.sites import Site
from pjrtctx._options import XlaOverride
from pjrtctx._spec import Signature, TensorSpec, Tiling

BYTECODE_MAGIC = b"ML\xefR"


@dataclass(frozen=True, kw_only=True)
class CompileSpec:
    """Everything but the program that decides what the passes make of it."""

    stablehlo_version: str | None = None  # the plugin's, if it says
    on_cpu: bool = False
    platform_index: int | None = None  # fixes the first input of a multi-platform export
    shapes: tuple[tuple[int, ...], ...] | None = None  # of every input, if any is symbolic
    donate: tuple[int, ...] = ()
    matmul_precision: str | None = None
    callbacks: tuple[str, ...] = ()
    weights: tuple[int, ...] = ()  # the inputs that never change
    shared: tuple[int, ...] = ()  # those of them that should be read where they lie
    passes: tuple[str, ...] = ()  # of hoist, convolutions, matrices and kernels
    panel_width: int | None = None  # of our product kernel, where it runs


class Step(NamedTuple):
    program: int
    sources: tuple[int, ...]  # the weights that it takes


class Slot(NamedTuple):
    """A bound input: a step's result with this index or, with no step, that weight itself."""

    step: int | None
    at: int
    spec: TensorSpec


class Preparation(NamedTuple):
    signatures: tuple[Signature, ...]  # of the steps' programs
    steps: tuple[Step, ...]
    slots: tuple[Slot, ...]


@dataclass(frozen=True, kw_only=True)
class ProgramInfo:
    """What running a prepared program needs to know about it."""

    signature: Signature  # without the weights
    loops: bool
    shardy: bool
    sites: tuple[Site, ...]  # if there are any, the next input takes the number of the run
    calls: Mapping[str, bool]  # the other custom calls, and whether they follow XLA FFI
    preparation: Preparation  # of the last inputs
    xla_options: Mapping[str, XlaOverride]  # that work around the compiler's faults
    tilings: tuple[Tiling, ...] = ()  # once compiled for several devices: inputs, then outputs


class Survey(NamedTuple):
    stablehlo_version: str | None
    operations: Mapping[str, int]
    calls: Mapping[str, bool]  # as in ProgramInfo
    taps: tuple[str, ...]  # those of them that return nothing
