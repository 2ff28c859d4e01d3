"""Lets a process fork whatever its other threads are doing with pjrtctx.

Only the thread that forks lives on in the child, so whatever another thread was in the middle of
stays half done there, be it an import or a call into XLA. Such work is therefore `undisturbed`, and
a fork waits for it. A thread that is only `waiting`, for a compile or a lock, holds up no fork.
"""

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ContextDecorator, contextmanager
from typing import Any

PATIENCE_SECONDS = 5  # after which a fork goes ahead, since one run may take hours
POLL_SECONDS, LEAST_HOLD_SECONDS = 0.0005, 0.05

preparations: list[Callable[[], object]] = []  # for a fork, while other threads still work
unfinished: list[Callable[[], bool]] = []  # each says whether there is more to wait for

_depths: dict[int, int] = {}  # of the threads that are undisturbed
_forkers: dict[int, float] = {}  # the threads that want to fork, and since when
_locks = weakref.WeakSet["Lock"]()


class _Undisturbed(ContextDecorator):
    def __enter__(self) -> None:
        if _forkers:
            give_way()
        me = threading.get_ident()
        _depths[me] = _depths.get(me, 0) + 1

    def __exit__(self, *_: Any) -> None:
        if (depth := _depths.get(me := threading.get_ident(), 0)) > 1:
            _depths[me] = depth - 1
        else:
            _depths.pop(me, None)


undisturbed = _Undisturbed()


@contextmanager
def waiting() -> Iterator[None]:
    depth = _depths.pop(me := threading.get_ident(), 0)
    try:
        yield
    finally:
        if depth:
            give_way()
            _depths[me] = depth


def give_way() -> None:
    """Holds new work back for a fork, but only for as long again as that fork has waited.

    The work that the fork is waiting for may itself be waiting for this thread.
    """
    if (me := threading.get_ident()) not in _depths and me not in _forkers:
        now = time.monotonic()
        deadline = now + max(now - min([now, *_forkers.values()]), LEAST_HOLD_SECONDS)
        while _forkers and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)


class Lock:
    """A reentrant lock that may be held while `waiting`. No other thread has it in a child."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        if not self._lock.acquire(blocking=False):
            with waiting():
                self._lock.acquire()

    def __exit__(self, *_: Any) -> None:
        self._lock.release()

    def _take_from_other_threads(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()


def is_near() -> bool:
    return bool(_forkers)


def in_child(function: Callable[[], object]) -> Callable[[], object]:
    """Has `function` called at the start of every forked child."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)
    return function


def _before() -> None:
    for prepare in preparations:
        prepare()
    _forkers[me := threading.get_ident()] = since = time.monotonic()
    while any(each() for each in unfinished) or _depths.keys() - {me}:
        if time.monotonic() - since > PATIENCE_SECONDS:
            return
        time.sleep(POLL_SECONDS)


def _after_in_parent() -> None:
    _forkers.pop(threading.get_ident(), None)


def _after_in_child() -> None:
    _forkers.clear()
    for other in _depths.keys() - {threading.get_ident()}:
        del _depths[other]
    for lock in _locks:
        lock._take_from_other_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before, after_in_parent=_after_in_parent, after_in_child=_after_in_child
    )
