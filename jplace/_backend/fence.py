"""A marker that is ready once earlier work on a device is done.

Waiting for live arrays is not enough: queued work goes on, and keeps its inputs, after its result
has been dropped. XLA runs one thread's programs on a device in order, so a program that does
nothing marks the end of all those before it.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import numpy as np

from jplace._backend import devices
from jplace._backend.devices import Device
from jplace._backend.jax import arrays, buffers, thread_state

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
        blocking = [name for name in _BLOCKING_OPTIONS if getattr(jax.config, f"jax_{name}")]
        with thread_state.eagerly(), thread_state.options(**dict.fromkeys(blocking, False)):
            return cls([_program(device)()])

    @classmethod
    def after_uploads(cls, device: Device) -> Self:
        """Marks the copies from the host that are queued. Takes a byte: XLA skips an empty copy."""
        with thread_state.eagerly(), thread_state.neutral(), thread_state.unguarded():
            return cls([jax.device_put(np.zeros(1, np.uint8), device)])

    def passed(self) -> bool:
        if not self._markers:
            return True
        with contextlib.suppress(RuntimeError):  # `wait` records the failure.
            if not buffers.are_ready(self._markers):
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


class LateFence(Fence):
    """A fence for a thread that could not mark its own work: covers all visible device work.

    Constructing one makes no JAX call.
    """

    def __init__(self, device: Device) -> None:
        super().__init__(())
        self._device: Device | None = device
        self._programs: Fence | None = None

    def _after_programs(self, device: Device) -> Fence:
        self._programs = self._programs or Fence.after_programs(device)
        return self._programs

    def passed(self) -> bool:
        device = self._device
        if device and self._after_programs(device).passed() and not buffers.has_pending(device):
            self._device = None
        return self._device is None

    def wait(self) -> None:
        if (device := self._device) is not None:
            programs = self._after_programs(device)
            buffers.wait_for_live_arrays(device)
            programs.wait()
            self._device = None


def order_copies_first(device: Device) -> None:
    """Keeps the copies just queued to an accelerator from waiting for the next kernel.

    XLA makes a copy wait for earlier kernels, but looks them up later, on its own thread. A program
    dispatched in the meantime counts as earlier too, so this makes the next program an empty one.
    """
    Fence.after_programs(device)


@devices.cleared_with_backends
@functools.lru_cache(maxsize=2048)
def _program(device: Device) -> Callable[[], jax.Array]:
    # An empty result allocates nothing, so it works on a full card. A backend that is not known
    # to run such a program in order gets a byte to write.
    shape = (0,) if devices.lives_in_host_memory(device) or devices.is_gpu(device) else ()
    sharding = devices.single_sharding(device, devices.DEVICE_MEMORY)
    # Not jnp.zeros: with the "trace check" fast path off, it would run eagerly, and allocate.
    nothing = jax.jit(lambda: np.zeros(shape, np.uint8), out_shardings=sharding)
    with thread_state.neutral(disable_jit=False):
        return nothing.lower().compile()
