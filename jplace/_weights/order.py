"""Which idle entry to evict.

Evicting the least recently used entry is the worst choice for a loop over layers: it is the one
needed next, so every entry moves on every pass. Evicting the most recent is right there, but never
lets go of entries that have fallen out of use. This order tells the two cases apart by the entry
that needs the room: whatever has lain idle since before that entry's previous use is stale.
"""

import collections
import itertools
import math
from typing import Generic, TypeVar

_RECENT = 8  # How many of the newest entries compete, so that a choice costs constant time.


class History:
    """When an entry was last used, in ticks of the store's clock, and the gap before that."""

    def __init__(self) -> None:
        self.last_use = -math.inf
        self.previous_use = -math.inf
        self.gap = math.inf

    def use(self, now: int) -> None:
        self.gap, self.previous_use, self.last_use = now - self.last_use, self.last_use, now


_T = TypeVar("_T")


class EvictionOrder(Generic[_T]):
    """The idle entries, in the order in which they became so."""

    def __init__(self) -> None:
        self._idle: collections.OrderedDict[_T, History] = collections.OrderedDict()

    def add(self, item: _T, history: History) -> None:
        self._idle[item] = history

    def discard(self, item: _T) -> None:
        self._idle.pop(item, None)

    def victim(self, previous_use: float) -> _T:
        """The entry to make way for one that was last used at `previous_use`."""
        oldest, history = next(iter(self._idle.items()))
        if history.last_use < previous_use:
            return oldest
        # Of the newest, evict the one with the longest reuse gap: a hot entry survives a scan.
        newest = list(itertools.islice(reversed(self._idle.items()), _RECENT))
        return max(newest, key=lambda pair: pair[1].gap)[0]
