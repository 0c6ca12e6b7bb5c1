"""Fixes the arrays that a function closes over, as `jit` does when it compiles them in.

A jaxpr's NumPy constant is a view of the user's array. One that can change is replaced by a
snapshot. Traces share a snapshot for as long as their arrays hold the same bytes, so that the
signatures of a function keep one copy of its model between them, on the host and on the device.
"""

import threading
import weakref
import zlib
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from numpy.lib.array_utils import byte_bounds

from jplace._backend.jax import jaxprs
from jplace._offload.front.immutable import is_immutable
from jplace._transfer.mapped_files import require_unchanged

_SAMPLED_BYTES = 4096
_COMPARED_BYTES = 1 << 20  # At a time: NumPy makes a boolean for each.

_lock = threading.Lock()
_snapshots: weakref.WeakValueDictionary[Hashable, np.ndarray] = weakref.WeakValueDictionary()
_views: weakref.WeakValueDictionary[Hashable, np.ndarray] = weakref.WeakValueDictionary()


def fix(closed: Any) -> tuple[Any, list[Any]]:
    """The program with constants that cannot change, and the arrays among those."""
    fixer = _Fixer()
    with _lock:
        return jaxprs.with_constants(closed, fixer.fixed), list(fixer.arrays.values())


class _Fixer:
    def __init__(self) -> None:
        self.arrays: dict[int, Any] = {}  # By id.
        self._spans: dict[tuple[int, int], np.ndarray] = {}  # Snapshots, by the original's bounds.
        self._compact: dict[Hashable, np.ndarray] = {}
        self._claimed: set[int] = set()

    def fixed(self, constant: Any) -> Any:
        if isinstance(constant, np.ndarray):
            if not constant.ndim:  # JAX's own subclass stays, with its weak type.
                return constant if is_immutable(constant) else constant.copy()
            array = np.asarray(constant)
            is_fixed = not array.nbytes or is_immutable(array)
            constant = _shared_view(array if is_fixed else self._snapshot(array))
        elif not isinstance(constant, jax.Array):
            return constant
        return self.arrays.setdefault(id(constant), constant)

    def _snapshot(self, array: np.ndarray) -> np.ndarray:
        """Copies the memory that it spans, so a transpose or a sliding window costs no more."""
        require_unchanged([array])
        low, high = byte_bounds(array)
        if high - low > array.nbytes:  # It skips elements.
            if (layout := _layout(array)) not in self._compact:
                self._compact[layout] = array.copy()
            return self._snapshot(self._compact[layout])
        if (low, high) not in self._spans:
            self._spans[low, high] = self._equal_to(np.asarray(_Memory(low, high - low)))
        start = array.ctypes.data - low
        return np.ndarray(array.shape, array.dtype, self._spans[low, high], start, array.strides)

    def _equal_to(self, data: np.ndarray) -> np.ndarray:
        """A read-only copy of these bytes: one that an earlier trace has made, if there is one."""
        # An odd step reaches every byte of an element.
        sample = zlib.crc32(data[:: data.size // _SAMPLED_BYTES | 1].tobytes())
        number = 0
        while (known := _snapshots.get(key := (data.size, sample, number))) is not None:
            # Equal weights of one model stay apart, so that a plan does not depend on their values.
            if id(known) not in self._claimed and _are_equal(known, data):
                break
            number += 1
        else:
            known = _snapshots[key] = _read_only_copy(data)
        self._claimed.add(id(known))
        return known


class _Memory:
    """Bytes at an address, for NumPy to view. The caller keeps their owner alive."""

    def __init__(self, address: int, count: int) -> None:
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (count,),
            "data": (address, True),
        }


def _read_only_copy(data: np.ndarray) -> np.ndarray:
    copy = data.copy()
    copy.flags.writeable = False
    return copy


def _are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    parts = (slice(n, n + _COMPARED_BYTES) for n in range(0, first.size, _COMPARED_BYTES))
    return all(np.array_equal(first[part], second[part]) for part in parts)


def _layout(array: np.ndarray) -> Hashable:
    return array.ctypes.data, array.shape, array.strides, array.dtype


def _shared_view(array: np.ndarray) -> np.ndarray:
    """JAX wraps an array anew at each use, but copies on the device are found by identity."""
    return _views.setdefault(_layout(array), array)
