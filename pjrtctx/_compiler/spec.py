"""What goes into the passes and what comes out. Importing this needs no jaxlib."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pjrtctx._compiler.contract import Contract
from pjrtctx._compiler.sites import Site
from pjrtctx._types.dtypes import DType
from pjrtctx._types.options import XlaOverride
from pjrtctx._types.spec import Signature, TensorSpec, Tiling

BYTECODE_MAGIC = b"ML\xefR"


class Narrowed(NamedTuple):
    """A weight that the source takes in float32, and that is held in 16 bits."""

    position: int
    element: str


@dataclass(frozen=True, kw_only=True)
class CompileSpec:
    """Everything but the source that decides what the passes make of a program."""

    target: str = ""
    stablehlo_version: str | None = None  # the plugin's, if it says
    instruction_set: str | None = None  # of our CPU kernels, if they can be used
    passes: tuple[str, ...] = ()  # the groups of those in pipeline.py that are to run
    matmul_precision: str | None = None
    callbacks: tuple[str, ...] = ()
    shapes: tuple[tuple[int, ...], ...] | None = None  # of every input, if any is symbolic
    donate: tuple[int, ...] = ()
    weights: tuple[int, ...] = ()  # the inputs that never change
    in_place: tuple[int, ...] = ()  # the weights that must be read where they lie, and not packed
    narrowed: tuple[Narrowed, ...] = ()


class KernelCall(NamedTuple):
    """One place where a program calls a CPU kernel, as a profile describes it."""

    kernel: str
    shapes: str
    before: str  # the operations that XLA does itself to make its operands


class Entry(NamedTuple):
    """How to read a file's StableHLO. The last two fields are as in Lowered."""

    is_text: bool
    function: str | None
    platform_index: int | None


class Lowered(NamedTuple):
    """The StableHLO that a source gives for one CompileSpec."""

    code: str | bytes
    function: str | None = None  # the entry point, if it was chosen by name
    platform_index: int | None = None  # the value of the first input of a multi-platform export
    shapes: tuple[tuple[int, ...], ...] | None = None  # to refine the code to, if it is symbolic
    contract: Contract | None = None  # unless it is plainly exact
    aliases: tuple[tuple[int, ...], ...] = ()  # the output that each of some donated inputs becomes


class Form(NamedTuple):
    """An array that is made once, at load, from weights and constants.

    The operation is "weight", "constant" or "program", whose one attribute says which, or it is a
    StableHLO operation that _weights/evaluate.py does in NumPy.
    """

    operation: str
    operands: tuple[int, ...]  # earlier forms
    attributes: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: DType


class WeightPlan(NamedTuple):
    """The forms in which a compiled program wants its weights."""

    forms: tuple[Form, ...]
    inputs: tuple[int, ...]  # the forms that the program takes, after its other inputs
    constant_digests: tuple[str, ...]

    def input_specs(self) -> list[TensorSpec]:
        forms = (self.forms[index] for index in self.inputs)
        return [TensorSpec("a weight", form.shape, form.dtype) for form in forms]


@dataclass(frozen=True, kw_only=True)
class ProgramInfo:
    """What running a compiled program needs to know about it."""

    signature: Signature  # without the weights
    loops: bool
    shardy: bool
    sites: tuple[Site, ...]  # if there are any, the next input takes the number of the run
    calls: Mapping[str, bool]  # the other custom calls, and whether they follow XLA FFI
    plan: WeightPlan
    xla_options: Mapping[str, XlaOverride]  # that tune the compiler, or work around its faults
    kernel_calls: tuple[KernelCall, ...]  # the last entry stands for the end of the program
    convolves: bool = False
    contract: Contract | None
    tilings: tuple[Tiling, ...] = ()  # once compiled for several devices: inputs, then outputs


class Survey(NamedTuple):
    """What a program contains, as `inspect` reports it."""

    stablehlo_version: str | None
    operations: Mapping[str, int]
    calls: Mapping[str, bool]  # as in ProgramInfo
    taps: tuple[str, ...]  # the custom calls that return nothing


def no_entry_point(functions: Iterable[str], wanted: str | None) -> str:
    """Returns the message for a file in which the function to run cannot be found."""
    listed = ", ".join(functions) or "none"
    if wanted is not None:
        return f"there is no function named {wanted!r}. The functions are: {listed}"
    return (
        f"no function is named main, or is plainly the entry point. The functions are: {listed}. "
        "Choose one with load(path, function=NAME) or --function"
    )


def first_site(calls: Sequence[KernelCall]) -> int:
    """Returns the number of a program's first call of a kernel, which tells programs apart."""
    return zlib.crc32(repr(list(map(tuple, calls))).encode()) << 24
