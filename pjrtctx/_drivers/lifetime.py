"""How a client ends: by close, by being dropped, at exit, or by a fork."""

import atexit
import ctypes
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from pjrtctx._drivers import _native
from pjrtctx._process import forking
from pjrtctx._types.errors import PlatformUnavailable

CLOSED = "the platform is closed; open a new Context, and load the model again"
FORKED = (
    "this process was forked after the platform was opened, and only the CPU's plugin can be used "
    "again after a fork. Use multiprocessing.get_context('spawn'), or fork before opening it"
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
        self.by_id = weakref.WeakValueDictionary[int, "Lifetime"]()
        self.opened_a_client = False
        self.left_work_running = False
        self.forked = False

    @property
    def clients(self) -> list["Lifetime"]:
        """Other threads may be opening more, which a WeakSet's iterator would not stand."""
        return [client for each in self.by_id.valuerefs() if (client := each())]

    def hold_up_fork(self) -> bool:
        """Returns whether a client that the child will inherit is still at work."""
        inherited = [x for x in self.clients if x.survives_fork and not x.leaked]
        for client in inherited:
            client.is_paused = True
        return any(x._has_work() for x in inherited if not (x.abandoned or x in stalled.clients))

    def disown_clients(self) -> None:
        self.forked = self.opened_a_client
        for client in self.clients:
            client._users.clear()
            if client.survives_fork and client.refusal is None:
                client.leaked = client.is_paused = client._is_inherited = True
            else:
                client.refusal = client.refusal or FORKED
                client._leak()

    def close_clients(self) -> None:
        for client in self.clients:
            with suppress(KeyboardInterrupt):
                client.close()
        if self.left_work_running or self.forked:
            _native.skip_static_destructors()


_process = _Process()
# Registered this early so that it runs after the exit handlers that may still use a platform.
atexit.register(_process.close_clients)
forking.unfinished.append(_process.hold_up_fork)
forking.in_child(_process.disown_clients)


def refuse_if_stalled(clients: Iterable["Lifetime"]) -> None:
    if any(client in stalled.clients for client in clients):
        raise PlatformUnavailable(STALLED)


class Lifetime(ABC):
    """The life of a client. Its buffers and programs hold it, so it is dropped after them."""

    refusal: str | None = None  # why it cannot be used
    abandoned = False  # Ctrl-C ended a wait for its work
    leaked = False  # nothing of it may be destroyed
    runs_block_compiles = False  # in every client of its plugin
    survives_fork = False  # because it can `_revive`
    is_paused = False  # a fork is near or just past, so each use must go through `check_open`

    def __init__(self) -> None:
        self._users: set[object] = set()
        self._is_inherited, self._reviving = False, forking.Lock()
        _process.by_id[id(self)] = self
        _process.opened_a_client = True

    @abstractmethod
    def _has_work(self) -> bool:
        """Whether a run or a transfer is unfinished."""

    @abstractmethod
    def _destroy(self) -> None:
        """Called once, when there is no work. Pinned buffers must survive it."""

    def _revive(self) -> None:
        """Replaces what needs the threads of the process that this one was forked from."""
        raise PlatformUnavailable(FORKED)

    def check_open(self) -> None:
        if self.refusal is not None:
            raise PlatformUnavailable(self.refusal)
        if stalled.clients:
            refuse_if_stalled([self])
        if self.is_paused:
            self._resume()

    def _resume(self) -> None:
        with forking.undisturbed, self._reviving:
            if self._is_inherited:
                self._is_inherited = False
                try:
                    self._revive()
                except BaseException as error:
                    self.refusal = f"the platform could not be opened again after a fork: {error!r}"
                    raise
                self.leaked = False
            self.is_paused = self.leaked or forking.is_near()

    def check_can_compile(self) -> None:
        if self.runs_block_compiles and any(each.runs_block_compiles for each in stalled.clients):
            raise PlatformUnavailable(COMPILE_STALLED)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Raises if the client is closed, and holds off a close by another thread."""
        user = object()
        self._users.add(user)
        try:
            with forking.undisturbed:
                self.check_open()
                yield
        finally:
            self._users.discard(user)

    def close(self) -> None:
        """Waits for the work in flight, unless the user has already given up on some."""
        if self.refusal is not None:
            return
        self.refusal = CLOSED
        if self._is_inherited:
            return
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
