"""Raises pjrtctx's errors so that `except` clauses for ONNX Runtime's classes catch them too."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import cast

from pjrtctx._types.errors import ArgumentError, Error, LoadError, PlatformUnavailable

_NAMES = """
    EPFail EngineError Fail InvalidArgument InvalidGraph InvalidProtobuf ModelLoadCanceled
    ModelLoaded ModelRequiresCompilation NoModel NoSuchFile NotFound NotImplemented RuntimeException
"""
CLASSES: dict[str, type] = {name: type(name, (Exception,), {}) for name in _NAMES.split()}


@contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except Error as error:
        real = sys.modules.get("onnxruntime.capi.onnxruntime_pybind11_state")
        names = _counterparts(error)
        bases = [*map(CLASSES.get, names), *(getattr(real, name) for name in names if real)]
        both = _joined(cast(type, type(error)), *dict.fromkeys(bases))(str(error), error.code)
        raise both.with_traceback(error.__traceback__) from error.__cause__


def _counterparts(error: Error) -> tuple[str, ...]:
    """ONNX Runtime's choice often depends on the kernel that failed, so one may need several."""
    if isinstance(error, LoadError):
        if isinstance(error.__cause__ or error.__context__, FileNotFoundError):
            return "NoSuchFile", "Fail"
        return "Fail", "InvalidGraph", "InvalidProtobuf", "NotImplemented"
    if isinstance(error, PlatformUnavailable):
        return "EPFail", "Fail"
    if isinstance(error, ArgumentError):
        return ("InvalidArgument",)
    return "Fail", "InvalidArgument", "RuntimeException"


@cache
def _joined(own: type[Error], *others: type) -> type[Error]:
    def reduce(error: Error) -> tuple[type, tuple[object, ...]]:
        return own, (str(error), error.code)

    return type(own.__name__, (own, *others), {"__module__": own.__module__, "__reduce__": reduce})
