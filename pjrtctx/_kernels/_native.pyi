def instruction_set() -> tuple[str, int, bool, list[tuple[str, str, int]]] | None: ...
def set_profiling(is_on: bool, /) -> bytes:
    """Returns the site, start and end of each call since the last time, as 64-bit integers."""

def begin_run(threads: int, /) -> None:
    """Lets the kernels that this thread calls use that many threads, until `end_run`."""

def end_run() -> float:
    """Returns the seconds that this thread has spent in kernels since `begin_run`."""

def call_kernel(handler: int, result_count: int, /, *results_and_operands: object) -> None: ...
def simulate_threads(count: int, /) -> None: ...
