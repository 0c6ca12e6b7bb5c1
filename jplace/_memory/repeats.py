"""Caches "this place is full" briefly, so that repeated fallbacks do not each recount its arrays.

Deletion and donation fire no weakref callback, so a refusal is certain only after checking every
array. With many arrays, after several refusals in a row, the last is reused: for about 2 ms per
thousand arrays.
"""

import dataclasses
import time

from jplace._backend import capacity
from jplace._base.sizes import format_bytes
from jplace._memory import ledger
from jplace._memory.ledger import Account
from jplace._memory.refusals import RefusedError

_SURE_REFUSALS = 8  # This many refusals in a row each get a full recount.
_ARRAYS_PER_WISH = 128  # A cached refusal is reused once per this many live arrays.
_SECONDS_PER_ARRAY = 2e-6  # About ten times what it takes to look at one.
_RUN_ENDS_S = 0.1


@dataclasses.dataclass
class _Refusal:
    text: str
    nbytes: int
    largest: int
    state: tuple[float, ...]
    in_a_row: int
    repeats_left: int
    until: float


_last: dict[Account, _Refusal] = {}


def _state(account: Account) -> tuple[float, ...]:
    """Figures that fall only when room is made, which invalidates the cached refusal."""
    stats = capacity.allocator_stats(*account.memory)
    placed = [each.placed for each in (ledger.pinned_accounts() if account.is_pinned else ())]
    in_use = stats.in_use_bytes if stats else 0
    return -min(account.limits.values()), account.placed, sum(placed), in_use


def note(refusal: RefusedError, sizes: list[int]) -> None:
    account, count, now = refusal.account, refusal.arrays_counted, time.monotonic()
    if count >= _ARRAYS_PER_WISH:
        last = _last.get(account)
        in_a_row = 1 + (last.in_a_row if last and now < last.until + _RUN_ENDS_S else 0)
        repeats = count // _ARRAYS_PER_WISH if in_a_row >= _SURE_REFUSALS else 0
        until = now + count * _SECONDS_PER_ARRAY
        _last[account] = _Refusal(
            str(refusal), sum(sizes), max(sizes), _state(account), in_a_row, repeats, until
        )


def refuse_again(account: Account, sizes: list[int]) -> None:
    """Raises `RefusedError` if the cached refusal applies to `sizes`. The caller holds the lock."""
    last = _last.get(account)
    if last is None or not last.repeats_left or time.monotonic() > last.until:
        return
    if (nbytes := sum(sizes)) < last.nbytes or max(sizes) < last.largest:
        return
    account.forget_dead()
    account.recount_ends()
    if any(now < then for now, then in zip(_state(account), last.state, strict=True)):
        return
    last.repeats_left -= 1
    place = ledger.describe(account.place)
    more = f"{place} has no room for {format_bytes(nbytes)}, nor for less: "
    raise RefusedError(account, ("" if nbytes == last.nbytes else more) + last.text)
