"""Native XLA FFI handlers, and the memory that a Python one is given."""

import ctypes
from collections.abc import Sequence
from typing import Any

from pjrtctx._drivers import _native
from pjrtctx._drivers._native import forwarding_handler, python_handler
from pjrtctx._types.dtypes import Array
from pjrtctx._types.errors import ArgumentError
from pjrtctx._types.spec import TensorSpec

__all__ = ["Copier", "address_of", "forwarding_handler", "python_handler"]

FIRST_PAGE = 4096  # where no code is


class Copier:
    """Moves a custom call's arrays to and from Python. As it stands, for host memory."""

    on_stream = False  # whether it needs XLA's stream

    def reserve(self, ordinals: Sequence[int]) -> None:
        """Gets ready for the callbacks of a run that is about to start on these devices."""

    def release(self, ordinals: Sequence[int]) -> None:
        """Undoes `reserve`, when that run has ended."""

    def read(
        self, stream: int, sources: tuple[int, ...], specs: tuple[TensorSpec, ...]
    ) -> list[Array]:
        return _native.read_memory(sources, specs)

    def write(self, stream: int, destinations: tuple[int, ...], arrays: list[Array]) -> None:
        _native.write_memory(destinations, arrays)


def address_of(handler: Any) -> int:
    """Of a capsule, a ctypes function or an integer."""
    if type(handler).__name__ == "PyCapsule":
        text, capsule, python = ctypes.c_char_p, ctypes.py_object, ctypes.pythonapi
        name = ctypes.PYFUNCTYPE(text, capsule)(("PyCapsule_GetName", python))
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, capsule, text)(
            ("PyCapsule_GetPointer", python)
        )
        handler = pointer(handler, name(handler))
    elif hasattr(handler, "argtypes"):
        handler = ctypes.cast(handler, ctypes.c_void_p).value
    if type(handler) is not int or not FIRST_PAGE <= handler < 2**63:
        raise ArgumentError(
            f"an FFI handler is a capsule, a ctypes function or an address, not {handler!r:.60}; "
            "a Python function goes in callbacks="
        )
    return handler
