"""The one cache of host arrays on a device. Its holders are offloaded functions and stores.

Guarantees:
- A copy that several holders keep is one array, and lives until the last has dropped it.
- No call reads an array while a lease has it, since a lease's arrays may be donated.
- Calls run side by side only if the device has room for all their peaks, and start in the order
  in which they came. Only idle copies are evicted.
- Measuring the device, and waiting for it, happen outside the lock.
"""

import functools
import math
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping
from typing import Any, Protocol

import jax

from jplace._backend import capacity, devices
from jplace._backend.jax import frames
from jplace._base.lifetime.blocks import Scope
from jplace._base.lifetime.monitor import Monitor
from jplace._memory import ledger, stats
from jplace._place.place import Place

_NO_LIMIT = 1 << 62
_MARGIN = 1 / 16  # Of what a call needs, for the gaps that evicted copies leave in XLA's pool.


class Holder(Protocol):
    """The cache calls these under its lock, but for `drain`."""

    lends: bool  # Whether its copies go to the user's code, as a store's do.
    yields: bool  # Whether its idle copies count as room for a default budget.

    def held(self, *, in_use: bool) -> Iterable[jax.Array]:
        """Its copies that a call or a lease is using, or else the others."""

    def whole_copies(self, identities: Container[Hashable]) -> Iterable[tuple[Hashable, jax.Array]]:
        """Its idle copies of those host arrays, for a holder of the other kind."""

    def drop(self, ids: Container[int]) -> None:
        """Lets go of the idle copies that have those ids."""

    def drain(self) -> None:
        """Waits until the device has finished with the copies that it has dropped."""


