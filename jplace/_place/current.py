"""The local places, and the current one, which is JAX's own default device."""

import functools

import jax

from jplace._backend import devices
from jplace._backend.fence import Fence
from jplace._backend.jax import buffers, thread_state
from jplace._base.errors import PlaceError
from jplace._base.lifetime.blocks import Block, Scope
from jplace._place.place import (
    GPUPinnedPlace,
    GPUPlace,
    Place,
    PlaceLike,
    is_index,
    place_at,
    place_of_device,
)
from jplace._place.spelling import AllocationType

_from_text = functools.lru_cache(maxsize=1024)(Place)


def as_place(place: PlaceLike | None) -> Place:
    """The one normalisation of a place argument."""
    if isinstance(place, Place):
        return place
    if place is None:
        return current_place()
    if isinstance(place, str):
        return _from_text(place)
    if is_index(place):
        devices.topology()  # Only a JAX that has started knows its kind of accelerator.
    return Place(place)


def executing_place(place: PlaceLike | None) -> Place:
    """Where work for `place` runs: pinned memory computes nothing, its GPU does."""
    place = as_place(place)
    return GPUPlace(place.device_id) if place.type is AllocationType.GPUPINNED else place


def is_accelerator(place: Place) -> bool:
    return place.type not in (AllocationType.CPU, AllocationType.GPUPINNED)


def places() -> list[Place]:
    """Lists this process's places. Starts JAX.

    Returns:
      All of them, pinned ones included, in order.
    """
    found = [place_at(*position) for position in devices.topology().positions.values()]
    pinned = [GPUPinnedPlace(p.device_id) for p in found if p.type is AllocationType.GPU]
    return sorted(found + pinned)


def device_count(type: str | AllocationType = "gpu") -> int:
    """Counts this process's devices of one type. Starts JAX.

    Args:
      type: such as "gpu" or "cpu".

    Returns:
      Their number; 0 where there is none.

    Raises:
      PlaceError: for an unknown type.
    """
    if type is AllocationType.CUSTOM:
        return sum(place.type is type for place in places())
    return len(devices.topology().devices(Place(type).backend))


def current_place() -> Place:
    """Finds where this thread's new arrays go.

    Returns:
      The place of JAX's default device.
    """
    return place_of_device(devices.default_device())


def set_place(place: PlaceLike | None) -> Place:
    """Makes a place current for the whole process. An open `place_guard` outranks it.

    Args:
      place: any but a pinned one.

    Returns:
      It, as a `Place`.

    Raises:
      PlaceError: if it is absent or pinned.
    """
    place = _as_default(place)
    jax.config.update("jax_default_device", place.device)
    return place


def place_guard(place: PlaceLike | None) -> Block[Place]:
    """Makes a place current on this thread for a block. Arrays made there are uncommitted.

    Args:
      place: any but a pinned one.

    Returns:
      A context manager that gives it as a `Place`.

    Raises:
      PlaceError: on entering, if it is absent or pinned.

    Example:
      >>> with jplace.place_guard("cpu"):
      ...     print(jplace.place_of(jnp.ones(2)))
      cpu
    """
    return Block(_guard, place)


def _guard(scope: Scope, place: PlaceLike | None) -> Place:
    place = _as_default(place)
    scope.enter(thread_state.options(default_device=place.device))
    return place


def _as_default(place: PlaceLike | None) -> Place:
    place = as_place(place)
    if place.type is AllocationType.GPUPINNED:
        raise PlaceError(
            f"{place} cannot be the current place: JAX makes no arrays in pinned memory. "
            f"Make them on {executing_place(place)}, then put(tree, '{place}')."
        )
    return place


def synchronize(place: PlaceLike | None = None) -> None:
    """Blocks until the device's live arrays, and all that this thread dispatched there, are done.

    Errors stay with their arrays. Work still queued in a context or an engine is not awaited.

    Args:
      place: None is the current place.

    Raises:
      PlaceError: if it is absent.
    """
    devices.refuse_forked()
    device = as_place(place).device
    fence = Fence.after_programs(device)
    buffers.wait_for_live_arrays(device)
    fence.wait()
