"""How a client ends: by close, by being dropped, at exit, or by a fork."""

import atexit
import ctypes
import os
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from pjrtctx._drivers import _native
from pjrtctx._types.errors import PlatformUnavailable

CLOSED = "the platform is closed; open a new Context, and load the model again"
FORKED = (
    "this process was forked after a platform was opened, and a plugin's threads do not survive "
    "a fork. Use multiprocessing.get_context('spawn'), or fork before the first use of pjrtctx"
)
STALLED = (
    "a platform cannot be used from inside its own callback, because its run is waiting for that "
    "callback. Load the other model on a second Context"
)
COMPILE_STALLED = (
    "a program cannot be compiled for a GPU from inside a callback on a GPU, because XLA's "
    "compiler waits for the run that is waiting for the callback. Load and specialize the other "
    "model before the run, or run it on the CPU"
)
DRAIN_INTERVAL = 0.005


class _Stalled(threading.local):
    clients: tuple["Lifetime", ...] = ()  # whose runs wait for the callback on this thread


stalled = _Stalled()


class _Process:
    def __init__(self) -> None:
        self.clients: weakref.WeakSet[Lifetime] = weakref.WeakSet()
        self.opened_a_client = False
        self.left_work_running = False
        self.forked = False

    def disown_clients(self) -> None:
        self.forked = self.opened_a_client
        for client in self.clients:
            client.refusal = FORKED
            client._leak()

    def close_clients(self) -> None:
        for client in list(self.clients):
            with suppress(KeyboardInterrupt):
                client.close()
        if self.left_work_running or self.forked:
            _native.skip_static_destructors()


_process = _Process()
# Registered this early so that it runs after the exit handlers that may still use a platform.
atexit.register(_process.close_clients)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_process.disown_clients)


def refuse_if_forked() -> None:
    if _process.forked:
        raise PlatformUnavailable(FORKED)


def refuse_if_stalled(clients: Iterable["Lifetime"]) -> None:
    if any(client in stalled.clients for client in clients):
        raise PlatformUnavailable(STALLED)


class Lifetime(ABC):
    """The life of a client. Its buffers and programs hold it, so it is dropped after them."""

    refusal: str | None = None  # why it cannot be used
    abandoned = False  # Ctrl-C ended a wait for its work
    leaked = False  # nothing of it may be destroyed
    runs_block_compiles = False  # in every client of its plugin

    def __init__(self) -> None:
        self._users: set[object] = set()
        _process.clients.add(self)
        _process.opened_a_client = True

    @abstractmethod
    def _has_work(self) -> bool:
        """Whether a run or a transfer is unfinished."""

    @abstractmethod
    def _destroy(self) -> None:
        """Called once, when there is no work. Pinned buffers must survive it."""

    def check_open(self) -> None:
        if self.refusal is not None:
            raise PlatformUnavailable(self.refusal)
        if stalled.clients:
            refuse_if_stalled([self])

    def check_can_compile(self) -> None:
        if self.runs_block_compiles and any(each.runs_block_compiles for each in stalled.clients):
            raise PlatformUnavailable(COMPILE_STALLED)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Raises if the client is closed, and holds off a close by another thread."""
        user = object()
        self._users.add(user)
        try:
            self.check_open()
            yield
        finally:
            self._users.discard(user)

    def close(self) -> None:
        """Waits for the work in flight, unless the user has already given up on some."""
        if self.refusal is not None:
            return
        self.refusal = CLOSED
        drained = False
        try:
            while not (drained := not self._users and not self._has_work()) and not self.abandoned:
                time.sleep(DRAIN_INTERVAL)
        finally:
            if drained:
                self._destroy()
            else:
                _process.left_work_running = True
                self._leak()

    def _leak(self) -> None:
        self.leaked = True
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # even when the interpreter ends

    def __del__(self) -> None:
        self.close()