class Cache:
    def __init__(self, place: Place) -> None:
        self.place, self.lock = place, Monitor()
        self._holders: dict[weakref.ref[Holder], None] = {}  # The least recently used first.
        self._queue: dict[object, None] = {}
        self._claims: dict[object, int] = {}  # What each running call may take.
        self.starts = self.last_claim = 0  # Of calls.
        self._reservations = 0
        # As last measured with no call running, and what the holders have added since.
        self._room, self._gauged, self._grown = 0, 0, 0
        self._account = ledger.account_of(place)
        self._account.cache = self

    def add(self, holder: Holder) -> None:
        """Also marks it as the most recently used."""
        with self.lock:
            self._holders = dict.fromkeys(map(weakref.ref, (*self.others(holder), holder)))

    def others(self, holder: Holder | None) -> list[Any]:
        return [x for ref in self._holders if (x := ref()) is not None and x is not holder]

    def has_grown(self, nbytes: int) -> None:
        with self.lock:
            self._grown += max(0, nbytes)

    def idle_bytes(self, *, lends: bool) -> int:
        with self.lock:
            return _total(self._idle(x for x in self.others(None) if x.lends == lends))

    def is_busy(self) -> bool:
        return bool(self._claims)

    def try_start(self, scope: Scope, nbytes: int, then: Callable[[], bool]) -> bool:
        """Starts a call with no measuring, if the room is plainly still there and `then` agrees."""
        reserved, gauged = self._reservations, self._gauge()
        with self.lock:
            if self._claims or self._queue or reserved != self._reservations:
                return False
            if nbytes > self._room + self._gauged - gauged:
                return False
            if has_started := then():
                self._start(scope, nbytes)
            return has_started

    def _gauge(self) -> int:
        """It rises as the room falls, and is quick to read. It misses other processes."""
        account = self._account
        xla = capacity.allocator_stats(*account.memory) if account.has_stats else None
        if xla is None:
            with ledger.lock:
                account.forget_dead()
        in_use = account.placed if xla is None else xla.in_use_bytes
        return in_use - (account.limit() or _NO_LIMIT)

    def wait_for_turn(self, scope: Scope) -> object:
        """Until the scope ends, or `start` gets this ticket, no other call starts."""
        scope.undo(self._end, self._queue, ticket := object())
        with self.lock:
            self._queue[ticket] = None
            self._wait_until(lambda: next(iter(self._queue.copy())) is ticket)
        return ticket

    def start(
        self, scope: Scope, ticket: object, holder: Holder, nbytes: int, *, evicts_all: bool
    ) -> int | None:
        """Makes room for a call that takes `nbytes` more. Returns the room, if too little."""
        room = self._measure()
        if room is not None and room < nbytes * (1 + _MARGIN * (not self._claims)):
            self._wait_for_calls()
            room = self._measure() or 0
            with self.lock:
                idle = _total(self._idle(self._evictable(holder, evicts_all)))
            if room + idle < nbytes:
                return room + idle
            self.evict(holder, int(nbytes * (1 + _MARGIN)) - room, evicts_all=False)
            if evicts_all:
                self.evict(holder, nbytes - (self._measure() or 0), evicts_all=True)
            self._measure()
        with self.lock:
            self._start(scope, nbytes)
            self._end(self._queue, ticket)
            self.add(holder)
        return None

    def wait_until_alone(self, scope: Scope) -> None:
        """Until the scope ends, no call runs."""
        self.wait_for_turn(scope)
        self._wait_for_calls()

    def capacity(self, scope: Scope, holder: Holder, *, evicts_all: bool) -> int | None:
        """The most that a call of that holder could have."""
        self.wait_until_alone(scope)
        if (room := self._measure()) is None:
            return None
        with self.lock:
            return room + _total(self._idle([holder, *self._evictable(holder, evicts_all)]))

    def try_reserve(self, scope: Scope, nbytes: int) -> bool:
        """Keeps calls out of room that something else will take, unless a call may take it."""
        with self.lock:
            if nbytes <= 0 or not (self._claims or self._queue):
                self._reserve(scope, max(0, nbytes))
                return True
            if self._queue:
                return False
            ticket = self.wait_for_turn(scope)
        room = self._measure()
        with self.lock:
            if is_free := room is None or room >= nbytes:
                self._reserve(scope, nbytes)
            self._end(self._queue, ticket)
            return is_free

    def _reserve(self, scope: Scope, nbytes: int) -> None:
        self._reservations += 1
        self._grown += nbytes  # It may stay.
        self._claim(scope, nbytes)

    def _start(self, scope: Scope, nbytes: int) -> None:
        self.starts, self.last_claim = self.starts + 1, nbytes
        self._claim(scope, nbytes)

    def _claim(self, scope: Scope, nbytes: int) -> None:
        scope.undo(self._end, self._claims, key := object())
        self._claims[key] = nbytes

    def _end(self, table: dict[object, Any], key: object) -> None:
        table.pop(key, None)
        self.lock.notify_all()

    def _wait_for_calls(self) -> None:
        with self.lock:
            self._wait_until(lambda: not self._claims)

    def _wait_until(self, is_done: Callable[[], bool]) -> None:
        """A call from a callback does not wait: the call around it cannot end first."""
        if not (is_done() or frames.is_in_callback()):
            self.lock.wait_for(is_done)

    def _measure(self) -> int | None:
        """The room that no running call may take. The caller has the turn."""
        claimed = list(self._claims.values())
        figures = stats.memory_stats(self.place)
        room = stats.room(figures, stats.usage_of(self.place, lambda: figures.in_use_bytes))
        if room is None:
            self._room = _NO_LIMIT
            return None
        if not claimed:
            self._room, self._gauged, self._grown = room, self._gauge(), 0
        # Both are too low: the first counts what the calls have taken twice, and the second
        # misses all that has been freed.
        return max(0, room - sum(claimed), min(room, self._room - self._grown - sum(claimed)))

    def evict(self, holder: Holder | None, nbytes: int, *, evicts_all: bool) -> int:
        """Frees about that much of what the other holders keep idle, and says how much."""
        return self._evict(self._evictable(holder, evicts_all), nbytes)

    def evict_own_too(self, holder: Holder, nbytes: int) -> bool:
        """Frees that much or nothing, of that holder's copies and of those that count as room."""
        holders = [*self._evictable(holder, False), holder]
        with self.lock:
            if self._claims or _total(self._idle(holders)) < max(1, nbytes):
                return False
        return self._evict(holders, math.inf) > 0

    def _evict(self, holders: list[Holder], nbytes: float) -> int:
        with self.lock:
            ids, freed = set(), 0
            for key, size in [(id(x), x.on_device_size_in_bytes()) for x in self._idle(holders)]:
                if freed < nbytes:
                    ids.add(key)
                    freed += size
            for each in holders if ids else ():
                each.drop(ids)
        for each in holders if ids else ():
            each.drain()
        return freed

    def _evictable(self, holder: Holder | None, evicts_all: bool) -> list[Holder]:
        others = [other for other in self.others(holder) if other.yields or evicts_all]
        return sorted(others, key=lambda other: not other.yields)

    def _idle(self, holders: Iterable[Holder]) -> Iterator[jax.Array]:
        """The copies that would be freed if those holders dropped all that they do not use."""
        holders = list(holders)
        seen = {id(copy) for each in self.others(None) for copy in each.held(in_use=True)}
        for each in self.others(None):
            if not any(each is other for other in holders):
                seen.update(map(id, each.held(in_use=False)))
        for copy in (copy for each in holders for copy in each.held(in_use=False)):
            if id(copy) not in seen and not copy.is_deleted():
                seen.add(id(copy))
                yield copy

    def take_from_functions(
        self, wanted: Callable[[], Mapping[Hashable, int]]
    ) -> dict[int, jax.Array]:
        """Their copies of the host arrays that a store will load, by its number for each."""
        with self.lock:
            if self._claims or not (functions := [x for x in self.others(None) if not x.lends]):
                return {}
            numbers = wanted()
            found = {numbers[key]: x for each in functions for key, x in each.whole_copies(numbers)}
            return found if found and self.take_for_lease(found.values()) else {}

    def take_for_lease(self, arrays: Iterable[jax.Array]) -> bool:
        """Has the functions drop those arrays. False if a call is using one."""
        with self.lock:
            ids, functions = set(map(id, arrays)), [x for x in self.others(None) if not x.lends]
            if any(id(copy) in ids for each in functions for copy in each.held(in_use=True)):
                return False
            for each in functions:
                each.drop(ids)
            return True


def _total(copies: Iterable[jax.Array]) -> int:
    return sum(copy.on_device_size_in_bytes() for copy in copies)


_caches = devices.cleared_with_backends(functools.cache(Cache))


def cache_of(place: Place) -> Cache:
    with ledger.lock:  # Or two threads would each make one.
        return _caches(place)
