"""The table of operators, and how a function becomes one.

An operator's positional parameters are its inputs, and its keywords are its attributes. What was
an attribute in an older opset and is an input now therefore needs no code. These are special:

- An input that is annotated `Known` is a NumPy array, or `Symbolic` if it holds sizes that vary.
- A function that takes `xp` gets NumPy when its inputs are known, and `ranges.jnp` otherwise.
- A function that takes `context` gets its node's `Context`.

A function returns a tuple if the operator has several outputs.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from pjrtctx._formats.onnx.operators import axes
from pjrtctx._formats.onnx.values import Known, Value

if TYPE_CHECKING:
    from pjrtctx._formats.onnx.translator import Context as Context
else:
    Context = Any

F = TypeVar("F", bound=Callable[..., Any])

MICROSOFT = "com.microsoft"


class Operator:
    """A function, and what the translator needs to know to call it.

    Attributes:
        is_elementwise: Whether each result depends only on the elements at the same place.
        is_structural: Whether it only hands its inputs on, which must then stay as they are.
        is_movement: Whether it only rearranges elements, so that narrow floats can stay narrow.
        is_product: Whether it takes narrow floats as they are, and still sums in float32.
    """

    def __init__(self, name: str, function: Callable[..., Any], kind: str | None) -> None:
        self.name, self._function = name, function
        self.is_elementwise, self.is_structural = kind == "elementwise", kind == "structural"
        self.is_movement, self.is_product = kind == "movement", kind == "product"
        self._signature = inspect.signature(function)
        listed = self._signature.parameters
        self.known = [at for at, each in enumerate(listed.values()) if each.annotation == Known]
        self._axis_inputs = [at for at, name in enumerate(listed) if name in ("axis", "axes")]
        self._axis_inputs = [at for at in self._axis_inputs if at in self.known]
        self.folds, self._takes_context = "xp" in listed, "context" in listed

    def __call__(
        self, inputs: Sequence[Value], attributes: Mapping[str, Any], context: Any, xp: Any
    ) -> tuple[Value, ...]:
        given = list(inputs)
        while given and given[-1] is None and not self.is_structural:
            given.pop()
        axes.check(self.name, given, attributes, self._axis_inputs)
        results = self._function(*given, **attributes, **self._extras(context, xp))
        return results if isinstance(results, tuple) else (results,)

    def objection(self, node: Any) -> str | None:
        """Returns why the node's inputs or attributes are not those that the function takes."""
        inputs = list(node.input)
        while inputs and not inputs[-1] and not self.is_structural:
            inputs.pop()
        attributes = {each.name: None for each in node.attribute}
        try:
            self._signature.bind(*inputs, **attributes, **self._extras(None, None))
        except TypeError as error:
            words = str(error).replace("keyword argument", "attribute")
            words = words.replace("positional argument", "input")
            return f"{self.name} is not supported in this form ({words})"
        return None

    def _extras(self, context: Any, xp: Any) -> dict[str, Any]:
        return ({"xp": xp} if self.folds else {}) | (
            {"context": context} if self._takes_context else {}
        )


TABLE: dict[tuple[str, str], Operator] = {}


def operator(names: str, domain: str = "", kind: str | None = None) -> Callable[[F], F]:
    """Enters a function in the table, under each of some names that are separated by spaces."""

    def enter(function: F) -> F:
        TABLE.update({(domain, name): Operator(name, function, kind) for name in names.split()})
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
