"""Raises pjrtctx's errors so that `except` clauses for ONNX Runtime's classes catch them too."""

import copyreg
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, cast

from pjrtctx._types.errors import ArgumentError, Error, LoadError, PlatformUnavailable

_NAMES = """
    EPFail EngineError Fail InvalidArgument InvalidGraph InvalidProtobuf ModelLoadCanceled
    ModelLoaded ModelRequiresCompilation NoModel NoSuchFile NotFound NotImplemented RuntimeException
"""
CLASSES: dict[str, type] = {name: type(name, (Exception,), {}) for name in _NAMES.split()}
globals().update(CLASSES)  # where pickle looks for them


@contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except Error as error:
        if isinstance(type(error), _Joined):
            raise
        both = _class_for(type(error), _counterparts(error))(str(error), error.code)
        vars(both).update(vars(error))
        raise both.with_traceback(error.__traceback__) from error.__cause__


def _counterparts(error: Error) -> tuple[str, ...]:
    """ONNX Runtime's choice often depends on the kernel that failed, so one may need several."""
    if isinstance(error, LoadError):
        if isinstance(error.__cause__ or error.__context__, FileNotFoundError):
            return "NoSuchFile", "Fail"
        is_readable = error.code == "UNIMPLEMENTED"
        return "Fail", "InvalidGraph", "NotImplemented", *["InvalidProtobuf"] * (not is_readable)
    if isinstance(error, PlatformUnavailable):
        return "EPFail", "Fail"
    if isinstance(error, ArgumentError):
        return ("InvalidArgument",)
    return "Fail", "InvalidArgument", "RuntimeException"


class _Joined(type):
    """The type of our made-up classes, which pickle cannot find by their names."""

    recipe: Any


def _class_for(own: type[Error], names: tuple[str, ...]) -> type[Error]:
    real = sys.modules.get("onnxruntime.capi.onnxruntime_pybind11_state")
    bases = [*map(CLASSES.get, names), *(getattr(real, name) for name in names if real)]
    return _joined(cast(type, own), names, *dict.fromkeys(bases))


@cache
def _joined(own: type[Error], names: tuple[str, ...], *others: type) -> type[Error]:
    members = {"__module__": own.__module__, "recipe": (own, names)}
    return cast(type[Error], _Joined(own.__name__, (own, *others), members))


copyreg.pickle(_Joined, lambda kind: (cast(Any, _class_for), kind.recipe))
