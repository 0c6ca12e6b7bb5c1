"""Which value each setting has, and where it came from."""

import dataclasses
import difflib
import enum
import os
import threading
from collections.abc import Mapping
from typing import Any

from jplace._backend import startup
from jplace._backend.jax import backends
from jplace._base.errors import SettingsError, suggestion
from jplace._settings import children
from jplace._settings.apply import apply_startup, apply_tf32
from jplace._settings.table import (
    FRACTION,
    GPU_LIMIT,
    PADDLE_VARIABLE,
    TABLE,
    TF32,
    UNIFIED,
    outside_the_card,
)

_INHERITED = "the parent's "


@dataclasses.dataclass(frozen=True)
class Setting:
    """A setting in force.

    Attributes:
      value: what it is.
      source: "configure", a flag, a variable or "default". That of an inherited one is "the
        parent's configure", or "the parent's" and the flag.
    """

    value: Any
    source: str


class Rank(enum.IntEnum):
    """A higher rank wins. All of them outrank XLA's own variables."""

    PADDLE = 0
    VARIABLE = 1
    PARENT = 2
    FLAG = 3
    CONFIGURE = 4


_Layers = dict[Rank, dict[str, Setting]]
_layers: _Layers = {rank: {} for rank in Rank}
_lock = threading.RLock()


def configure(**settings: Any) -> None:
    """Sets jplace's settings by name, for this process and the children that it starts later.

    Checks every value before it changes any, and never starts JAX. It outranks flags and
    variables. Once JAX has started, only `engine_type` and the TF32 switches can change, but
    repeating a value that is in force is fine.

    Args:
      **settings: any of those below. `None` withdraws an earlier `configure` of that name. A size
        is an int of bytes or a string such as "6GiB".

        fraction_of_gpu_memory_to_use: the share of each GPU that XLA may take: 0.5 or "50%".
        gpu_memory_limit: the same as a size. Give one of the two.
        preallocate: whether XLA takes its whole share at first use.
        allocator: XLA's GPU allocator, such as "bfc" or "cuda_async".
        unified_memory: lets GPU memory spill to the host, with a fraction above 1.
        pinned_memory_limit: the cap on each pinned pool, in whole GiB.
        selected_gpus: which GPUs to use: "0,2", "none", or "auto" to claim the freest.
        cpu_devices: the number of CPU devices.
        virtual_gpus: the number of virtual GPUs, which replace real ones.
        virtual_gpu_memory: the size of each virtual GPU.
        engine_type: what `create_engine()` makes: "naive", "pooled" or "per_device".
        allow_tf32_cublas: whether matrix products may use TF32.
        allow_tf32_cudnn: whether convolutions may use TF32.

    Raises:
      SettingsError: for an unknown name, a bad value, settings that conflict, or a change that
        comes after JAX has started. Nothing has changed then.

    Example:
      >>> jplace.configure(engine_type="naive")
      >>> jplace.settings()["engine_type"].value
      'naive'
      >>> jplace.configure(engine_type=None)
    """
    for name in settings:
        if name not in TABLE:
            raise SettingsError(
                f"{name!r} is not a setting.{suggestion(name, TABLE)} "
                f"The settings are {', '.join(TABLE)}."
            )
    update({Rank.CONFIGURE: {name: Setting(raw, "configure") for name, raw in settings.items()}})


def settings() -> dict[str, Setting]:
    """Every setting that is in force, with where it came from. Does not start JAX.

    Returns:
      A new dict from each name that `configure` takes to a record. Its `value` is parsed, so a
      size is in bytes, and None leaves the choice to JAX. Its `source` is "configure", a flag, a
      variable or "default". An inherited setting's source starts with "the parent's".

    Example:
      >>> jplace.settings()["allow_tf32_cudnn"]
      Setting(value=True, source='default')
    """
    return _in_force(_layers)


def value_of(name: str) -> Any:
    """The value of a setting that XLA has no variable for."""
    chosen = _chosen(_layers)
    return chosen[name].value if name in chosen else TABLE[name].default


def apply_variables() -> None:
    """Applies the `JPLACE_*` variables, Paddle's and a parent's settings.

    Without any, it changes nothing.
    """
    given = _from_variables()
    given[Rank.PARENT] = {
        name: Setting(value, _INHERITED + source.removeprefix(_INHERITED))
        for name, (value, source) in children.inherit().items()
    }
    try:
        update(given)
    except SettingsError as error:
        if not given[Rank.PARENT]:
            raise
        raise SettingsError(
            f"{error} This process inherits {', '.join(given[Rank.PARENT])} from its parent, when "
            f"it imports jplace. Unset {children.RECORD} to inherit nothing."
        ) from None


def reread_variables() -> None:
    """For `jplace run`, whose script may have set or removed some before it imports jplace."""
    given = _from_variables()
    for rank, layer in given.items():
        for name, old in _layers[rank].items():
            layer.setdefault(name, Setting(None, old.source))
    update(given)


def _from_variables() -> _Layers:
    given: _Layers = {Rank.PADDLE: {}, Rank.VARIABLE: {}}
    sources = [(Rank.VARIABLE, name, f"JPLACE_{name.upper()}") for name in TABLE]
    for rank, name, variable in (*sources, (Rank.PADDLE, FRACTION, PADDLE_VARIABLE)):
        if text := os.environ.get(variable, "").strip():
            given[rank][name] = Setting(text, variable)
    known = [variable for *_, variable in sources]
    for variable in os.environ:
        mistyped = variable.upper().startswith("JPLACE_") and variable not in known
        if mistyped and difflib.get_close_matches(variable.upper(), known, cutoff=0.85):
            raise SettingsError(
                f"{variable} is not a setting.{suggestion(variable.upper(), known)}"
            )
    return given


def update(given: Mapping[Rank, Mapping[str, Setting]]) -> None:
    """Parses raw values and applies them all, or raises and applies none."""
    global _layers
    with _lock:
        layers = {rank: dict(layer) for rank, layer in _layers.items()}
        for rank, raws in given.items():
            for name, raw in raws.items():
                if raw.value is None:
                    withdrawn = layers[rank].pop(name, None)
                    parents = layers[Rank.PARENT].get(name)
                    if not withdrawn and parents and parents.source == _INHERITED + raw.source:
                        del layers[Rank.PARENT][name]
                else:
                    label = name if rank in (Rank.CONFIGURE, Rank.PARENT) else raw.source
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
        if any(name in raws for raws in given.values() for name in TF32):
            apply_tf32(all(after[name].value for name in TF32))
        _layers = layers
        _hand_down()


def _hand_down() -> None:
    given = _chosen({rank: layer for rank, layer in _layers.items() if rank > Rank.VARIABLE})
    children.hand_down(
        {name: (setting.value, setting.source) for name, setting in given.items()},
        {name: setting.value for name, setting in _chosen(_layers).items()},
    )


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
            _hand_down()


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
