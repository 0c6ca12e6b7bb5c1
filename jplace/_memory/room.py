"""Whether a run of allocations would succeed on a place now."""

import dataclasses
from collections.abc import Sequence

from jplace._memory import bfc, ledger
from jplace._memory.stats import MemoryStats, memory_stats, room, usage_of
from jplace._place.place import Place
from jplace._runtime import capacity, devices


@dataclasses.dataclass(frozen=True)
class Room:
    nbytes: int
    granule: int = 1  # Each allocation is rounded up to it.
    pool: bfc.Pool | None = None  # Its regions stand for the free blocks.

    @property
    def largest_block(self) -> int:
        if self.pool is None:
            return self.nbytes
        return max(*self.pool.regions, self.pool.cap - sum(self.pool.regions))

    def holds(self, sizes: Sequence[int]) -> bool:
        rounded = [-(-size // self.granule) * self.granule for size in sizes if size]
        if sum(rounded) > self.nbytes:
            return False
        return self.pool is None or self.pool.grown((), rounded) is not None


def room_on(place: Place, stats: MemoryStats | None = None) -> Room | None:
    """None where the place's size is unknown."""
    known = stats or memory_stats(place)
    usage = usage_of(place, lambda: known.in_use_bytes)
    if (nbytes := room(known, usage)) is None:
        return None
    if place.memory_kind != devices.DEVICE_MEMORY or not devices.is_cuda(place.device):
        return Room(nbytes)
    xla = capacity.allocator_stats(*ledger.account_of(place).memory)
    if xla is None or xla.pool_bytes is None or xla.limit_bytes is None:
        return Room(nbytes, capacity.granule())
    unused = xla.pool_bytes - xla.in_use_bytes
    growth = max(0, min(xla.limit_bytes - xla.pool_bytes, (usage.available or 0) - unused))
    return Room(nbytes, capacity.granule(), _free_blocks(xla, unused, growth))


def _free_blocks(xla: capacity.AllocatorStats, unused: int, growth: int) -> bfc.Pool | None:
    largest = min(xla.largest_free_bytes or unused, unused)
    rest = unused - largest
    is_whole = capacity.preallocates() and not xla.pool_bytes
    if capacity.POOL_GROWS_IN_PLACE or is_whole:
        largest, growth = largest + growth, 0
    # Only the largest free block is known. The others are taken to be as large as they can be.
    blocks = (largest, *[largest] * min(rest // max(largest, 1), 1000), rest % max(largest, 1))
    next_region = max(bfc.FIRST_REGION, 1 << ((xla.pool_bytes or 1) - 1).bit_length())
    splits_exactly = capacity.POOL_GROWS_IN_PLACE and capacity.preallocates()
    return bfc.Pool(sum(blocks) + growth, blocks, next_region, splits_exactly)
