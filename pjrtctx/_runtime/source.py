"""`Source`: a program in any format, and the implementation for one that is already StableHLO."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol, TypeVar

from pjrtctx._compiler.spec import Entry, Survey
from pjrtctx._process import helper, records
from pjrtctx._runtime.cache import Cache, digest
from pjrtctx._types.errors import CompileError
from pjrtctx._types.spec import Signature

T = TypeVar("T")
JOBS = "pjrtctx._compiler.jobs"


class Recipe(NamedTuple):
    """How a helper process gets StableHLO: it calls `front_end(program, choices, spec)`."""

    front_end: str
    program: bytes
    choices: str = ""


class Compilable(Protocol):
    @property
    def digest(self) -> str:
        """Differs between any two sources that lower differently."""

    def recipe(self) -> Recipe:
        """Returns how to lower the program. It is called only on a cache miss."""


class Source(Protocol):
    @property
    def digest(self) -> str:
        """Differs between any two programs."""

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
    _verdicts: list[bool] = field(default_factory=list, init=False, compare=False)

    @cached_property
    def digest(self) -> str:
        return digest(records.encode(self.entry).encode(), self._encoded()).hex()

    def recipe(self) -> Recipe:
        return Recipe(f"{JOBS}:as_it_is", self._screened(), records.encode(self.entry))

    def through(self, front_end: str, choices: str) -> Compilable:
        """Returns the source that another front end makes of this one."""
        return _Rewritten(self, front_end, choices)

    def signature(self) -> Signature:
        return self._remembered("signature", Signature)

    def survey(self) -> Survey:
        return self._remembered("contents", Survey)

    def exact_operations(self) -> tuple[str, ...]:
        """Returns the operations that have a symbolic size, and no rule for one that varies."""
        job = "pjrtctx._graph.stablehlo.lowering:exact_operations"
        return records.decode(tuple[str, ...], helper.call(job, self._screened(), self.entry)[0])

    def portable(self) -> bytes:
        return self._ask("portable")

    @property
    def entry(self) -> Entry:
        return Entry(isinstance(self.code, str), self.function, self.platform_index)

    def _encoded(self) -> bytes:
        return self.code.encode(errors="surrogatepass") if isinstance(self.code, str) else self.code

    def _screened(self) -> bytes:
        if not self._is_readable():
            raise CompileError(
                "the StableHLO bytecode is damaged, so badly that jaxlib's reader crashes on it. "
                "Download or export the model again"
            )
        return self._encoded()

    def _is_readable(self) -> bool:
        # Python 3.11's cached_property would hold a lock, which a forked child might inherit.
        if not self._verdicts and isinstance(self.code, bytes):
            try:
                self._verdicts.append(not helper.call(f"{JOBS}:screen", self.code))
            except helper.Crashed:
                self._verdicts.append(False)
        return all(self._verdicts)

    def _ask(self, question: str) -> bytes:
        return helper.call(f"{JOBS}:ask", question, self._screened(), self.entry)[0]

    def _remembered(self, question: str, kind: type[T]) -> T:
        key = Cache.key(question, {"program": self.digest})
        return records.decode(kind, self.cache.remember(key, lambda: self._ask(question)))


@dataclass(frozen=True)
class _Rewritten:
    source: StableHloSource
    front_end: str
    choices: str

    @cached_property
    def digest(self) -> str:
        return digest(*map(str.encode, (self.source.digest, self.front_end, self.choices))).hex()

    def recipe(self) -> Recipe:
        return Recipe(self.front_end, self.source.recipe().program, self.choices)
