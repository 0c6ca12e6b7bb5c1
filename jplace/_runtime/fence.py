"""A marker that is ready once earlier work on a device is done.

Waiting for live arrays is not enough: queued work goes on, and keeps its inputs, after its result
has been dropped. XLA runs one thread's programs on a device in order, so a program that does
nothing marks the end of all those before it.
"""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import numpy as np

from jplace._runtime import arrays, devices, thread_state
from jplace._runtime.devices import Device

# The options that would stop the empty program.
_BLOCKING_OPTIONS = [name for name in ("disable_jit", "no_execution") if hasattr(jax, name)]


class Fence:
    """Passed once its arrays are ready. Any thread may ask or wait."""

    def __init__(self, markers: Sequence[Any]) -> None:
        self.failed = False
        self._markers: Sequence[Any] = list(map(arrays.plain, markers))

    @classmethod
    def after_programs(cls, device: Device) -> Self:
        """Marks what this thread has dispatched to the device. It does not wait for copies."""
        with thread_state.eagerly(), contextlib.ExitStack() as stack:
            for name in _BLOCKING_OPTIONS:
                if getattr(jax.config, f"jax_{name}"):
                    stack.enter_context(getattr(jax, name)(False))
            return cls([_program(device)()])

    @classmethod
    def after_uploads(cls, device: Device) -> Self:
        """Marks the copies from the host that are queued. Takes a byte: XLA skips an empty copy."""
        with thread_state.eagerly(), thread_state.neutral(), jax.transfer_guard("allow"):
            return cls([jax.device_put(np.zeros(1, np.uint8), device)])

    def passed(self) -> bool:
        if not self._markers:
            return True
        # JAX 0.10.2 crashes if asked whether a deleted array is ready. Between these two calls no
        # Python code runs, so no other thread can delete one.
        live = itertools.filterfalse(operator.methodcaller("is_deleted"), self._markers)
        with contextlib.suppress(RuntimeError):  # `wait` notes it.
            if not all(map(operator.methodcaller("is_ready"), live)):
                return False
        self.wait()
        return True

    def wait(self) -> None:
        for marker in self._markers:
            try:
                marker.block_until_ready()
            except RuntimeError:  # The error stays with the results of the work that failed.
                self.failed = True
        self._markers = ()


def order_copies_first(device: Device) -> None:
    """Keeps the copies just queued to an accelerator from waiting for the next kernel.

    XLA makes a copy wait for the kernels before it, but looks up which those are on a thread of
    its own. If the next program is dispatched first, it counts too, so that one does nothing.
    """
    Fence.after_programs(device)


@devices.cleared_with_backends
@functools.lru_cache(maxsize=2048)
def _program(device: Device) -> Callable[[], jax.Array]:
    # An empty result allocates nothing, so it works on a full card. A backend that is not known
    # to run such a program in order gets a byte to write.
    shape = (0,) if devices.lives_in_host_memory(device) or devices.is_gpu(device) else ()
    sharding = devices.single_sharding(device, devices.DEVICE_MEMORY)
    # NumPy's: with the trace check off, jnp.zeros would run while it is traced, and allocate.
    nothing = jax.jit(lambda: np.zeros(shape, np.uint8), out_shardings=sharding)
    with thread_state.neutral(), jax.disable_jit(False):
        return nothing.lower().compile()
