"""Chooses between a program and the interpreter, from the times that each has taken."""

import math
from collections import deque

SAMPLES = 4  # that are kept for each size of work. The best counts, since noise only adds time
SAMPLING = 16  # once there are that many, one call in these is still timed
PATIENCE = 50  # times its own cost that the other must have run, before the loser is tried again
HEAVY_PADDING = 3  # times a call's work, from which the interpreter is worth trying


class _Timings:
    """An executor's times, which are taken to grow as this power of the work that a call needs."""

    def __init__(self, power: float) -> None:
        self._power, self._samples, self.count = power, dict[int, deque[float]](), 0

    def note(self, work: float, seconds: float) -> None:
        samples = self._samples.setdefault(_size(work), deque(maxlen=SAMPLES))
        samples.append(seconds / work**self._power)
        self.count += 1

    def expected(self, work: float) -> float:
        size = _size(work)
        if size not in self._samples:
            size = min(list(self._samples), key=lambda other: abs(other - size))
        return min(self._samples[size].copy(), default=0) * float(work**self._power)

    def is_settled(self, work: float) -> bool:
        return len(self._samples.get(_size(work), ())) == SAMPLES


def _size(work: float) -> int:
    return round(2 * math.log2(work))


class Contest:
    """Work is counted in the elements that the nodes produce, and is at least 1."""

    def __init__(self, work_at_bounds: float) -> None:
        self._most = work_at_bounds
        # Much of a program's time goes to its bounds, however small the call is.
        self.program, self.interpreter = _Timings(power=0.5), _Timings(power=1)
        self._patience: dict[int, float] = {}
        self._spent: dict[int, float] = {}  # by the winner, since the loser last ran
        self._calls = 0

    def prefers_program(self, work: float) -> bool:
        if self.program.count < 2:  # a first run is slow, and shows nothing
            return True
        if not self.interpreter.count:
            return self._most < HEAVY_PADDING * work
        ours, theirs, size = (
            self.program.expected(work),
            self.interpreter.expected(work),
            _size(work),
        )
        patience = self._patience.get(size, PATIENCE)
        self._spent[size] = spent = self._spent.get(size, 0) + min(ours, theirs)
        if is_trial := spent > patience * max(ours, theirs):
            self._spent[size], self._patience[size] = 0, 4 * patience
        return (ours <= theirs) != is_trial

    def wants_time(self, work: float) -> bool:
        """Timing a program means waiting for it, so not every call is timed."""
        self._calls += 1
        return not self.program.is_settled(work) or not self._calls % SAMPLING

    def is_won(self, work: float) -> bool:
        """Returns whether the program is so surely the quicker that it need not be timed again."""
        if not self.interpreter.count:
            return True
        is_quicker = self.program.count and self.program.expected(
            work
        ) <= self.interpreter.expected(work)
        # The interpreter's first time is a guess, since that call also prepared its weights.
        return bool(is_quicker) and self.program.is_settled(work) and self.interpreter.count > 1
