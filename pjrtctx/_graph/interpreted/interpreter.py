"""Runs a graph node by node, at exact sizes, in the user's process."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from pjrtctx._graph import functions, operators, precision
from pjrtctx._graph.graph import Graph, Info, Node, Stub, names
from pjrtctx._graph.interpreted import deferred, samples
from pjrtctx._graph.interpreted.constants import LARGE_SIZE, Constants
from pjrtctx._graph.interpreted.stored import Stored
from pjrtctx._graph.operators.table import Body, Context
from pjrtctx._graph.values import Value
from pjrtctx._process import collector
from pjrtctx._types.errors import Error, ExecutionError

Call = Callable[..., tuple[Value, ...]]

MAX_REMEMBERED, REMEMBERED_SIZE = 2**13, 256  # results of arithmetic on shapes, and their elements
MAX_DEFINITIONS = 8  # of one node, for inputs of different types or shapes
# Besides the elementwise operators, these do little else with their first input.
_DEFERRING = {
    *("BatchNormalization", "BiasAdd", "BiasGelu", "FastGelu", "Trilu"),
    *("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"),
}


class _Instruction(NamedTuple):
    call: Call
    operands: Callable[[list[Value]], Sequence[Value]]
    results: Sequence[int]  # the slots that they go into
    ends: Sequence[int]  # the slots that nothing reads later
    label: str


class Interpreter:
    """Any number of threads may call it. Its results may be views of its inputs and constants."""

    def __init__(self, graph: Graph, constants: Constants) -> None:
        self._graph, self._constants = graph, constants
        self._program: _Program | None = None

    def __call__(self, *inputs: Value) -> list[Value]:
        program = self._program or self._prepare()
        values = [*inputs, *program.start]
        for call, operands, results, ends, label in program.instructions:
            try:
                for slot, value in zip(results, call(*operands(values)), strict=False):
                    values[slot] = value
            except Exception:
                with blamed(label):
                    raise
            for slot in ends:
                values[slot] = None
        return [precision.narrowed(_plain(values[slot]), dtype) for slot, dtype in program.outputs]

    def pack(self) -> None:
        """Packs the weights of products now, by giving each a small first input."""
        program = self._program or self._prepare()
        values = [None] * len(self._graph.inputs) + program.start
        for node, instruction in zip(program.nodes, program.instructions, strict=True):
            first, *others = instruction.operands(values) or [None]
            if first is None and (sample := samples.first_input(node, others)) is not None:
                with suppress(Exception):  # a call will say what is wrong
                    list(map(_plain, instruction.call(sample, *others)))

    def _prepare(self) -> "_Program":
        with self._constants.lock, collector.paused():
            self._program = self._program or _Program(self._graph, self._constants)
        return self._program


@contextmanager
def blamed(label: str) -> Iterator[None]:
    """Names the node in whatever its operator or NumPy has against its inputs."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        reason = str(error).partition("\n")[0][:500] or type(error).__name__
        raise ExecutionError(f"{label}: {reason}") from error


