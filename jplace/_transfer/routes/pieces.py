"""Cuts and joins the buffers on one CUDA device into pieces, each of which is one copy.

A large buffer is cut, so that a download needs little pinned memory. Small ones that lie side by
side in XLA's pool are joined, since a copy costs as much to start as 500 KiB do to send.
"""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jplace._backend import devices
from jplace._backend.cuda import driver
from jplace._backend.jax import copies
from jplace._base.sizes import KIB, MIB
from jplace._transfer.parallel import Pair

MOST_BYTES = 16 * MIB
_JOINED_BELOW = 256 * KIB
_MOST_GAP = 128 * KIB  # Far below a page of device memory, so a gap is never an unmapped one.
_FEWEST_JOINED = 8  # A byte range costs about as much to make as this many copies do to start.


# A ready array on one device, and its target, which is contiguous if it is larger than a piece.
Shard: TypeAlias = tuple[Any, np.ndarray]
_Span: TypeAlias = tuple[int, int, Any, np.ndarray]  # (start address, end address, array, target).


class Piece(NamedTuple):
    """An array to copy to the host, and the target of its values at each byte offset."""

    array: Any
    nbytes: int
    targets: list[tuple[int, np.ndarray]]

    def pairs(self, host: np.ndarray) -> list[Pair]:
        """What to copy where, once the array has arrived as `host`."""
        if len(self.targets) == 1:
            return [(self.targets[0][1], host)]
        return [(to, np.ndarray(to.shape, to.dtype, host, offset)) for offset, to in self.targets]


def pieces_of(device: devices.Device, shards: list[Shard]) -> Iterator[Piece]:
    """Only a buffer that is packed or laid out unlike NumPy's can exceed `MOST_BYTES`."""
    small = []
    for array, target in shards:
        if (nbytes := target.nbytes) > MOST_BYTES:
            yield from _cut(device, array, target)
        elif 0 < nbytes < _JOINED_BELOW and copies.is_row_major(array, target.dtype, target.ndim):
            start = array.unsafe_buffer_pointer()
            small.append((start, start + nbytes, array, target))
        else:
            yield _whole(array, target)
    small.sort(key=operator.itemgetter(0))
    for run in _runs(small):
        start, stop = run[0][0], max(map(operator.itemgetter(1), run))
        joined = copies.byte_range(device, start, stop) if len(run) >= _FEWEST_JOINED else None
        if joined is None:
            yield from [_whole(array, target) for _, _, array, target in run]
        else:
            yield Piece(joined, stop - start, [(at - start, target) for at, _, _, target in run])


def _whole(array: Any, target: np.ndarray) -> Piece:
    return Piece(array, target.nbytes, [(0, target)])


def _cut(device: devices.Device, array: Any, target: np.ndarray) -> list[Piece]:
    if not copies.is_row_major(array, target.dtype, target.ndim):
        return [_whole(array, target)]
    address, raw = array.unsafe_buffer_pointer(), target.reshape(-1).view(np.uint8)
    pieces = []
    for start in range(0, raw.size, MOST_BYTES):
        part = raw[start : start + MOST_BYTES]
        view = copies.byte_range(device, address + start, address + start + part.size)
        if view is None:
            return [_whole(array, target)]
        pieces.append(_whole(view, part))
    return pieces


def _runs(spans: list[_Span]) -> Iterator[list[_Span]]:
    """Neighbours within one of the driver's allocations, which a copy may not leave."""
    run: list[_Span] = []
    allocation_end = 0
    for span in spans:
        start, stop, _, _ = span
        leaves_allocation = stop > allocation_end
        if leaves_allocation:
            allocation_end = driver.allocation_end(start)
        if run and (
            leaves_allocation or start - run[-1][1] > _MOST_GAP or stop - run[0][0] > MOST_BYTES
        ):
            yield run
            run = []
        run.append(span)
    if run:
        yield run
