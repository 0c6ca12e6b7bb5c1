"""Where a tree's arrays are."""

from typing import Any

import jax
import numpy as np

from jplace._backend import devices
from jplace._backend.devices import Device
from jplace._base.errors import PlaceError
from jplace._base.trees.flatten import flatten, paths_of
from jplace._place.place import CPUPlace, GPUPinnedPlace, Place, place_of_device
from jplace._place.spelling import AllocationType

DLPACK_HOST = (1, 3)  # kDLCPU and kDLCUDAHost.
_MOST_LISTED = 10


def place_of_memory(device: Device, memory_kind: str | None) -> Place:
    place = place_of_device(device)
    if memory_kind in (None, devices.DEVICE_MEMORY) or place.type is AllocationType.CPU:
        return place
    if memory_kind == devices.PINNED_MEMORY and place.type is AllocationType.GPU:
        return GPUPinnedPlace(place.device_id)
    return CPUPlace()  # Host memory of a kind that has no place of its own.


def locations(tree: Any) -> list[tuple[str, Place | str]]:
    """(path, place) for each array leaf; a phrase stands for the place where it has none."""
    leaves, structure = flatten(tree)
    found = zip(paths_of(structure, leaves), map(locate, leaves), strict=True)
    return [(path, where) for path, where in found if where is not None]


def locate(leaf: Any) -> Place | str | None:
    if isinstance(leaf, jax.core.Tracer):
        return "a tracer, which has no place until the computation runs: ask outside jit or grad"
    if isinstance(leaf, jax.Array):
        if leaf.is_deleted():
            return "deleted or donated"
        device, *others = leaf.sharding.device_set
        if others:
            return f"sharded over {len(others) + 1} devices: see its .sharding"
        return place_of_memory(device, leaf.sharding.memory_kind)
    if isinstance(leaf, str | bytes):  # NumPy's too, which have DLPack's methods.
        return None
    if isinstance(leaf, np.ndarray | np.generic):
        return CPUPlace()
    if hasattr(type(leaf), "__dlpack_device__"):
        kind, index = leaf.__dlpack_device__()
        if kind in DLPACK_HOST:
            return CPUPlace()
        # The index is CUDA's, which counts the cards that selected_gpus leaves out too.
        ours = [d for d in devices.topology().devices("gpu") if d.local_hardware_id == index]
        return place_of_device(ours[0]) if ours else f"on GPU {index}, which JAX does not use"
    return None


def describe(path: str, where: Place | str) -> str:
    return f"{path} is {'on ' if isinstance(where, Place) else ''}{where}"


def as_list(lines: list[str]) -> str:
    more = [f"and {len(lines) - _MOST_LISTED} more"] if len(lines) > _MOST_LISTED else []
    return "\n".join(f"  {line}" for line in lines[:_MOST_LISTED] + more)


def place_of(tree: Any) -> Place:
    """Says where a tree's arrays are. It waits for nothing.

    Args:
      tree: an array, or any tree that `put` takes. NumPy arrays count as on "cpu".

    Returns:
      The one place that holds them all.

    Raises:
      PlaceError: if there is no array, or they are in several places, or one is sharded, deleted or
        a tracer. It lists those by path.

    Example:
      >>> jplace.place_of(jplace.put({"w": np.ones(2)}, "gpu:0"))
      Place(gpu:0)
    """
    found = locations(tree)
    if not found:
        raise PlaceError(f"This {type(tree).__name__} holds no arrays, so it has no place.")
    counts: dict[Place, int] = {}
    for _, where in found:
        if isinstance(where, Place):
            counts[where] = counts.get(where, 0) + 1
    home = max(counts, key=counts.__getitem__, default=None)
    if home is not None and counts[home] == len(found):
        return home
    most = f" {counts[home]} of its {len(found)} arrays are on {home}, but" if home else ""
    strays = as_list([describe(path, where) for path, where in found if where != home])
    raise PlaceError(
        f"The tree has no one place.{most}\n{strays}\nput(tree, place) brings arrays together."
    )
