"""Runs functions in helper processes, which do all the work that needs jax, MLIR or a compiler.

Those libraries then never enter the user's process, never hold its GIL, and cannot crash it. A
helper starts when it is first needed, and leaves once it has been idle for a while. A message is a
list of frames, each of which is either plain bytes or a record in JSON.
"""

import atexit
import logging
import os
import re
import signal
import struct
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from importlib import import_module
from importlib.util import find_spec
from typing import IO, Any, get_type_hints

from pjrtctx._process import forking, records
from pjrtctx._process.atomic import scratch_file
from pjrtctx._types import errors

IDLE_SECONDS = 20
MAX_HELPERS = max(2, min(4, os.cpu_count() or 1))
MAX_CALLS = 1000  # after which a helper is replaced, because JAX's caches only grow
MAX_WORDS = 1000  # characters of what a child process printed
COMPILERS = "jax", "jaxlib"
NO_COMPILER = (
    "this needs jax and jaxlib, which are not installed. Run `pip install jax jaxlib`, or bring "
    "compiled code from a machine that has them, in a warm cache or in a trusted bundle"
)
_LENGTH = struct.Struct("<Q")
_GREETING = b"pjrtctx helper\n"
_START = "import sys; sys.path[:] = sys.argv[1:]; import pjrtctx._process.helper as h; h.serve()"

logger = logging.getLogger("pjrtctx")


class Crashed(errors.CompileError):
    """A helper ended in the middle of a call."""


class _Helper:
    def __init__(self) -> None:
        """Raises OSError where Python cannot be started, as in a frozen application."""
        import subprocess

        if getattr(sys, "frozen", False) or not sys.executable:
            raise OSError("this program has no Python interpreter to start")
        self.settings, self.calls = _settings(), 0
        self.timer: threading.Timer | None = None
        self._log = scratch_file()
        # The user's settings of JAX are for their own programs, and must not change ours.
        variables = {name: value for name, value in os.environ.items() if name[:4] != "JAX_"}
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, *_import_path()],
            env={**variables, "JAX_PLATFORMS": "cpu", "OPENBLAS_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,
            start_new_session=True,  # Ctrl-C is for the parent
        )
        assert process.stdin
        assert process.stdout
        self.requests, self.answers = process.stdin, process.stdout
        _all.add(self)
        with forking.waiting():  # and a sitecustomize module may print before we do
            is_there = _GREETING in (line[-len(_GREETING) :] for line in self.answers)
        if not is_there:
            raise (OSError if self in _all else Crashed)(self.stop())  # or exit stopped it

    def call(self, request: Sequence[bytes]) -> list[bytes]:
        self.calls += 1
        try:
            with forking.waiting():
                _send(self.requests, request)
                return _receive(self.answers)
        except (OSError, EOFError, ValueError):
            raise Crashed(f"the compiler crashed ({self.stop(patience=5)})") from None
        except BaseException:
            self.stop()
            raise

    def is_usable(self) -> bool:
        is_current = self.settings == _settings() and self.calls < MAX_CALLS
        return is_current and self._process.poll() is None

    def stop(self, patience: float = 0) -> str:
        """Ends the process, and returns how it ended and what it last printed."""
        import subprocess

        _all.discard(self)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        self._process.kill()
        status, printed = self._process.wait(), ""
        with suppress(ValueError), self._log, self.requests, self.answers:  # or exit closed them
            self._log.seek(0)
            printed = self._log.read().decode(errors="replace")
            logger.debug("a helper process printed: %s", printed)
        ending = signal.strsignal(-status) if status < 0 else f"status {status}"
        return f"{ending}: {words}" if (words := last_words(printed)) else str(ending)


_all: set[_Helper] = set()
_idle: list[_Helper] = []
_vacancies = threading.Semaphore(MAX_HELPERS)
_exiting = threading.Event()


def call(function: str, *arguments: Any) -> list[bytes]:
    """Calls a function such as "package.module:name", which returns a list of frames.

    Raises:
        Error: The function raised it.
        Crashed: The helper ended before it answered.
    """
    if _exiting.is_set() and threading.current_thread().daemon:
        raise Crashed("the process is ending")
    if not can_compile():
        raise errors.CompileError(NO_COMPILER, "UNAVAILABLE")
    request = [function.encode(), *map(_frame, arguments)]
    with ExitStack() as stack:
        with forking.waiting():
            stack.enter_context(_vacancies)
        stack.enter_context(forking.undisturbed)
        try:
            helper = _take()
        except OSError as error:
            logger.warning("working unprotected, since no helper process starts: %s", error)
            return _perform(request)
        failure, *answer = helper.call(request)
        _rest(helper)
    if failure:
        kind, message, code = records.decode(list, failure)
        raise getattr(errors, kind)(message, code)
    return answer


def can_compile() -> bool:
    return all(sys.modules.get(name) or find_spec(name) for name in COMPILERS)


