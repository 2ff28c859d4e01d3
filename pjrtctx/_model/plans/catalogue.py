"""What is known of a stage's programs without loading them. The cache and bundles remember it."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from pjrtctx._compiler.contract import Contract
from pjrtctx._graph.planning.request import EXACT, Request
from pjrtctx._model.loader import Loader
from pjrtctx._process import records
from pjrtctx._runtime.cache import Cache

MAX_ENTRIES = 128
PREFIX = "catalogue-"  # of its key among a bundle's native code


def program_count(native: Iterable[str]) -> int:
    return sum(not key.startswith(PREFIX) for key in native)


class Entry(NamedTuple):
    request: Request
    contract: Contract
    seconds: float  # that it took to compile

    def terms(self, sizes: Sequence[int]) -> list[Any] | None:
        """Returns the contract's terms for a call, or None if the program does not serve it."""
        contract = self.contract
        if not self.request._replace(groups=contract.groups).covers(sizes):
            return None
        terms = contract.evaluate(sizes)
        if terms is None or any(terms[at] < 0 for at in contract.guards):
            return None
        return terms if all(abs(terms[at]) < 2**31 for at in contract.passed) else None

    def work(self, bounds: Sequence[int]) -> float:
        """Returns the cost of a run if the sizes that vary had these bounds."""
        triples = zip(self.contract.groups, self.request.sizes, bounds, strict=True)
        terms = self.contract.evaluate(
            [n if group == EXACT else most for group, n, most in triples]
        )
        return max(float(terms[self.contract.work]) if terms else 0, 1)


class _Contents(NamedTuple):
    entries: tuple[Entry, ...]
    apart: tuple[int, ...]


class Catalogue:
    """Attributes:
    entries: The programs that have been compiled, the newest last.
    apart: The numbers of the nodes that have turned out not to fit in its program.
    """

    def __init__(self, loader: Loader, name: str) -> None:
        self._cache, self._name = loader.compiler.cache, PREFIX + name
        compiler = loader.compiler.key(loader.binding.file.source.digest)
        self._key = Cache.key("catalogue", {"stage": name, "compiler": compiler})
        self._lock = threading.Lock()
        self.entries: tuple[Entry, ...] = ()
        self.apart: tuple[int, ...] = ()
        for stored in filter(None, (self._cache.get(self._key), loader.trusted.get(self._name))):
            try:
                entries, apart = records.decode(_Contents, stored)
            except ValueError:  # a bundle from another release, whose code is of no use
                continue
            self.entries += entries
            self.apart = self.apart or apart

    def add(self, entry: Entry) -> None:
        with self._lock:
            if all(each[:2] != entry[:2] for each in self.entries):
                others = (each for each in self.entries if each.request != entry.request)
                self.entries = (*others, entry)[-MAX_ENTRIES:]
                self._cache.put(self._key, self._encoded(self.entries))

    def note_cut(self, apart: Sequence[int]) -> None:
        self.apart = tuple(apart)
        self._cache.put(self._key, self._encoded(self.entries))

    def for_bundle(self, requests: Sequence[Request]) -> Iterator[tuple[str, bytes]]:
        entries = tuple(each for each in self.entries if each.request in requests)
        if self.apart or entries:
            yield self._name, self._encoded(entries)

    def _encoded(self, entries: tuple[Entry, ...]) -> bytes:
        return records.encode(_Contents(entries, self.apart)).encode()
