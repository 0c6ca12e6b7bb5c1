"""Sets a transfer's bytes aside in all its accounts at once, or refuses it before it allocates.

A reservation is one entry of one dict, and ends by one call into C. A KeyboardInterrupt comes
before or after such a call, never inside, so it cannot leave a part of one behind.
"""

import itertools
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from jplace._backend import capacity, error_texts
from jplace._backend.fence import Fence
from jplace._backend.jax import buffers
from jplace._base.errors import OutOfMemoryError
from jplace._memory import ledger, pinned_staging, refusals, repeats
from jplace._memory.ledger import Account, lock
from jplace._memory.refusals import NotYetFreedError, RefusedError, StillInUseError

_FREEING_S = 0.05  # XLA frees a buffer a moment after its last use.
_COPYING_S = 1.0  # A dropped array's own transfer may still be on the bus.
_MOST_WAITS = 16  # Other threads may take the room each time that it comes free.


class Charge(Protocol):
    """Some accounts, and the sizes of the arrays that each of them is to take."""

    @property
    def accounts(self) -> Sequence[Account]: ...
    @property
    def sizes(self) -> list[int]: ...


class PlainCharge(NamedTuple):
    accounts: Sequence[Account]
    sizes: list[int]


_C = TypeVar("_C", bound=Charge)
_open: dict[object, Sequence[Charge]] = {}


def run_reserved(
    charges: Sequence[_C],
    work: Callable[[Sequence[_C]], list[list[Any]]],
    has_fallback: bool,
) -> list[list[Any]]:
    """Calls `work(charges)` under a reservation, and counts the arrays that it gives for each.

    `has_fallback` says that the caller has somewhere else to go, so pinning is by choice.
    Raises `RefusedError`.
    """
    key = object()
    watchers: list[Callable[[], None]] = []
    try:
        with lock:
            # The usual case, in line because each call would add 3% to a small `put`.
            plainly_fits, total = not _open, 0
            for charge in charges:
                total += sum(charge.sizes)
                for account in charge.accounts:
                    if account.placed + total > account.plain_limit:
                        plainly_fits = False
            if plainly_fits:
                _open[key] = charges
        if not plainly_fits:
            _admit_or_evict(charges, has_fallback, key)
        try:
            made = work(charges)
        except Exception as error:
            if not (_learn_from(error, charges) or _wait_after_failure(error, charges)):
                raise
            made = None
        if made is None:
            made = work(charges)
        with lock:
            for n, arrays in enumerate(made):
                charge = charges[n]
                for account in charge.accounts:
                    account.claim(arrays, charge.sizes)
                    watchers += account.watchers
            del _open[key]
    except BaseException:
        _open.pop(key, None)
        raise
    for watcher in watchers:
        watcher()
    return made


def require_room(account: Account, nbytes: int) -> None:
    """Raises `OutOfMemoryError` unless a `PreferredMemory` would get `nbytes` here now."""
    try:
        _admit([PlainCharge([account], [nbytes])], True, None)
        refusals.check_card(account, nbytes)
    except RefusedError as refusal:
        raise OutOfMemoryError(str(refusal)) from None


def _admit_or_evict(charges: Sequence[Charge], has_fallback: bool, key: object) -> None:
    """What functions with default budgets keep idle counts as room, unless there is a fallback."""
    while True:
        try:
            return _admit(charges, has_fallback, key)
        except RefusedError as refusal:
            account = refusal.account
            nbytes = sum(sum(each.sizes) for each in charges if account in each.accounts)
            may_evict = account.cache is not None and not has_fallback
            if not (may_evict and account.cache.evict(None, nbytes, evicts_all=False)):
                raise


def _admit(charges: Sequence[Charge], has_fallback: bool, key: object) -> None:
    """Opens the reservation under `key`; with None, only checks."""
    demand: dict[Account, list[int]] = {}
    for charge in charges:
        for account in charge.accounts:
            demand[account] = demand.get(account, []) + charge.sizes
    if has_fallback:
        with lock:
            for account, sizes in demand.items():
                repeats.refuse_again(account, sizes)
    pools = {account: account.pool for account in demand} if has_fallback else {}
    try:
        _open_when_room(charges, demand, has_fallback, key)
        for account, before in pools.items():
            if account.pool != before:
                _keep_reserve(account, demand[account])
    except RefusedError as refusal:
        if has_fallback and not _in_flight(refusal.account):
            repeats.note(refusal, demand[refusal.account])
        raise


