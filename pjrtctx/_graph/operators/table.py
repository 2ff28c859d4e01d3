"""The table of operators, and how a function becomes one.

An operator's positional parameters are its inputs, and its keywords are its attributes. What was
an attribute in an older opset and is an input now therefore needs no code. These are special:

- An input that is annotated `Known` is a NumPy array, or `Symbolic` if it holds sizes that vary.
- One that is annotated `Packable` may be `Stored`, and should only be moved and then multiplied.
- A function that takes `context` gets its node's `Context`.

A function returns a tuple if the operator has several outputs. One that is seldom wanted may be a
function of no arguments.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, wraps
from typing import Any, NamedTuple, TypeVar, cast

from pjrtctx._graph.graph import Graph, Node
from pjrtctx._graph.interface import lax, ranges
from pjrtctx._graph.operators import axes
from pjrtctx._graph.values import Known, Packable, Value
from pjrtctx._kernels.native import INSTRUCTION_SET

F = TypeVar("F", bound=Callable[..., Any])

MICROSOFT, ML = "com.microsoft", "ai.onnx.ml"


class Body(NamedTuple):
    """An attribute that is a graph. `run` takes its inputs and returns its outputs."""

    graph: Graph
    run: Callable[..., list[Value]]


@dataclass
class Context:
    """What an operator can ask about its node, and do beyond computing results.

    This is how it works on real values. A trace has its own kind.
    """

    node: Node
    opset: int
    on_cpu = has_float64 = True
    has_kernels = INSTRUCTION_SET is not None

    def known(self, value: Value) -> Any:
        """Returns a value whose elements the operator must see."""
        return value

    def has_kernel_for(self, x: Value, *dtypes: Any) -> bool:
        """Returns whether `lax.kernel` may be given an array, if its kernel takes these types."""
        return self.has_kernels and x.dtype in dtypes and ranges.padded(x).size > 0

    def require(self, holds: Value, complaint: str) -> None:
        """Makes the run fail unless every element of `holds` is true."""
        if not holds.all():
            raise ValueError(complaint)

    def once(self, make: Callable[..., Any], *operands: Any) -> Any:
        """Returns `make(*operands)`, which need not be made again if those are constants."""
        return make(*operands)

    def scan(self, step: Callable[[Any, Any], Any], states: Any, xs: Any) -> Any:
        """Does what `lax.scan` does, for a step that may make checks."""
        return lax.scan(step, states, xs)


class Operator:
    """A function, and what an executor needs to know to call it.

    Attributes:
        is_elementwise: Whether each result depends only on the elements at the same place.
        is_structural: Whether it only hands its inputs on, which must then stay as they are.
        is_movement: Whether it only rearranges elements, so that narrow floats can stay narrow.
        is_product: Whether it takes narrow floats as they are, and still sums in float32.
    """

    def __init__(self, name: str, function: Callable[..., Any], kind: str | None) -> None:
        self.name, self.function, self.kind = name, function, kind
        self.is_elementwise, self.is_structural = kind == "elementwise", kind == "structural"
        self.is_movement, self.is_product = kind == "movement", kind == "product"

    @cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @cached_property
    def known(self) -> list[int]:
        return self._annotated(Known)

    @cached_property
    def stored(self) -> list[int]:
        return self._annotated(Packable)

    @cached_property
    def _axis_inputs(self) -> list[int]:
        listed = list(self._signature.parameters)
        return [at for at in self.known if listed[at] in ("axis", "axes")]

    def bound(
        self, attributes: Mapping[str, Any], context: Context
    ) -> Callable[..., tuple[Value, ...]]:
        """Returns the function of the node's inputs."""
        function, count = self._with(attributes, context), self._count(context.node)
        check, wanted = axes.checker(self.name, attributes, self._axis_inputs), context.node.outputs

        def call(*inputs: Value) -> tuple[Value, ...]:
            if check:
                check(inputs)
            results = function(*inputs[:count])
            results = results if type(results) is tuple else (results,)
            if len(results) == len(wanted) == 1:
                return results
            if any(wanted[len(results) :]):
                raise ValueError(f"only its first {len(results)} outputs are supported")
            pairs = zip(results, wanted, strict=False)
            return tuple((y() if callable(y) else y) if name else None for y, name in pairs)

        return call

    def objection(self, node: Node) -> str | None:
        """Returns why the node's inputs or attributes are not those that the function takes."""
        try:
            keywords = self._with(node.attributes, None).keywords
            self._signature.bind(*node.inputs[: self._count(node)], **keywords)
        except TypeError as error:
            words = str(error).replace("keyword argument", "attribute")
            words = words.replace("positional argument", "input")
            return f"{self.name} is not supported in this form ({words})"
        return None

    def _annotated(self, annotation: Any) -> list[int]:
        listed = self._signature.parameters.values()
        return [at for at, each in enumerate(listed) if each.annotation == annotation]

    def _with(self, attributes: Mapping[str, Any], context: Context | None) -> "partial[Any]":
        extra = {"context": context} if "context" in self._signature.parameters else {}
        return partial(self.function, **attributes, **extra)

    def _count(self, node: Node) -> int:
        """The inputs that are left out at the end get their defaults."""
        count = len(node.inputs)
        while count and not node.inputs[count - 1] and not self.is_structural:
            count -= 1
        return count


