"""Hands the settings to child processes, through the environment.

A child that imports jplace reads them all from one variable. One that uses JAX alone gets those
for which JAX or XLA has a variable.
"""

import json
import os
from collections.abc import Mapping
from typing import Any

from jplace._backend import startup
from jplace._backend.cuda import visibility
from jplace._backend.jax import backends, virtual
from jplace._base.errors import SettingsError
from jplace._settings.table import FRACTION, GPU_LIMIT, PADDLE_VARIABLE, TABLE, TF32, UNIFIED

RECORD = "JPLACE_FROM_PARENT"

_SHARE = (
    f"JPLACE_{FRACTION.upper()}",
    f"JPLACE_{GPU_LIMIT.upper()}",
    PADDLE_VARIABLE,
    startup.FRACTION,
    startup.OLD_FRACTION,
)
_DEVICES = (startup.PLATFORMS, visibility.VARIABLE)
# A child does not inherit a setting if the parent has since changed that setting's own variable, or
# one of these related ones: the variable applies instead.
_RELATED = {
    FRACTION: _SHARE,
    GPU_LIMIT: _SHARE + _DEVICES,
    "preallocate": (startup.PREALLOCATE,),
    "allocator": (startup.ALLOCATOR,),
    UNIFIED: (startup.UNIFIED,),
    "pinned_memory_limit": (startup.PINNED_LIMIT,),
    "selected_gpus": _DEVICES,
    "cpu_devices": (startup.CPU_DEVICES,),
    "virtual_gpus": (startup.PLATFORMS,),
    **dict.fromkeys(TF32, (startup.PRECISION,)),
}

_handed: dict[str, list[Any]] = {}  # name -> [value, source, its related variables].
_written = ""


def hand_down(given: Mapping[str, tuple[Any, str]], chosen: Mapping[str, Any]) -> None:
    """`chosen` has every setting that jplace applies, `given` those that no variable carries."""
    global _handed, _written
    for_jax = {}
    if not all(chosen.get(name, True) for name in TF32):
        for_jax[startup.PRECISION] = "highest"
    if "cpu_devices" in chosen:
        for_jax[startup.CPU_DEVICES] = str(chosen["cpu_devices"])
    if chosen.get("selected_gpus") == "none":
        for_jax[startup.PLATFORMS] = startup.our_option("jax_platforms")
    exported = startup.export({name: text for name, text in for_jax.items() if text})

    handed = {}
    for name, (value, source) in given.items():
        # Once JAX has started, a change to such a variable can only be meant for children.
        is_fixed = name in _handed and not TABLE[name].any_time and backends.started()
        variables = _handed[name][2] if is_fixed else _variables_of(name)
        handed[name] = [_for_child(name, value), source, variables]
    _handed = handed
    if handed or exported:
        os.environ[RECORD] = _written = json.dumps({"settings": handed, "exported": exported})
    else:
        os.environ.pop(RECORD, None)


def _for_child(name: str, value: Any) -> Any:
    """The children of a job use the card that it has claimed."""
    if (name, value) == ("selected_gpus", "auto") and not virtual.requested():
        return str((visibility.hidden_but() or [startup.our_option(startup.VISIBLE_GPUS)])[0])
    return value


def _variables_of(name: str) -> dict[str, str | None]:
    names = (f"JPLACE_{name.upper()}", *_RELATED.get(name, ()))
    return {variable: os.environ.get(variable) for variable in names}


def inherit() -> dict[str, tuple[Any, str]]:
    """The parent's settings that hold here: name -> (value, its source in the parent)."""
    text = os.environ.get(RECORD, "")
    if text in ("", _written):  # After a reload of jplace, the record is this process's own.
        return {}
    try:
        record = json.loads(text)
        inherited = {
            name: (value, source)
            for name, (value, source, variables) in record["settings"].items()
            if name in TABLE and all(os.environ.get(n) == was for n, was in variables.items())
        }
        shares = record["settings"].get(FRACTION) or record["settings"].get(GPU_LIMIT)
        startup.take_back(record["exported"])
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise SettingsError(
            f"{RECORD}={text!r} is not as jplace writes it for child processes. Unset it."
        ) from error
    is_parents = shares and shares[2].get(startup.FRACTION) == os.environ.get(startup.FRACTION)
    if is_parents and os.environ.get(startup.OLD_FRACTION):
        os.environ.pop(startup.FRACTION, None)  # With both set, JAX would drop the GPU.
    if backends.started():  # These have applied through XLA's and JAX's variables.
        for name in (GPU_LIMIT, "cpu_devices"):
            inherited.pop(name, None)
        if inherited.get("selected_gpus", ("",))[0] == "none":
            del inherited["selected_gpus"]
    return inherited
