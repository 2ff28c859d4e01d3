"""pjrtctx as an `onnx.backend`."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from pjrtctx._types.dtypes import Array
from pjrtctx._types.errors import ArgumentError, PlatformUnavailable
from pjrtctx._types.options import CompileOptions
from pjrtctx.onnx import _providers
from pjrtctx.onnx._session import InferenceSession


class _OnTarget(InferenceSession):
    def _place(self, providers: Any, options: Any) -> None:
        platform = _providers.platform(providers, None)
        self._placement = _providers.Placement(platform, platform.devices[0], CompileOptions(), {})
        self._variants = {}


class _Prepared(base.BackendRep):  # type: ignore[misc]
    def __init__(self, session: InferenceSession) -> None:
        self._session, self._model = session, session._model

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Array, ...]:
        if isinstance(inputs, Mapping):
            results = self._model.run(**inputs)
        else:
            results = self._model.run(*(inputs if isinstance(inputs, list | tuple) else [inputs]))
        names = [spec.name for spec in self._model.outputs]
        named: tuple[Array, ...] = base.namedtupledict("Outputs", names)(*_as_tuple(results))
        return named


class Backend(base.Backend):  # type: ignore[misc]
    """pjrtctx as an `onnx.backend`. A device is "CPU", "CUDA", "ROCM", "TPU" or "NEURON"."""

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **kwargs: Any) -> _Prepared:
        """Loads a ModelProto, and returns an object whose `run(inputs)` gives a tuple of arrays."""
        serialized = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
        return _Prepared(
            _OnTarget(serialized, None, _target(device), buckets=kwargs.get("buckets"))
        )

    @classmethod
    def run_node(
        cls, node: Any, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Array, ...]:
        """Runs one NodeProto on a list of arrays. `opset_version` defaults to the newest."""
        feed = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        typed = [
            onnx.helper.make_tensor_value_info(n, _number(a.dtype), a.shape)
            for n, a in feed.items()
        ]
        outputs = [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name]
        version = kwargs.get("opset_version", 1 if node.domain else onnx.defs.onnx_opset_version())
        graph = onnx.helper.make_graph([node], "node", typed, outputs)
        model = onnx.helper.make_model(
            graph, opset_imports=[onnx.helper.make_opsetid(node.domain, version)]
        )
        return cls.prepare(model, device).run(feed)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Returns whether this machine has such a device, and a plugin that works for it."""
        with suppress(PlatformUnavailable, ArgumentError):
            return bool(_providers.platform(_target(device), None))
        return False


prepare, run_model, run_node = Backend.prepare, Backend.run_model, Backend.run_node
is_compatible, supports_device = Backend.is_compatible, Backend.supports_device


def _target(device: str) -> str:
    return device.partition(":")[0].lower()


def _as_tuple(results: Any) -> tuple[Array, ...]:
    return results if isinstance(results, tuple) else (results,)


def _number(dtype: Any) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(dtype))
