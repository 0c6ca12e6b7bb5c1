"""Host buffers that are used again, and `snapshot`, which copies host data into them.

A large copy into fresh memory spends most of its time in page faults. A CPU-backed device aliases
an aligned buffer, and a GPU reads a pinned one directly, so in both cases one copy into a warm
(already paged-in) buffer is all of the host's work.

A buffer is idle once the array that was lent from it has died, with every view, JAX's included.
No callback runs and no counter changes at that moment, so an interrupt cannot corrupt the pool.
"""

import contextlib
import math
import mmap
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jplace._backend.jax import upload
from jplace._base.sizes import KIB
from jplace._memory import pinned
from jplace._transfer import parallel

LARGE = 256 * KIB  # Below this, malloc hands out warm memory by itself.
_ALIGNMENT, _PAGE = 64, 4096
_MOST_BUFFERS = 1024


class _Buffer:
    """Holds `size` bytes at any offset within its first page."""

    def __init__(self, size: int, memory: np.ndarray) -> None:
        self.size = size
        self.memory = memory
        self.address: int = memory.ctypes.data
        self.loan: Callable[[], np.ndarray | None] = lambda: None

    def lend(self, nbytes: int, source_address: int) -> np.ndarray:
        # Start half a page from the source. Just ahead of it within a page, the CPU mistakes loads
        # for conflicts with earlier stores (4K aliasing), and the copy is four times as slow.
        offset = (source_address + _PAGE // 2) // _ALIGNMENT * _ALIGNMENT
        start = (offset - self.address) % _PAGE
        # Through a memoryview, so that NumPy makes this array the base of all its views.
        array = np.frombuffer(self.memory.data[start : start + nbytes], np.uint8)
        self.loan = weakref.ref(array)
        return array


class _Pool:
    """Keeps at most the staging budget, idle or lent, with the last used at the end."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._buffers: list[_Buffer] = []

    def lend(
        self, nbytes: int, source_address: int, past_budget: bool = False
    ) -> np.ndarray | None:
        size = self._size_for(nbytes)
        upload.release_host_buffers()
        with self._lock:
            for buffer in reversed(self._buffers):
                if buffer.size == size and buffer.loan() is None:
                    self._buffers.sort(key=lambda each: each is buffer)
                    return buffer.lend(nbytes, source_address)
            new = self._new(size, past_budget)
            return None if new is None else new.lend(nbytes, source_address)

    def free_idle(self, most_bytes: float) -> int:
        """Frees idle buffers, the oldest first, until that many bytes have gone."""
        upload.release_host_buffers()
        freed = 0
        with self._lock:
            for buffer in [each for each in self._buffers if each.loan() is None]:
                if freed < most_bytes:
                    self._free(buffer)
                    freed += buffer.size
        return freed

    def _excess(self, size: int) -> int:
        return sum([buffer.size for buffer in self._buffers]) + size - pinned.staging_budget()

    def _size_for(self, nbytes: int) -> int:
        raise NotImplementedError

    def _new(self, size: int, past_budget: bool) -> _Buffer | None:
        raise NotImplementedError

    def _free(self, buffer: _Buffer) -> None:
        self._buffers.remove(buffer)


class _PageablePool(_Pool):
    def _size_for(self, nbytes: int) -> int:
        step = 1 << max(0, nbytes.bit_length() - 4)  # Eight sizes per doubling.
        return -(-nbytes // step) * step

    def _new(self, size: int, past_budget: bool) -> _Buffer:
        self.free_idle(size)  # So that idle buffers never raise the process's peak.
        buffer = _Buffer(size, np.empty(size + _PAGE, np.uint8))
        if size <= pinned.staging_budget():
            excess = self._excess(size)
            # A lent buffer that is forgotten here goes with its array, as any memory does.
            while excess > 0 or len(self._buffers) >= _MOST_BUFFERS:
                excess -= self._buffers.pop(0).size
            self._buffers.append(buffer)
        return buffer


class _PinnedPool(_Pool):
    """Pinning is slow and unpinning waits for the GPU, so buffers have few sizes and are kept."""

    def _size_for(self, nbytes: int) -> int:
        return 1 << (nbytes - 1).bit_length()

    def _new(self, size: int, past_budget: bool) -> _Buffer | None:
        if not past_budget:
            idle = sum(buffer.size for buffer in self._buffers if buffer.loan() is None)
            if self._excess(size) > idle or len(self._buffers) >= _MOST_BUFFERS:
                return None
        self.free_idle(self._excess(size))
        # Pages of its own: a forked child loses those that are pinned.
        pages = mmap.mmap(-1, size + _PAGE, access=mmap.ACCESS_COPY)
        with contextlib.suppress(AttributeError, OSError):  # As NumPy does, for fewer page faults.
            pages.madvise(mmap.MADV_HUGEPAGE)
        buffer = _Buffer(size, np.frombuffer(pages, np.uint8))
        # Listed before pinning, so that pinned pages are never freed without `dma_unmap`.
        self._buffers.append(buffer)
        try:
            upload.PINNING.found.dma_map(buffer.address, buffer.memory.nbytes)  # type: ignore[union-attr]
        except RuntimeError:  # The system cannot pin more memory.
            self._free(buffer)
            return None
        return buffer

    def _free(self, buffer: _Buffer) -> None:
        with contextlib.suppress(RuntimeError):  # It was never pinned.
            upload.PINNING.found.dma_unmap(buffer.address)  # type: ignore[union-attr]
        super()._free(buffer)

    def trim(self) -> None:
        self.free_idle(self._excess(0))


_pageable, _pinned = _PageablePool(), _PinnedPool()
trim_pinned = _pinned.trim


def empty(shape: tuple[int, ...], dtype: np.dtype, source_address: int = 0) -> np.ndarray:
    """Like `np.empty`, in warm memory."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < LARGE or dtype.hasobject:
        return np.empty(shape, dtype)
    return _pageable.lend(nbytes, source_address).view(dtype).reshape(shape)  # type: ignore[union-attr]


def pinned_like(array: np.ndarray, dtype: np.dtype, past_budget: bool = False) -> np.ndarray | None:
    """An empty array that the bus can read directly. None if no such memory is to be had."""
    if upload.PINNING.found is None:
        return None
    raw = _pinned.lend(array.size * dtype.itemsize, array.ctypes.data, past_budget)
    return None if raw is None else raw.view(dtype).reshape(array.shape)


def snapshot(arrays: Sequence[tuple[Any, np.dtype]], *, pin: bool = False) -> list[np.ndarray]:
    """Private, C-ordered copies of (array, dtype) pairs. With `pin`, large ones are pinned if
    there is room, for a CUDA device to read."""
    copies, pairs = [], []
    for array, dtype in arrays:
        is_plain = type(array) in (np.ndarray, np.memmap) and not dtype.hasobject
        if array.size * dtype.itemsize < LARGE or not is_plain:
            copies.append(array.astype(dtype, order="C", subok=not is_plain))
            continue
        copy = pinned_like(array, dtype) if pin else None
        copies.append(empty(array.shape, dtype, array.ctypes.data) if copy is None else copy)
        pairs.append((copies[-1], array))
    if pairs:
        parallel.copy_all(pairs)
    return copies


def empty_cache() -> int:
    """Frees jplace's idle staging buffers in host memory, pinned ones too.

    It frees nothing on a device: XLA's pools never shrink. To leave room for others, set
    `fraction_of_gpu_memory_to_use`.

    Returns:
      The bytes that it freed.
    """
    return _pageable.free_idle(math.inf) + _pinned.free_idle(math.inf)
