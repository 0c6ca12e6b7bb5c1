"""What jplace has placed in each memory, and the limits that its transfers obey."""

import functools
import itertools
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jplace._backend import capacity, devices
from jplace._backend.jax.arrays import plain
from jplace._backend.jax.buffers import Memory
from jplace._base.lifetime.blocks import Block, Scope
from jplace._base.sizes import Size, parse_size
from jplace._memory import pinned
from jplace._place.current import as_place
from jplace._place.locate import place_of_memory
from jplace._place.place import Place, PlaceLike
from jplace._place.spelling import AllocationType

lock = threading.RLock()  # One for all accounts, so that a transfer is all or nothing.


class _Claim(weakref.ref[Any]):
    __slots__ = ()
    __hash__ = object.__hash__  # Hash by identity: arrays are unhashable.


_MOST_DEAD = 64  # Dead claims are removed in batches, which is cheaper.
_AT_EACH_END = 16


class Account:
    """One device and memory kind. Changed only under `lock`.

    `placed` can be too high, after a death or an interrupt, but never too low, and `recount`
    precedes any refusal.
    """

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.place = place_of_memory(*memory)
        self.has_stats = capacity.allocator_stats(*memory) is not None
        self.asks_the_driver = capacity.asks_the_driver(*memory)
        self.is_pinned = self.place.type is AllocationType.GPUPINNED
        self.is_on_the_card = self.is_pinned and not devices.has_pinned_memory(memory[0])
        self.configured_limit = configured = capacity.limit(*memory)
        # The configured one under None, and one for each open `memory_limit`.
        self.limits: dict[object, Any] = {None: math.inf if configured is None else configured}
        self.plain_limit: float = -1  # How far `placed` may grow with no further check.
        self.watchers: dict[Callable[[], None], None] = {}  # Called after each transfer.
        self.cache: Any = None  # Of weights, once a store or an offloaded function uses it.
        self.placed = 0
        self.peak_seen = 0
        self.last_drop = 0.0  # When a placed array was last found to have died.
        self.dropped = 0  # The bytes that have died since XLA was last given time to free them.
        self.expected = 0  # XLA's bytes in use once the transfers in flight have finished.
        self.pool = pinned.new_pool() if self.is_pinned and devices.is_cuda(memory[0]) else None
        self.refused_at = math.inf  # The least `placed` that the system has refused to pin.
        self._claims: dict[_Claim, int] = {}  # The bytes of each.
        # Arrays die on any thread at any time, even inside the lock, so a death is only queued.
        self._dead: list[_Claim] = []
        self.note_limits()

    def note_limits(self) -> None:
        """Takes no lock, since a collection may end a limit."""
        while not (self.has_stats or self.is_pinned):
            tightest = min(self.limits.values())
            counts_dropped = self.asks_the_driver and tightest != math.inf
            self.plain_limit = -1 if counts_dropped else tightest
            if tightest == min(self.limits.values()):  # Else another thread has changed them.
                return

    def end_limit(self, key: object) -> None:
        self.limits.pop(key, None)
        self.note_limits()

    def limit(self) -> int | None:
        """The tightest of the open limits and the configured one."""
        tightest = min(self.limits.values())
        return None if tightest == math.inf else int(tightest)

    def open_limits(self) -> list[int]:
        return list(self.limits.values())[1:]

    def claim(self, arrays: Sequence[Any], sizes: Sequence[int]) -> None:
        """Counts the arrays while they live."""
        if len(self._dead) > _MOST_DEAD:
            self.forget_dead()
        try:
            if len(arrays) == 1:  # Spares a small `put` the setting up of the iterators.
                self.placed += sizes[0]
                self._claims[_Claim(arrays[0], self._dead.append)] = sizes[0]
            else:
                self.placed += sum(sizes)
                claims = list(map(_Claim, arrays, itertools.repeat(self._dead.append)))
                self._claims.update(zip(claims, sizes, strict=True))
        except TypeError:  # An array that wraps another takes no weak reference.
            for array, size in zip(arrays, sizes, strict=True):
                self._claims[_Claim(plain(array), self._dead.append)] = size

    def forget_dead(self) -> None:
        if dead := self._dead[:]:
            del self._dead[: len(dead)]
            # 0 for those that `recount` has taken already.
            nbytes = sum(map(self._claims.pop, dead, itertools.repeat(0)))
            self.placed -= nbytes
            self.dropped += nbytes
            self.last_drop = time.monotonic()

    def recount(self) -> list[int]:
        """The live arrays' sizes. Linear: deletion and donation fire no weakref callback."""
        self._forget_deleted(self._claims)
        sizes = list(self._claims.values())
        self.placed = sum(sizes)
        return sizes

    def recount_ends(self) -> None:
        """A constant-time `recount` of the oldest and newest arrays, the likeliest to be freed."""
        self._forget_deleted(itertools.islice(self._claims, _AT_EACH_END))
        self._forget_deleted(itertools.islice(reversed(self._claims), _AT_EACH_END))

    def _forget_deleted(self, claims: Iterable[_Claim]) -> None:
        for claim in [c for c in list(claims) if (array := c()) is None or array.is_deleted()]:
            nbytes = self._claims.pop(claim, 0)
            self.placed -= nbytes
            self.dropped += nbytes
            self.last_drop = time.monotonic()

    def array_count(self) -> int:
        return len(self._claims)


