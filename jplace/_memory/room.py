"""Whether a run of allocations would succeed on a place now."""

import dataclasses
from collections.abc import Sequence

from jplace._backend import capacity, devices, startup
from jplace._backend.jax import buffers
from jplace._memory import bfc, ledger
from jplace._memory.stats import MemoryStats, MemoryUsage, memory_stats, room, usage_of
from jplace._place.place import Place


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
        rounded = [_rounded(size, self.granule) for size in sizes if size]
        if sum(rounded) > self.nbytes:
            return False
        return self.pool is None or self.pool.grown((), rounded) is not None


def _rounded(nbytes: int, granule: int) -> int:
    return -(-nbytes // granule) * granule


def room_on(place: Place) -> Room | None:
    """None where the place's size is unknown."""
    stats = memory_stats(place)
    return room_given(place, stats, usage_of(place, lambda: stats.in_use_bytes))


def room_given(place: Place, stats: MemoryStats, usage: MemoryUsage) -> Room | None:
    if (nbytes := room(stats, usage)) is None:
        return None
    if place.memory_kind != devices.DEVICE_MEMORY or not devices.is_cuda(place.device):
        return Room(nbytes)
    memory = ledger.account_of(place).memory
    xla = capacity.allocator_stats(*memory)
    if xla is None and (limit := capacity.xlas_limit(place.device)):  # vmm counts whole pages.
        sizes = buffers.sizes(buffers.live_buffers([memory])[memory].values())
        nbytes = max(0, min(nbytes, limit - sum(_rounded(n, capacity.granule()) for n in sizes)))
    if xla is None or xla.pool_bytes is None or xla.limit_bytes is None:
        return Room(nbytes, capacity.granule())
    unused = xla.pool_bytes - xla.in_use_bytes
    growth = max(0, min(xla.limit_bytes - xla.pool_bytes, (usage.available or 0) - unused))
    return Room(nbytes, capacity.granule(), _free_blocks(xla, unused, growth))


def _free_blocks(xla: capacity.AllocatorStats, unused: int, growth: int) -> bfc.Pool:
    largest = min(xla.largest_free_bytes or unused, unused)
    rest, in_place = unused - largest, capacity.pool_grows_in_place()
    if capacity.preallocates() and not xla.pool_bytes:  # The first allocation will create the pool.
        starts_small = in_place and startup.fraction() is None
        share = startup.DEFAULT_FRACTION if starts_small else 1
        largest = min(growth, int((xla.limit_bytes or 0) * share))
        growth -= largest
    # Only the largest free block is known. The others are taken to be as large as they can be.
    blocks = (rest % max(largest, 1), *[largest] * (1 + min(rest // max(largest, 1), 1000)))
    joins = in_place and largest > 0 and not xla.in_use_bytes  # XLA fills a pool from its end.
    return bfc.Pool(sum(blocks) + growth, blocks, bfc.region_after(xla.pool_bytes or 0), joins)