class _Program:
    """The instructions for a graph. Each value has a slot, and the inputs have the first ones."""

    def __init__(self, graph: Graph, constants: Constants) -> None:
        self._constants, self._count = constants, len(graph.inputs)
        self._slots: dict[Hashable, int] = {x.name: at for at, x in enumerate(graph.inputs)}
        self._results: dict[Hashable, Any] = {}
        self.start: list[Value] = []
        self.nodes = nodes = [node for node in graph.nodes if not self._is_folded(node)]
        self._may_defer = not any(map(self._has_subnormal, nodes))
        lazy, measures = self._lazy(nodes, graph), set[str]()
        last: dict[str, Any] = {
            name: node for node in nodes for name in (*node.makes(), *node.reads())
        }
        last |= dict.fromkeys(names(graph.outputs))
        self.instructions = []
        for node in nodes:
            with blamed(node.label):
                self.instructions.append(self._instruction(node, node in lazy, measures, last))
        self.outputs = [(self._slot(each.name), each.dtype) for each in graph.outputs]

    def _is_constant(self, name: str) -> bool:
        return name not in self._slots and name in self._constants

    def _is_folded(self, node: Node) -> bool:
        is_pure = not node.graphs and node.kind != "RandomKey"
        if is_folded := is_pure and all(map(self._is_constant, node.reads())):
            with blamed(node.label):
                self._constants.fold(node, bound(node, self._constants))
        return is_folded

    def _has_subnormal(self, node: Node) -> bool:
        """The kernels would take such a guard for zero, so NumPy must do all the arithmetic."""
        read = filter(self._is_constant, node.inputs) if _defers(node) else ()
        numbers = (self._constants[name] for name in read)
        guards = (x.values() for x in numbers if isinstance(x, Stored) and x.dtype == np.float32)
        return any(0 < abs(x).max(initial=0) < deferred.LEAST_NORMAL for x in guards)

    def _lazy(self, nodes: Sequence[Node], graph: Graph) -> set[Node]:
        """Returns the nodes whose result goes into one chain of elementwise nodes, and no other."""
        chains = defaultdict[str, set[Node | None]](set, {n: {None} for n in names(graph.outputs)})
        lazy = set()
        for node in reversed(nodes):
            ends = chains[node.outputs[0]]
            if len(ends) == 1 and None not in ends and len(node.outputs) == 1 and self._may_defer:
                lazy.add(node)
            end = (next(iter(ends)) if node in lazy else node) if _defers(node) else None
            for name in node.reads():
                chains[name].add(end)
        return lazy

    def _slot(self, name: str, as_stored: bool = False) -> int:
        key = (name, as_stored) if self._is_constant(name) else name
        if key not in self._slots:
            value = self._constants[name] if self._is_constant(name) else None
            if isinstance(value, Stored) and not as_stored and value.size < LARGE_SIZE:
                value = np.asarray(value)
            self._slots[key] = self._count + len(self.start)
            self.start.append(value)
        return self._slots[key]

    def _instruction(
        self, node: Node, is_lazy: bool, measures: set[str], last: dict[str, Any]
    ) -> _Instruction:
        operator = operators.TABLE.get((node.domain, node.kind))
        stored = operator.stored if operator else ()
        captured = [name for name in node.captures() if not self._is_constant(name)]
        slots = [self._slot(name, at in stored) for at, name in enumerate(node.inputs)]
        large = [
            at
            for at, slot in enumerate(slots)
            if slot >= self._count and isinstance(self.start[slot - self._count], Stored)
            if at not in stored
        ]
        captured = captured if operator else []
        if node.graphs and operator:
            call = self._with_bodies(node, captured)
        else:
            call = bound(node, self._constants, _defers(node) and self._may_defer, is_lazy)
        if large:
            call = partial(_unwrapping, call, large)
        elif not node.graphs and node.kind != "RandomKey":
            read = (name for name in node.reads() if not self._is_constant(name))
            if node.kind in ("Shape", "Size") or measures.issuperset(read):
                measures.update(node.outputs)
                call = partial(_remembering, call, node.form, self._results)
        slots += map(self._slot, captured)
        operands = itemgetter(*slots) if len(slots) > 1 else lambda x: [x[at] for at in slots]
        results = [self._slot(name or " unused") for name in node.outputs]
        ends = {name for name in (*node.reads(), *node.makes()) if last[name] is node}
        ends_at = [self._slots[name] for name in ends if name in self._slots]
        return _Instruction(call, operands, results, ends_at, node.label)

    def _with_bodies(self, node: Node, captured: Sequence[str]) -> Call:
        graphs = {name: node.attributes[name] for name in node.graphs}
        inner = {
            name: Interpreter(each.taking(list(map(Info, captured))), self._constants)
            for name, each in graphs.items()
        }
        count, constants = len(node.inputs), self._constants

        def call(*given: Value) -> tuple[Value, ...]:
            def run(name: str, *own: Value) -> list[Value]:
                return inner[name](*own[: len(graphs[name].inputs)], *given[count:])

            bodies = {name: Body(each, partial(run, name)) for name, each in graphs.items()}
            return bound(node, constants, bodies=bodies)(*given[:count])

        return call


@dataclass
class _Context(Context):
    _made: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, make: Callable[..., Any], *operands: Any) -> Any:
        if not all(x is None or isinstance(x, Stored | np.dtype) for x in operands):
            return make(*map(_plain, operands))
        key = make.__code__, *(id(x) if isinstance(x, Stored) else str(x) for x in operands)
        if key not in self._made:
            given = (x.values().astype(x.dtype) if isinstance(x, Stored) else x for x in operands)
            made = deferred.computed(make(*given))
            self._made.setdefault(key, Stored.of(made) if isinstance(made, np.ndarray) else made)
        return self._made[key]


