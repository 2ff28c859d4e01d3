"""ONNX Runtime's options. Those that only tune it are accepted, and have no effect."""

from collections.abc import Sequence
from enum import IntEnum
from types import SimpleNamespace
from typing import Any, TypeVar

from pjrtctx._types.errors import ArgumentError

T = TypeVar("T")


class GraphOptimizationLevel(IntEnum):
    """ONNX Runtime's levels, which `SessionOptions` accepts and ignores."""

    ORT_DISABLE_ALL, ORT_ENABLE_BASIC, ORT_ENABLE_EXTENDED, ORT_ENABLE_LAYOUT = 0, 1, 2, 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    """ONNX Runtime's modes, which `SessionOptions` accepts and ignores."""

    ORT_SEQUENTIAL, ORT_PARALLEL = 0, 1


class ExecutionOrder(IntEnum):
    """ONNX Runtime's orders, which `SessionOptions` accepts and ignores."""

    DEFAULT, PRIORITY_BASED, MEMORY_EFFICIENT = 0, 1, 2


class SessionOptions(SimpleNamespace):
    """Takes any of ONNX Runtime's attributes.

    `intra_op_num_threads` sets the CPU's threads, and `optimized_model_filepath` gets the model as
    it is. With `use_deterministic_compute`, equal inputs give equal bits throughout a process.
    The others only tune ONNX Runtime, and have no effect.
    """

    intra_op_num_threads = inter_op_num_threads = log_verbosity_level = 0
    enable_cpu_mem_arena = enable_mem_pattern = enable_mem_reuse = use_per_session_threads = True
    enable_profiling = use_deterministic_compute = False
    execution_mode, execution_order = ExecutionMode.ORT_SEQUENTIAL, ExecutionOrder.DEFAULT
    graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL
    log_severity_level, logid, optimized_model_filepath = -1, "", ""
    profile_file_prefix = "onnxruntime_profile_"

    def _own(self, kind: str) -> dict[str, Any]:
        settings: dict[str, Any] = vars(self).setdefault(f"_{kind}", {})
        return settings

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Stores a setting. Only the folder for external data has an effect."""
        self._own("entries")[key] = value

    def get_session_config_entry(self, key: str) -> str:
        """Returns a stored setting, or raises RuntimeError."""
        return _entry(self._own("entries"), key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Fixes the size of the inputs' dimensions that have this name."""
        self._own("by_name")[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """Fixes the size of the inputs' dimensions that have this denotation."""
        self._own("by_denotation")[denotation.lower()] = size

    def add_initializer(self, name: str, ort_value: Any) -> None:
        """Uses this OrtValue in the place of the model's initializer of that name."""
        self._own("initializers")[name] = ort_value.numpy()

    def add_external_initializers(self, names: Sequence[str], ort_values: Sequence[Any]) -> None:
        """Does what `add_initializer` does, for several."""
        for pair in zip(names, ort_values, strict=True):
            self.add_initializer(*pair)

    def has_providers(self) -> bool:
        """Returns False, since providers are given to the session itself."""
        return False

    def register_custom_ops_library(self, path: str) -> None:
        """Accepts a library without loading it. A model that needs its operators is refused."""


class RunOptions(SimpleNamespace):
    """Takes any of ONNX Runtime's attributes. Once `terminate` is set, no further run starts."""

    terminate = only_execute_path_to_fetches = False
    log_severity_level, log_verbosity_level, logid = -1, 0, ""

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Stores a setting, which has no effect."""
        vars(self).setdefault("_entries", {})[key] = value

    def get_run_config_entry(self, key: str) -> str:
        """Returns a stored setting, or raises RuntimeError."""
        return _entry(vars(self).get("_entries", {}), key)

    def add_active_adapter(self, adapter: Any) -> None:
        """Raises ArgumentError, because an adapter would change the results."""
        raise ArgumentError("LoRA adapters are not supported; feed the adapter's tensors as inputs")


def require_own(options: Any, kind: type[T]) -> T:
    """ONNX Runtime's own objects hide initializers and adapters, which would change results."""
    if not isinstance(options, kind):
        given = f"{type(options).__module__}.{type(options).__name__}"
        raise ArgumentError(
            f"the options must be a pjrtctx.onnx.{kind.__name__}, not {given}, whose contents "
            "pjrtctx cannot read"
        )
    return options


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeError(f"the options have no entry {key!r}")
    return entries[key]


def set_seed(seed: int) -> None:
    """Makes later sessions' random operators repeatable, unless they have their own seeds."""
    from pjrtctx._graph.operators import random

    random.set_seed(seed)
