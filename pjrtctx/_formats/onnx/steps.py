"""The steps that a graph is cut into. Importing this needs neither onnx nor jax."""

from typing import Literal, NamedTuple

from pjrtctx._types.spec import Shape

# How a graph is cut. A stage that does not compile one way is cut again in the next.
TOGETHER = 0  # branches, loops, sequences and cheap counts stay inside stages
APART = 1  # only loops do, and each has a stage to itself
ON_HOST = 2

UNSTEADY = "UNSTEADY"  # the code of the CompileError that asks for the next way


class Append(NamedTuple):
    """An output that is an input with more rows, as a decoder's cache is."""

    input: int
    output: int
    axis: int


class Step(NamedTuple):
    """One step of a plan. `graphs` are whole ONNX models, in Base64.

    A "stage" compiles its graph, and a "host" step runs one node in NumPy. The other kinds run
    their graphs as plans, which take the step's last `captured` inputs after their own.
    """

    kind: Literal["stage", "host", "If", "Loop", "SequenceMap"]
    name: str
    reason: str  # why it is not part of the step before
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    graphs: tuple[str, ...]
    weights: tuple[int, ...] = ()  # by their number in the skeleton
    operator: str = ""
    attributes: str = "{}"  # in JSON
    captured: int = 0
    # The rest is for a stage.
    keys: tuple[int, ...] = ()  # the inputs whose values decide shapes
    known_weights: tuple[int, ...] = ()  # and the weights whose values do
    shapes: tuple[Shape, ...] = ()  # of the inputs, as far as the file declares them
    appends: tuple[Append, ...] = ()
    fallback: int | None = None  # the way to cut it if it does not compile
    exact_nodes: tuple[str, ...] = ()  # those that have no rule for a size that varies


class Outline(NamedTuple):
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    steps: tuple[Step, ...]
