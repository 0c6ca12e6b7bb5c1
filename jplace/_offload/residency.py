"""The device half of a store: which entries are there, who leases them, and the budget.

Guarantees:
- `used` never passes the budget. It counts idle, leased and in-flight copies, and room is made
  before a transfer starts.
- A copy's bytes are reused only once its transfer, and the device work of every thread that
  leased it, have ended.
- Transfers and waits for the device happen outside the lock.
- A request that the budget can never satisfy raises before it evicts anything. One that the device
  refuses raises only once no idle copy is left.
"""

import collections
import contextlib
import math
import threading
from collections.abc import Iterable, Sequence
from typing import Any

from jplace._errors import EngineError, OutOfMemoryError
from jplace._memory import ledger
from jplace._offload.entry import Entry
from jplace._offload.order import EvictionOrder
from jplace._place.current import synchronize
from jplace._place.place import Place
from jplace._runtime.fence import Fence, order_copies_first
from jplace._sizes import format_bytes

_RECHECK_S = 1.0  # A thread that dies holding a lease wakes nobody.


class Copy:
    """One entry's bytes on the device, from their reservation until they are free again."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.leaves: list[Any] | None = None  # None until its transfer has been queued.
        self.arrival = Fence(())
        self.failed = False
        self.claimed = False  # Whether a lease has taken the miss that loaded it.
        self.leases = 0
        self.fences: dict[threading.Thread, Fence] = {}

    def unpassed_fences(self) -> list[Fence]:
        self.fences = {key: fence for key, fence in list(self.fences.items()) if not fence.passed()}
        return [*self.fences.values(), *([] if self.arrival.passed() else [self.arrival])]

    def is_lost(self) -> bool:
        """Whether an array has been donated or deleted, or its transfer failed after all."""
        if self.leaves is None:
            return False
        was_donated = any(array.is_deleted() for array in self.entry.arrays(self.leaves))
        return was_donated or (self.arrival.passed() and self.arrival.failed)


class Lease:
    def __init__(self, copies: list[Copy]) -> None:
        self.copies = copies
        self.thread = threading.current_thread()

    def is_queued(self) -> bool:
        return all(copy.leaves is not None or copy.failed for copy in self.copies)

    def tree(self, entry: Entry) -> Any:
        """In containers of its own, so that changing them changes no other lease's."""
        return entry.tree(next(copy.leaves or [] for copy in self.copies if copy.entry is entry))


