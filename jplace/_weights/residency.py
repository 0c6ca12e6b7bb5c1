"""A store's part of a device's cache: which entries are there, who leases them, and the budget.

Guarantees:
- `used` never passes the budget. It counts idle, leased and in-flight copies, and room is made
  before a transfer starts.
- A copy's bytes are reused only once its transfer, and the device work of every thread that
  leased it, have ended.
- Transfers and waits for the device happen outside the lock.
- A request that the budget can never satisfy raises before it evicts anything. One that the device
  refuses raises only once the device's cache has no idle copy left.
- No lease is given for an entry whose mapped file has changed, even from a resident copy: other
  entries would come from the new file.
- The primary state is the copies and the leases. The counts and the eviction order are derived from
  it, and are recomputed after an interrupt.
- Ending a lease never waits: it is queued, and the next holder of the lock completes it.
"""

import collections
import contextlib
import math
import threading
import weakref
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jplace._backend.fence import Fence, LateFence, order_copies_first
from jplace._base.errors import EngineError, OutOfMemoryError
from jplace._base.lifetime.blocks import Block, Scope
from jplace._base.lifetime.monitor import Repairable, change
from jplace._base.sizes import format_bytes
from jplace._base.trees.flatten import flatten
from jplace._place.place import Place
from jplace._transfer import mapped_files
from jplace._transfer.leaves import is_read_only_map
from jplace._weights.cache import cache_of
from jplace._weights.entry import Entry
from jplace._weights.leases import Copy, Lease
from jplace._weights.order import EvictionOrder


