"""Spares a load the garbage collector's passes over objects that are all here to stay."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from pjrtctx._process import forking

_pauses: list[None] = []  # that will turn the collector on again


@contextmanager
def paused() -> Iterator[None]:
    if was_on := gc.isenabled():
        _pauses.append(None)
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            _end_pause()


@forking.in_child
def _end_pause() -> None:
    if _pauses:
        _pauses.clear()
        gc.enable()
