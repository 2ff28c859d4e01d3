"""What is known of a stage's programs without loading them. The cache and bundles remember it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from pjrtctx._compiler.contract import Contract
from pjrtctx._graph.planning.request import EXACT, Request
from pjrtctx._model.loader import NOTE, Loader
from pjrtctx._process import forking, records
from pjrtctx._runtime.cache import Cache

MAX_ENTRIES = 128


class Entry(NamedTuple):
    request: Request
    contract: Contract
    seconds: float  # that it took to compile
    is_stated: bool = False  # the user asked for it in advance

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
    attempts: int = 0


class Catalogue:
    """Attributes:
    entries: The programs that have been compiled, the newest last.
    apart: The numbers of the nodes that have turned out not to fit in its program.
    attempts: How many compiles have begun in the background since the last that came to an end.
    is_shared: Whether another process has been seen to compile for the same stage.
    """

    def __init__(self, loader: Loader, name: str) -> None:
        self._cache, self._name = loader.compiler.cache, NOTE + name
        compiler = loader.compiler.key(loader.binding.file.source.digest)
        self._key = Cache.key("catalogue", {"stage": name, "compiler": compiler})
        self._lock, self._stored = forking.Lock(), self._cache.get(self._key)
        self.entries: tuple[Entry, ...] = ()
        self.apart: tuple[int, ...] = ()
        self.attempts, self.is_shared = 0, False
        self._merge(self._stored)
        self._merge(loader.trusted.get(self._name))

    def refresh(self) -> None:
        """Learns what other processes have compiled meanwhile."""
        with self._lock:
            if (stored := self._cache.get(self._key)) != self._stored:
                self._stored, self.is_shared = stored, True
                self._merge(stored)

    @contextmanager
    def turn(self, waits: bool) -> Iterator[bool]:
        """Lets one process at a time choose a program. It gives whether this one may."""
        with self._cache.turn(self._key, waits) as is_first:
            self.is_shared |= not is_first
            self.refresh()
            yield is_first or waits

    def add(self, entry: Entry) -> None:
        with self._lock:
            same = [each for each in self.entries if each[:2] == entry[:2]]
            if not same or entry.is_stated > same[0].is_stated:
                self.refresh()
                others = (each for each in self.entries if each.request != entry.request)
                entry = entry._replace(seconds=same[0].seconds) if same else entry
                self.entries = (*others, entry)[-MAX_ENTRIES:]
                self.attempts = 0
                self._store()

    def note_attempt(self) -> None:
        with self._lock:
            self.attempts += 1
            self._store()

    def note_cut(self, apart: Sequence[int]) -> None:
        self.apart = tuple(apart)
        self._store()

    def for_bundle(self, requests: Sequence[Request]) -> Iterator[tuple[str, bytes]]:
        entries = tuple(each for each in self.entries if each.request in requests)
        if self.apart or entries:
            yield self._name, self._encoded(entries)

    def _merge(self, stored: bytes | None) -> None:
        with suppress(ValueError):  # a bundle from another release, whose code is of no use
            entries, apart, attempts = (
                records.decode(_Contents, stored) if stored else ((), (), self.attempts)
            )
            known = {each.request for each in self.entries}
            self.entries += tuple(each for each in entries if each.request not in known)
            self.apart, self.attempts = self.apart or apart, attempts

    def _store(self) -> None:
        self._cache.put(self._key, self._encoded(self.entries))
        self._stored = self._cache.get(self._key)

    def _encoded(self, entries: tuple[Entry, ...]) -> bytes:
        return records.encode(_Contents(entries, self.apart, self.attempts)).encode()
