"""Puts pjrtctx where programs look for ONNX Runtime."""

import importlib.util
import os
import sys
from collections.abc import Mapping
from functools import cache, partial
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from pjrtctx._targets.system import import_folders
from pjrtctx._types.errors import ArgumentError
from pjrtctx.onnx import _errors, _providers

NAME = "onnxruntime"
_BACKEND = ("Backend", "is_compatible", "prepare", "run_model", "run_node", "supports_device")


def install(target: str | None = None) -> None:
    """Makes `import onnxruntime` give pjrtctx, in this process and in those of `multiprocessing`.

    If ONNX Runtime is installed, its tools, such as `onnxruntime.quantization`, still import.

    Args:
        target: Where every session runs, such as "cuda", or "auto" for the best device. This
            overrides the providers that a library asks for, which is often just the CPU.

    Raises:
        ArgumentError: onnxruntime has already been imported.
        PlatformUnavailable: This machine cannot run that target.
    """
    import pjrtctx.onnx as own

    if NAME in sys.modules and not hasattr(sys.modules[NAME], "_is_pjrtctx"):
        raise ArgumentError(
            "onnxruntime has already been imported, and libraries may hold on to it. Call "
            "pjrtctx.onnx.install() before any import of it, or use python -m pjrtctx.onnx"
        )
    _providers.override(target)
    if NAME in sys.modules:
        return
    _pass_on_to_children()
    real = PathFinder.find_spec(NAME)
    folders = list(real.submodule_search_locations or ()) if real else []
    inner = [str(Path(each, "capi")) for each in folders]
    names = {name: getattr(own, name) for name in own.__all__ if name not in _BACKEND}
    state = {**names, **_errors.CLASSES, "__getattr__": partial(_from_extension, tuple(inner))}
    _add(NAME, {**names, "__version__": own.__version__, "_is_pjrtctx": True}, folders)
    _add(f"{NAME}.backend", {"__getattr__": own.__getattr__})
    _add(f"{NAME}.capi", {}, inner)
    for each in ("onnxruntime_pybind11_state", "_pybind_state", "onnxruntime_inference_collection"):
        _add(f"{NAME}.capi.{each}", state)
    if not real:
        from pjrtctx.onnx._listing import Listing

        sys.meta_path.append(Listing(NAME, own.__version__))


class _Installer:
    """Installs pjrtctx in the process that unpickles it."""

    def __reduce__(self) -> tuple[Any, ...]:
        code = "import sys; sys.path[:] = path; import pjrtctx.onnx; pjrtctx.onnx.install(target)"
        path = list(map(str, import_folders()))
        return exec, (code, {"path": path, "target": next(iter(_providers._overrides), None)})


def _pass_on_to_children() -> None:
    """A spawned child reads its preparation data before it imports any of the user's code."""
    from multiprocessing import spawn

    usual = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: {**usual(name), "pjrtctx": _Installer()}


def _add(name: str, contents: Mapping[str, Any], folders: list[str] | None = None) -> None:
    spec = ModuleSpec(name, None, is_package=folders is not None)
    spec.submodule_search_locations = folders
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    vars(module).update(contents, __file__=__file__)
    parent, _, last = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], last, module)


def _from_extension(folders: tuple[str, ...], name: str) -> Any:
    """The quantisers need a few functions of the real extension."""
    return getattr(None if name.startswith("_") else _extension(folders), name)


@cache
def _extension(folders: tuple[str, ...]) -> ModuleType | None:
    spec = PathFinder.find_spec("onnxruntime_pybind11_state", folders)
    if spec is None or spec.loader is None:
        return None
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module
