"""A model of a pool of BFC, XLA's allocator for GPUs and for pinned memory.

A pool takes regions that double in size, and never gives one back. So it can take twice what its
arrays hold, and refuse an array, after ten seconds, while it is half empty.
"""

from collections.abc import Iterable
from typing import NamedTuple

from jplace._base.sizes import MIB

FIRST_REGION = 2 * MIB
# BFC hands out a free block whole if the rest would be smaller than both the request and this.
MOST_PADDING = 128 * MIB


def region_after(pool_bytes: int) -> int:
    """The next region's size. It doubles after each region that was not enlarged for its array."""
    largest = 1 << max(pool_bytes, FIRST_REGION).bit_length() - 1
    return 2 * largest if pool_bytes == 2 * largest - FIRST_REGION else largest


class Pool(NamedTuple):
    """The regions that a pool has, as far as jplace can tell."""

    cap: int
    regions: tuple[int, ...] = ()
    next_region: int = FIRST_REGION
    grows_in_place: bool = False  # New memory joins the last region, if no array lies at its end.

    def surely_holds(self, in_use: int, sizes: list[int]) -> bool:
        """Whether the arrays fit with no new region, however those in use are spread."""
        worst_waste = 2 * max(sizes) * len(self.regions)
        return in_use + sum(sizes) + worst_waste <= sum(self.regions)

    def grown(self, live: Iterable[int], sizes: Iterable[int]) -> "Pool | None":
        """The pool once it has taken `sizes` beside the `live` arrays; None if it cannot."""
        regions, free, next_region = list(self.regions), list(self.regions), self.next_region
        for size in sorted(live, reverse=True):
            self._take(free, size)
        for size in sizes:
            if self._take(free, size):
                continue
            if self.grows_in_place and regions and free == regions:
                free[-1] += self.cap - sum(regions)
                regions[-1] += self.cap - sum(regions)
                if self._take(free, size):
                    continue
            if size > self.cap - sum(regions):
                return None
            was_enough = size <= next_region
            while next_region < size:
                next_region *= 2
            regions.append(min(next_region, self.cap - sum(regions)))
            free.append(regions[-1])
            next_region *= 2 if was_enough else 1
            self._take(free, size)
        return self._replace(regions=tuple(regions), next_region=next_region)

    def _take(self, free: list[int], size: int) -> bool:
        block = min((each for each in free if each >= size), default=None)
        if block is not None:
            is_split = block >= 2 * size or block - size >= MOST_PADDING
            free[free.index(block)] = block - size if is_split else 0
        return block is not None
