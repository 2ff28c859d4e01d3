"""Gets a stage a better program in the background, once its lack has cost about what that does."""

import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from itertools import accumulate

from pjrtctx._drivers._native import hang_thread_at_exit
from pjrtctx._graph.planning.request import Request
from pjrtctx._model.plans.library import Library, Visit
from pjrtctx._process import forking, helper
from pjrtctx._targets.system import logger
from pjrtctx._types.errors import CompileError, Error

# A first guess at what a compile takes, until the cache remembers what it did take.
START_SECONDS, NODE_SECONDS = 0.7, 0.001
LOADING = 0.1  # of the time that a compile takes, for a program that is in the cache
STAKE = 0.25  # of a compile's time that it must have saved, since it runs beside the calls
DECODER = 0.1  # of that stake for a decoder's tokens, of which more are sure to come
REPEAT = 0.2  # of that stake, after one compile that its process did not live to finish
GROWTH = 1.5  # of that stake with each further program, so that a stage's compiles come to an end
RANGED = 0.8  # of what an exact program saves
LOOKS = 0.02, 1  # the least and the most seconds of calls between two looks
TURN = 0.001  # seconds of calls, after which they give way to a look that is under way
ANCHORS = 4  # calls around which candidates are made

_compiling = forking.Lock()  # one compile at a time leaves the cores to the calls


class Improver:
    def __init__(
        self,
        library: Library,
        visits: Callable[[], list[Visit]],
        cut: Callable[[CompileError | None], bool],
    ) -> None:
        """`cut` replaces the stage by a finer plan, if an error or the cache asks for one."""
        self._library, self._visits, self._cut = library, visits, cut
        self._looking, self._failed = dict[int, object](), set[Request]()
        self._stake, self._interval = STAKE * (DECODER if library.step.appends else 1), LOOKS[0]
        # The second call is the first to look, but a decoder is sure to have one.
        self.until_look = 0 if library.step.appends else math.ulp(0)
        self.forgotten = 0.0  # the seconds that calls which are no longer remembered had lost

    def look(self) -> None:
        # A forked child lacks its parent's thread, so each process has a place of its own.
        if self._looking.setdefault(os.getpid(), token := object()) is token:
            self.until_look, self._interval = TURN, min(GROWTH * self._interval, LOOKS[1])
            try:
                threading.Thread(target=self._improve, name="pjrtctx-improve", daemon=True).start()
            except RuntimeError:  # no thread starts while Python exits
                self.until_look = math.inf
        else:  # short calls in a row would leave that thread the GIL only once in 5 ms
            self.until_look = TURN
            time.sleep(0)

    def _improve(self) -> None:
        hang_thread_at_exit()
        try:
            while request := self._next_program():
                for each in self._visits():
                    if request.covers(each.call.sizes):
                        each.outside = each.compiled = 0
                self._interval, self.forgotten = LOOKS[0], 0
        except Error as error:  # such as a platform that has been closed
            logger.debug("%s gets no better program: %s", self._library.step.name, error)
        finally:
            self.until_look = self._interval
            del self._looking[os.getpid()]

    @forking.undisturbed
    def _next_program(self) -> Request | None:
        library, catalogue = self._library, self._library.catalogue
        catalogue.refresh()
        if self._cut(None):
            return None
        if not (best := self._best(self._visits()) or self._for_tokens()):
            return None
        if library.cost_of(best[0]):
            return self._get(*best)
        with _compiling, catalogue.turn(waits=False) as is_ours:
            # Another process is compiling, or has just done so, what may serve this one too.
            if not is_ours or not (best := self._best(self._visits())):
                return None
            self._stake *= GROWTH
            catalogue.note_attempt()
            request = self._get(*best)
        if catalogue.is_shared:  # or each worker would be left with a helper of its own
            helper.dismiss()
        return request

    def _for_tokens(self) -> tuple[Request, str] | None:
        """A stored program for a decoder's tokens is loaded while the first prompt is read."""
        library = self._library
        if library.step.appends and not library.programs.all() and not self._failed:
            request = library.for_tokens(self._visits()[-1].call)
            return request and (request, "a decoder's tokens will need it")
        return None

    def _get(self, request: Request, why: str) -> Request:
        library = self._library
        try:
            library.load(request, why)
        except CompileError as error:
            if not self._cut(error):
                logger.info("%s stays with the interpreter: %s", library.step.name, error)
        finally:
            if not library.programs.find(request):
                self._failed.add(request)
        return request

    def _best(self, visits: Sequence[Visit]) -> tuple[Request, str] | None:
        """Returns the program that is most worth getting, and the reason."""
        library, best = self._library, None
        visits = [each for each in visits if each.outside or each.compiled]
        if library.step.appends:  # its sizes will have moved on before a tighter program is ready
            visits = [each for each in visits if not (each.fit and each.fit.request.is_ranged)]
        spread = 1 + self.forgotten / (sum(each.outside for each in visits) or 1)
        guess = START_SECONDS + NODE_SECONDS * len(library.step.graph.nodes)
        compiling = max((each.seconds for each in library.catalogue.entries), default=guess)
        # A job that ended before its compile did should start that sooner when it is run again.
        attempts = library.catalogue.attempts
        is_repeat = attempts == 1 and not library.programs.all() and not self._failed
        compiling *= self._stake * (REPEAT if is_repeat else GROWTH ** min(attempts, 8))
        is_due = spread * sum(each.outside + each.compiled for each in visits) >= compiling
        for anchor in _anchors(visits):
            alike = [each for each in visits if each.call.operands == anchor.call.operands]
            may_compile = is_due and not library.is_supplied and not library.is_settled(anchor.call)
            calls = [each.call for each in alike] if may_compile else []
            for request in library.candidates(anchor.call, calls):
                if request in self._failed or library.programs.find(request):
                    continue
                served = (each for each in alike if library.would_serve(request, each.call))
                saved = sum(_saving(each, request) for each in served)
                saved *= spread if request.is_ranged else 1
                known = library.cost_of(request)
                saved *= DECODER if not known and library.is_prompt(anchor.call) else 1
                cost = compiling if not known else LOADING * known if anchor.fit else 0
                if saved > cost and (best is None or saved - cost > best[0]):
                    best = saved - cost, request, saved
        return best and (best[1], f"it would have saved {best[2]:.2f} s")


def _anchors(visits: Sequence[Visit]) -> list[Visit]:
    """Returns the largest call and the latest, and a few for equal shares of the time."""
    totals = list(accumulate(each.outside + each.compiled for each in visits))
    marks = [totals[-1] * (n + 0.5) / ANCHORS for n in range(ANCHORS)] if totals else []
    chosen = [next(v for v, total in zip(visits, totals, strict=True) if total >= n) for n in marks]
    largest = sorted(visits, key=lambda each: sum(each.call.sizes))[-1:]
    return list(dict.fromkeys([*largest, *visits[-1:], *chosen]))


def _saving(visit: Visit, request: Request) -> float:
    """A program saves the interpreter's time outside our kernels, and some of a looser one's."""
    share = RANGED if request.is_ranged else 1
    if not (fit := visit.fit):
        return visit.outside * share
    entry = fit.entry
    left = entry.work(request.bounds) / max(entry.work(entry.request.bounds), 1)
    if not entry.request.is_ranged or (request.is_ranged and left >= 1):
        return 0
    return visit.outside * share + visit.compiled * max(1 - left * RANGED / share, 0) / 2