class Residency(Repairable):
    lends, yields = True, False

    def __init__(self, place: Place, budget: int) -> None:
        self._cache = cache_of(place)
        super().__init__(self._cache.lock)
        self.place = place
        self.budget = budget
        self.peak = self.transferred = self.hits = self.misses = self.evictions = 0
        self.closed = False
        self._device = place.device
        self._held: dict[Copy, None] = {}  # Every copy that counts against the budget.
        self._copies: dict[Entry, Copy] = {}  # The held copies that a new lease may use.
        self._leases: dict[Lease, None] = {}
        self._ended: dict[Lease, None] = {}  # Added to without the lock.
        self._waiting: dict[threading.Thread, Sequence[Entry]] = {}
        self._maps: weakref.WeakKeyDictionary[Entry, list[Any]] = weakref.WeakKeyDictionary()
        self._clock = 0
        self._repair()
        self._cache.add(self)

    def _repair(self) -> None:
        self.used = sum(copy.entry.nbytes for copy in self._held)
        self.idle_bytes = 0  # Of the copies in the order and the retired ones.
        self._order: EvictionOrder[Copy] = EvictionOrder()
        # Copies that no lease may use, kept until their fences pass.
        self._retired: collections.OrderedDict[Copy, None] = collections.OrderedDict()
        counts = collections.Counter(c for lease in self._leases for c in lease.copies.values())
        for copy in sorted(self._held, key=lambda copy: copy.entry.history.last_use):
            copy.leases = counts[copy]
            if not copy.leases:
                self._file(copy)

    def watch_files(self, entry: Entry) -> None:
        """Takes the present contents of the files that a new entry maps as its value."""
        if entry.host_bytes < entry.nbytes:
            arrays = [x for x in flatten(entry.host_tree())[0] if isinstance(x, np.ndarray)]
            # New views, so that the same map may be assigned again after its file has changed.
            self._maps[entry] = [array.view() for array in arrays if is_read_only_map(array)]
            self.require_unchanged([entry])

    def require_unchanged(self, entries: Iterable[Entry]) -> None:
        """Raises if a file that one of the entries maps has changed."""
        if self._maps:
            mapped_files.require_unchanged(x for e in entries for x in self._maps.get(e, ()))

    def leasing(self) -> Block[list[Lease]]:
        """Gives a list for `acquire`, and ends the leases that are left in it."""
        return Block(self._leasing)

    def _leasing(self, scope: Scope) -> list[Lease]:
        leases: list[Lease] = []
        scope.undo(self.release, leases)
        return leases

    def acquire(self, leases: list[Lease], entries: Sequence[Entry], *, wait: bool) -> Lease:
        """Leases distinct entries, all or none.

        With `wait`, blocks until they are on the device, and otherwise until their transfers are
        queued.
        """
        self.require_unchanged(entries)
        while True:
            leases.append(lease := Lease())
            self._reserve(lease, entries)
            self._load(lease, wait=wait)
            if not lease.is_queued():
                with self.lock:
                    while not lease.is_queued():
                        self.lock.wait(lambda: self._ended or leases[-1].is_queued())
                        self.settle()
            for copy in lease.copies.values() if wait else ():
                copy.arrival.wait()
            if not any(copy.failed for copy in lease.copies.values()):
                if lease.to_load:  # The file may have been written to during the load.
                    self.require_unchanged(entries)
                return lease
            self.release([lease])  # Another thread's transfer failed: try one of our own.
            leases.pop()

    def load_ahead(self, entry: Entry, *, wait: bool) -> None:
        """Loads an entry without leasing it, if room can be made without waiting for a lease.

        If that fails, the lease that follows tries again and reports.
        """
        with self.leasing() as leases, contextlib.suppress(Exception):
            leases.append(lease := Lease(is_ahead=True))
            self._reserve(lease, [entry])
            self._load(lease, wait=wait)

    def release(self, leases: list[Lease]) -> None:
        """Safe to repeat, and in a garbage collection."""
        me = threading.current_thread()
        for lease in leases:
            # Only the leasing thread can mark its own work.
            if lease.is_used and lease.thread is me and lease.fence is None:
                with contextlib.suppress(Exception):  # `_end` then uses a `LateFence`.
                    lease.fence = Fence.after_programs(self._device)
            self._ended[lease] = None
        self.lock.notify_all()
        self.lock.call_if_free(self.settle)

    def is_present(self, entry: Entry) -> bool:
        return entry in self._copies

    @change
    def forget(self, entry: Entry) -> None:
        """The entry was replaced or removed. Its leases stay valid, and counted."""
        entry.forgotten = True
        self._disown(entry)
        self._settle()

    def forget_all_but(self, kept: Container[Entry]) -> None:
        for entry in [entry for entry in self._copies.copy() if entry not in kept]:
            self.forget(entry)

    @change
    def settle(self) -> None:
        self._settle()

    def _settle(self) -> None:
        """Processes the leases that have ended, and frees the oldest retired copies if it can."""
        for lease in list(self._ended) if self._ended else ():
            if lease in self._leases:
                self._end(lease)
            lease.copies, lease.to_load = {}, []
            self._ended.pop(lease, None)
        while self._retired and not (oldest := next(iter(self._retired))).unpassed_fences():
            self._free(oldest)

    @change
    def sweep(self) -> list[Fence]:
        """Frees all the retired copies whose work has ended, and gives the others' fences."""
        self._settle()
        unpassed = {copy: copy.unpassed_fences() for copy in list(self._retired)}
        for copy in [copy for copy, fences in unpassed.items() if not fences]:
            self._free(copy)
        return [fence for fences in unpassed.values() for fence in fences]

    def drain(self) -> None:
        """Waits for the work that still uses retired copies, and frees them."""
        _wait_for(self.sweep())
        self.sweep()

    def evict(self, entries: Sequence[Entry] | None) -> int:
        """Frees the idle copies of these entries, or of all, and returns their bytes."""
        nbytes = self._retire_idle(entries)
        self.drain()
        return nbytes

    @change
    def _retire_idle(self, entries: Sequence[Entry] | None) -> int:
        self._settle()
        found = map(self._copies.get, dict.fromkeys(self._copies if entries is None else entries))
        idle = [copy.entry for copy in found if copy is not None and not copy.leases]
        for entry in idle:
            self._disown(entry, is_eviction=True)
        return sum(entry.nbytes for entry in idle)

    def set_budget(self, budget: int, entries: Iterable[Entry]) -> None:
        """`entries` is read under the lock."""
        while (fences := self._try_budget(budget, entries)) is not None:
            _wait_for(fences)

    @change
    def _try_budget(self, budget: int, entries: Iterable[Entry]) -> list[Fence] | None:
        """None once it is set; else what to wait for before the next try."""
        self._settle()
        self._require_possible(budget, entries)
        # A load ahead holds the excess, and will end by itself.
        if self.used - self.idle_bytes > budget:
            self.lock.wait(lambda: self._ended)
            return []
        if fences := self._evict(self.used - budget, -math.inf, []):
            return fences
        self.budget = budget
        self.lock.notify_all()
        return None

    def _require_possible(self, budget: int, entries: Iterable[Entry]) -> None:
        largest = max(entries, key=lambda entry: entry.nbytes, default=None)
        if largest is not None and largest.nbytes > budget:
            reason = (
                f"{largest.name!r} alone takes {format_bytes(largest.nbytes)}. To free the device, "
                "call evict()"
            )
        elif (leased := self._bytes_with([], self._leases)) > budget:
            reason = f"open leases take {format_bytes(leased)}. End them first"
        else:
            return
        raise OutOfMemoryError(
            f"The store's budget cannot become {format_bytes(budget)}: {reason}."
        )

    def _reserve(self, lease: Lease, entries: Sequence[Entry]) -> None:
        """Makes room, and gives the lease its copies. One that loads ahead may get none."""
        while (fences := self._try_reserve(lease, entries)) is not None:
            _wait_for(fences)

    @change
    def _try_reserve(self, lease: Lease, entries: Sequence[Entry]) -> list[Fence] | None:
        """None once the reservation is decided; else the fences to wait for before the next try."""
        if self.closed:
            raise EngineError("This OffloadStore has been closed. Make a new one.")
        self._settle()
        for entry in entries:
            if (copy := self._copies.get(entry)) is not None and not self._may_lease(copy):
                self._disown(entry)
        missing = [entry for entry in entries if entry not in self._copies]
        present = (self._copies[entry] for entry in entries if entry in self._copies)
        own_idle = [copy for copy in present if not copy.leases]
        excess = self.used + sum(entry.nbytes for entry in missing) - self.budget
        if lease.is_ahead and not missing:
            return None
        if excess > self.idle_bytes - sum(copy.entry.nbytes for copy in own_idle):
            if lease.is_ahead:
                return None
            self._wait_for_leases(entries)
            return []
        if excess > 0 and (fences := self._evict(excess, _last_use(missing), own_idle)):
            return fences
        self._leases[lease] = None
        for entry in entries:
            self._take(lease, entry)
        return None

    def _may_lease(self, copy: Copy) -> bool:
        if copy.is_shared and self._cache.take_for_lease(copy.arrays()):
            copy.is_shared = False
        return not (copy.is_shared or copy.is_lost())

    def _take(self, lease: Lease, entry: Entry) -> None:
        if (copy := self._copies.get(entry)) is None:
            lease.to_load.append(copy := Copy(entry))
            self._held[copy] = None
            lease.copies[entry] = self._copies[entry] = copy
            self.used += entry.nbytes
            self._cache.has_grown(entry.nbytes)
            if self.used > self.peak:
                self.peak = self.used
        else:
            lease.copies[entry] = copy
            if not copy.leases:
                self._order.discard(copy)
                self.idle_bytes -= entry.nbytes
        copy.leases += 1
        if not lease.is_ahead:
            self.hits += copy.claimed
            self.misses += not copy.claimed
            copy.claimed = True
            self._clock += 1
            entry.history.use(self._clock)

    def _evict(self, excess: int, previous_use: float, spared: list[Copy]) -> list[Fence]:
        """Frees `excess` bytes, or stops at a copy that is still in use and returns its fences."""
        goal = self.used - excess
        fences: list[Fence] = []
        for copy in spared:
            self._order.discard(copy)
        while self.used > goal and not fences:
            victim = next(iter(self._retired), None) or self._order.victim(previous_use)
            if not (fences := victim.unpassed_fences()):
                if self._copies.get(victim.entry) is victim:
                    self._disown(victim.entry, is_eviction=True)
                self._free(victim)
        for copy in spared:
            self._order.add(copy, copy.entry.history)
        return fences

    @change
    def require_beside_own_leases(self, entries: Sequence[Entry]) -> None:
        """Raises if only this thread could make the room, by ending a lease."""
        self._settle()
        self._require_beside_own_leases(entries)

    def _require_beside_own_leases(self, entries: Sequence[Entry]) -> None:
        me = threading.current_thread()
        needed = self._bytes_with(entries, [x for x in list(self._leases) if x.thread is me])
        if needed > self.budget:
            raise self._refusal(entries, needed, "this thread's own leases")

    def _wait_for_leases(self, entries: Sequence[Entry]) -> None:
        self._require_beside_own_leases(entries)
        me, alive = threading.current_thread(), threading.enumerate()
        waiting = self._waiting | {me: entries}
        stuck = [x for x in list(self._leases) if x.thread in waiting or x.thread not in alive]
        # Checked after listing the threads: one may have ended its lease and then exited.
        if self._ended:
            return
        if all(self._bytes_with(wanted, stuck) > self.budget for wanted in waiting.values()):
            needed = self._bytes_with(entries, stuck)
            raise self._refusal(
                entries, needed, "the leases of threads that are waiting too, or gone"
            )
        try:
            self._waiting[me] = entries
            self.lock.wait(lambda: self._ended)
        finally:
            del self._waiting[me]

    def _bytes_with(self, entries: Sequence[Entry], leases: Iterable[Lease]) -> int:
        held = {copy for x in list(leases) if not x.is_ahead for copy in x.copies.values()}
        others = [entry for entry in entries if self._copies.get(entry) not in held]
        return sum(copy.entry.nbytes for copy in held) + sum(entry.nbytes for entry in others)

    def _refusal(self, entries: Sequence[Entry], needed: int, blocker: str) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"{', '.join(repr(entry.name) for entry in entries)} cannot be loaded: with {blocker}, "
            f"it takes {format_bytes(needed)} of a {format_bytes(self.budget)} budget. End a "
            "resident() block or close a stream first, or raise the budget."
        )

    def _load(self, lease: Lease, *, wait: bool) -> None:
        for copy in lease.to_load:
            leaves = self._load_one(copy.entry, wait=wait, is_optional=lease.is_ahead)
            try:
                if not wait:
                    copy.arrival = Fence(copy.entry.arrays(leaves))
                    order_copies_first(self._device)
                copy.leaves = leaves
            finally:
                del leaves  # A traceback would keep them.
            self.lock.notify_all()

    def _load_one(self, entry: Entry, *, wait: bool, is_optional: bool) -> list[Any]:
        """Loads an entry, evicting idle copies if the device has less room than the budget."""
        self.require_unchanged([entry])  # The wait for room may have been long.
        found = self._cache.take_from_functions(entry.identities)

        def load(*, has_fallback: bool) -> list[Any]:
            leaves, nbytes = entry.load(self.place, found, wait=wait, has_fallback=has_fallback)
            self.transferred += nbytes
            return leaves

        def load_over_own() -> list[Any] | None:
            while self._has_idle():
                with contextlib.suppress(OutOfMemoryError):
                    return load(has_fallback=True)
                goal, history = self.used - max(entry.nbytes, 1), entry.history
                previous_use = history.last_use if is_optional else history.previous_use
                while fences := self._give_way(goal, previous_use):
                    _wait_for(fences)
            return None

        with Block(self._cache.try_reserve, entry.nbytes) as is_free:
            if is_free and (leaves := load_over_own()) is not None:
                return leaves
            if is_free and (is_optional or not self._cache.others(self)):
                return load(has_fallback=is_optional)
            if is_optional:
                raise OutOfMemoryError(f"Running calls leave {entry.name!r} no room.")
            with contextlib.suppress(OutOfMemoryError):
                if is_free:
                    return load(has_fallback=True)
        with Block(self._cache.wait_until_alone):
            if (leaves := load_over_own()) is not None:
                return leaves
            while True:
                with contextlib.suppress(OutOfMemoryError):
                    return load(has_fallback=True)
                if not self._cache.evict(self, max(entry.nbytes, 1), evicts_all=True):
                    return load(has_fallback=False)

    def held(self, *, in_use: bool) -> Iterator[jax.Array]:
        """The least recently used come first."""
        for copy in sorted(self._held, key=lambda copy: copy.entry.history.last_use):
            if bool(copy.leases) == in_use:
                yield from copy.arrays()

    def whole_copies(self, identities: Container[Hashable]) -> Iterator[tuple[Hashable, jax.Array]]:
        for copy in list(self._copies.values()):
            if copy.leaves is not None and not (copy.leases or copy.is_lost()):
                for key, position in copy.entry.identities().items():
                    if key in identities:
                        copy.is_shared = True
                        yield key, copy.leaves[position]

    @change
    def drop(self, ids: Container[int]) -> None:
        for entry, copy in list(self._copies.items()):
            if not copy.leases and any(id(array) in ids for array in copy.arrays()):
                self._disown(entry, is_eviction=True)

    @change
    def _has_idle(self) -> bool:
        self._settle()
        return bool(self.idle_bytes)

    @change
    def _give_way(self, goal: int, previous_use: float) -> list[Fence]:
        """Frees idle bytes until `goal` are used, or none is left."""
        return self._evict(min(self.used - goal, self.idle_bytes), previous_use, [])

    def _end(self, lease: Lease) -> None:
        for copy in lease.to_load:
            if copy.leaves is None:
                copy.failed = True
                if self._copies.get(copy.entry) is copy:
                    del self._copies[copy.entry]
        for copy in lease.copies.values() if lease.is_used else ():
            if lease.fence is None:
                copy.fences[None] = LateFence(self._device)
            else:
                copy.fences[lease.thread] = lease.fence
                if len(copy.fences) > 1:
                    copy.unpassed_fences()  # Drops the fences that have passed.
        del self._leases[lease]
        for copy in lease.copies.values():
            copy.leases -= 1
            if not copy.leases:
                self._file(copy)
        self.lock.notify_all()

    def _file(self, copy: Copy) -> None:
        """Puts a copy that has become idle in the eviction order, or among the retired."""
        self.idle_bytes += copy.entry.nbytes
        if self._copies.get(copy.entry) is not copy:
            self._retire(copy)
        elif copy.entry.forgotten:
            self._disown(copy.entry)
        else:
            self._order.add(copy, copy.entry.history)

    def _disown(self, entry: Entry, *, is_eviction: bool = False) -> None:
        if (copy := self._copies.get(entry)) is not None:
            del self._copies[entry]
            self.evictions += is_eviction
            if not copy.leases:
                self._order.discard(copy)
                self._retire(copy)

    def _retire(self, copy: Copy) -> None:
        copy.leaves = None  # Never deleted: a caller may still hold the arrays.
        self._retired[copy] = None

    def _free(self, copy: Copy) -> None:
        del self._held[copy], self._retired[copy]
        self.used -= copy.entry.nbytes
        self.idle_bytes -= copy.entry.nbytes


def _wait_for(fences: list[Fence]) -> None:
    for fence in fences:
        fence.wait()


def _last_use(entries: Iterable[Entry]) -> float:
    return max(entry.history.last_use for entry in entries)
