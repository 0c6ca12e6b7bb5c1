import inspect
import queue
import sys
import threading
import time
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jplace
from jplace._backend.jax.fast_paths import are_disabled

ROOT = Path(__file__).parent.parent
TIMEOUT = 60
KINDS = ["naive", "pooled", "per_device"]
KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
UNOPTIMIZED = "JAX_DISABLE_MOST_OPTIMIZATIONS"
# A claim on a card holds across the machine, so these tests take turns on one worker.
claims_cards = pytest.mark.xdist_group("claims")
needs_fast_paths = pytest.mark.skipif(are_disabled(), reason="tests what a fast path adds")


def slow_after(count, values):
    """Parameters of which the default tier takes the first `count`. A dict's keys are their ids."""
    names = list(values) if isinstance(values, dict) else [None] * len(values)
    values = values.values() if isinstance(values, dict) else values
    return [
        pytest.param(
            *(value if isinstance(value, tuple) else [value]),
            id=name,
            marks=pytest.mark.slow if n >= count else (),
        )
        for n, (name, value) in enumerate(zip(names, values, strict=True))
    ]


def library(name):
    with warnings.catch_warnings(action="ignore"):  # Their warnings about JAX are their own.
        return pytest.importorskip(name, exc_type=ImportError)  # One may lag behind JAX.


def floats(nbytes, value=1.0):
    return np.full(nbytes // 4, value, np.float32)


def at_offset(array, offset):
    """A copy of `array` that starts `offset` bytes past a 64-byte boundary."""
    buffer = np.empty(array.nbytes + 128, np.uint8)
    start = -buffer.ctypes.data % 64 + offset
    copy = buffer[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def settled_stats(place):
    """XLA frees a dropped array a moment late and gives no sign, so a baseline waits for it."""
    deadline = time.monotonic() + 0.25  # Rounding and programs' constants never go.
    while (stats := jplace.memory_stats(place)).source == "allocator":
        live = sum(each.nbytes for each in jplace.memory_report(place, top=sys.maxsize).holders)
        if stats.in_use_bytes <= live or time.monotonic() > deadline:
            break
        time.sleep(0.001)
    return stats


def in_use(place):
    return settled_stats(place).in_use_bytes


def room_for(place, nbytes):
    """A `memory_limit` that leaves `nbytes`, past whatever a real allocator holds already."""
    stats = settled_stats(place)
    held = stats.in_use_bytes if stats.source == "allocator" else 0
    return jplace.memory_limit(place, held + nbytes)


@jax.jit
def slow(x):
    """`x`, after enough work that the call returns before its result is ready."""
    square = jnp.full((384, 384), 1e-3) + 0 * x.ravel()[0]
    busy = jax.lax.fori_loop(0, 20, lambda _, a: jnp.tanh(a @ a), square)
    return jnp.where(busy[0, 0] > 2, 0, x)


def failing_late(x):
    """An array whose error XLA raises at the call or at the wait."""

    def fail(_):
        raise RuntimeError("late failure")

    return jax.jit(lambda x: jax.pure_callback(fail, jax.typeof(x), slow(x)))(x)


class Gate:
    """Call it to stop there until it is opened."""

    def __init__(self):
        self._entered, self._open = threading.Event(), threading.Event()

    def __call__(self, *_):
        self._entered.set()
        assert self._open.wait(TIMEOUT)

    def wait_until_entered(self):
        assert self._entered.wait(TIMEOUT)

    def open(self):
        self._open.set()


def notes(error):
    return "\n".join(getattr(error, "__notes__", ()))


def hold(engine, **options):
    """Pushes an asynchronous operation, and returns its `on_complete` once it has started."""
    callbacks = queue.SimpleQueue()
    engine.push_async(callbacks.put, **options)
    return callbacks.get(timeout=TIMEOUT)


def here():
    """The number of the caller's line."""
    return inspect.currentframe().f_back.f_lineno
