"""When each of our own phases ran, for whoever is recording."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Span(NamedTuple):
    name: str
    start: int  # nanoseconds since the epoch, as in a plugin's profile
    duration: int
    process: str = "pjrtctx"
    thread: str = "phases"


_recordings: dict[object, list[Span]] = {}


@contextmanager
def phase(name: str) -> Iterator[None]:
    start, counted = time.time_ns(), time.perf_counter_ns()
    try:
        yield
    finally:
        for spans in list(_recordings.values()):
            spans.append(Span(name, start, time.perf_counter_ns() - counted))


@contextmanager
def recording() -> Iterator[list[Span]]:
    key = object()
    try:
        yield _recordings.setdefault(key, [])
    finally:
        del _recordings[key]
