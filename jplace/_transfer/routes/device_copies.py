"""The routes from a JAX array to a device. Each takes the sources for one destination."""

import contextlib
from typing import Any

import jax

from jplace._backend import devices
from jplace._backend.jax import copies, thread_state
from jplace._backend.jax.arrays import is_key, reduced
from jplace._memory import ledger
from jplace._transfer.destination import Destination
from jplace._transfer.sources import Source


def in_place(sources: list[Source], to: Destination) -> list[jax.Array]:
    """The same buffers, committed and typed as the destination says."""
    results = []
    for source in sources:
        alias = array = source.data
        if not (array.committed and array.sharding == to.sharding):
            with intact([array]):
                alias = jax.device_put(array, to.sharding)
        alias = retyped(alias, to)
        if alias is not array and array.committed:
            ledger.count_through(alias, array)
        results.append(alias)
    return results


def batched(sources: list[Source], to: Destination) -> list[jax.Array]:
    assert copies.BATCHED.found is not None  # `selection._is_peer` has checked.
    made = copies.BATCHED.found.copy([source.data for source in sources], to.sharding)
    return [retyped(array, to) for array in made]


def device_put(sources: list[Source], to: Destination) -> list[jax.Array]:
    return copied([one_replica(source.data, to) for source in sources], to)


def reshard(sources: list[Source], to: Destination) -> list[jax.Array]:
    return [_resharded(source.data, to) for source in sources]


def _resharded(array: Any, to: Destination) -> jax.Array:
    """JAX's resharding cannot change the memory kind, and shares the shards that stay put."""
    source = array.sharding
    if copies.REWRAP.found is not None and not is_key(array.dtype):  # It may go through the host.
        array = copies.reading_alias(array)
    with intact([array]):
        result: jax.Array = jax.device_put(array, to.sharding.with_memory_kind(source.memory_kind))
    same_shards = source.shard_shape(array.shape) == to.sharding.shard_shape(array.shape)
    shares = same_shards and not source.device_set.isdisjoint(to.devices)
    return copied([result], to)[0] if shares or source.memory_kind != to.memory_kind else result


def copied(arrays: list[Any], to: Destination) -> list[jax.Array]:
    with intact(arrays):
        return [retyped(each, to) for each in jax.device_put(arrays, to.sharding, may_alias=False)]


def converted(array: Any, dtype: Any) -> jax.Array:
    """On the array's own devices, and in a new buffer."""
    with thread_state.neutral(enable_x64=True):
        # Committed first, or the conversion would run on the default device.
        array = (
            _in_device_memory(array) if array.committed else jax.device_put(array, array.sharding)
        )
        result: jax.Array = jax.lax.convert_element_type(array, dtype)
    return result


def unreduced(sources: list[Source], to: Destination) -> list[jax.Array]:
    with thread_state.neutral(), intact([source.data for source in sources]):
        made = [
            jax.device_put(source.data, to.format or to.sharding, may_alias=False)
            for source in sources
        ]
    return made


def summed(array: Any) -> jax.Array:
    """The value of an unreduced array, on its mesh."""
    sharding = reduced(array.sharding).with_memory_kind(devices.DEVICE_MEMORY)
    with thread_state.neutral(), intact([array]):
        result: jax.Array = jax.reshard(_in_device_memory(array), sharding)
    return result


def finished(array: Any, to: Destination) -> jax.Array:
    """Gives an array on the destination's devices the layout or unreduced sharding asked for."""
    mesh = getattr(to.sharding, "mesh", None) if to.is_unreduced else None
    with thread_state.neutral(mesh), intact([array]):
        result: jax.Array = jax.device_put(array, to.format or to.sharding)
    return result


def _in_device_memory(array: Any) -> Any:
    if array.sharding.memory_kind == devices.DEVICE_MEMORY:
        return array
    return jax.device_put(array, array.sharding.with_memory_kind(devices.DEVICE_MEMORY))


def one_replica(array: Any, to: Destination) -> Any:
    """For a single device, one copy of a replicated array will do: its own, if it has one."""
    if not to.is_single or len(array.sharding.device_set) == 1 or not array.is_fully_replicated:
        return array
    shards = array.addressable_shards
    return next((shard for shard in shards if shard.device in to.devices), shards[0]).data


def retyped(array: Any, to: Destination) -> Any:
    """Sets the memory space in the array's type to the destination's.

    jit does not set it on pinned outputs, and a batched copy keeps its source's.
    """
    rewrap = copies.REWRAP.found
    return array if rewrap is None or to.has_type(array) else rewrap(array, to.space)


def intact(arrays: list[Any]) -> contextlib.AbstractContextManager[Any]:
    """With x64 off, JAX truncates a 64-bit array on its way to another backend."""
    wide = any(array.dtype.itemsize >= 8 for array in arrays)
    return thread_state.options(enable_x64=True) if wide else contextlib.nullcontext()
