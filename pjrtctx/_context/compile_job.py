"""A helper process's side of a compile for the CPU, where an abort in XLA costs only the helper."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

from pjrtctx._context import trial
from pjrtctx._context.discovery import make_target
from pjrtctx._runtime.backend import Backend
from pjrtctx._runtime.cache import Cache
from pjrtctx._runtime.linker import Linker
from pjrtctx._types.errors import CompileError
from pjrtctx._types.options import CreateOptions


def compile(
    plugin: str, threads: int, calls: Mapping[str, bool], code: bytes, options: bytes
) -> list[bytes]:
    """Returns the native code, or nothing if the parent must compile the program itself."""
    if (backend := _open(plugin, threads)) is None or Linker(backend).unresolved(calls):
        return []
    program = backend.client.compile(code, options, backend.devices[:1])
    try:
        return [program.serialize()]
    except CompileError:
        return []


@cache
def _open(plugin: str, threads: int) -> Backend | None:
    target = make_target("cpu", Path("/"))
    return trial.attempt(target, plugin, CreateOptions(threads=threads), Cache(False))[1]
