"""Traces a stage with JAX for a range of sizes, and returns its StableHLO."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pjrtctx._compiler.contract import MAX_PASSED, Contract
from pjrtctx._compiler.spec import CompileSpec, Lowered
from pjrtctx._formats.onnx import description
from pjrtctx._formats.onnx.ranges import sizes, symbolic
from pjrtctx._formats.onnx.ranges.arrays import fitted, padded, ranged
from pjrtctx._formats.onnx.ranges.ledger import DATA, Ledger, NeedsExact
from pjrtctx._formats.onnx.ranges.sizes import Dim, Size
from pjrtctx._formats.onnx.request import EXACT, Choices, Operand
from pjrtctx._formats.onnx.steps import UNSTEADY
from pjrtctx._formats.onnx.translator import Translator
from pjrtctx._formats.onnx.values import Unknown, Value
from pjrtctx._process import records
from pjrtctx._tracing import lowering
from pjrtctx._types.errors import CompileError


def lower(graph: bytes, encoded: str, spec: CompileSpec) -> Lowered:
    """Lets as many of the sizes vary as the request asks for and the operators allow."""
    model, choices = description.parse(graph), records.decode(Choices, encoded)
    groups, is_eager, because = choices.request.groups, False, None
    while True:
        try:
            return _Trace(model, choices, groups, spec, is_eager, because).lowered()
        except NeedsExact as need:
            if DATA in need.sources or not need.sources & set(groups):
                raise _unsteady(need.node) from None
            groups = tuple(EXACT if group in need.sources else group for group in groups)
            because = because or need.node
        except Unknown as unknown:
            if is_eager:
                raise _unsteady(unknown.node) from None
            is_eager = True


def resizing(_: bytes, encoded: str, spec: CompileSpec) -> Lowered:
    """Returns a program that adds or removes padding."""
    old, new, dtype = json.loads(encoded)
    with lowering.without_back_ends(), jax.enable_x64(True):
        traced = jax.jit(lambda x: jnp.copy(fitted(x, new))).trace(jax.ShapeDtypeStruct(old, dtype))
        return Lowered(lowering.lower(traced, "tpu"))


def _unsteady(node: str | None) -> CompileError:
    reason = "a shape depends on values that the model computes from its data"
    return CompileError(f"cannot translate {node}: {reason}", UNSTEADY)


class _Trace:
    """The program takes the arrays, then the real sizes if any vary, and then the weights."""

    def __init__(
        self,
        model: Any,
        choices: Choices,
        groups: tuple[int, ...],
        spec: CompileSpec,
        is_eager: bool,
        because: str | None,
    ) -> None:
        self._model, self._choices, self._groups, self._spec = model, choices, groups, spec
        self._is_eager, self._because = is_eager, because
        # Lowering for a TPU uses nothing but plain StableHLO, so it suits any other target.
        self._platform = spec.target if spec.target in ("cpu", "cuda", "rocm") else "tpu"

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
        ):

            def main(*traced: Value) -> list[Value]:
                return self._run(iter(traced))

            abstract = [jax.ShapeDtypeStruct(*each) for each in arrays]
            text = lowering.lower(jax.jit(main, keep_unused=True).trace(*abstract), self._platform)
        return Lowered(text, contract=self._contract, aliases=self._choices.aliases)

    def _shares(self, every: Sequence[Dim]) -> Iterator[list[Dim]]:
        """Yields the part of the call's sizes that belongs to each operand."""
        rest = iter(every)
        for role, _, shape, _ in self._choices.request.operands:
            count = {"array": len(shape), "sizes": math.prod(shape), "literal": 0}[role]
            yield [next(rest) for _ in range(count)]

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
        translator = Translator(
            self._model, weights, ledger, self._platform, self._is_eager, choices.poison, self._spec
        )
        results = translator.run(inputs)
        counts = [n for each in results for n in each.shape if sizes.is_counted(n)]
        report = [jnp.asarray(translator.status), *(each.value for each in counts)]
        self._contract = self._agreed(ledger, translator, [each.shape for each in results])
        needs_report = bool(counts or translator.checks)
        return [*map(padded, results), *([jnp.stack(report)] if needs_report else [])]

    def _agreed(self, ledger: Ledger, translator: Translator, shapes: Sequence[Any]) -> Contract:
        places = iter(range(1, 2**31))
        outputs = [
            [~next(places) if sizes.is_counted(n) else sizes.term_of(n, ledger) for n in shape]
            for shape in shapes
        ]
        work = sizes.term_of(translator.work, ledger)
        returned = (at for shape in outputs for at in shape if at >= 0)
        terms, moved = ledger.terms([*ledger.guards, *ledger.passed, *returned, work])
        return Contract(
            groups=self._groups,
            terms=terms,
            guards=tuple(moved[at] for at in ledger.guards),
            passed=tuple(moved[at] for at in ledger.passed),
            outputs=tuple(tuple(at if at < 0 else moved[at] for at in shape) for shape in outputs),
            work=moved[work],
            checks=tuple(translator.checks),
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
