"""For `jplace run`: a script's assignments to `os.environ`, which come after JAX's import here.

Many scripts set `JAX_*` variables above `import jax`. JAX reads those once, at import, and jplace
has imported it already. Others set XLA's fraction, which beside jplace's would disable the GPU.
"""

import os
import sys
from typing import Any

import jax

from jplace._runtime import backends, startup, virtual

_READ_AT_START = ("XLA_", "CUDA_VISIBLE_DEVICES", "JAX_PLATFORM")
_ON, _OFF = ("y", "yes", "t", "true", "on", "1"), ("n", "no", "f", "false", "off", "0")  # As JAX.

_reported: set[str] = set()


class _WatchedEnviron(os._Environ[str]):
    def __setitem__(self, name: str, text: str) -> None:
        if startup.outranks(name) and os.environ.get(name) != text:
            _tell(f"{name}={text!r} is ignored: a jplace setting outranks it.")
            return
        changed = os.environ.get(name) != text
        super().__setitem__(name, text)
        if changed and backends.started() and name.startswith(_READ_AT_START):
            _tell(f"{name}={text!r} comes after JAX has started (--place starts it), to no effect.")
        elif name.startswith("JAX_") and name.lower() in jax.config.values:
            try:
                jax.config.update(name.lower(), _typed(name, startup.option(name.lower())))
            except (ValueError, TypeError, RuntimeError) as error:
                _tell(f"{name}={text!r} could not be applied: {error}")
        if name == "XLA_FLAGS":
            report_missing_devices()


def report_missing_devices() -> None:
    """Says, once, if XLA_FLAGS ask for more devices than `jax.devices()` gives or will give."""
    flags = os.environ.get("XLA_FLAGS", "")
    asked = startup.devices_asked_for(flags)
    if asked is None or flags in _reported or not (why := _why_fewer(asked)):
        return
    _reported.add(flags)
    _tell(f"XLA_FLAGS ask for {asked} CPU devices, but {why}")


def _why_fewer(asked: int) -> str | None:
    if 0 < (count := startup.option("jax_num_cpu_devices")) < asked:
        setting = (
            "cpu_devices" if startup.our_option("jax_num_cpu_devices") else "jax_num_cpu_devices"
        )
        return f"the program gets {count}: {setting} outranks them. Leave it unset, or raise it."
    if virtual.requested() and virtual.count() < asked:
        return (
            f"jax.devices() gives {virtual.count()}, since virtual GPUs are the default devices. "
            f"Pass --virtual_gpus={asked}, or use jax.devices('cpu')."
        )
    if not backends.started() or jax.local_device_count() >= asked:
        return None
    gives = f"jax.devices() gives {jax.local_device_count()}"
    if jax.default_backend() != "cpu":
        return f"{gives}, the accelerators. Pass --selected_gpus=none, or use jax.devices('cpu')."
    return f"{gives}: JAX had started before they were set. Pass --cpu_devices={asked}."


def _typed(name: str, current: Any) -> Any:
    if isinstance(current, bool):
        if (text := os.environ[name].lower()) not in _ON + _OFF:
            raise ValueError("it is neither true nor false")
        return text in _ON
    return type(current)(os.environ[name]) if type(current) in (int, float) else os.environ[name]


def _tell(text: str) -> None:
    print(f"jplace: {text}", file=sys.stderr)


def watch() -> None:
    """From now on, such assignments apply or are reported."""
    os.environ.__class__ = _WatchedEnviron
