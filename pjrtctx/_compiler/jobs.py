"""What a helper process does with StableHLO. Each function returns the frames of its answer."""

import faulthandler
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from pjrtctx._compiler import pipeline, survey
from pjrtctx._compiler.ir import mlir
from pjrtctx._compiler.ir.parse import parse
from pjrtctx._compiler.legalize import custom_calls
from pjrtctx._compiler.spec import CompileSpec, Entry, Lowered
from pjrtctx._process import helper, records
from pjrtctx._types.errors import CompileError

PATIENCE_SECONDS, BYTES_PER_SECOND = 60, 10**6


def build(
    front_end: str, program: bytes, choices: str, spec: CompileSpec, dump_to: str | None
) -> list[Any]:
    """Lowers a program with the function that `front_end` names, and runs the passes on it."""
    code = helper.find(front_end)(program, choices, spec)
    info, programs, constants = pipeline.run(code, spec, Path(dump_to) if dump_to else None)
    return [info, *programs, *constants]


def as_it_is(program: bytes, choices: str, spec: CompileSpec) -> Lowered:
    """The front end of a program that is StableHLO already."""
    return lowered(program, records.decode(Entry, choices))._replace(shapes=spec.shapes)


def ask(question: str, program: bytes, entry: Entry) -> list[Any]:
    """Calls one of the functions of `survey`."""
    return [getattr(survey, question)(lowered(program, entry))]


def lone_call(name: str, version: str | None) -> list[bytes]:
    return [custom_calls.lone_call(name, version)]


def screen(bytecode: bytes) -> list[bytes]:
    """Reads bytecode, which crashes or hangs this process if it is badly damaged."""
    if helper.is_helper():
        # An ordinary error is no crash: the next job will meet the same one, and explain it.
        with _limited(len(bytecode)), suppress(CompileError), mlir.new_context():
            parse(bytecode)
    return []


@contextmanager
def _limited(size: int) -> Iterator[None]:
    """A damaged length must not use up the machine's memory, or take for ever."""
    with ExitStack() as stack:
        faulthandler.dump_traceback_later(PATIENCE_SECONDS + size / BYTES_PER_SECOND, exit=True)
        stack.callback(faulthandler.cancel_dump_traceback_later)
        if sys.platform == "linux":
            import resource

            used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
            _, hard = before = resource.getrlimit(resource.RLIMIT_DATA)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            with suppress(ValueError):  # the user's own limit is lower
                resource.setrlimit(resource.RLIMIT_DATA, (used + 2**31 + 100 * size, hard))
            stack.callback(resource.setrlimit, resource.RLIMIT_DATA, before)
        try:
            yield
        except MemoryError:
            sys.exit(2)


def lowered(program: bytes, entry: Entry) -> Lowered:
    code = program.decode(errors="surrogatepass") if entry.is_text else program
    return Lowered(code, entry.function, entry.platform_index)
