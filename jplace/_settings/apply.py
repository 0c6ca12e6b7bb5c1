"""Turns checked settings into the variables and options that JAX and XLA read."""

import contextlib
import functools
import math
import os
from collections.abc import Mapping
from typing import Any

import jax

from jplace._backend import diagnosis, startup
from jplace._backend.cuda import claims, driver, nvml, visibility
from jplace._backend.jax import thread_state, virtual
from jplace._base.errors import SettingsError
from jplace._base.sizes import format_bytes
from jplace._settings.table import FRACTION, GPU_LIMIT, MAX_FRACTION, TABLE, UNIFIED

_ORDER = "CUDA_DEVICE_ORDER"
_GPU_PLATFORMS = ("gpu", "cuda", "rocm", "oneapi", "metal", "METAL", virtual.BACKEND)


def apply_startup(chosen: Mapping[str, Any]) -> None:
    """Applies the start-up settings that were given to jplace, or raises and changes nothing."""
    keeps_claim = _freest_card.cache_info().currsize > 0
    try:
        _apply(chosen)
        keeps_claim = chosen.get("selected_gpus") == "auto" and not virtual.requested()
    finally:
        if not keeps_claim:
            _freest_card.cache_clear()
            claims.release()


def _apply(chosen: Mapping[str, Any]) -> None:
    variables: dict[str, str | None] = {}
    options: dict[str, Any] = {}
    virtual_count = chosen.get("virtual_gpus", 0)
    virtual_bytes = chosen.get("virtual_gpu_memory", TABLE["virtual_gpu_memory"].default)
    selection = chosen.get("selected_gpus")

    if selection == "none":
        virtual_count = 0
        if diagnosis.gpu_plugin_installed() or startup.users_option("jax_platforms"):
            # Without a GPU plugin, naming the platforms would only hide a TPU.
            options["jax_platforms"] = _platforms_without_gpus()
    elif virtual_count:
        virtual.require_single_process()
        options["jax_platforms"] = virtual.PLATFORMS
        if selection:
            virtual_count = 1 if selection == "auto" else len(_ids(selection, virtual_count))
    elif selection:
        # JAX's own option, not CUDA_VISIBLE_DEVICES: that is ignored once torch has started
        # CUDA, and a child process would select from the selection.
        options[startup.VISIBLE_GPUS] = options["jax_rocm_visible_devices"] = _select(selection)
        # Numbers the cards as nvidia-smi and NVML do.
        variables[_ORDER] = os.environ.get(_ORDER, "PCI_BUS_ID")

    fraction = chosen.get(FRACTION)
    xlas = {name: value for name, (value, _) in startup.users_settings().items()}
    with_xlas = {**xlas, **chosen}
    is_unified = with_xlas.get(UNIFIED, False)
    if GPU_LIMIT in chosen and selection != "none":
        order = variables.get(_ORDER, startup.users_variable(_ORDER))
        total = virtual_bytes if virtual_count else _largest_card(_gpus_in_use(options), order)
        fraction = _fraction_for(chosen[GPU_LIMIT], total, is_unified)
    if fraction is not None:
        # With both variables set, jaxlib raises and JAX quietly goes on without the GPU.
        variables |= {startup.FRACTION: repr(fraction), startup.OLD_FRACTION: None}
    if UNIFIED in chosen:
        variables[startup.UNIFIED] = "true" if is_unified else None
    if chosen.get(UNIFIED):
        _require_unified(with_xlas.get("allocator", "default"), fraction)
    if "preallocate" in chosen:
        variables[startup.PREALLOCATE] = str(chosen["preallocate"]).lower()
    if "allocator" in chosen:
        variables[startup.ALLOCATOR] = chosen["allocator"]
    if (pinned_limit := chosen.get("pinned_memory_limit")) is not None:
        variables[startup.PINNED_LIMIT] = str(pinned_limit >> 30)
        is_small = pinned_limit < startup.PINNED_LIMIT_FOR_STAGING
        if is_small and not virtual_count and diagnosis.gpu_plugin_installed():
            options[startup.CLIENT_OPTIONS] = _without_staging()
    if "cpu_devices" in chosen:
        options["jax_num_cpu_devices"] = chosen["cpu_devices"]

    if startup.VISIBLE_GPUS in options:
        _hide_the_others(variables, options)

    startup.override(variables, options)
    virtual.arrange(virtual_count, virtual_bytes)


def _hide_the_others(variables: dict[str, str | None], options: dict[str, Any]) -> None:
    ids = _ids(options[startup.VISIBLE_GPUS], None)
    # jax.distributed numbers the devices anew, and once CUDA has started it is too late.
    if visibility.needs_hiding(ids) and not jax.distributed.is_initialized() and not driver.card(0):
        with contextlib.suppress(nvml.NoDriverError):
            nvml.card_count()
            variables |= visibility.variables_that_leave(ids)
            options[startup.VISIBLE_GPUS] = ",".join(map(str, range(len(ids))))


def _platforms_without_gpus() -> str:
    """With the platforms named, JAX does not even start CUDA. Others that the user named stay."""
    named = (startup.users_option("jax_platforms") or "").split(",")
    kept = [name for name in named if name and name not in _GPU_PLATFORMS]
    return ",".join(kept if "cpu" in kept else [*kept, "cpu"])


