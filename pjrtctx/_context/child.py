"""Using a target's plugin in a child process, where an abort or a hang costs only that."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from pjrtctx._context.discovery import make_target
from pjrtctx._process import records
from pjrtctx._process.atomic import scratch_file
from pjrtctx._process.environment import LOG_LEVEL
from pjrtctx._process.helper import last_words
from pjrtctx._targets import system
from pjrtctx._targets.target import Target

_ANSWER = "pjrtctx answers: "  # since a sitecustomize module may print before we do
_CHILD = """
import json, sys
request = json.load(sys.stdin)
sys.path[:] = request["import_path"]
from pjrtctx._context.child import serve
serve(request)
"""


class Outcome(NamedTuple):
    answer: str | None  # as JSON
    ending: str  # how the child ended, unless it answered and exited in good order
    printed: str

    def explain(self, reason: str) -> str:
        return f"{reason.rstrip('.')}. It printed: {self.printed}" if self.printed else reason


def call(
    function: Callable[..., Any],
    target: Target,
    plugin: str,
    timeout: float | None,
    /,
    **keywords: Any,
) -> Outcome:
    """Calls `function(target, plugin, **keywords)`. The keywords and the answer travel as JSON."""
    import subprocess

    with scratch_file() as request, scratch_file() as answer, scratch_file() as output:
        named = {"module": function.__module__, "function": function.__name__}
        where = {"target": target.name, "root": str(target.root), "plugin": plugin}
        import_path = [str(folder) for folder in system.import_folders()]
        asked = {**named, **where, "keywords": keywords, "import_path": import_path}
        request.write(records.encode(asked).encode())
        request.seek(0)
        child = subprocess.Popen(
            [sys.executable, "-P", "-c", _CHILD],
            env={LOG_LEVEL: min(system.plugin_log_level(), "2"), **os.environ},  # errors too
            stdin=request,
            stdout=answer,
            stderr=output,
            start_new_session=True,
        )
        try:
            status = child.wait(timeout)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            if child.poll() is None:
                # Its whole group: a compiler that it started may be what hangs.
                os.killpg(child.pid, signal.SIGKILL) if hasattr(os, "killpg") else child.kill()
                with suppress(subprocess.TimeoutExpired):  # a hung driver can outlast SIGKILL
                    child.wait(1)
        system.logger.debug("the child process printed: %s", printed := _text(output))
        answered = _text(answer).partition(_ANSWER)[2] or None
        ending = "" if answered and status == 0 else _ending(status, timeout)
        return Outcome(answered, ending, last_words(printed))


def serve(request: dict[str, Any]) -> None:
    """The child's side of `call`."""
    with os.fdopen(os.dup(1), "w") as answer:
        os.dup2(2, 1)
        function = getattr(import_module(request["module"]), request["function"])
        target = make_target(request["target"], Path(request["root"]))
        result = function(target, request["plugin"], **request["keywords"])
        answer.write(_ANSWER + records.encode(result))


def _text(file: BinaryIO) -> str:
    file.seek(0)
    return file.read().decode(errors="replace").strip()


def _ending(status: int | None, timeout: float | None) -> str:
    if status is None:
        return f"the plugin did not answer within probe_timeout ({timeout:g} s)"
    if status < 0:
        return f"the plugin crashed in a child process ({signal.strsignal(-status)})"
    return f"the plugin ended a child process with status {status}"
