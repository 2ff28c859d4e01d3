"""Traces a stage with JAX for a range of sizes, and returns its StableHLO."""

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np

from pjrtctx._compiler.contract import MAX_PASSED
from pjrtctx._compiler.spec import CompileSpec, Lowered
from pjrtctx._graph import interface, messages, passes
from pjrtctx._graph.graph import Graph, Info, Model, Node
from pjrtctx._graph.planning.request import AT_NODE, EXACT, Choices, Operand
from pjrtctx._graph.traced.arrays import fitted, padded, ranged
from pjrtctx._graph.traced.context import Trace
from pjrtctx._graph.traced.translator import TRACED, Translator
from pjrtctx._graph.values import Unknown, Value
from pjrtctx._graph.varying import contracts, sizes, symbolic
from pjrtctx._graph.varying.ledger import DATA, Ledger, NeedsExact
from pjrtctx._graph.varying.sizes import Dim
from pjrtctx._process import records
from pjrtctx._tracing import lowering
from pjrtctx._types.errors import CompileError


@lru_cache(2)
def _model(skeleton: bytes) -> tuple[Model, dict[int, Node]]:
    graph, reader = messages.read(messages.parse(skeleton))
    model = passes.prepared(graph, reader.constants)
    return model, {node.number: node for node in model.graph.walk()}


def lower(skeleton: bytes, encoded: str, spec: CompileSpec) -> Lowered:
    """Lets as many of the sizes vary as the request asks for and the operators allow."""
    (whole, nodes), choices = _model(skeleton), records.decode(Choices, encoded)
    numbers, inputs, outputs, types = choices.part
    ends = [Info(n, "", np.dtype(t) if t else None) for n, t in zip(outputs, types, strict=True)]
    stage = Model(
        Graph([nodes[n] for n in numbers], list(map(Info, inputs)), ends), whole.constants
    )
    groups, because = choices.request.groups, None
    while True:
        attempt = _Attempt(stage, choices, groups, spec, because)
        try:
            return attempt.lowered()
        except (NeedsExact, Unknown) as need:
            sources = getattr(need, "sources", {DATA})
            if DATA in sources or not sources & set(groups):
                reason = "a shape depends on values that the model computes from its data"
                code = f"{AT_NODE}{attempt.latest.number}"
                raise CompileError(f"cannot translate {need.node}: {reason}", code) from None
            groups = tuple(EXACT if group in sources else group for group in groups)
            because = because or need.node


def resizing(_: bytes, encoded: str, spec: CompileSpec) -> Lowered:
    """Returns a program that adds or removes padding."""
    old, new, dtype = json.loads(encoded)
    with lowering.without_back_ends(), jax.enable_x64(True):
        traced = jax.jit(lambda x: jnp.copy(fitted(x, new))).trace(jax.ShapeDtypeStruct(old, dtype))
        return Lowered(lowering.lower(traced, "tpu"))


class _Attempt:
    """The program takes the arrays, then the real sizes if any vary, and then the weights."""

    def __init__(
        self,
        model: Model,
        choices: Choices,
        groups: tuple[int, ...],
        spec: CompileSpec,
        because: str | None,
    ) -> None:
        self._model, self._choices, self._groups, self._spec = model, choices, groups, spec
        self._because = because
        # Lowering for a TPU uses nothing but plain StableHLO, so it suits any other target.
        self._platform = spec.target if spec.target in ("cpu", "cuda", "rocm") else "tpu"

    @property
    def latest(self) -> Node:
        return self._translator.latest or self._model.graph.nodes[-1]

    def lowered(self) -> Lowered:
        request, spec = self._choices.request, self._spec
        pairs = zip(request.operands, request.extents(self._groups), strict=True)
        arrays = [(shape, each.dtype) for each, shape in pairs if each.role == "array"]
        arrays += [([MAX_PASSED], np.dtype(np.int32))] * request.is_ranged
        arrays += [(list(each.shape), each.dtype) for each in self._choices.weights]
        # float32 means float32 in ONNX, where accelerators would use less by default.
        precision = "default" if spec.matmul_precision or spec.target == "cpu" else "highest"
        with (
            lowering.without_back_ends(),
            jax.enable_x64(True),
            jax.disable_jit(False),
            jax.default_matmul_precision(precision),
            jax.numpy_dtype_promotion("standard"),
            jax.numpy_rank_promotion("allow"),
            interface.using(TRACED),
        ):

            def main(*traced: Value) -> list[Value]:
                return self._run(iter(traced))

            abstract = [jax.ShapeDtypeStruct(*each) for each in arrays]
            text = lowering.lower(jax.jit(main, keep_unused=True).trace(*abstract), self._platform)
        return Lowered(text, contract=self._contract, aliases=self._choices.aliases)

    def _run(self, traced: Iterator[Value]) -> list[Value]:
        choices, request = self._choices, self._choices.request
        arrays = iter([next(traced) for each in request.operands if each.role == "array"])
        ledger = Ledger(next(traced) if request.is_ranged else None)
        every = contracts.call_sizes(ledger, request, self._groups)
        inputs = [
            ranged(next(arrays), own) if each.role == "array" else _known(each, own)
            for each, own in zip(request.operands, every, strict=True)
        ]
        weights = {
            number: _known(each, ()) if each.role == "literal" else array
            for number, each, array in zip(choices.numbers, choices.weights, traced, strict=True)
        }
        ledger.tells_kernels = self._spec.instruction_set is not None
        trace = Trace(ledger, self._platform)
        translator = self._translator = Translator(trace, weights, choices.poison)
        results = translator.run(self._model, inputs)
        counts = [n for each in results for n in each.shape if sizes.is_counted(n)]
        report = [jnp.asarray(trace.status), *(each.value for each in counts)]
        shapes = [each.shape for each in results]
        self._contract = contracts.agreed(
            ledger, self._groups, shapes, translator.work, trace.checks, self._because
        )
        needs_report = bool(counts or trace.checks)
        return [*map(padded, results), *([jnp.stack(report)] if needs_report else [])]


def _known(operand: Operand, numbers: Sequence[Dim]) -> Value:
    if operand.role == "literal":
        return np.frombuffer(bytes.fromhex(operand.literal), operand.dtype).reshape(operand.shape)
    signs = bytes.fromhex(operand.literal)
    numbers = [-n if is_negative else n for n, is_negative in zip(numbers, signs, strict=True)]
    if operand.dtype.kind == "f":
        numbers = [symbolic.single(each) for each in numbers]
    return symbolic.tensor(numbers, operand.shape, operand.dtype)
