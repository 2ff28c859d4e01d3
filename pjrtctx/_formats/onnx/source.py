"""`OnnxSource`: a graph, and what a helper process has worked out about it."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from pjrtctx._compiler.spec import Survey
from pjrtctx._formats.onnx.request import Choices
from pjrtctx._formats.onnx.steps import Outline
from pjrtctx._process import helper, records
from pjrtctx._runtime.cache import Cache, digest
from pjrtctx._runtime.source import Recipe
from pjrtctx._types.spec import Shape, TensorSpec

T = TypeVar("T")


class Declared(NamedTuple):
    """An input's or an output's type in ONNX's own words. A size without a name is ""."""

    type: str
    shape: Shape
    denotations: tuple[str, ...]


class About(NamedTuple):
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int


class Description(NamedTuple):
    """What loading needs to know of a graph."""

    inputs: tuple[TensorSpec, ...]  # whose dtype is `object` for text, a sequence or a map
    outputs: tuple[TensorSpec, ...]
    declared: Mapping[str, Declared]  # also for the inputs that have an initializer
    overridable: tuple[str, ...]  # those inputs, unless the file is from when all had to be listed
    metadata: Mapping[str, str]
    about: About
    initializers: tuple[TensorSpec, ...]  # and the Constant nodes that were taken out as tensors
    tensor_names: tuple[str, ...]
    operations: Mapping[str, int]
    producer: str
    obstacle: str | None  # why it cannot run


@dataclass(frozen=True)
class OnnxSource:
    """A skeleton, which lacks its large tensors, or a part of one."""

    skeleton: bytes
    tensor_count: int
    cache: Cache

    @cached_property
    def digest(self) -> str:
        return digest(b"onnx", self.skeleton).hex()

    @cached_property
    def description(self) -> Description:
        return self._remembered(Description, "description:describe", self.tensor_count)

    def outline(self, way: int) -> Outline:
        return self._remembered(Outline, "planner:outline", way)

    def with_inputs(self, names: Sequence[str]) -> bytes:
        key = Cache.key("variant", {"program": self.digest, "inputs": records.encode(names)})
        return self.cache.remember(key, lambda: self.ask("description:with_inputs", names))

    def part(self, graph: str) -> "OnnxSource":
        """Returns the source of one of a step's graphs."""
        return OnnxSource(base64.b64decode(graph), self.tensor_count, self.cache)

    def survey(self) -> Survey:
        return Survey(None, self.description.operations, {}, ())

    def portable(self) -> bytes:
        return self.skeleton

    def ask(self, function: str, *arguments: Any) -> bytes:
        return helper.call(f"{__package__}.{function}", self.skeleton, *arguments)[0]

    def _remembered(self, kind: type[T], function: str, number: int) -> T:
        key = Cache.key(kind.__name__.lower(), {"program": self.digest, "number": str(number)})
        return records.decode(kind, self.cache.remember(key, lambda: self.ask(function, number)))


@dataclass(frozen=True)
class StageSource:
    """A stage's graph, together with the sizes to compile it for."""

    graph: OnnxSource
    choices: Choices

    @cached_property
    def digest(self) -> str:
        return digest(self.graph.digest.encode(), records.encode(self.choices).encode()).hex()

    def recipe(self) -> Recipe:
        front_end = f"{__package__}.lowering:lower"
        return Recipe(front_end, self.graph.skeleton, records.encode(self.choices))
