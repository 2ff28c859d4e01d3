"""What all the steps of one model share."""

import os
from enum import Enum

from pjrtctx._formats.onnx.source import OnnxSource
from pjrtctx._graph.interpreted.constants import Constants
from pjrtctx._graph.operators import random
from pjrtctx._graph.planning import kinds
from pjrtctx._kernels.native import INSTRUCTION_SET
from pjrtctx._model.buckets import Buckets
from pjrtctx._model.loader import Loader
from pjrtctx._types.errors import ArgumentError
from pjrtctx._weights.store import Weight

VARIABLE = "PJRTCTX_EXECUTOR"


class Policy(Enum):
    """How a stage is run, in the words that `inspect` shows."""

    QUICKEST = "interpreted, until a program from the background is quicker"
    INTERPRETED = "interpreted"
    WAITING = "compiled, or interpreted if it cannot be"
    COMPILED = "compiled"


def policy_for(target: str, is_deterministic: bool = False, dumps: bool = False) -> Policy:
    if (asked := os.environ.get(VARIABLE, "").strip().lower()) not in (
        "",
        "compiled",
        "interpreted",
    ):
        raise ArgumentError(f"{VARIABLE} must be compiled or interpreted, not {asked!r}")
    if asked == "compiled":
        return Policy.COMPILED
    if target == "cpu" and (asked or is_deterministic):
        return Policy.INTERPRETED
    return Policy.QUICKEST if target == "cpu" and INSTRUCTION_SET and not dumps else Policy.WAITING


class Setting:
    """Attributes:
    is_exact: Whether every size gets its own program, so that a call never changes its program.
    stated: The bounds that the user gave for some dimensions.
    """

    def __init__(
        self, loader: Loader, source: OnnxSource, buckets: Buckets, is_deterministic: bool
    ) -> None:
        self.loader, self.source, self.model = loader, source, source.model
        self.stated, self.is_exact = buckets.sizes, is_deterministic
        self.on_cpu, self.kinds = loader.device.target == "cpu", kinds.find(self.model)
        dumps = loader.compiler.options.dump_to is not None
        self.policy = policy_for(loader.device.target, is_deterministic, dumps)
        self.threads = int(n) if (n := loader.backend.threads or "").isdecimal() else 1
        weights, first = loader.binding.weights, len(loader.binding.passed)

        def weight(number: int) -> Weight:
            return weights[first + number]

        self.weight = weight
        self.constants = Constants(
            self.model.constants, weight, [weights[n] for n in loader.in_place], random.next_seed()
        )
