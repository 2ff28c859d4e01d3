"""A program as the user gave it, and what can be learnt of it without a device."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from pjrtctx import _records as records
from pjrtctx._compiler.spec import Survey
from pjrtctx._runtime.cache import Cache, digest
from pjrtctx._spec import Signature

T = TypeVar("T")


@dataclass(frozen=True)
class Source:
    code: str | bytes  # StableHLO text or bytecode
    native: Mapping[str, bytes] = field(default_factory=dict)  # from a bundle, by `native_key`

    @cached_property
    def digest(self) -> str:
        if isinstance(self.code, str):
            return digest(b"text", self.code.encode(errors="surrogatepass")).hex()
        return digest(b"bytes", self.code).hex()

    @cached_property
    def screened(self) -> str | bytes:
        """The code, once it is known not to crash jaxlib's reader."""
        if isinstance(self.code, bytes):
            from pjrtctx._compiler.screen import screen

            screen(self.code)
        return self.code

    def signature(self, cache: Cache, platform_index: int | None) -> Signature:
        return self._survey(cache, platform_index, "signature", Signature)

    def contents(self, cache: Cache, platform_index: int | None) -> Survey:
        return self._survey(cache, platform_index, "contents", Survey)

    def _survey(self, cache: Cache, platform_index: int | None, what: str, kind: type[T]) -> T:
        def work_out() -> bytes:
            code = self.screened
            from pjrtctx._compiler import survey

            return records.encode(getattr(survey, what)(code, platform_index)).encode()

        key = Cache.key(what, {"program": self.digest, "index": str(platform_index)})
        return records.decode(kind, cache.remember(key, work_out))
