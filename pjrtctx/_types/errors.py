"""Every exception that pjrtctx raises."""

from collections.abc import Sequence
from typing import Any


class Error(Exception):
    """The root of pjrtctx's exceptions. `code` is the plugin's status code, if it gave one."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


class PlatformUnavailable(Error, RuntimeError):
    """A target cannot be opened, or its platform was closed or belongs to a parent process."""


class LoadError(Error, ValueError):
    """A model or its weights cannot be read, or do not belong together."""


class CompileError(Error, RuntimeError, ValueError):
    """A program is invalid, or the plugin cannot compile it."""


class ArgumentError(Error, TypeError, ValueError):
    """An argument has the wrong type, dtype, shape, device or value. Nothing was run."""


class ExecutionError(Error, RuntimeError):
    """A run or a transfer failed."""

    _results: Sequence[Any] = ()  # of a program that failed a check, which may hold donated caches

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.code)


class ExchangeError(ArgumentError, BufferError):
    """An array cannot be shared through DLPack. It is also a BufferError, as DLPack requires."""
