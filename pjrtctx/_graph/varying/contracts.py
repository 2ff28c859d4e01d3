"""The start and the end of a trace with ranges: the sizes of its call, and its contract."""

from collections.abc import Sequence

from pjrtctx._compiler.contract import EXACT, Contract
from pjrtctx._graph.planning.request import Request
from pjrtctx._graph.varying import sizes
from pjrtctx._graph.varying.ledger import Ledger
from pjrtctx._graph.varying.sizes import Dim, Size


def call_sizes(ledger: Ledger, request: Request, groups: Sequence[int]) -> list[list[Dim]]:
    """Returns the sizes of each operand, which vary in these groups."""
    every = [
        now if group == EXACT else Size(ledger, {(ledger.size(group, now, bound),): 1})
        for now, bound, group in zip(request.sizes, request.bounds, groups, strict=True)
    ]
    return list(request.shares(every))


def agreed(
    ledger: Ledger,
    groups: tuple[int, ...],
    shapes: Sequence[Sequence[Dim]],
    work: Dim,
    checks: Sequence[str],
    because: str | None,
) -> Contract:
    """`shapes` are those of the results."""
    places = iter(range(1, 2**31))
    outputs = [
        [~next(places) if sizes.is_counted(n) else sizes.term_of(n, ledger) for n in shape]
        for shape in shapes
    ]
    work = sizes.term_of(work, ledger)
    returned = (at for shape in outputs for at in shape if at >= 0)
    terms, moved = ledger.terms([*ledger.guards, *ledger.passed, *returned, work])
    return Contract(
        groups=groups,
        terms=terms,
        guards=tuple(moved[at] for at in ledger.guards),
        passed=tuple(moved[at] for at in ledger.passed),
        outputs=tuple(tuple(at if at < 0 else moved[at] for at in shape) for shape in outputs),
        work=moved[work],
        checks=tuple(checks),
        exact_because=because,
    )
