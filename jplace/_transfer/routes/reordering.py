"""The route onto the same devices in another order, shard by shard and never through the host.

JAX's own would share buffers with the source and keep its memory kind.
"""

import functools
import itertools
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jplace._backend import devices
from jplace._backend.jax import arrays, thread_state
from jplace._backend.jax.arrays import is_key
from jplace._transfer.destination import Destination, destination_of
from jplace._transfer.routes.device_copies import copied, intact, retyped
from jplace._transfer.sources import Source

Box: TypeAlias = tuple[tuple[int, int], ...]  # A start and a stop on each axis.


def reorder(sources: list[Source], to: Destination) -> list[jax.Array]:
    # The operations run on single-device shards, which an active mesh would refuse.
    with thread_state.neutral(), intact([source.data for source in sources]):
        return [_reordered(source.data, to) for source in sources]


def _reordered(array: Any, to: Destination) -> jax.Array:
    if is_key(array.dtype):
        data = _reordered(jax.random.key_data(array), to)
        key = jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
        return jax.device_put(key, to.sharding)  # type: ignore[no-any-return]
    replicas: dict[Box, dict[devices.Device, Any]] = {}
    for shard in array.addressable_shards:
        replicas.setdefault(_box(shard.index, array.shape), {})[shard.device] = shard.data
    shards = [
        _shard(replicas, _box(index, array.shape), devices.single_sharding(device, to.memory_kind))
        for device, index in to.sharding.devices_indices_map(array.shape).items()
    ]
    result = jax.make_array_from_single_device_arrays(array.shape, to.sharding, shards)
    return retyped(arrays.weakly_typed(result) if array.weak_type else result, to)  # type: ignore[no-any-return]


def _box(index: Any, shape: tuple[int, ...]) -> Box:
    return tuple(part.indices(size)[:2] for part, size in zip(index, shape, strict=True))


def _shard(replicas: dict[Box, dict[Any, Any]], box: Box, sharding: Any) -> jax.Array:
    """The part of the array in `box`, from the source's shards that overlap it."""
    to = destination_of(sharding)
    spans = [
        [span for span in sorted({each[axis] for each in replicas}) if _overlaps(span, wanted)]
        for axis, wanted in enumerate(box)
    ]
    pieces = []
    for held in itertools.product(*spans):
        piece = replicas[held].get(to.devices[0], next(iter(replicas[held].values())))
        cut = tuple(
            (max(low, start) - start, min(high, stop) - start)
            for (start, stop), (low, high) in zip(held, box, strict=True)
        )
        is_whole = tuple(stop - start for start, stop in cut) == piece.shape
        pieces.append(piece if is_whole else jax.lax.slice(piece, *zip(*cut, strict=True)))
    if len(pieces) == 1:
        return copied(pieces, to)[0]
    return _joined(jax.device_put(pieces, sharding), tuple(map(len, spans)))  # type: ignore[no-any-return]


def _overlaps(first: tuple[int, int], second: tuple[int, int]) -> bool:
    return first == second or max(first[0], second[0]) < min(first[1], second[1])


@functools.partial(jax.jit, static_argnums=1)
def _joined(pieces: list[jax.Array], grid: tuple[int, ...]) -> jax.Array:
    for axis, count in reversed(list(enumerate(grid))):
        rows = (pieces[start : start + count] for start in range(0, len(pieces), count))
        pieces = [jnp.concatenate(row, axis) for row in rows]
    return pieces[0]
