"""The one table behind `configure`, the flags, the variables and the docs."""

import dataclasses
import numbers
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jplace._backend import startup
from jplace._base.errors import SettingsError, suggestion
from jplace._base.sizes import GIB, parse_count, parse_size

FRACTION = "fraction_of_gpu_memory_to_use"
GPU_LIMIT = "gpu_memory_limit"
UNIFIED = "unified_memory"
TF32 = ("allow_tf32_cublas", "allow_tf32_cudnn")
PADDLE_VARIABLE = "PADDLE_FRACTION_GPU_MEMORY_TO_USE"

MAX_FRACTION = 20  # Anything more is a percentage.
MAX_VIRTUAL_GPUS = 256  # Each device costs XLA a few threads.
MAX_CPU_DEVICES = 1024

_SWITCH = dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True) | dict.fromkeys(
    ("false", "f", "no", "n", "off", "0"), False
)
_ENGINES = {
    "naive": "naive",
    "naiveengine": "naive",
    "pooled": "pooled",
    "threadedengine": "pooled",
    "threadedenginepooled": "pooled",
    "perdevice": "per_device",
    "threadedengineperdevice": "per_device",
}


def parse_switch(value: object, what: str) -> bool:
    if isinstance(value, str | numbers.Integral | np.bool_):
        on = _SWITCH.get(str(value).strip().lower())
        if on is not None:
            return on
    raise SettingsError(f"{what}={value!r} is neither on nor off. Give true or false.")


def parse_engine_type(value: object, what: str) -> str:
    # MXNet's "Async" suffix only changes how it waits for CUDA, which XLA does here.
    name = re.sub(r"[\s_-]", "", str(value).lower()).removesuffix("async")
    if name not in _ENGINES:
        raise SettingsError(
            f"{what}={value!r} is not an engine. Choose naive, pooled or per_device (or MXNet's "
            "NaiveEngine, ThreadedEngine or ThreadedEnginePerDevice)."
        )
    return _ENGINES[name]


def _fraction(value: object, what: str) -> float:
    text = str(value).strip()
    try:
        number = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        raise SettingsError(
            f"{what}={value!r} is not a fraction. Give a number in (0, 1] such as 0.5, or '50%'. "
            f"For a size, set {GPU_LIMIT}."
        ) from None
    # Values above 1 need unified_memory, which is checked later.
    if not 0 < number <= MAX_FRACTION:
        raise outside_the_card(value, what)
    return number


def outside_the_card(value: object, what: str) -> SettingsError:
    number = startup.as_number(str(value)) or 0
    percent = number if 1 < number <= 100 else 50
    return SettingsError(
        f"{what}={value!r} is outside (0, 1]. For {percent:g} percent, give {percent / 100:g} or "
        f"'{percent:g}%'. With {UNIFIED} on, it may be up to {MAX_FRACTION}."
    )


def _allocator(value: object, what: str) -> str:
    name = str(value).strip().lower().replace("-", "_")
    if name not in startup.ALLOCATORS:
        raise SettingsError(
            f"{what}={value!r} is not an allocator of this JAX. Choose one of "
            f"{', '.join(startup.ALLOCATORS)}.{suggestion(name, startup.ALLOCATORS)}"
        )
    return name


def _whole_gib(value: object, what: str) -> int:
    nbytes = parse_size(value, what)
    if nbytes % GIB:
        raise SettingsError(
            f"{what}={value!r} cannot be applied: XLA takes whole GiB only. Give "
            f"'{max(1, nbytes // GIB)}GiB', or use memory_limit('gpu_pinned', size)."
        )
    return nbytes


def _selection(value: object, what: str) -> str:
    items: list[Any] = [value]
    if isinstance(value, str):
        if (word := value.strip().lower()) in ("auto", "none"):
            return word
        items = value.replace(",", " ").split()
    elif isinstance(value, Iterable):
        items = list(value)
    if not items or not all(str(item).isdecimal() for item in items):
        raise SettingsError(
            f"{what}={value!r} selects no GPUs. Give numbers like '0,2', 'auto' or 'none'."
        )
    ids = sorted({int(item) for item in items})
    text = ",".join(map(str, ids))
    if ids != [int(item) for item in items]:
        raise SettingsError(
            f"{what}={value!r} names a GPU twice or out of order, and XLA numbers them in order. "
            f"Give {text!r}, or reorder the cards with CUDA_VISIBLE_DEVICES."
        )
    return text


@dataclasses.dataclass(frozen=True)
class Spec:
    name: str
    parse: Callable[[object, str], Any]
    default: Any
    help: str
    any_time: bool = False  # False: XLA reads it once, when JAX starts.


TABLE = {
    spec.name: spec
    for spec in (
        Spec(FRACTION, _fraction, None, "Share of each GPU that XLA may take: 0.5 or 50%."),
        Spec(GPU_LIMIT, parse_size, None, "The same as a size, such as 6GiB."),
        Spec("preallocate", parse_switch, True, "Whether XLA takes its whole share at first use."),
        Spec("allocator", _allocator, "default", "XLA's GPU allocator, such as bfc or cuda_async."),
        Spec(UNIFIED, parse_switch, False, "Let GPU memory spill to the host: a fraction above 1."),
        Spec("pinned_memory_limit", _whole_gib, None, "Cap on each pinned pool, in whole GiB."),
        Spec(
            "selected_gpus",
            _selection,
            None,
            "Which of the visible GPUs to use: 0,2, none, or auto to claim the freest.",
        ),
        Spec(
            "cpu_devices",
            lambda value, what: parse_count(value, what, most=MAX_CPU_DEVICES),
            1,
            f"Number of CPU devices, up to {MAX_CPU_DEVICES}.",
        ),
        Spec(
            "virtual_gpus",
            lambda value, what: parse_count(value, what, least=0, most=MAX_VIRTUAL_GPUS),
            0,
            f"Number of virtual GPUs, up to {MAX_VIRTUAL_GPUS}. They replace real ones.",
        ),
        Spec("virtual_gpu_memory", parse_size, GIB, "Total memory of each virtual GPU."),
        Spec(
            "engine_type",
            parse_engine_type,
            "per_device",
            "What create_engine() makes: naive, pooled or per_device.",
            any_time=True,
        ),
        Spec("allow_tf32_cublas", parse_switch, True, "Permit TF32 in matrix products.", True),
        Spec("allow_tf32_cudnn", parse_switch, True, "Permit TF32 in convolutions.", True),
    )
}
