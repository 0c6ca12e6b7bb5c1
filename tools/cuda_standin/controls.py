"""The stand-in's counters and timing, for a process that runs on it."""

import collections
import contextlib
import ctypes
import functools
import json
import os
from typing import NamedTuple

ACTIVE = "STANDIN_XLA_FLAGS" in os.environ
RESOURCES = ("up", "down", "peer", "kernels")


class Count(NamedTuple):
    calls: int = 0
    nbytes: int = 0


class Link(NamedTuple):
    """One direction of a card's bus. A rate of 0 is unlimited."""

    latency_ms: float = 0
    gb_per_s: float = 0


class _Resource(ctypes.Structure):
    _fields_ = (
        ("latency_us", ctypes.c_double),
        ("bytes_per_us", ctypes.c_double),
        ("held", ctypes.c_int),
    )


class _Timing(ctypes.Structure):
    _fields_ = (*((name, _Resource) for name in RESOURCES), ("skip_copies", ctypes.c_int))


@functools.cache
def _driver():
    driver = ctypes.CDLL("libcuda.so.1")
    driver.standin_take_counters.restype = ctypes.c_char_p
    driver.standin_memory_kind.argtypes = [ctypes.c_size_t]
    driver.standin_watch.argtypes = [ctypes.c_size_t, ctypes.c_size_t]
    return driver


@contextlib.contextmanager
def counting(source=None):
    """Gives a dict that, after the block, maps names like "pinned->device" to a `Count`.

    "from watched" counts the copies that the driver makes straight from `source`; see `watch`.
    """
    watch(source)
    counts = collections.defaultdict(Count)
    _driver().standin_take_counters()
    yield counts
    taken = json.loads(_driver().standin_take_counters())
    counts.update({name: Count(*pair) for name, pair in taken.items()})


def watch(array):
    """Chooses the NumPy array, or None, whose memory "from watched" is about."""
    _driver().standin_watch(*((0, 0) if array is None else (array.ctypes.data, array.nbytes)))


def copies(counts):
    """Only the copies among `counts`."""
    return {name: count for name, count in counts.items() if "->" in name and count.calls}


def memory_kind(address):
    return ("pageable", "pinned", "device")[_driver().standin_memory_kind(address)]


@contextlib.contextmanager
def _changed_timing(change):
    before, during = _Timing(), _Timing()
    for timing in (before, during):
        _driver().standin_get_timing(ctypes.byref(timing))
    change(during)
    _driver().standin_set_timing(ctypes.byref(during))
    try:
        yield
    finally:
        _driver().standin_set_timing(ctypes.byref(before))


def timing(*, up=None, down=None, peer=None, kernel_ms=0, skip_copies=False):
    """Sets the bus's `Link`s and each kernel's delay, for the work queued in a block.

    What is not given takes no time. `skip_copies` moves no data, so that only the host's own work
    is left to be timed.
    """

    def change(timing):
        for name, link in zip(RESOURCES, (up, down, peer, Link(kernel_ms)), strict=True):
            latency_ms, gb_per_s = link or Link()
            setattr(timing, name, _Resource(latency_ms * 1000, gb_per_s * 1000))
        timing.skip_copies = skip_copies

    return _changed_timing(change)


def holding(resource):
    """The work that a block queues on one of `RESOURCES` does not start before the block ends."""
    return _changed_timing(lambda timing: setattr(getattr(timing, resource), "held", True))
