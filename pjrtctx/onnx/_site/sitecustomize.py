"""Installs pjrtctx when onnxruntime is first imported. Any version of Python may run this."""

import importlib.machinery
import importlib.util
import os
import sys

NAME = "onnxruntime"


class _Finder:
    def find_spec(self, name: str, *_: object) -> "importlib.machinery.ModuleSpec | None":
        if name != NAME or not importlib.util.find_spec("pjrtctx"):
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: object) -> None:
        del sys.modules[NAME]  # an import returns whatever is there afterwards
        install = importlib.import_module("pjrtctx.onnx").install
        install(os.environ.get("PJRTCTX_ONNX_TARGET") or None)


def _run_the_one_that_this_hides() -> None:
    own = os.path.dirname(__file__)  # noqa: PTH120 (pathlib would slow every start)
    spec = importlib.machinery.PathFinder.find_spec(__name__, [x for x in sys.path if x != own])
    if spec and spec.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder())
    _run_the_one_that_this_hides()
