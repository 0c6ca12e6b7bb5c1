"""Which value each setting has, and where it came from."""

import dataclasses
import difflib
import enum
import os
import threading
from collections.abc import Mapping
from typing import Any

from jplace._errors import SettingsError, suggestion
from jplace._runtime import backends, startup
from jplace._settings.apply import apply_startup, apply_tf32
from jplace._settings.table import FRACTION, GPU_LIMIT, TABLE, UNIFIED, outside_the_card

_PADDLE_VARIABLE = "PADDLE_FRACTION_GPU_MEMORY_TO_USE"
_TF32 = ("allow_tf32_cublas", "allow_tf32_cudnn")


@dataclasses.dataclass(frozen=True)
class Setting:
    """A setting's `value`, and its `source`: "configure", a flag, a variable or "default"."""

    value: Any
    source: str


class Rank(enum.IntEnum):
    """A higher rank wins. All of them outrank XLA's own variables."""

    PADDLE = 0
    VARIABLE = 1
    FLAG = 2
    CONFIGURE = 3


_Layers = dict[Rank, dict[str, Setting]]
_layers: _Layers = {rank: {} for rank in Rank}
_lock = threading.RLock()


def configure(**settings: Any) -> None:
    """Sets jplace's settings by name; `None` withdraws an earlier `configure` of that name.

    Checks every value before it changes any, and never starts JAX. Raises `SettingsError` for a
    bad value, and for a change to a start-up setting once JAX has started. Repeating the value
    that is in force is fine.
    """
    for name in settings:
        if name not in TABLE:
            raise SettingsError(
                f"{name!r} is not a setting.{suggestion(name, TABLE)} "
                f"The settings are {', '.join(TABLE)}."
            )
    update({Rank.CONFIGURE: {name: Setting(raw, "configure") for name, raw in settings.items()}})


def settings() -> dict[str, Setting]:
    """Every setting's `value` and `source`, by name. Does not start JAX."""
    return _in_force(_layers)


def value_of(name: str) -> Any:
    """The value of a setting that XLA has no variable for."""
    chosen = _chosen(_layers)
    return chosen[name].value if name in chosen else TABLE[name].default


def apply_variables() -> None:
    """Applies the `JPLACE_*` variables and Paddle's. Without any, it changes nothing."""
    given: _Layers = {Rank.PADDLE: {}, Rank.VARIABLE: {}}
    sources = [(Rank.VARIABLE, name, f"JPLACE_{name.upper()}") for name in TABLE]
    for rank, name, variable in (*sources, (Rank.PADDLE, FRACTION, _PADDLE_VARIABLE)):
        if text := os.environ.get(variable, "").strip():
            given[rank][name] = Setting(text, variable)
    known = [variable for *_, variable in sources]
    for variable in os.environ:
        mistyped = variable.upper().startswith("JPLACE_") and variable not in known
        if mistyped and difflib.get_close_matches(variable.upper(), known, cutoff=0.85):
            raise SettingsError(
                f"{variable} is not a setting.{suggestion(variable.upper(), known)}"
            )
    update(given)


def update(given: Mapping[Rank, Mapping[str, Setting]]) -> None:
    """Parses raw values and applies them all, or raises and applies none."""
    global _layers
    with _lock:
        layers = {rank: dict(layer) for rank, layer in _layers.items()}
        for rank, raws in given.items():
            for name, raw in raws.items():
                if raw.value is None:
                    layers[rank].pop(name, None)
                else:
                    label = name if rank is Rank.CONFIGURE else raw.source
                    layers[rank][name] = Setting(TABLE[name].parse(raw.value, label), raw.source)
            if FRACTION in layers[rank] and GPU_LIMIT in layers[rank]:
                raise SettingsError(
                    f"{FRACTION} and {GPU_LIMIT} are both set, and mean the same thing. Keep one; "
                    "configure(name=None) withdraws an earlier configure()."
                )

        after = _in_force(layers)
        _check_fraction(_chosen(layers).get(FRACTION), after[UNIFIED].value)
        if backends.started():
            _refuse_late_changes(_in_force(_layers), after)
        elif (values := _startup_values(layers)) != _startup_values(_layers):
            apply_startup(values)
        if any(name in raws for raws in given.values() for name in _TF32):
            apply_tf32(all(after[name].value for name in _TF32))
        _layers = layers


def _check_fraction(fraction: Setting | None, is_unified: bool) -> None:
    if fraction is not None and fraction.value > 1 and not is_unified:
        label = FRACTION if fraction.source == "configure" else fraction.source
        raise outside_the_card(
            int(fraction.value) if fraction.value % 1 == 0 else fraction.value, label
        )


def _resize_limit() -> None:
    """Which card CUDA will use may have changed since `gpu_memory_limit` was set."""
    with _lock:
        if GPU_LIMIT in (values := _startup_values(_layers)):
            apply_startup(values)


startup.before_start.append(_resize_limit)


def _chosen(layers: _Layers, base: Mapping[str, Setting] | None = None) -> dict[str, Setting]:
    chosen = dict(base or {})
    for layer in layers.values():
        if FRACTION in layer or GPU_LIMIT in layer:  # Two spellings of one setting.
            chosen.pop(FRACTION, None)
            chosen.pop(GPU_LIMIT, None)
        chosen |= layer
    return chosen


def _in_force(layers: _Layers) -> dict[str, Setting]:
    xlas = {name: Setting(*found) for name, found in startup.users_settings().items()}
    chosen = _chosen(layers, xlas)
    return {name: chosen.get(name, Setting(TABLE[name].default, "default")) for name in TABLE}


def _startup_values(layers: _Layers) -> dict[str, Any]:
    return {name: s.value for name, s in _chosen(layers).items() if not TABLE[name].any_time}


def _refuse_late_changes(before: Mapping[str, Setting], after: Mapping[str, Setting]) -> None:
    late = [n for n in TABLE if not TABLE[n].any_time and after[n].value != before[n].value]
    if late:
        changes = ", ".join(
            f"{name}={after[name].value!r} (in force: {before[name].value!r})" for name in late
        )
        raise SettingsError(
            f"Too late for {changes}: JAX has already started, and reads this only once. Set it "
            "before the first array or jax.devices() call; in a notebook, restart the kernel."
        )
