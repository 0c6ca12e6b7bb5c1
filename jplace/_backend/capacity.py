"""What XLA's allocator and the driver say about a device's memory."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax

from jplace._backend import devices, host, startup
from jplace._backend.cuda import driver, nvml
from jplace._backend.devices import Device
from jplace._backend.jax import virtual

BFC_GRANULE = 256
_ROUNDING = 2 << 20  # XLA rounds its memory limit to a multiple of this.


class AllocatorStats(NamedTuple):
    """Only BFC reports a pool. It is XLA's default allocator, and JAX 0.10's `platform`."""

    in_use_bytes: int
    peak_bytes: int | None
    pool_bytes: int | None
    limit_bytes: int | None
    largest_free_bytes: int | None


def allocator_stats(device: Device, memory_kind: str) -> AllocatorStats | None:
    """XLA's figures. None on the CPU, for pinned memory and for allocators that keep none."""
    if memory_kind != devices.DEVICE_MEMORY:
        return None
    try:
        reported = device.memory_stats()
    except jax.errors.JaxRuntimeError:
        return None
    known = {key: value for key, value in (reported or {}).items() if value >= 0}  # -1: unknown.
    if "bytes_in_use" not in known:
        return None
    # XLA's own "bytes_reserved" is always 0 on a GPU; what torch calls reserved is the pool.
    return AllocatorStats(
        known["bytes_in_use"],
        known.get("peak_bytes_in_use"),
        known.get("pool_bytes"),
        known.get("bytes_limit") or None,
        known.get("largest_free_block_bytes") or None,  # Often 0 for unknown.
    )


def limit(device: Device, memory_kind: str) -> int | None:
    """The bytes that the settings, or XLA's defaults, let this process take of a memory."""
    if memory_kind == devices.PINNED_MEMORY:
        return startup.pinned_pool_cap() if devices.is_cuda(device) else startup.pinned_limit()
    if devices.is_virtual(device):
        return math.floor(virtual.total_bytes() * fraction(device))
    stats = allocator_stats(device, memory_kind)
    xlas = None if stats is None else stats.limit_bytes
    if not devices.is_cuda(device):
        return xlas
    if stats is None or stats.pool_bytes is None:
        xlas = None  # cuda_async reports a limit, and does not keep to it.
    elif startup.allocator() != "platform":
        return xlas
    # These allocators, except vmm, ignore the fraction, so only an explicitly set one is a limit.
    whole, share = driver.card(device.local_hardware_id), startup.fraction()
    if share is None and startup.allocator() == "vmm":
        share = startup.DEFAULT_FRACTION
    return xlas if whole is None or share is None else math.floor(whole.total_bytes * share)


def xlas_limit(device: Device) -> int | None:
    """The limit that XLA itself keeps to on a CUDA device."""
    if startup.allocator() == "vmm":
        return limit(device, devices.DEVICE_MEMORY)
    stats = allocator_stats(device, devices.DEVICE_MEMORY)
    return None if stats is None or stats.pool_bytes is None else stats.limit_bytes


def asks_the_driver(device: Device, memory_kind: str) -> bool:
    """Whether each allocation goes to CUDA, and so fails at once where BFC would retry."""
    if not devices.is_cuda(device) or memory_kind != devices.DEVICE_MEMORY:
        return False
    stats = allocator_stats(device, memory_kind)
    return stats is None or stats.pool_bytes is None


def granule() -> int:
    """What the GPU allocator rounds a request up to."""
    by_pages = ("vmm", "address", "platform") if jax.__version_info__ >= (0, 11) else ("vmm",)
    return _ROUNDING if startup.allocator() in by_pages else BFC_GRANULE


def preallocates() -> bool:
    return startup.preallocates() and startup.allocator() in ("default", "bfc", "cuda_async")


def pool_grows_in_place() -> bool:
    """From JAX 0.12 a free block at the end of the pool grows when the pool does."""
    return bool(jax.__version_info__ >= (0, 12))


def uses_unified_memory() -> bool:
    """Only BFC asks CUDA for memory that can spill to the host."""
    return startup.uses_unified_memory() and startup.allocator() in startup.UNIFIED_ALLOCATORS


def fraction(device: Device) -> float:
    """The share of a GPU that this process may take. JAX's default differs by release."""
    share = startup.fraction()
    if devices.is_cuda(device) and (whole := driver.card(device.local_hardware_id)) is not None:
        nbytes = limit(device, devices.DEVICE_MEMORY)
        if share is None or nbytes is None or abs(nbytes - whole.total_bytes * share) > _ROUNDING:
            most = math.inf if uses_unified_memory() else 1.0
            return 1.0 if nbytes is None else min(most, nbytes / whole.total_bytes)
    return startup.DEFAULT_FRACTION if share is None else share


def card(device: Device) -> nvml.Card | None:
    """The driver's figures for a CUDA device. None if there are none."""
    found = nvml.card_in_use(device.local_hardware_id) if devices.is_cuda(device) else None
    return None if found is None or found.total_bytes is None else found


def pool_bytes(device: Device) -> int:
    """What XLA's allocator has taken from the card in advance; 0 if it keeps no pool."""
    stats = allocator_stats(device, devices.DEVICE_MEMORY)
    if stats is not None and stats.pool_bytes is None and devices.is_cuda(device):
        return driver.async_pool_bytes(device.local_hardware_id)
    return (stats and stats.pool_bytes) or 0


def accelerator_memory(device: Device, in_use: Callable[[], int]) -> tuple[int | None, int | None]:
    """(available, total): what the driver has free plus the unused part of XLA's pool.

    Under unified memory the card can spill to the host, and both figures follow XLA's limit.
    """
    if devices.is_virtual(device):
        total = math.floor(virtual.total_bytes() * max(1.0, fraction(device)))
        return max(0, total - in_use()), total
    stats = allocator_stats(device, devices.DEVICE_MEMORY)
    if (
        stats is not None
        and stats.limit_bytes
        and devices.is_cuda(device)
        and uses_unified_memory()
    ):
        whole = driver.card(device.local_hardware_id)
        # A page takes room only once it is written, so the pool says nothing of what is left.
        backed = host.memory()[0] + max(0, (whole.total_bytes if whole else 0) - stats.in_use_bytes)
        return max(0, min(stats.limit_bytes - stats.in_use_bytes, backed)), stats.limit_bytes
    if stats is not None and stats.pool_bytes is None and devices.is_cuda(device):
        stats = stats._replace(pool_bytes=pool_bytes(device))
    return _combine(card(device), stats)


def _combine(card: nvml.Card | None, stats: AllocatorStats | None) -> tuple[int | None, int | None]:
    if card is not None and card.free_bytes is not None and card.total_bytes is not None:
        unused = 0 if stats is None else max(0, (stats.pool_bytes or 0) - stats.in_use_bytes)
        return min(card.free_bytes + unused, card.total_bytes), card.total_bytes
    if stats is not None and stats.limit_bytes is not None:
        # With no driver to ask (TPU, ROCm), XLA's limit is all that is known to exist.
        return max(0, stats.limit_bytes - stats.in_use_bytes), stats.limit_bytes
    return None, None
