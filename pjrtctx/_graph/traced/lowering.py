"""Traces a stage with JAX for a range of sizes, and returns its StableHLO."""

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pjrtctx._compiler.contract import MAX_PASSED, Contract
from pjrtctx._compiler.spec import CompileSpec, Lowered
from pjrtctx._graph import interface, messages, passes
from pjrtctx._graph.graph import Graph, Info, Model, Node
from pjrtctx._graph.planning.request import AT_NODE, EXACT, Choices, Operand
from pjrtctx._graph.traced.arrays import fitted, padded, ranged
from pjrtctx._graph.traced.context import Trace
from pjrtctx._graph.traced.translator import TRACED, Translator
from pjrtctx._graph.values import Unknown, Value
from pjrtctx._graph.varying import sizes, symbolic
from pjrtctx._graph.varying.ledger import DATA, Ledger, NeedsExact
from pjrtctx._graph.varying.sizes import Dim, Size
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
        rooms = zip(request.sizes, request.bounds, self._groups, strict=True)
        extents = self._shares([n if group == EXACT else bound for n, bound, group in rooms])
        pairs = zip(request.operands, extents, strict=True)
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

    def _shares(self, every: Sequence[Dim]) -> Iterator[list[Dim]]:
        """Yields the part of the call's sizes that belongs to each operand."""
        rest = iter(every)
        for operand in self._choices.request.operands:
            yield [next(rest) for _ in range(operand.size_count)]

    def _run(self, traced: Iterator[Value]) -> list[Value]:
        choices, request = self._choices, self._choices.request
        arrays = iter([next(traced) for each in request.operands if each.role == "array"])
        ledger = Ledger(next(traced) if request.is_ranged else None)
        every = [
            now if group == EXACT else Size(ledger, {(ledger.size(group, now, bound),): 1})
            for now, bound, group in zip(request.sizes, request.bounds, self._groups, strict=True)
        ]
        inputs = [
            ranged(next(arrays), own) if each.role == "array" else _known(each, own)
            for each, own in zip(request.operands, self._shares(every), strict=True)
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
        self._contract = self._agreed(trace, translator.work, [each.shape for each in results])
        needs_report = bool(counts or trace.checks)
        return [*map(padded, results), *([jnp.stack(report)] if needs_report else [])]

    def _agreed(self, trace: Trace, work: Dim, shapes: Sequence[Any]) -> Contract:
        ledger, places = trace.ledger, iter(range(1, 2**31))
        outputs = [
            [~next(places) if sizes.is_counted(n) else sizes.term_of(n, ledger) for n in shape]
            for shape in shapes
        ]
        work = sizes.term_of(work, ledger)
        returned = (at for shape in outputs for at in shape if at >= 0)
        terms, moved = ledger.terms([*ledger.guards, *ledger.passed, *returned, work])
        return Contract(
            groups=self._groups,
            terms=terms,
            guards=tuple(moved[at] for at in ledger.guards),
            passed=tuple(moved[at] for at in ledger.passed),
            outputs=tuple(tuple(at if at < 0 else moved[at] for at in shape) for shape in outputs),
            work=moved[work],
            checks=tuple(trace.checks),
            exact_because=self._because,
        )


def _known(operand: Operand, numbers: Sequence[Dim]) -> Value:
    if operand.role == "literal":
        return np.frombuffer(bytes.fromhex(operand.literal), operand.dtype).reshape(operand.shape)
    signs = bytes.fromhex(operand.literal)
    numbers = [-n if is_negative else n for n, is_negative in zip(numbers, signs, strict=True)]
    if operand.dtype.kind == "f":
        numbers = [symbolic.single(each) for each in numbers]
    return symbolic.tensor(numbers, operand.shape, operand.dtype)