def _keep_reserve(account: Account, sizes: list[int]) -> None:
    """Before a pool grows by choice. It may take all that the system will pin, and for good."""
    pinned_staging.keep_reserve(ledger.pinned_pool_bytes() // 2)
    if pinned_staging.was_refused():
        raise refusals.refused_by_the_system(account, sum(sizes))


def _open_when_room(
    charges: Sequence[Charge], demand: dict[Account, list[int]], has_fallback: bool, key: object
) -> None:
    attempts = itertools.count()
    while True:
        try:
            with lock:
                outlooks = []
                for account, sizes in demand.items():
                    if outlook := refusals.check(account, sizes, _in_flight, has_fallback):
                        outlooks.append((account, outlook))
                if key is not None:
                    _open[key] = charges
                    for account, outlook in outlooks:
                        account.expected, account.pool = outlook
                return
        except NotYetFreedError as refusal:
            if next(attempts) >= _MOST_WAITS or not _wait_for_xla(refusal):
                raise
        except StillInUseError as refusal:
            if next(attempts) >= _MOST_WAITS:
                raise
            _wait_for_dropped(refusal.account)


def _in_flight(account: Account) -> list[int]:
    charges = itertools.chain.from_iterable(list(_open.values()))
    return [size for each in charges if account in each.accounts for size in each.sizes]


def _wait_for_xla(refusal: NotYetFreedError) -> bool:
    """Waits while memory that no live array holds could make room, and says whether it has.

    Queued work keeps its inputs and temporaries, and a copy its result, until it has run.
    """
    account, memory = refusal.account, refusal.account.memory
    live = buffers.live_sizes(memory)
    refusal.arrays_counted = max(refusal.arrays_counted, len(live))
    if sum(live) > refusal.most_in_use:
        return False
    Fence.after_programs(memory[0]).wait()
    began, before = time.monotonic(), capacity.allocator_stats(*memory)
    deadline = max(began + _FREEING_S, account.last_drop + _COPYING_S)
    while (stats := capacity.allocator_stats(*memory)) and (reason := refusal.reason(stats)):
        refusal.args = (reason,)
        if stats != before:  # Work is still ending, or another thread's goes on.
            deadline = max(deadline, began + _COPYING_S)
        if time.monotonic() > deadline:
            return False
        time.sleep(0.0002)
    return True


def _learn_from(error: Exception, charges: Sequence[Charge]) -> bool:
    """Notes that the system has refused to pin. Returns whether to retry, by unpinned routes."""
    shortage = error_texts.read(error) if error_texts.is_exhausted(error) else None
    if shortage is None or shortage.memory not in ("pinned", "staging"):
        return False
    is_new = not pinned_staging.was_refused()
    traceback.clear_frames(error.__traceback__)  # The frames hold arrays and staging blocks.
    pinned_staging.note_refusal()
    with lock:
        for account in {account for each in charges for account in each.accounts}:
            wanted = account.placed + sum(_in_flight(account))
            account.refused_at = min(account.refused_at, wanted)
    return is_new and shortage.memory == "staging"


def _wait_after_failure(error: Exception, charges: Sequence[Charge]) -> bool:
    """Returns whether to retry. BFC waits for frees itself, but the driver fails at once."""
    accounts = {account for each in charges for account in each.accounts if account.asks_the_driver}
    if not (accounts and error_texts.is_exhausted(error)):
        return False
    traceback.clear_frames(error.__traceback__)  # The frames hold the arrays already copied.
    for account in accounts:
        _wait_for_dropped(account)
    return True


def _wait_for_dropped(account: Account) -> None:
    """Waits for the programs and uploads that keep dropped arrays on the card."""
    with lock:
        account.recount()
        dropped = account.dropped
    Fence.after_programs(device := account.memory[0]).wait()
    while True:
        try:
            Fence.after_uploads(device).wait()
            break
        except Exception as error:  # The dropped arrays may leave no room even for the fence.
            if not error_texts.is_exhausted(error):
                raise
        if time.monotonic() > account.last_drop + _COPYING_S:
            break
        time.sleep(_FREEING_S)
    with lock:
        account.dropped = max(0, account.dropped - dropped)
