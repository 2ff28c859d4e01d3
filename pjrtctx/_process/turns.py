"""Lets processes take turns, by a lock that ends with its holder and that no child inherits.

Turns only save work. Whenever a lock cannot be had, the process simply goes ahead.
"""

import errno
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pjrtctx._process import forking

POLL_SECONDS = 0.05


@contextmanager
def turn(path: Path, patience: float) -> Iterator[bool]:
    """Waits for up to `patience` seconds, and gives whether no other process had the turn."""
    deadline = time.monotonic() + patience
    with ExitStack() as stack:
        is_first = is_free = _take(path, stack)
        while not is_free and time.monotonic() < deadline:
            with forking.waiting():
                time.sleep(POLL_SECONDS)
            is_free = _take(path, stack)
        yield is_first


def _take(path: Path, stack: ExitStack) -> bool:
    def remove() -> None:
        with suppress(OSError):
            path.unlink()

    with suppress(OSError, AttributeError), ExitStack() as attempt:  # Windows has no lockf
        attempt.callback(os.close, file := os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
        try:
            os.lockf(file, os.F_TLOCK, 0)
        except OSError as error:
            return error.errno not in (errno.EACCES, errno.EAGAIN)
        stack.push(attempt.pop_all())
        stack.callback(remove)
    return True
