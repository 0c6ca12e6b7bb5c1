"""Virtual GPUs: a second XLA CPU client, registered as a backend of its own."""

from typing import Any

import jax
import jax.extend.backend

from jplace._backend import startup
from jplace._base.errors import SettingsError

BACKEND = "virtual_gpu"
# Naming the platforms makes the first one the default and leaves real GPUs out.
PLATFORMS = f"{BACKEND},cpu"

_count = 0
_total_bytes = 0


def arrange(count: int, total_bytes: int) -> None:
    """Has JAX start with `count` virtual GPUs, once `jax_platforms` names them; 0 undoes it."""
    global _count, _total_bytes
    was_requested = requested()
    _count, _total_bytes = count, total_bytes
    if count or was_requested:
        # JAX cannot unregister a backend, but skips a `fail_quietly` one that returns no client.
        jax.extend.backend.register_backend_factory(
            BACKEND, _make_client, priority=500, fail_quietly=not count
        )


def _make_client() -> Any:
    if not _count:
        return None
    require_single_process()
    startup.note_start()
    try:
        from jaxlib import xla_client

        return xla_client.make_cpu_client(num_devices=_count)
    except (ImportError, AttributeError, TypeError) as error:
        raise SettingsError(
            f"virtual_gpus needs a call that JAX {jax.__version__} no longer has ({error}). "
            "Upgrade jplace, or use cpu_devices instead."
        ) from error


def require_single_process() -> None:
    # Under jax.distributed every process would silently call itself process 0 of 1.
    if jax.distributed.is_initialized():
        raise SettingsError(
            "virtual_gpus cannot be used with jax.distributed: they exist in one process only. "
            "Use cpu_devices there."
        )


def requested() -> bool:
    return _count > 0


def count() -> int:
    return _count


def total_bytes() -> int:
    return _total_bytes
