"""`Source`: a program in any format, and the implementation for one that is already StableHLO."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, TypeVar

from pjrtctx._compiler.spec import CompileSpec, Lowered, Survey
from pjrtctx._process import records
from pjrtctx._runtime.cache import Cache, digest
from pjrtctx._types.spec import Signature

T = TypeVar("T")


class Source(Protocol):
    @property
    def digest(self) -> str:
        """Differs between any two sources that lower differently."""

    def lower(self, spec: CompileSpec) -> Lowered:
        """Returns StableHLO. It runs only on a cache miss, so it may import what is slow."""

    def survey(self) -> Survey:
        """Describes the program without compiling it."""

    def portable(self) -> bytes:
        """Returns the program as a bundle stores it."""


@dataclass(frozen=True)
class StableHloSource:
    code: str | bytes  # text or bytecode
    cache: Cache  # which remembers what parsing has found, so that a warm start needs no jaxlib
    function: str | None = None
    platform_index: int | None = None

    @cached_property
    def digest(self) -> str:
        code = self.code.encode(errors="surrogatepass") if isinstance(self.code, str) else self.code
        choices = repr([type(self.code).__name__, self.function, self.platform_index])
        return digest(choices.encode(), code).hex()

    def lower(self, spec: CompileSpec) -> Lowered:
        return self._screened._replace(shapes=spec.shapes)

    def signature(self) -> Signature:
        return self._remembered("signature", Signature)

    def survey(self) -> Survey:
        return self._remembered("contents", Survey)

    def portable(self) -> bytes:
        program = self._screened
        from pjrtctx._compiler import survey

        return survey.portable(program)

    @cached_property
    def _screened(self) -> Lowered:
        """The code, once it is known not to crash jaxlib's reader."""
        if isinstance(self.code, bytes):
            from pjrtctx._compiler.screen import screen

            screen(self.code)
        return Lowered(self.code, self.function, self.platform_index)

    def _remembered(self, question: str, kind: type[T]) -> T:
        def work_out() -> bytes:
            program = self._screened
            from pjrtctx._compiler import survey

            return records.encode(getattr(survey, question)(program)).encode()

        key = Cache.key(question, {"program": self.digest})
        return records.decode(kind, self.cache.remember(key, work_out))
