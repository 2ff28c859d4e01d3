"""`OnnxSource`: a skeleton, which lacks its large tensors, and the graph that it holds."""

from dataclasses import dataclass
from functools import cached_property

from pjrtctx._compiler.spec import Survey
from pjrtctx._formats.onnx.description import describe
from pjrtctx._graph import messages, passes
from pjrtctx._graph.graph import Model
from pjrtctx._graph.planning.request import Choices
from pjrtctx._process import collector, records
from pjrtctx._runtime.cache import digest
from pjrtctx._runtime.source import Recipe


class OnnxSource:
    @collector.paused()
    def __init__(self, skeleton: bytes, tensor_count: int) -> None:
        self.skeleton = skeleton
        self.description, self._graph, self._constants = describe(
            messages.parse(skeleton), tensor_count
        )

    @cached_property
    def model(self) -> Model:
        return passes.prepared(self._graph, self._constants)

    @cached_property
    def digest(self) -> str:
        return digest(b"onnx", self.skeleton).hex()

    def survey(self) -> Survey:
        return Survey(None, self.description.operations, {}, ())

    def portable(self) -> bytes:
        return self.skeleton


@dataclass(frozen=True)
class StageSource:
    """A model, together with one of its stages and the sizes to compile that for."""

    graph: OnnxSource
    choices: Choices

    @cached_property
    def digest(self) -> str:
        return digest(self.graph.digest.encode(), records.encode(self.choices).encode()).hex()

    def recipe(self) -> Recipe:
        front_end = "pjrtctx._graph.traced.lowering:lower"
        return Recipe(front_end, self.graph.skeleton, records.encode(self.choices))
