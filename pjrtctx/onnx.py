"""The interfaces that ONNX programs already use, over pjrtctx. Importing this imports onnx.

`import pjrtctx.onnx as ort` gives `ort.InferenceSession`, as ONNX Runtime has it. The module is
also an `onnx.backend`, with `prepare`, `run_model`, `run_node` and `supports_device`.
"""

import os
import tempfile
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from enum import IntEnum
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx.backend import base

from pjrtctx._context.context import Context
from pjrtctx._formats.onnx.source import OnnxSource
from pjrtctx._model.model import Model
from pjrtctx._model.platform import Platform
from pjrtctx._types.dtypes import Array
from pjrtctx._types.errors import ArgumentError, LoadError, PlatformUnavailable
from pjrtctx._types.options import CreateOptions
from pjrtctx._types.spec import ANY_RANK, TensorSpec

__all__ = [
    "Backend",
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "SessionOptions",
    "get_available_providers",
    "get_device",
    "is_compatible",
    "prepare",
    "run_model",
    "run_node",
    "supports_device",
]

_CPU_PROVIDER = "CPUExecutionProvider"
_PROVIDERS = {
    "cpu": _CPU_PROVIDER,
    "cuda": "CUDAExecutionProvider",
    "rocm": "ROCMExecutionProvider",
}


class SessionOptions(SimpleNamespace):
    """Takes any of ONNX Runtime's options. Only `intra_op_num_threads` has an effect."""

    intra_op_num_threads = 0

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Accepts one of ONNX Runtime's settings, and ignores it."""


class GraphOptimizationLevel(IntEnum):
    """ONNX Runtime's levels, which `SessionOptions` accepts and ignores."""

    ORT_DISABLE_ALL, ORT_ENABLE_BASIC, ORT_ENABLE_EXTENDED, ORT_ENABLE_ALL = 0, 1, 2, 99


class ExecutionMode(IntEnum):
    """ONNX Runtime's modes, which `SessionOptions` accepts and ignores."""

    ORT_SEQUENTIAL, ORT_PARALLEL = 0, 1


class _NodeArg(NamedTuple):
    name: str
    shape: list[int | str | None]
    type: str


