"""How much of a place is in use, and how much is left."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from jplace._backend import capacity, devices, host
from jplace._backend.jax import buffers
from jplace._base.sizes import MIB
from jplace._memory import ledger
from jplace._place.current import as_place, is_accelerator, places
from jplace._place.place import CPUPlace, Place, PlaceLike
from jplace._place.spelling import AllocationType


@dataclasses.dataclass(frozen=True)
class MemoryStats:
    """A place's figures in bytes, from `memory_stats`.

    Attributes:
      in_use_bytes: what is in use now.
      peak_bytes: the most that has been. None is unknown.
      reserved_bytes: the size of XLA's pool. None is unknown.
      limit_bytes: the tightest limit on the place. None is unknown, or no limit.
      source: "allocator" for XLA's own figures. With "live_arrays" it keeps none: temporaries are
        not seen, and the peak is only the most that `memory_stats` or `track_memory` has seen.
    """

    in_use_bytes: int
    peak_bytes: int | None
    reserved_bytes: int | None
    limit_bytes: int | None
    source: Literal["allocator", "live_arrays"]


class MemoryUsage(NamedTuple):
    """The pair that `memory_usage` gives.

    Attributes:
      available: the bytes that this process could still get. None is unknown.
      total: the bytes that exist. None is unknown.
    """

    available: int | None
    total: int | None


def memory_stats(place: PlaceLike | None = None) -> MemoryStats:
    """Says how much of a place this process uses, on any backend.

    Args:
      place: None is the current place.

    Returns:
      A `MemoryStats`, from XLA's figures or, where it has none, from a count of the live arrays.

    Raises:
      PlaceError: if the place is misspelled or absent.

    Example:
      >>> weights = jplace.copy(np.ones(1024, np.float32), "gpu:0")
      >>> jplace.memory_stats("gpu:0").in_use_bytes >= weights.nbytes
      True
    """
    return observe([ledger.account_of(as_place(place))])[0]


def observe(accounts: Sequence[ledger.Account], patient: bool = True) -> list[MemoryStats]:
    """The figures of several places from one pass over the live arrays. Remembers their peaks."""
    uncounted = [a.memory for a in accounts if capacity.allocator_stats(*a.memory) is None]
    live = buffers.live_buffers(uncounted, patient=patient)
    found = [stats_of(a, sum(buffers.sizes(live.get(a.memory, {}).values()))) for a in accounts]
    for account, stats in zip(accounts, found, strict=True):
        account.peak_seen = max(account.peak_seen, stats.in_use_bytes)
    return found


def stats_of(account: ledger.Account, live_bytes: int) -> MemoryStats:
    xla = capacity.allocator_stats(*account.memory)
    if xla is None:
        peak = max(account.peak_seen, live_bytes)
        return MemoryStats(live_bytes, peak, None, account.limit(), "live_arrays")
    return MemoryStats(
        xla.in_use_bytes, xla.peak_bytes, xla.pool_bytes, account.limit(), "allocator"
    )


def memory_usage(place: PlaceLike | None = None) -> MemoryUsage:
    """Says how much of a place is left, with other processes counted. Limits are not.

    Args:
      place: None is the current place.

    Returns:
      `(available, total)` in bytes. On a GPU, available is the driver's free memory plus the unused
      part of XLA's pool. For the CPU and pinned memory both are the host's, within the container's
      limit.

    Raises:
      PlaceError: if the place is misspelled or absent.
    """
    resolved = as_place(place)
    return usage_of(resolved, lambda: memory_stats(resolved).in_use_bytes)


def usage_of(place: Place, in_use: Callable[[], int]) -> MemoryUsage:
    device = place.device
    if is_accelerator(place):
        return MemoryUsage(*capacity.accelerator_memory(device, in_use))
    return MemoryUsage(*host.memory())


def room(stats: MemoryStats, usage: MemoryUsage) -> int | None:
    """The bytes that still fit, within both the limit and the hardware."""
    bounds = [] if usage.available is None else [usage.available]
    if stats.limit_bytes is not None:
        bounds.append(max(0, stats.limit_bytes - stats.in_use_bytes))
    return min(bounds, default=None)


def auto_place() -> Place:
    """Chooses the freest device. It starts JAX, and neither claims the device nor makes it current.

    Returns:
      The accelerator with the most available memory (the first, on a tie), else the CPU.
    """
    accelerators = filter(is_accelerator, places())
    return max(accelerators, key=lambda p: memory_usage(p).available or 0, default=CPUPlace())


# The three sizes follow Paddle's formulas. They are advice for an allocator of your own:
# XLA's does not read them.


def max_alloc_size(place: PlaceLike | None = None) -> int | None:
    """Paddle's largest allocation, as advice for an allocator of your own. XLA's does not read it.

    Args:
      place: None is the current place.

    Returns:
      In bytes, the process's share of a GPU, all of the host for the CPU, and half of it for pinned
      memory. None if the total is unknown.

    Raises:
      PlaceError: if the place is misspelled or absent.
    """
    place = as_place(place)
    if (total := memory_usage(place).total) is None:
        return None
    size, limit = math.floor(total * _fraction(place)), ledger.account_of(place).configured_limit
    return min(size, limit or size) if place.type is AllocationType.GPU else size


def min_chunk_size(place: PlaceLike | None = None) -> int:
    """Paddle's smallest chunk, as advice for an allocator of your own. XLA's does not read it.

    Args:
      place: None is the current place.

    Returns:
      256 bytes on an accelerator, 4096 on the CPU and 65536 in pinned memory.

    Raises:
      PlaceError: if the place is misspelled or absent.
    """
    place = ledger.account_of(as_place(place)).place
    return {AllocationType.CPU: 4096, AllocationType.GPUPINNED: 65536}.get(place.type, 256)


def max_chunk_size(place: PlaceLike | None = None) -> int | None:
    """Paddle's largest chunk, as advice for an allocator of your own. XLA's does not read it.

    Args:
      place: None is the current place.

    Returns:
      In bytes. On a GPU, what is available, less 256 and less the share that the fraction leaves.
      On the CPU, 1/32 of the host up to 500 MiB, and in pinned memory 1/512 of it. None is unknown.

    Raises:
      PlaceError: if the place is misspelled or absent.
    """
    place = as_place(place)
    available, total = memory_usage(place)
    if available is None or total is None:
        return None
    if place.type is AllocationType.CPU:
        return min(total // 32, 500 * MIB)
    if place.type is AllocationType.GPUPINNED:
        return math.floor(total * _fraction(place)) // 256
    return max(0, max(0, available - 256) - math.floor((1 - _fraction(place)) * total))


def _fraction(place: Place) -> float:
    if place.type is AllocationType.GPU:
        # Without the driver's figures the total is XLA's limit, with the fraction already applied.
        has_total = devices.is_virtual(place.device) or capacity.card(place.device) is not None
        return capacity.fraction(place.device) if has_total else 1.0
    return 0.5 if place.type is AllocationType.GPUPINNED else 1.0