def is_helper() -> bool:
    return _is_serving


def _take() -> _Helper:
    while True:
        try:
            helper = _idle.pop()
        except IndexError:
            return _Helper()
        if helper.timer:
            helper.timer.cancel()
        if helper.is_usable():
            return helper
        helper.stop()


def dismiss(*helpers: _Helper) -> None:
    """Ends those of the helpers that are idle, or else all that are."""
    for helper in helpers or list(_idle):
        with forking.undisturbed, suppress(ValueError):  # it has just been taken
            _idle.remove(helper)
            helper.stop()


def _rest(helper: _Helper) -> None:
    helper.timer = threading.Timer(IDLE_SECONDS, dismiss, [helper])
    helper.timer.name, helper.timer.daemon = "pjrtctx-helper", True
    with suppress(RuntimeError):  # no thread starts while Python exits
        helper.timer.start()
    _idle.append(helper)


def _import_path() -> list[str]:
    from pathlib import Path

    own = str(Path(__file__).parents[2])  # which an editable install does not put on the path
    return [str(Path(folder).absolute()) for folder in dict.fromkeys([*sys.path, own])]


def _settings() -> dict[str, str]:
    """Returns the variables that a helper reads only once."""
    return {name: os.environ[name] for name in os.environ if name.startswith(("XLA_", "PJRT_"))}


@atexit.register
def _stop_all() -> None:
    _exiting.set()
    for helper in list(_all):
        helper.stop()


@forking.in_child
def _disown() -> None:
    """A forked child must not keep its parent's helpers alive, or talk to them."""
    global _vacancies
    for helper in _all:
        helper.requests.close()
        helper.answers.close()
    _all.clear()
    _idle.clear()
    _vacancies = threading.Semaphore(MAX_HELPERS)


_is_serving = False


def serve() -> None:
    """The helper's side. A thread reads, so that it sees the parent leave during a long call."""
    import gc
    import queue
    import traceback

    global _is_serving
    _is_serving = True
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    answers.write(_GREETING)
    requests = queue.SimpleQueue[list[bytes]]()

    def listen() -> None:
        with suppress(EOFError, OSError):
            while True:
                requests.put(_receive(sys.stdin.buffer))
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    gc.set_threshold(200_000, 10, 10)  # imports and traces make many objects, and little garbage
    while True:
        try:
            answer = [b"", *_perform(requests.get())]
        except errors.Error as error:
            kind = next(each for each in type(error).__mro__ if hasattr(errors, each.__name__))
            answer = [_frame([kind.__name__, str(error), error.code])]
        except Exception:
            message = f"pjrtctx's compiler failed:\n{traceback.format_exc()}"
            answer = [_frame([errors.CompileError.__name__, message, None])]
        _send(answers, answer)


def find(function: str) -> Any:
    module, _, name = function.partition(":")
    return getattr(import_module(module), name)


def _perform(request: Sequence[bytes]) -> list[bytes]:
    try:
        function = find(request[0].decode())
        pairs = zip(get_type_hints(function).values(), request[1:], strict=False)
        given = [frame if kind is bytes else records.decode(kind, frame) for kind, frame in pairs]
        return list(map(_frame, function(*given)))
    except ModuleNotFoundError as error:
        if error.name not in COMPILERS:
            raise
        raise errors.CompileError(NO_COMPILER, "UNAVAILABLE") from None


def _frame(value: Any) -> bytes:
    return value if isinstance(value, bytes) else records.encode(value).encode()


def _send(pipe: IO[bytes], frames: Sequence[bytes]) -> None:
    lengths = b"".join(map(_LENGTH.pack, [len(frames), *map(len, frames)]))
    for frame in (lengths, *frames):
        rest = memoryview(frame)
        while rest:
            rest = rest[pipe.write(rest) :]


def _receive(pipe: IO[bytes]) -> list[bytes]:
    def read(size: int) -> bytes:
        pieces = []
        while size:
            if not (piece := pipe.read(min(size, 2**20))):
                raise EOFError
            pieces.append(piece)
            size -= len(piece)
        return b"".join(pieces)

    (count,) = _LENGTH.unpack(read(_LENGTH.size))
    return [read(size) for (size,) in _LENGTH.iter_unpack(read(count * _LENGTH.size))]


def last_words(output: str) -> str:
    """Returns what a child process printed, without stack traces and the prefixes of log lines."""
    noise = re.compile(r"\s*(@ |\*\*\* |=== |external/|WARNING: All log messages|$)")
    lines = (line for line in output.splitlines() if not noise.match(line))
    words = " ".join(
        re.sub(r"^([IWEF]\d{4}|\d{4}-\d\d-\d\d) [^\]]*\] ", "", line) for line in lines
    )
    half = MAX_WORDS // 2
    return words if len(words) <= MAX_WORDS else f"{words[:half]} ... {words[-half:]}"