def bound(
    node: Node,
    constants: Constants,
    defers: bool = False,
    is_lazy: bool = False,
    bodies: dict[str, Body] | None = None,
) -> Call:
    """Returns the function of a node's inputs. With `is_lazy`, its result may be Deferred."""
    if (operator := operators.TABLE.get((node.domain, node.kind))) is None:
        apply: Call = _Defined(node, constants)
    else:
        stubs = {n: x for n, x in node.attributes.items() if isinstance(x, Stub)}
        given: dict[str, Any] = {
            name: np.asarray(constants.tensor(stub)) for name, stub in stubs.items()
        }
        if node.kind == "RandomKey":
            given["entropy"] = constants.seed
        context = _Context(node, node.opset)
        apply = operator.bound(node.attributes | given | (bodies or {}), context)

    def finished(*inputs: Value) -> tuple[Value, ...]:
        return tuple(map(_plain, apply(*inputs)))

    def call(*inputs: Value) -> tuple[Value, ...]:
        for x in inputs:
            if precision.is_narrow(x):
                return tuple(precision.in_float32(operator, node, inputs, finished, on_cpu=True))
        results = apply(*map(deferred.deferring, inputs)) if defers else apply(*inputs)
        if len(results) == 1 and type(results[0]) in (kept if is_lazy else (np.ndarray,)):
            return results
        return tuple(map(_plain, results))

    kept = np.ndarray, deferred.Deferred
    return call


def _defers(node: Node) -> bool:
    operator = operators.TABLE.get((node.domain, node.kind))
    return bool(operator and operator.is_elementwise) or node.kind in _DEFERRING


def _plain(x: Value) -> Value:
    return np.asarray(x) if isinstance(x, np.generic | deferred.Deferred | Stored) else x


def _unwrapping(call: Call, positions: Sequence[int], *inputs: Value) -> tuple[Value, ...]:
    """A large constant is asked for anew in each call, since its one copy may have moved."""
    return call(*(np.asarray(x) if at in positions else x for at, x in enumerate(inputs)))


def _remembering(
    call: Call, form: Hashable, results: dict[Hashable, Any], *inputs: Value
) -> tuple[Value, ...]:
    """Equal shapes give the very same arrays, so the layers of a model share their arithmetic."""
    is_measure = form[1] in ("Shape", "Size")  # type: ignore[index]
    key = (form, precision.held(inputs[0]).shape) if is_measure else (form, *map(id, inputs))
    if (found := results.get(key)) is not None:
        return found[0]  # type: ignore[no-any-return]
    made, kept = call(*inputs), () if is_measure else inputs  # whose ids must stay theirs
    if all(x is None or getattr(x, "size", math.inf) <= REMEMBERED_SIZE for x in (*made, *kept)):
        if len(results) >= MAX_REMEMBERED:
            results.clear()
        for each in made:
            if isinstance(each, np.ndarray):
                each.flags.writeable = False
        results[key] = made, kept
    return made


class _Defined:
    """Runs an operator that ONNX defines by others."""

    def __init__(self, node: Node, constants: Constants) -> None:
        self._node = node
        self._interpreter = lru_cache(MAX_DEFINITIONS)(partial(_of_definition, node, constants))
        self._latest: tuple[Any, Any] = None, None

    def __call__(self, *inputs: Value) -> tuple[Value, ...]:
        node, (known, interpreter) = self._node, self._latest
        if (
            types := [(getattr(x, "dtype", None), getattr(x, "shape", None)) for x in inputs]
        ) != known:
            interpreter = self._interpreter(functions.definition(node, inputs))
            self._latest = types, interpreter
        results = iter(
            interpreter(*(x for x, name in zip(inputs, node.inputs, strict=True) if name))
        )
        return tuple(next(results) if name else None for name in node.outputs)


def _of_definition(node: Node, constants: Constants, definition: bytes) -> Interpreter:
    graph, own = functions.standard_body(node, definition)
    return Interpreter(graph, constants.beside(own))
