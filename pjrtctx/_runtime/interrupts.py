"""Ctrl-C during a call that cannot be interrupted: it runs on a worker while we wait."""

import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

from pjrtctx._drivers._native import hang_thread_at_exit
from pjrtctx._drivers.lifetime import Lifetime
from pjrtctx._process import forking

T = TypeVar("T")

SIGNAL_CHECK_SECONDS = 0.1  # a signal that is delivered to another thread does not end a wait


class _Worker:
    """A daemon, so that exit does not wait for work that the user gave up on."""

    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self.outcomes: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="pjrtctx-worker", daemon=True).start()

    def _serve(self) -> None:
        hang_thread_at_exit()
        while job := self.jobs.get():
            try:
                with forking.undisturbed:
                    outcome = [(job(), cast(BaseException | None, None))]
            except BaseException as error:
                outcome = [(None, error)]
            del job  # the caller must be left with the last reference to everything
            self.outcomes.put(outcome.pop())

    def wait(self) -> tuple[Any, BaseException | None]:
        while True:
            with suppress(queue.Empty):
                return self.outcomes.get(timeout=SIGNAL_CHECK_SECONDS)


_idle: list[_Worker] = []
forking.in_child(_idle.clear)


def interruptibly(client: Lifetime, function: Callable[..., T], *args: Any) -> T:
    """Calls `function`. Ctrl-C abandons the wait, not the call."""
    client.check_open()
    if threading.current_thread() is not threading.main_thread():
        return function(*args)  # Python raises signals in the main thread only
    worker = _idle.pop() if _idle else _Worker()
    try:
        with forking.waiting():
            worker.jobs.put(lambda: function(*args))
            result, error = worker.wait()
    except BaseException:
        client.abandoned = True
        worker.jobs.put(None)
        raise
    _idle.append(worker)
    if error is None:
        return cast(T, result)
    try:
        raise error
    finally:
        del error  # or its traceback and this frame would keep each other
