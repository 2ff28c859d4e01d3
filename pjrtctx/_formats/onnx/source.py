"""`OnnxSource`: a graph that is translated to StableHLO at the shapes of each call."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from pjrtctx._compiler.spec import CompileSpec, Lowered, Survey
from pjrtctx._process import records
from pjrtctx._runtime.cache import Cache, digest
from pjrtctx._types.dtypes import DType
from pjrtctx._types.spec import TensorSpec


class Description(NamedTuple):
    """What loading needs to know of a graph."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    initializers: tuple[TensorSpec, ...]  # and the Constant nodes that were taken out as tensors
    tensor_names: tuple[str, ...]
    operations: Mapping[str, int]
    producer: str
    obstacle: str | None  # why it cannot run


@dataclass(frozen=True)
class OnnxSource:
    """The program takes the graph's inputs, and then the tensors that the skeleton lacks."""

    skeleton: bytes
    tensors: tuple[tuple[tuple[int, ...], DType], ...]
    cache: Cache

    @cached_property
    def digest(self) -> str:
        return digest(b"onnx", self.skeleton).hex()

    @cached_property
    def description(self) -> Description:
        def work_out() -> bytes:
            from pjrtctx._formats.onnx import description

            return records.encode(description.describe(self.skeleton, len(self.tensors))).encode()

        key = Cache.key("description", {"program": self.digest})
        return records.decode(Description, self.cache.remember(key, work_out))

    def lower(self, spec: CompileSpec) -> Lowered:
        from pjrtctx._formats.onnx import lowering

        return lowering.lower(self, spec)

    def survey(self) -> Survey:
        return Survey(None, self.description.operations, {}, ())

    def portable(self) -> bytes:
        return self.skeleton
