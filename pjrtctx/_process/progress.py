"""Progress on a terminal, once the work has taken long enough to wonder about."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

PATIENCE_SECONDS = 0.5

_showing = threading.Lock()  # a terminal has room for one bar


@contextmanager
def progress(description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Gives a function that reports more of `total` as done."""
    if not (sys.stderr and sys.stderr.isatty() and _showing.acquire(blocking=False)):
        yield lambda amount: None
        return
    done, finished = [0], threading.Event()

    def advance(amount: int) -> None:
        done[0] += amount

    def show() -> None:
        if finished.wait(PATIENCE_SECONDS):
            return
        from rich.console import Console
        from rich.progress import Progress

        console = Console(stderr=True)
        with Progress(console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(description, total=total)
            while not finished.wait(0.1):
                bar.update(task, completed=done[0])

    with ExitStack() as stack:
        stack.callback(_showing.release)
        with suppress(RuntimeError):  # no thread starts while Python exits
            (thread := threading.Thread(target=show, daemon=True)).start()
            stack.callback(thread.join)
        stack.callback(finished.set)
        yield advance
