"""Copies that CUDA's driver makes for jplace, in pieces, and that need no pinned memory.

XLA stages each array of under 1 GiB whole, and fails if the system will not pin that much. Each
piece here has arrived when its task ends, and the task holds its array until then. So an interrupt
cannot leave the driver writing to memory that XLA has given to another array.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jplace._backend import devices
from jplace._backend.cuda import driver
from jplace._backend.jax import copies, thread_state
from jplace._base.sizes import MIB
from jplace._transfer import parallel, staging
from jplace._transfer.destination import Destination
from jplace._transfer.sources import Source

_PIECE = 8 * MIB  # One for each thread, so that some fill theirs while the bus carries others.


def upload(source: Source, to: Destination) -> jax.Array:
    """Waits for the device's queued kernels, as any copy into a new buffer does, and for the data.

    Raises `driver.CopyError`.
    """
    data, dtype = source.data, source.dtype
    parts = to.parts_of(data)
    bits = jax.dtypes.itemsize_bits(dtype)
    with thread_state.neutral(enable_x64=True, disable_jit=False):
        shards = [_allocator(device, part.shape, dtype)() for device, part in parts.items()]
    tasks = []
    for shard, (device, part) in zip(shards, parts.items(), strict=True):
        address = shard.block_until_ready().unsafe_buffer_pointer()
        if shard.on_device_size_in_bytes() != -(-part.size * bits // 8):
            raise driver.CopyError(f"XLA lays out {dtype} in a way of its own.")
        # Rows of a packed array need not end on a byte.
        whole = np.ascontiguousarray(part) if bits < 8 else part
        for piece in _pieces(whole, _PIECE // dtype.itemsize):
            tasks.append(functools.partial(_send, piece, dtype, device, address, shard))
            address += piece.size * bits // 8
    parallel.run_all(tasks, parallel.threads_for(source.nbytes))
    if to.is_single:
        return shards[0]
    with thread_state.options(enable_x64=True):
        return jax.make_array_from_single_device_arrays(data.shape, to.sharding, shards)


def download(array: Any, target: np.ndarray) -> None:
    """From a ready, row-major array on one device. Raises `driver.CopyError`."""
    ordinal, address = array.device.local_hardware_id, array.unsafe_buffer_pointer()
    driver.copy_to_host(ordinal, target.ctypes.data, address, target.nbytes)


@devices.cleared_with_backends
@functools.lru_cache(maxsize=256)
def _allocator(
    device: devices.Device, shape: tuple[int, ...], dtype: np.dtype
) -> Callable[[], jax.Array]:
    sharding = devices.single_sharding(device, devices.DEVICE_MEMORY)
    return jax.jit(lambda: jax.lax.empty(shape, dtype), out_shardings=sharding).lower().compile()


def _pieces(array: np.ndarray, most_size: int) -> Iterator[np.ndarray]:
    """Views that follow each other in row-major order."""
    if array.flags.c_contiguous:
        array = array.reshape(-1)
    if (rows := most_size * len(array) // array.size) > 0:
        yield from (array[start : start + rows] for start in range(0, len(array), rows))
    else:
        yield from (piece for row in array for piece in _pieces(row, most_size))


def _send(
    piece: np.ndarray, dtype: np.dtype, device: devices.Device, address: int, _holder: jax.Array
) -> None:
    if copies.is_narrow(dtype):
        piece = packed(piece.astype(dtype, copy=False))
    elif (pinned := staging.pinned_like([(piece, dtype)])) is not None:
        np.copyto(pinned.arrays[0], piece, "unsafe")
        piece = pinned.arrays[0]
    else:
        piece = piece.astype(dtype, order="C", copy=False)
    driver.copy_to_device(device.local_hardware_id, address, piece.ctypes.data, piece.nbytes)


def packed(values: np.ndarray) -> np.ndarray:
    """As XLA stores values of under eight bits: the first in a byte's lowest bits."""
    bits = jax.dtypes.itemsize_bits(values.dtype)
    count = 8 // bits
    found = np.zeros(-(-values.size // count), np.uint8)
    for n in range(count):
        part = values.view(np.uint8)[n::count]
        found[: part.size] |= (part & (1 << bits) - 1) << n * bits
    return found
