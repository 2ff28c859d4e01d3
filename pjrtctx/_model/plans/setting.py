"""What all the steps of one model share, and how each format has a stage compiled."""

import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from enum import Enum

from pjrtctx._formats.onnx.source import OnnxSource, StageSource
from pjrtctx._graph.graph import OWN, Graph, Info, Model, Node, names
from pjrtctx._graph.interpreted.constants import Constants
from pjrtctx._graph.operators import random
from pjrtctx._graph.planning import kinds
from pjrtctx._graph.planning.request import Choices, Operand, RangedChoices, Request
from pjrtctx._graph.planning.steps import Step
from pjrtctx._kernels.native import INSTRUCTION_SET
from pjrtctx._model.buckets import Buckets
from pjrtctx._model.loader import Job, Loader
from pjrtctx._process import records
from pjrtctx._runtime.source import Compilable, StableHloSource
from pjrtctx._types.errors import ArgumentError
from pjrtctx._weights.store import Weight

VARIABLE = "PJRTCTX_EXECUTOR"
MODULE = "the module"  # the name of a StableHLO model's only step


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


def poison() -> str:
    """For tests, "inputs" spoils the padding of arguments, and "all" that of every node too."""
    return os.environ.get("PJRTCTX_POISON_PADDING", "")


class Setting(ABC):
    """Attributes:
    is_exact: Whether every size gets its own program, so that a call never changes its program.
    stated: The bounds that the user gave, for the sizes that the inputs declare.
    """

    def __init__(
        self, loader: Loader, buckets: Buckets, model: Model, policy: Policy, is_exact: bool
    ) -> None:
        self.loader, self.model, self.policy = loader, model, policy
        self.stated, self.is_exact = buckets.bounds(), is_exact
        self.on_cpu, self.kinds = loader.device.target == "cpu", kinds.find(model)
        self.threads = int(n) if (n := loader.backend.threads or "").isdecimal() else 1
        weights, first = loader.binding.weights, len(loader.binding.passed)

        def weight(number: int) -> Weight:
            return weights[first + number]

        self.weight = weight
        self.constants = Constants(
            model.constants, weight, [weights[n] for n in loader.in_place], random.next_seed()
        )

    @abstractmethod
    def job(self, step: Step, request: Request, donated: Sequence[int]) -> Job:
        """Returns what to compile. `donated` counts only the inputs that are not keys."""


class _Onnx(Setting):
    def __init__(
        self, loader: Loader, source: OnnxSource, buckets: Buckets, is_deterministic: bool
    ) -> None:
        dumps = loader.compiler.options.dump_to is not None
        policy = policy_for(loader.device.target, is_deterministic, dumps)
        super().__init__(loader, buckets, source.model, policy, is_deterministic)
        self._source = source

    def job(self, step: Step, request: Request, donated: Sequence[int]) -> Job:
        binding, arrays, numbers = self.loader.binding, step.arrays, tuple(step.weights)
        inputs = [step.inputs[at] for at in arrays]
        first = len(inputs) + request.is_ranged  # after the real sizes
        weights = {at: len(binding.passed) + n for at, n in enumerate(numbers, first)}
        # A cache that must be padded is copied anyway, and the program may then consume the copy.
        aliases = tuple(
            (arrays.index(each.input), each.output)
            for each in step.appends
            if each.input in arrays and (request.is_ranged or arrays.index(each.input) in donated)
        )
        operands = tuple(self._operand(*each) for each in step.weights.items())
        choices = Choices(step.part(), request, numbers, operands, aliases, poison() == "all")
        return Job(
            source := StageSource(self._source, choices),
            source.digest,
            weights,
            dict(enumerate(inputs)) | {new: binding.names[old] for new, old in weights.items()},
            tuple(sorted({*donated, *(at for at, _ in aliases)})),
            aliases=aliases,
        )

    def _operand(self, number: int, is_known: bool) -> Operand:
        weight = self.weight(number).declared()
        if is_known:
            return Operand("literal", weight.dtype, weight.shape, weight.read().tobytes().hex())
        return Operand("array", weight.dtype, weight.shape)


class _StableHlo(Setting):
    """The whole module is one node. It is never interpreted, so its calls wait for programs."""

    def __init__(self, loader: Loader, source: StableHloSource, buckets: Buckets) -> None:
        binding, self._source = loader.binding, source
        specs = [*binding.passed.values(), *binding.file.outputs()]
        uses = Counter(spec.name for spec in specs)
        values = [
            Info(name if uses[name] == 1 else f"{name} ({at})", "", dtype, shape)
            for at, (name, shape, dtype) in enumerate(specs)
        ]
        inputs, outputs = values[: len(binding.passed)], values[len(binding.passed) :]
        node = Node("Module", names(inputs), names(outputs), domain=OWN, label=MODULE)
        model = Model(Graph([node], inputs, outputs), {})
        super().__init__(loader, buckets, model, Policy.COMPILED, len(loader.devices) > 1)

    def job(self, step: Step, request: Request, donated: Sequence[int]) -> Job:
        binding, part = self.loader.binding, ""
        shapes = dict(zip(binding.passed, map(tuple, request.shares(request.sizes)), strict=True))
        shapes |= {at: weight.shape for at, weight in binding.weights.items()}
        source: Compilable = self._source
        if request.is_ranged:
            part = records.encode(RangedChoices(self._source.entry, request, poison() == "all"))
            source = self._source.through("pjrtctx._graph.stablehlo.lowering:lower", part)
        return Job(
            source,
            part,
            {at: at for at in binding.weights},
            binding.names,
            binding.donated,
            tuple(shapes[at] for at in sorted(shapes)) if binding.is_symbolic else None,
        )


def setting_for(loader: Loader, buckets: Buckets, is_deterministic: bool) -> Setting:
    if isinstance(source := loader.binding.file.source, OnnxSource):
        return _Onnx(loader, source, buckets, is_deterministic)
    assert isinstance(source, StableHloSource)
    return _StableHlo(loader, source, buckets)
