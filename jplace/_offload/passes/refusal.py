"""Says which operation does not fit a budget, and searches for a budget that would do."""

from collections.abc import Callable

from jplace._base.errors import OutOfMemoryError
from jplace._base.sizes import GIB, KIB, MIB, format_bytes
from jplace._memory import origins
from jplace._offload.ir.limits import TooSmallError

_CLOSE = 1.2  # The budget that is named is within this factor of one that fails.
_MOST_TRIES = 40


def explained(
    failure: TooSmallError, name: str, budget: int, plan_within: Callable[[int], object]
) -> OutOfMemoryError:
    """`plan_within` raises `TooSmallError` for a budget that is too small."""
    enough, failure = _search(failure, budget, plan_within)
    if (node := failure.node) is None:
        cause = "its results need more than that"
    else:
        types = ", ".join(map(repr, (x for x in node.inputs if x.shape)))
        operands = f" of {types}" if types else ""
        where = origins.label(*node.stack) or "one operation"
        cause = (
            f"{where} ({node.op.name}{operands}, giving "
            f"{', '.join(map(repr, node.outputs))}) cannot be cut into pieces that small"
        )
    way_out = f"A budget of {enough!r} would do. Or make" if enough else "Make"
    return OutOfMemoryError(
        f"{name} does not fit a budget of {format_bytes(budget)}: {cause}. {way_out} those "
        "arrays smaller."
    )


def _search(
    failure: TooSmallError, failed: int, plan_within: Callable[[int], object]
) -> tuple[str | None, TooSmallError]:
    """A budget that works, and the failure of the largest that does not: the real limit."""
    enough, text = None, None
    for _ in range(_MOST_TRIES):
        if enough is None:
            wanted = max(failure.needed * 1.1, failed * _CLOSE)
        else:  # A need is most often exact, and then one failure just below it ends the search.
            is_exact = failure.needed * _CLOSE >= enough
            wanted = enough / _CLOSE * 1.01 if is_exact else (failed * enough) ** 0.5
        budget, typed = _as_typed(int(wanted))
        if enough is not None and (enough <= failed * _CLOSE or budget >= enough):
            break
        try:
            plan_within(budget)
        except TooSmallError as error:
            failure, failed = TooSmallError(error.node, error.needed), budget
        else:
            enough, text = budget, typed
    return text, failure


def _as_typed(nbytes: int) -> tuple[int, str]:
    """Rounded up to a size that a user can type, by a sixteenth at most."""
    units = ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB"))
    unit, name = next((pair for pair in units if nbytes >= 16 * pair[0]), units[-1])
    count = -(-nbytes // unit)
    return count * unit, f"{count}{name}"
