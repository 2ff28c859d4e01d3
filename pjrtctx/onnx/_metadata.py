"""What a session says of its model's inputs and outputs."""

from collections.abc import Callable, Mapping
from functools import cached_property
from types import SimpleNamespace

from pjrtctx._formats.onnx import variants
from pjrtctx._formats.onnx.source import OnnxSource
from pjrtctx._types.spec import Shape

Sizes = list[int | str | None]


class NodeArg:
    """An input or an output, with its `name`, `type` and `shape`."""

    def __init__(self, name: str, shape: Sizes | Callable[[], Sizes], type: str) -> None:
        self.name, self._shape, self.type = name, shape, type

    @property
    def shape(self) -> Sizes:
        """A size that varies has its name, or else None. ONNX infers what it can of an output's."""
        return self._shape() if callable(self._shape) else list(self._shape)

    def __reduce__(self) -> tuple[type, tuple[str, Sizes, str]]:
        return NodeArg, (self.name, self.shape, self.type)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NodeArg) and self.__reduce__() == other.__reduce__()

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


class ModelMetadata(SimpleNamespace):
    """What a model says of itself, in fields such as `custom_metadata_map`."""


class Signature:
    """A model's inputs and outputs, with the sizes that a session's options have fixed."""

    def __init__(
        self, source: OnnxSource, by_name: Mapping[str, int], by_denotation: Mapping[str, int]
    ) -> None:
        self._source, self._declared = source, source.description.declared
        self._by_name, self._by_denotation = dict(by_name), dict(by_denotation)

    def input(self, name: str) -> NodeArg:
        return NodeArg(
            name, self._sizes(name, self._declared[name].shape), self._declared[name].type
        )

    def output(self, name: str) -> NodeArg:
        """Inference imports onnx, so it waits until someone asks for a shape that needs it."""
        declared = self.input(name)
        if all(isinstance(n, int) for n in declared.shape):
            return declared

        def shape() -> Sizes:
            return self._sizes(name, self._inferred.get(name, self._declared[name].shape))

        return NodeArg(name, shape, declared.type)

    @cached_property
    def _inferred(self) -> dict[str, Shape]:
        inputs = {
            each.name: self.input(each.name).shape for each in self._source.description.inputs
        }
        return variants.output_shapes(self._source.skeleton, inputs)

    def _sizes(self, name: str, shape: Shape) -> Sizes:
        fixed = (self._by_denotation.get(x.lower()) for x in self._declared[name].denotations)
        return [
            n if isinstance(n, int) else self._by_name.get(n, size or n or None)
            for n, size in zip(shape, fixed, strict=True)
        ]