TABLE: dict[tuple[str, str], Operator] = {}
STATIC: dict[tuple[str, str], Operator] = {}  # a trace's forms, where static shapes force others


def operator(names: str, domain: str = "", kind: str | None = None) -> Callable[[F], F]:
    """Enters a function in the table, under each of some names that are separated by spaces."""

    def enter(function: F) -> F:
        TABLE.update({(domain, name): Operator(name, function, kind) for name in names.split()})
        return function

    return enter


def prepared(name: str, domain: str = "") -> Callable[[F], F]:
    """Enters a function that takes a node's attributes, and returns the function of its input."""

    def enter(prepare: F) -> F:
        @wraps(prepare, assigned=["__module__"], updated=[])
        def apply(x: Value, *, context: Context, **attributes: Any) -> Value:
            return context.once(lambda: prepare(**attributes))(x)

        own = list(inspect.signature(apply, follow_wrapped=False).parameters.values())[:2]
        stated = inspect.signature(prepare).parameters.values()
        cast(Any, apply).__signature__ = inspect.Signature([*own, *stated])
        operator(name, domain)(apply)
        return prepare

    return enter


def static(name: str, domain: str = "") -> Callable[[F], F]:
    def enter(function: F) -> F:
        STATIC[domain, name] = Operator(name, function, TABLE[domain, name].kind)
        return function

    return enter


def elementwise(names: str, domain: str = "") -> Callable[[F], F]:
    return operator(names, domain, "elementwise")


def movement(names: str, domain: str = "") -> Callable[[F], F]:
    return operator(names, domain, "movement")


def product(names: str, domain: str = "") -> Callable[[F], F]:
    return operator(names, domain, "product")


def structural(names: str) -> Callable[[F], F]:
    return operator(names, "", "structural")


def require_shape(what: str, value: Value, *shapes: Sequence[int]) -> None:
    """Raises unless an optional input has one of these shapes. NumPy would broadcast it."""
    if value is not None and tuple(value.shape) not in map(tuple, shapes):
        raise ValueError(f"its {what} has the shape {list(value.shape)}, not {list(shapes[0])}")


def require_fit(what: str, value: Value, shape: Sequence[int]) -> None:
    """Raises unless an optional input broadcasts to `shape` without enlarging it."""
    if value is not None:
        pairs = zip(value.shape[::-1], shape[::-1], strict=False)
        if value.ndim > len(shape) or any(own not in (size, 1) for own, size in pairs):
            raise ValueError(f"its {what} of {list(value.shape)} does not fit {list(shape)}")


def refuse(**unsupported: Any) -> None:
    """Refuses a node that gives any of these inputs, or sets any of these attributes."""
    for name, value in unsupported.items():
        if value is not None and not (isinstance(value, int | float | str) and not value):
            raise ValueError(f"its {name} is not supported")
