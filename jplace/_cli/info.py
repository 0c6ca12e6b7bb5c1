"""`jplace info`."""

import json
import platform
from typing import Any

import jax

from jplace import __version__
from jplace._backend import devices, diagnosis, misread, startup
from jplace._backend.cuda import nvml, visibility
from jplace._backend.jax import fast_paths
from jplace._base.errors import PlaceError
from jplace._base.sizes import format_bytes
from jplace._diagnose.reports import processes, render
from jplace._diagnose.reports.report import FORMAT_VERSION, memory_report
from jplace._place.current import device_count
from jplace._settings.state import settings

_SIZES = ("gpu_memory_limit", "pinned_memory_limit", "virtual_gpu_memory")


def main(*, as_json: bool) -> int:
    others = _other_processes()  # First: in a container this process could pass for one of them.
    is_wanted = settings()["selected_gpus"].value != "none"
    try:
        devices.topology(preallocate=False)
        places = memory_report(top=0).places
        why_no_gpu = None if device_count("gpu") else diagnosis.why_no_gpu()
        why_no_gpu = why_no_gpu if is_wanted else diagnosis.NONE_SELECTED
    except PlaceError as error:  # JAX cannot start, which is when this command is needed most.
        places, why_no_gpu = (), str(error)
    versions = {"jplace": __version__, "jax": jax.__version__, "python": platform.python_version()}
    slow = fast_paths.switched_off() if places else {}
    problems = misread.misread_variables()

    if as_json:
        document = {
            "format_version": FORMAT_VERSION,
            "versions": versions,
            "places": [each.to_dict() for each in places],
            "settings": {name: vars(setting) for name, setting in settings().items()},
            "why_no_gpu": why_no_gpu,
            "problems": problems,
            "fast_paths_off": slow,
            "other_processes": others,
        }
        print(json.dumps(document, indent=2))
    else:
        print(", ".join(f"{name} {version}" for name, version in versions.items()), end="\n\n")
        if places:
            print(render.as_text(places, ()), end="\n\n")
        if others:
            print(f"Other processes\n{_as_table(others)}", end="\n\n")
        rows = [[name, _shown(name, s.value), s.source] for name, s in settings().items()]
        print(render.table(("setting", "value", "source"), rows))
        if slow:
            print("\nThese fast paths are off, and public JAX calls do their work where they can:")
            print(render.table(("fast path", "why"), [list(pair) for pair in slow.items()]))
        elif places:
            print("\nAll fast paths are on.")
        if why_no_gpu:
            print(f"\nNo GPU. {why_no_gpu}")
            if is_wanted:
                print("To work without one, pass --virtual_gpus=1.")
        for problem in problems:
            print(f"\nWarning: {problem}")
    return 0 if places else 1


def _other_processes() -> list[dict[str, Any]]:
    """On each visible card, selected or not."""
    try:
        cards = nvml.visible_cards()
    except nvml.NoDriverError:
        return []
    return [
        {"card": number, "uuid": card.uuid} | process._asdict()
        for number, card in enumerate(cards)
        for process in processes.others_on(card)
    ]


def _as_table(others: list[dict[str, Any]]) -> str:
    rows = [
        [
            str(each["card"]),
            str(each["pid"]),
            format_bytes(each["nbytes"]),
            each["user"] or "-",
            each["name"] or "-",
        ]
        for each in others
    ]
    return render.table(("card", "pid", "size", "user", "name"), rows, ("pid", "size"))


def _shown(name: str, value: object) -> str:
    if value is None:
        return "-"
    if (name, value) == ("selected_gpus", "auto") and startup.our_option(startup.VISIBLE_GPUS):
        (card,) = visibility.hidden_but() or [startup.our_option(startup.VISIBLE_GPUS)]
        return f"auto (card {card} is gpu:0)"
    return format_bytes(value) if name in _SIZES and isinstance(value, int) else str(value)