class Residency:
    def __init__(self, place: Place, budget: int) -> None:
        self.place = place
        self.budget = budget
        self.used = self.peak = self.transferred = self.hits = self.misses = self.evictions = 0
        self.closed = False
        # Reentrant: a garbage collection can close a stream, and so end a lease, at any point.
        self.changed = threading.Condition(threading.RLock())
        self._copies: dict[Entry, Copy] = {}
        self._order: EvictionOrder[Copy] = EvictionOrder()
        self.idle_bytes = 0  # Of the copies in the order and the retired ones.
        self._retired: collections.deque[Copy] = collections.deque()  # Only a fence keeps these.
        self._leases: set[Lease] = set()
        self._waiting: dict[threading.Thread, Sequence[Entry]] = {}
        self._clock = 0
        ledger.account_of(place).stores.add(self)

    def acquire(self, entries: Sequence[Entry], *, wait: bool) -> Lease:
        """Leases distinct entries, all or none. With `wait`, blocks until they have landed, and
        otherwise until their transfers are queued."""
        while True:
            lease, to_load = self._reserve(entries, lease=True)
            assert lease is not None
            try:
                self._load(to_load, wait=wait, is_optional=False)
                with self.changed:
                    self.changed.wait_for(lease.is_queued)
                for copy in lease.copies if wait else ():
                    copy.arrival.wait()
            except BaseException:
                self._end(lease, None)
                raise
            if not any(copy.failed for copy in lease.copies):
                return lease
            self._end(lease, None)  # Another thread's transfer failed: try one of our own.

    def load_ahead(self, entry: Entry, *, wait: bool) -> None:
        """Loads an entry without leasing it, if room can be made without waiting for a lease.

        If that fails, the lease that follows tries again and reports.
        """
        with contextlib.suppress(Exception):
            self._load(self._reserve([entry], lease=False)[1], wait=wait, is_optional=True)

    def release(self, lease: Lease) -> None:
        fence = None
        try:
            if lease.thread is threading.current_thread():
                fence = Fence.after_programs(self.place.device)
            else:  # Only the leasing thread can mark its own work.
                synchronize(self.place)
        finally:
            self._end(lease, fence)

    def is_present(self, entry: Entry) -> bool:
        return entry in self._copies

    def forget(self, entry: Entry) -> None:
        """The entry was replaced or removed. Its leases stay valid, and counted."""
        with self.changed:
            entry.forgotten = True
            self._disown(entry)
            self.sweep()

    def sweep(self) -> None:
        """Frees the retired copies whose work has ended. The caller holds the lock."""
        for _ in range(len(self._retired)):
            copy = self._retired.popleft()
            if copy.unpassed_fences():
                self._retired.append(copy)
            else:
                self._free(copy)

    def drain(self) -> None:
        """Waits for the work that still uses retired copies, and frees them."""
        with self.changed:
            fences = [fence for copy in list(self._retired) for fence in copy.unpassed_fences()]
        for fence in fences:
            fence.wait()
        with self.changed:
            self.sweep()

    def evict(self, entries: Sequence[Entry] | None) -> int:
        """Frees the idle copies of these entries, or of all, and returns their bytes."""
        with self.changed:
            found = map(
                self._copies.get, dict.fromkeys(self._copies if entries is None else entries)
            )
            idle = [copy for copy in found if copy is not None and self._is_idle(copy)]
            for copy in idle:
                self._disown(copy.entry)
            self.evictions += len(idle)
        self.drain()
        return sum(copy.entry.nbytes for copy in idle)

    def set_budget(self, budget: int, entries: Iterable[Entry]) -> None:
        """`entries` is read under the lock."""
        while True:
            with self.changed:
                self._require_possible(budget, entries)
                if self.used - self.idle_bytes > budget:  # A load ahead, which will end.
                    self.changed.wait(_RECHECK_S)
                    continue
                if not (fences := self._evict(self.used - budget, -math.inf, [])):
                    self.budget = budget
                    self.changed.notify_all()
                    return
            for fence in fences:
                fence.wait()

    def _require_possible(self, budget: int, entries: Iterable[Entry]) -> None:
        largest = max(entries, key=lambda entry: entry.nbytes, default=None)
        if largest is not None and largest.nbytes > budget:
            reason = (
                f"{largest.name!r} alone takes {format_bytes(largest.nbytes)}. To free the device, "
                "call evict()"
            )
        elif (leased := self._bytes_with([], list(self._leases))) > budget:
            reason = f"open leases take {format_bytes(leased)}. End them first"
        else:
            return
        raise OutOfMemoryError(
            f"The store's budget cannot become {format_bytes(budget)}: {reason}."
        )

    def _reserve(self, entries: Sequence[Entry], *, lease: bool) -> tuple[Lease | None, list[Copy]]:
        """Makes room, and returns the lease (if wanted) and the copies for the caller to load."""
        while True:
            with self.changed:
                if self.closed:
                    raise EngineError("This OffloadStore has been closed. Make a new one.")
                for entry in entries:
                    copy = self._copies.get(entry)
                    if copy is not None and copy.is_lost():
                        self._disown(entry)
                self.sweep()
                present = [self._copies[entry] for entry in entries if entry in self._copies]
                missing = [entry for entry in entries if entry not in self._copies]
                excess = self.used + sum(entry.nbytes for entry in missing) - self.budget
                own_idle = [copy for copy in present if self._is_idle(copy)]
                if excess > self.idle_bytes - sum(copy.entry.nbytes for copy in own_idle):
                    if not lease:
                        return None, []
                    self._wait_for_leases(entries)
                    continue
                fences = self._evict(excess, _last_use(missing), own_idle) if excess > 0 else []
                if not fences:
                    to_load = [self._begin(entry) for entry in missing]
                    return (self._lease(present + to_load) if lease else None), to_load
            for fence in fences:
                fence.wait()

    def _evict(self, excess: int, previous_use: float, spared: list[Copy]) -> list[Fence]:
        """Frees `excess` bytes, or stops at a copy that is still in use and returns its fences."""
        goal = self.used - excess
        for copy in spared:
            self._order.discard(copy)
        try:
            while self.used > goal:
                victim = self._retired[0] if self._retired else self._order.victim(previous_use)
                if fences := victim.unpassed_fences():
                    return fences
                if self._copies.get(victim.entry) is victim:
                    del self._copies[victim.entry]
                    self._order.discard(victim)
                    self.evictions += 1
                else:
                    self._retired.remove(victim)
                self._free(victim)
            return []
        finally:
            for copy in spared:
                self._order.add(copy, copy.entry.history)

    def require_beside_own_leases(self, entries: Sequence[Entry]) -> None:
        """Raises if only this thread could make the room, by ending a lease."""
        me = threading.current_thread()
        with self.changed:
            needed = self._bytes_with(entries, [x for x in list(self._leases) if x.thread is me])
        if needed > self.budget:
            raise self._refusal(entries, needed, "this thread's own leases")

    def _wait_for_leases(self, entries: Sequence[Entry]) -> None:
        self.require_beside_own_leases(entries)
        me = threading.current_thread()
        waiting = self._waiting | {me: entries}
        stuck = [x for x in list(self._leases) if x.thread in waiting or not x.thread.is_alive()]
        if all(self._bytes_with(wanted, stuck) > self.budget for wanted in waiting.values()):
            needed = self._bytes_with(entries, stuck)
            raise self._refusal(
                entries, needed, "the leases of threads that are waiting too, or gone"
            )
        self._waiting[me] = entries
        try:
            self.changed.wait(_RECHECK_S)
        finally:
            del self._waiting[me]

    def _bytes_with(self, entries: Sequence[Entry], leases: Iterable[Lease]) -> int:
        held = {copy for lease in leases for copy in lease.copies}
        others = [entry for entry in entries if self._copies.get(entry) not in held]
        return sum(copy.entry.nbytes for copy in held) + sum(entry.nbytes for entry in others)

    def _refusal(self, entries: Sequence[Entry], needed: int, blocker: str) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"{', '.join(repr(entry.name) for entry in entries)} cannot be loaded: with {blocker}, "
            f"it takes {format_bytes(needed)} of a {format_bytes(self.budget)} budget. End a "
            "resident() block or close a stream first, or raise the budget."
        )

    def _begin(self, entry: Entry) -> Copy:
        copy = self._copies[entry] = Copy(entry)
        self.used += entry.nbytes
        self.peak = max(self.peak, self.used)
        return copy

    def _lease(self, copies: list[Copy]) -> Lease:
        for copy in copies:
            if self._is_idle(copy):
                self._order.discard(copy)
                self.idle_bytes -= copy.entry.nbytes
            copy.leases += 1
            self.hits += copy.claimed
            self.misses += not copy.claimed
            copy.claimed = True
            self._clock += 1
            copy.entry.history.use(self._clock)
        lease = Lease(copies)
        self._leases.add(lease)
        return lease

    def _load(self, copies: list[Copy], *, wait: bool, is_optional: bool) -> None:
        todo = collections.deque(copies)
        try:
            while todo:
                leaves = self._load_one(todo[0].entry, wait=wait, is_optional=is_optional)
                if not wait:
                    todo[0].arrival = Fence(todo[0].entry.arrays(leaves))
                    order_copies_first(self.place.device)
                with self.changed:
                    copy = todo.popleft()
                    copy.leaves, leaves = leaves, []
                    self.transferred += copy.entry.nbytes
                    if copy.entry.forgotten and self._copies.get(copy.entry) is copy:
                        del self._copies[copy.entry]
                    self._settle(copy)
        finally:
            with self.changed:
                for copy in todo:
                    copy.failed = True
                    if self._copies.get(copy.entry) is copy:
                        del self._copies[copy.entry]
                    self._settle(copy)

    def _load_one(self, entry: Entry, *, wait: bool, is_optional: bool) -> list[Any]:
        """The device may have less room than the budget. Idle copies then give way."""
        while self.idle_bytes:
            with contextlib.suppress(OutOfMemoryError):
                return entry.load(self.place, wait=wait, has_fallback=True)
            self._give_way(
                entry.nbytes, entry.history.last_use if is_optional else entry.history.previous_use
            )
        return entry.load(self.place, wait=wait, has_fallback=is_optional)

    def _give_way(self, nbytes: int, previous_use: float) -> None:
        """Frees that many idle bytes, or all that there are."""
        with self.changed:
            goal = self.used - max(nbytes, 1)
        while True:
            with self.changed:
                excess = min(self.used - goal, self.idle_bytes)
                if not (fences := self._evict(excess, previous_use, [])):
                    return
            for fence in fences:
                fence.wait()

    def _end(self, lease: Lease, fence: Fence | None) -> None:
        with self.changed:
            self._leases.discard(lease)
            for copy in lease.copies:
                copy.leases -= 1
                if fence is not None:
                    copy.fences[lease.thread] = fence
                    if len(copy.fences) > 1:
                        copy.unpassed_fences()  # Forgets the threads that have come and gone.
                self._settle(copy)

    def _disown(self, entry: Entry) -> None:
        copy = self._copies.pop(entry, None)
        if copy is not None and self._is_idle(copy):
            self._order.discard(copy)
            self._retired.append(copy)

    @staticmethod
    def _is_idle(copy: Copy) -> bool:
        return not copy.leases and (copy.leaves is not None or copy.failed)

    def _settle(self, copy: Copy) -> None:
        """Files a copy whose transfer or lease has just ended."""
        if self._is_idle(copy):
            self.idle_bytes += copy.entry.nbytes
            if self._copies.get(copy.entry) is copy:
                self._order.add(copy, copy.entry.history)
            elif copy.unpassed_fences():
                self._retired.append(copy)
            else:
                self._free(copy)
        self.changed.notify_all()

    def _free(self, copy: Copy) -> None:
        copy.leaves = None  # Never deleted: a caller may still hold the arrays.
        self.used -= copy.entry.nbytes
        self.idle_bytes -= copy.entry.nbytes


def _last_use(entries: Iterable[Entry]) -> float:
    return max(entry.history.last_use for entry in entries)