def _require_unified(allocator: str, fraction: float | None) -> None:
    if allocator not in startup.UNIFIED_ALLOCATORS:
        raise SettingsError(
            f"{UNIFIED} cannot apply with allocator={allocator!r}: only XLA's default allocator "
            "uses it. Leave one of the two unset."
        )
    if fraction is not None and fraction < 1:
        raise SettingsError(
            f"{UNIFIED} cannot apply with a limit of {fraction:.0%} of the GPU: XLA would raise it "
            "to the whole card. Give a fraction of 1 or more, or leave one of the two unset."
        )


def _without_staging() -> dict[str, Any]:
    """Client options that turn off XLA's upload staging, which a low pinned limit would starve."""
    given = startup.users_option(startup.CLIENT_OPTIONS) or {}
    if isinstance(given, str):
        given = dict(item.partition(":")[::2] for item in given.split(";"))
    return {"should_stage_host_to_device_transfers": False} | given


def _ids(selection: str, count: int | None) -> list[int]:
    ids = [int(item) for item in selection.split(",")]
    if count is not None and ids[-1] >= count:
        raise SettingsError(
            f"selected_gpus={selection!r} names GPU {ids[-1]}, but {count} are visible. They count "
            "from 0, among those that CUDA_VISIBLE_DEVICES leaves."
        )
    return ids


def _as_ids(visible: str) -> list[int] | None:
    return None if visible == "all" else [int(item) for item in visible.split(",")]


def _assigned_gpus() -> list[int] | None:
    """The GPUs that `jax.distributed` has given this process, if it has chosen any."""
    if not jax.distributed.is_initialized():
        return None
    return _as_ids(startup.users_option(startup.VISIBLE_GPUS))


def _gpus_in_use(options: Mapping[str, Any]) -> list[int] | None:
    """The ordinals that JAX will start with, once `options` apply; None for all."""
    name = startup.VISIBLE_GPUS
    if name not in options:
        return _as_ids(startup.users_option(name))
    is_new = options[name] != startup.our_option(name)
    return _as_ids(options[name] if is_new else startup.option(name))


def _select(selection: str) -> str:
    assigned = _assigned_gpus()
    if selection == "auto":
        return str(_freest_card(tuple(assigned or ())))
    try:
        ids = _ids(selection, len(nvml.visible_cards()))
    except nvml.NoDriverError:  # AMD cards, which cannot be counted before JAX starts.
        ids = _ids(selection, None)
    is_new = selection != startup.our_option(startup.VISIBLE_GPUS)
    if is_new and assigned and not set(ids) <= set(assigned):
        raise SettingsError(
            f"selected_gpus={selection!r} would undo the choice of jax.distributed, which gave "
            f"this process GPU {', '.join(map(str, assigned))}. Leave selected_gpus unset, or pass "
            "local_device_ids to jax.distributed.initialize."
        )
    return selection


@functools.cache  # Chosen once, so that a later setting does not move the program to another card.
def _freest_card(among: tuple[int, ...]) -> int:
    cards = _cards("selected_gpus='auto'", "Name the GPUs, or leave selected_gpus unset.")
    allowed = [card for index, card in enumerate(cards) if index in among or not among]
    return cards.index(claims.claim(allowed)) if allowed else among[0]


def _cards(needed_by: str, way_out: str) -> list[nvml.Card]:
    try:
        cards, reason = nvml.visible_cards(), "it shows no card"
    except nvml.NoDriverError as error:
        cards, reason = [], str(error)
    if not any(card.total_bytes for card in cards):
        raise SettingsError(
            f"{needed_by} needs the size of an NVIDIA GPU, which NVML does not give ({reason}). "
            + way_out
        )
    return cards


def _largest_card(ids: list[int] | None, order: str | None) -> int:
    """XLA takes one fraction for all GPUs; that of the largest keeps each within the limit."""
    # CUDA first: NVML numbers unlike cards differently, and counts memory that XLA does not.
    way_out = f"Set {FRACTION} instead, or set virtual_gpus in the same call."
    cards = driver.visible_cards(visibility.users_value(), order) or _cards(GPU_LIMIT, way_out)
    totals = [card.total_bytes or 0 for card in cards]
    return max([total for i, total in enumerate(totals) if i in (ids or ())] or totals)


def _fraction_for(limit: int, total: int, is_unified: bool) -> float:
    if limit > total * (MAX_FRACTION if is_unified else 1):
        times = f"{MAX_FRACTION} times " if is_unified else ""
        other_way = "" if is_unified else f", or turn {UNIFIED} on"
        raise SettingsError(
            f"{GPU_LIMIT}={format_bytes(limit)} is more than {times}the GPU's "
            f"{format_bytes(total)}. Give a smaller size{other_way}."
        )
    fraction = limit / total
    is_exact = math.floor(total * fraction) == limit
    return fraction if is_exact else math.nextafter(fraction, math.inf)


_users_precision: list[str | None] = []  # Holds one value while a switch is off.


def apply_tf32(allowed: bool) -> None:
    """JAX has one precision for products and convolutions, so either switch off turns both off."""
    current = thread_state.process_wide_precision()
    if not allowed:
        if not _users_precision or current != "highest":
            _users_precision[:] = [current]
        jax.config.update("jax_default_matmul_precision", "highest")
    elif _users_precision:
        previous = _users_precision.pop()
        if current == "highest":  # Anything else is a later choice of the user's.
            jax.config.update("jax_default_matmul_precision", previous)