class InferenceSession:
    """Runs an ONNX model through the methods of ONNX Runtime's class of the same name.

    Args:
        path_or_bytes: A path, as for `Platform.load`, or a serialized model.
        sess_options: A `SessionOptions`, ours or ONNX Runtime's.
        providers: ONNX Runtime's names. A list of nothing but "CPUExecutionProvider" chooses the
            CPU. Anything else chooses the best device, as `Context.auto_platform` does.
        provider_options: Accepted, and ignored.
        buckets: The only sizes to compile for some dimensions, as for `Platform.load`.
        **kwargs: ONNX Runtime's other keywords, which are ignored.

    Raises:
        LoadError: The model cannot be read, or has operators that are not supported.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: Any = None,
        providers: Sequence[str | tuple[str, Any]] | None = None,
        provider_options: Any = None,
        *,
        buckets: Mapping[str, Iterable[int]] | None = None,
        **kwargs: Any,
    ) -> None:
        names = {each if isinstance(each, str) else each[0] for each in providers or ()}
        threads = max(getattr(sess_options, "intra_op_num_threads", 0), 0) or None
        self._platform = _platform("cpu" if names == {_CPU_PROVIDER} else None, threads)
        self._model = _load(self._platform, path_or_bytes, buckets)
        source = self._model._runner.loader.binding.file.source
        if not isinstance(source, OnnxSource):
            raise LoadError(f"cannot load {path_or_bytes!s:.200}: it is not an ONNX model")
        self._skeleton = source.skeleton

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Array]:
        """Runs the model.

        Args:
            output_names: The outputs to return, or None for all of them.
            input_feed: An array, or nested lists, for each input by name.
            run_options: Accepted, and ignored.

        Returns:
            A list with a NumPy array for each of the outputs.

        Raises:
            ArgumentError: A name is unknown, or an input is missing or does not fit.
            ExecutionError: The run failed.
        """
        names, feed = [spec.name for spec in self._model.outputs], dict(input_feed)
        if unknown := set(output_names or ()).difference(names):
            raise ArgumentError(
                f"the model has no output {min(unknown)!r}; it has {', '.join(names)}"
            )
        for spec in self._model.inputs:
            if isinstance(feed.get(spec.name), list):
                feed[spec.name] = np.array(feed[spec.name], spec.dtype)
        results = _as_tuple(self._model.run(**feed))
        return (
            [results[names.index(name)] for name in output_names] if output_names else list(results)
        )

    def get_inputs(self) -> list[_NodeArg]:
        """Returns the `name`, `shape` and `type` of each input."""
        return self._described(self._model.inputs)

    def get_outputs(self) -> list[_NodeArg]:
        """Returns the `name`, `shape` and `type` of each output."""
        return self._described(self._model.outputs)

    def get_modelmeta(self) -> SimpleNamespace:
        """Returns the model's metadata, with fields such as `custom_metadata_map`."""
        model = onnx.ModelProto.FromString(self._skeleton)
        return SimpleNamespace(
            producer_name=model.producer_name,
            graph_name=model.graph.name,
            graph_description=model.graph.doc_string,
            domain=model.domain,
            description=model.doc_string,
            version=model.model_version,
            custom_metadata_map={each.key: each.value for each in model.metadata_props},
        )

    def get_providers(self) -> list[str]:
        """Returns the name that ONNX Runtime would have for the device in use, then the CPU's."""
        return _providers(self._platform)

    @staticmethod
    def _described(specs: Iterable[TensorSpec]) -> list[_NodeArg]:
        def size(spec: TensorSpec, axis: int, size: int | str) -> int | str | None:
            return (
                size
                if isinstance(size, int)
                else None
                if size == f"{spec.name}_{axis}"
                else str(size)
            )

        return [
            _NodeArg(
                spec.name,
                []
                if spec.shape == ANY_RANK
                else [size(spec, *each) for each in enumerate(spec.shape)],
                f"tensor({onnx.TensorProto.DataType.Name(_number(spec.dtype)).lower()})",
            )
            for spec in specs
        ]


def get_available_providers() -> list[str]:
    """Returns the name that ONNX Runtime would have for the best device here, then the CPU's."""
    return _providers(_platform(None, None))


def get_device() -> str:
    """Returns "CPU", or "GPU" if the machine has any accelerator that works."""
    return "CPU" if _platform(None, None).target == "cpu" else "GPU"


class _Prepared(base.BackendRep):  # type: ignore[misc]
    def __init__(self, model: Model) -> None:
        self._model = model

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
        return _Prepared(_load(_platform(_target(device), None), serialized, kwargs.get("buckets")))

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
            return bool(_platform(_target(device), None))
        return False


prepare, run_model, run_node = Backend.prepare, Backend.run_model, Backend.run_node
is_compatible, supports_device = Backend.is_compatible, Backend.supports_device


@cache
def _platform(target: str | None, threads: int | None) -> Platform:
    """Sessions share a platform, and with it their threads and any weights from the same file."""
    options = CreateOptions(threads=threads)
    return Context().platform(target, options) if target else Context().auto_platform(options)


def _target(device: str) -> str:
    return device.partition(":")[0].lower()


def _providers(platform: Platform) -> list[str]:
    own = _PROVIDERS.get(platform.target, f"{platform.target.upper()}ExecutionProvider")
    return list(dict.fromkeys([own, _CPU_PROVIDER]))


def _load(platform: Platform, source: Any, buckets: Any) -> Model:
    if not isinstance(source, bytes):
        return platform.load(source, buckets=buckets)
    folder = tempfile.TemporaryDirectory(prefix="pjrtctx-")  # weights are read when they are needed
    try:
        (path := Path(folder.name, "model.onnx")).write_bytes(source)
        model = platform.load(path, buckets=buckets)
    except BaseException:
        folder.cleanup()
        raise
    weakref.finalize(model, folder.cleanup)
    return model


def _as_tuple(results: Any) -> tuple[Array, ...]:
    return results if isinstance(results, tuple) else (results,)


def _number(dtype: Any) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(dtype))