_accounts: dict[Memory, Account] = {}


def account(memory: Memory) -> Account:
    return _accounts.get(memory) or _accounts.setdefault(memory, Account(memory))


def account_of(place: Place) -> Account:
    return account((place.device, place.memory_kind))


def pinned_accounts() -> list[Account]:
    return [each for each in list(_accounts.values()) if each.is_pinned]


def pinned_pool_bytes() -> int:
    """The modelled regions of all GPUs' pinned pools."""
    return sum(sum(each.pool.regions) for each in pinned_accounts() if each.pool)


def describe(place: Place) -> str:
    return f"{place} (virtual)" if devices.is_virtual(place.device) else str(place)


def note_deleted(array: Any) -> None:
    """Queues the claims of an array that jplace has deleted, so that no `recount` is needed."""
    for claim in weakref.getweakrefs(plain(array)):
        if type(claim) is _Claim:
            claim.__callback__(claim)


_originals: dict[int, tuple[Any, weakref.ref[Any]]] = {}  # By the id of an alias.


def count_through(alias: Any, array: Any) -> None:
    """Keeps a buffer counted while `alias` lives, by keeping the array that first had it."""
    alias, array = plain(alias), plain(array)
    original, _ = _originals.get(id(array), (array, None))
    forget = functools.partial(_originals.pop, id(alias))
    _originals[id(alias)] = original, weakref.ref(alias, forget)


def memory_limit(place: PlaceLike | None, size: Size) -> Block[None]:
    """A budget for a block: a jplace transfer that would pass it raises `OutOfMemoryError`.

    It holds for every thread, and the tightest limit wins. It counts what XLA's allocator has in
    use or, where that is unknown, the live arrays that jplace placed. Computation is not limited.

    Args:
      place: whose memory to limit; None is the current place.
      size: bytes, or a string such as "512MiB".

    Raises:
      PlaceError, SettingsError: on entering, for a bad place or size.

    Example:
      >>> with jplace.memory_limit("gpu:0", "1KiB"):
      ...     jplace.put(np.ones(1024, np.float32), "gpu:0")
      Traceback (most recent call last):
      jplace.OutOfMemoryError: gpu:0 ...
    """
    return Block(_limit, place, size)


def _limit(scope: Scope, place: PlaceLike | None, size: Size) -> None:
    nbytes = parse_size(size, "size", allow_zero=True)
    limited, key = account_of(as_place(place)), object()
    scope.undo(limited.end_limit, key)
    limited.limits[key] = nbytes
    limited.note_limits()
