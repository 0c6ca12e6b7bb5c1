"""A small array for probes to try JAX's private calls on."""

from typing import Any

import jax
import numpy as np

from jplace._backend import devices
from jplace._backend.jax import thread_state
from jplace._base.lifetime.blocks import Block, Scope


def probe_array() -> Block[Any]:
    """A committed int32 array, in a block that no open context or transformation reaches."""
    return Block(_probe_array)


def _probe_array(scope: Scope) -> Any:
    device = devices.host_device()
    # Empty on an accelerator, where a first allocation would take XLA's whole share.
    count = 16 if devices.lives_in_host_memory(device) else 0
    sharding = devices.single_sharding(device, devices.DEVICE_MEMORY)
    scope.enter(thread_state.neutral(default_device=device))
    scope.enter(thread_state.unguarded())
    return jax.device_put(np.arange(count, dtype=np.int32), sharding)
